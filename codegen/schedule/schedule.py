"""The schedule that users hold: it checks arguments, applies primitives and keeps the trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from metaschedule.codegen.language.tensor import MAX_ELEMENTS, Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import intrinsic, printer
from metaschedule.codegen.schedule.handle import GroupHandle, StageHandle, count_of, one_word
from metaschedule.codegen.schedule.primitives import caching, groups, implicit_gemm
from metaschedule.codegen.schedule.stage import SCOPES, Stage
from metaschedule.codegen.schedule.state import Done, ScheduleState
from metaschedule.codegen.schedule.trace import Step, Trace
from metaschedule.common.errors import InputError, ScheduleError, fresh_name, whole_number
from metaschedule.common.formatting import printable

SPARE_STAGES, STAGES_PER_TENSOR, MAX_GROUPS = 500, 12, 1000
T = TypeVar("T")
Tensors: TypeAlias = str | Tensor | Sequence[str | Tensor]


class Schedule(ScheduleState):
    """How a `Workload` is computed. Users hold a subclass, which also takes a workload's string."""

    @property
    def stages(self) -> list[str]:
        """The names of the stages, each after those that it reads."""
        return list(self.graph.stages)

    @property
    def trace(self) -> Trace:
        return Trace(tuple(map(Step._make, self._steps)))

    def __getitem__(self, stage: str | Tensor | StageHandle) -> StageHandle:
        if self._groups and self._name(stage) in self._groups:
            return GroupHandle(self, self._name(stage))
        return StageHandle(self, self._stage(stage).name)

    def cache_read(self, tensor: str | Tensor, scope: str, readers: str | Sequence[str]) -> str:
        """Makes `readers` read a copy of `tensor`, and returns the name of the stage that copies.

        C[i] = A[i] + 1    →    A.local[ax0] = A[ax0];  C[i] = A.local[i] + 1
        """
        name, scope = self._name(tensor), one_word("scope", scope, SCOPES)
        stages = [
            self._stage(e) for e in (readers if isinstance(readers, list | tuple) else [readers])
        ]
        self.graph, cache = self._add(caching.cache_read, name, scope, stages)
        self._steps.append(("cache_read", None, (name, scope, [s.name for s in stages]), ()))
        return cache

    def cache_write(self, stage: str | Tensor, scope: str) -> str:
        """Moves the computation, with its loops, to a new stage, and returns that stage's name.

        C[i] += A[i, k]    →    C.local[i] += A[i, k];  C[i] = C.local[i]
        """
        source, scope = self._stage(stage), one_word("scope", scope, SCOPES)
        self.graph, cache = self._add(caching.cache_write, source, scope)
        self._steps.append(("cache_write", None, (source.name, scope), ()))
        return cache

    def rfactor(self, stage: str | Tensor, loop: str, factor_axis: int = 0) -> str:
        """Turns a reduction loop into axis `factor_axis` of a new stage of partial results.

        C[i] += A[i, k_0 * 8 + k_1]    →    C.rf[k_1, i] += A[i, k_0 * 8 + k_1]
                                            C[i] += C.rf[k_1, i]
        """
        source = self._stage(stage)
        axis = whole_number("factor_axis", factor_axis, -MAX_ELEMENTS, ScheduleError)
        self.graph, partial = self._add(caching.rfactor, source, loop, axis)
        self._steps.append(("rfactor", None, (source.name, loop), (("factor_axis", axis),)))
        return partial

    def to_gemm(
        self, stage: str | Tensor, multiples: Sequence[int] = (1, 1, 1)
    ) -> tuple[str, str, str]:
        """Computes a contraction as a batch of matrix products, whose M, N and K are padded with
        zeros to these multiples. Returns the stages of the two operands, and of the product.

        C[w, o] += X[w + r, c] * W[r, c, o]    →    C.a[b, m, k] = X[m + k // 3, k % 3]
                                                    C.b[b, k, n] = W[k // 3, k % 3, n]
                                                    C.gemm[b, m, n] += C.a[b, m, k] * C.b[b, k, n]
                                                    C[w, o] = C.gemm[0, w, o]
        """
        source = self._stage(stage)
        if not isinstance(multiples, list | tuple) or len(multiples) != 3:
            raise ScheduleError(f"multiples must be three, for M, N and K; got {multiples!r}")
        sizes = [count_of("each of multiples", each) for each in multiples]
        self.graph, names = self._add(implicit_gemm.to_gemm, source, tuple(sizes))
        self._steps.append(("to_gemm", None, (source.name, sizes), ()))
        return names

    def create_group(
        self, outputs: Tensors, inputs: Tensors = (), include_inputs: bool = False
    ) -> GroupHandle:
        """The stages that lead from `inputs` to `outputs`, to be attached as one. With no inputs,
        all that the outputs need. Members that are attached to each other stay so.

            for i: B...              →    for i_0:                # group.compute_at("D", "i_0")
            for i: C...                     for i: B...
            for i_0: for i_1: D...          for i: C...
                                            for i_1: D...
        """
        ends = [e if isinstance(e, list | tuple) else [e] for e in (outputs, inputs)]
        if not isinstance(include_inputs, bool):
            raise ScheduleError(f"include_inputs must be True or False, got {include_inputs!r}")
        if len(self._groups) >= MAX_GROUPS:
            raise ScheduleError(f"the schedule is at its limit of {MAX_GROUPS} groups")
        last, first = ([self._name(each) for each in end] for end in ends)
        group = groups.Group(tuple(last), tuple(first), include_inputs)
        self._members(group)
        name = fresh_name("group", [*self.workload.tensors, *self._groups])
        self._groups = self._groups | {name: group}
        self._steps.append(("create_group", None, (last, first, include_inputs), ()))
        return GroupHandle(self, name)

    def normalize(self) -> Self:
        """Every loop already starts at 0, so this changes nothing, and returns the schedule.

        k = reduce_axis((3, 8))    →    for k in range(5): ... A[k + 3]
        """
        return self

    @classmethod
    def from_json(cls, workload: Workload, text: str | bytes) -> Self:
        """Replays `trace.to_json()` on a fresh schedule of `workload`."""
        schedule = cls(workload)
        for step in Trace.from_json(text):
            receiver = schedule if step.stage is None else schedule[step.stage]
            try:
                getattr(receiver, step.primitive)(*step.args, **dict(step.keywords))
            except TypeError:
                raise InputError(f"cannot read the trace: bad arguments in {step!s:.200}") from None
        return schedule

    @printable
    def __str__(self) -> str:
        return printer.render(self.nests)

    def __repr__(self) -> str:
        return f"<Schedule of {self.workload}, {len(self._steps)} steps>"

    def __reduce__(self) -> tuple[Callable[..., Schedule], tuple[Any, ...]]:
        trace, trusted = self.trace.to_json(), sorted(intrinsic.trusted)
        return _unpickled, (type(self), self.workload, trace, trusted)

    def _add(self, primitive: Callable[..., T], *args: Any) -> T:
        """For a primitive that adds stages."""
        if len(self.graph.stages) > SPARE_STAGES:
            limit = SPARE_STAGES + STAGES_PER_TENSOR * len(self.workload.names)
            if len(self.graph.stages) >= limit:
                raise ScheduleError(
                    f"a schedule of {self.workload} is at its limit of {limit} stages"
                )
        return self._try(primitive, *args)


def _unpickled(
    kind: type[Schedule], workload: Workload, trace: str, trusted: list[str]
) -> Schedule:
    """Whoever loads a pickle trusts its code already."""
    intrinsic.trusted.update(trusted)
    return kind.from_json(workload, trace)


class Change(NamedTuple):
    """Primitives that altered one stage's loops and nothing else, with what came of them."""

    stage: Stage
    steps: list[Done]

    @staticmethod
    def between(earlier: Schedule, later: Schedule, stage: str) -> Change:
        return Change(later.graph.stages[stage], later._steps[len(earlier._steps) :])

    def repeat(self, schedule: Schedule) -> None:
        """On a schedule whose stage is as the earlier one's was, with nothing attached to it."""
        schedule.graph = schedule.graph.with_stage(self.stage)
        schedule._steps += self.steps
