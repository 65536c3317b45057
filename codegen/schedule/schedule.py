"""The schedule that users hold: it checks arguments, applies primitives and keeps the trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

from metaschedule.codegen.language.tensor import MAX_ELEMENTS, Tensor
from metaschedule.codegen.language.words import KINDS
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import intrinsic, printer
from metaschedule.codegen.schedule.handle import StageHandle
from metaschedule.codegen.schedule.minimal_filtering import ALGORITHMS
from metaschedule.codegen.schedule.primitives import (
    caching,
    groups,
    implicit_gemm,
    narrow_types,
    winograd,
)
from metaschedule.codegen.schedule.primitives.winograd import WinogradStages
from metaschedule.codegen.schedule.stage import SCOPES, Attachment, Graph
from metaschedule.codegen.schedule.state import ScheduleState, checked_choice, checked_count
from metaschedule.codegen.schedule.trace import Step, Trace
from metaschedule.common.errors import InputError, ScheduleError, as_tuple, fresh_name, whole_number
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
        """The primitives that have been applied so far, in order."""
        return Trace(tuple(self._steps))

    def __getitem__(self, stage: str | Tensor | StageHandle) -> StageHandle:
        """Returns the primitives of a stage. Raises `ScheduleError` if there is no such stage."""
        if self._groups and self._name(stage) in self._groups:
            return GroupHandle(self, self._name(stage))
        return StageHandle(self, self._stage(stage).name)

    def cache_read(self, tensor: str | Tensor, scope: str, readers: str | Sequence[str]) -> str:
        """Adds a stage that copies a tensor, and returns its name.

            C[i] = A[i] + 1    →    A.local[ax0] = A[ax0];  C[i] = A.local[i] + 1

        Args:
            tensor: The input or stage to copy.
            scope: The copy's memory: `"global"`, `"shared"`, `"local"` or `"fragment"`.
            readers: One or more stages that read `tensor`, and will read the copy instead.
        """
        name, scope = self._name(tensor), checked_choice("scope", scope, SCOPES)
        stages = [self._stage(each) for each in as_tuple(readers)]
        graph, cache = self._add(caching.cache_read, name, scope, stages)
        self._commit(graph, Step("cache_read", None, (name, scope, [s.name for s in stages])))
        return cache

    def cache_write(self, stage: str | Tensor, scope: str) -> str:
        """Moves a computation and its loops to a new stage, and returns that stage's name.

            C[i] += A[i, k]    →    C.local[i] += A[i, k];  C[i] = C.local[i]

        Args:
            stage: The stage, which becomes a plain copy. It must not be a scan or be reindexed.
            scope: The new stage's memory, as for `cache_read`.
        """
        source, scope = self._stage(stage), checked_choice("scope", scope, SCOPES)
        graph, cache = self._add(caching.cache_write, source, scope)
        self._commit(graph, Step("cache_write", None, (source.name, scope)))
        return cache

    def rfactor(self, stage: str | Tensor, loop: str, factor_axis: int = 0) -> str:
        """Adds a stage of partial results, one for each step of a loop, and returns its name.

            C[i] += A[i, k_0 * 8 + k_1]    →    C.rf[k_1, i] += A[i, k_0 * 8 + k_1]
                                                C[i] += C.rf[k_1, i]

        Args:
            stage: A reduction in which no reduction loop is fused with a data-parallel one.
            loop: One of its reduction loops. In the new stage it is data-parallel.
            factor_axis: The position of that loop's axis. A negative one counts from the end.
        """
        source = self._stage(stage)
        axis = whole_number("factor_axis", factor_axis, -MAX_ELEMENTS, ScheduleError)
        graph, partial = self._add(caching.rfactor, source, loop, axis)
        self._commit(graph, Step("rfactor", None, (source.name, loop), (("factor_axis", axis),)))
        return partial

    def to_gemm(
        self, stage: str | Tensor, multiples: Sequence[int] = (1, 1, 1)
    ) -> tuple[str, str, str]:
        """Computes a contraction, such as a convolution, as a batch of matrix products.

            C[w, o] += X[w + r, c] * W[r, c, o]  →  C.a[b, m, k] = X[m + k // 3, k % 3]
                                                    C.b[b, k, n] = W[k // 3, k % 3, n]
                                                    C.gemm[b, m, n] += C.a[b, m, k] * C.b[b, k, n]
                                                    C[w, o] = C.gemm[0, w, o]

        Args:
            stage: A sum of products that has not been scheduled or attached yet.
            multiples: M, N and K are padded with zeros to these multiples.

        Returns:
            The names of the stages of the two operands and of the product.
        """
        source = self._stage(stage)
        if not isinstance(multiples, list | tuple) or len(multiples) != 3:
            raise ScheduleError(f"multiples must be three, for M, N and K; got {multiples!r}")
        sizes = [checked_count("each of multiples", each) for each in multiples]
        graph, names = self._add(implicit_gemm.to_gemm, source, tuple(sizes))
        self._commit(graph, Step("to_gemm", None, (source.name, sizes)))
        return names

    def to_dot(self, stage: str | Tensor, kind: str) -> tuple[str, str, str]:
        """Computes a sum of products of 8-bit integers as dot products of 32-bit words, exactly.

            C[i, j] += int32(A[i, k]) * int32(B[k, j])
            →  C.a[i, w] = word(A[i, 4 * w], ..., A[i, 4 * w + 3])
               C.b[w, j] = word(B[4 * w, j], ..., B[4 * w + 3, j])
               C[i, j] += dot_u8s8(C.a[i, k], C.b[k, j])

        Zero points, and a signedness that `kind` lacks, are corrected for by the operands' sums.

        Args:
            stage: A sum that has not been scheduled or attached yet.
            kind: `"u8s8"`, `"s8s8"` or `"u8u8"` for four unsigned or signed bytes in a word, or
                `"s16s16"` for two halves. A target has instructions for its `dot_kinds`.

        Returns:
            The names of the stages of the two operands and of the product. That is `stage` itself,
                unless its result needs a correction or a conversion.
        """
        source, kind = self._stage(stage), checked_choice("kind", kind, KINDS)
        graph, names = self._add(narrow_types.to_dot, source, kind)
        self._commit(graph, Step("to_dot", None, (source.name, kind)))
        return names

    def widen(self, tensor: str | Tensor, reader: str | Tensor) -> str:
        """Adds a stage that converts a tensor to the type that it is used in, and returns its name.

            C[i] += float32(A[i, k]) * ...    →    A.global[ax0, ax1] = float32(A[ax0, ax1])
                                                   C[i] += A.global[i, k] * ...

        Args:
            tensor: An input or a stage, such as a float16 operand.
            reader: A stage that converts each of its elements to the same wider type.
        """
        name, stage = self._name(tensor), self._stage(reader)
        graph, wide = self._add(narrow_types.widen, name, stage)
        self._commit(graph, Step("widen", None, (name, stage.name)))
        return wide

    def winograd(
        self, stage: str | Tensor, tile: int = 4, float64_filters: bool = True
    ) -> WinogradStages:
        """Computes a 3 × 3 convolution by Winograd's algorithm, which needs fewer multiplications.

        The primitive is *relaxed*: results are rounded differently, and a NaN or an infinity in the
        image spreads over its tiles.

            C[h, w, o] += X[h + r, w + s, c] * W[r, s, c, o]
            →  C.tiles[y, x, t, c] = X[t // 14 * 4 + y, t % 14 * 4 + x, c]
               C.tiles_yx = Bᵀ C.tiles B;  C.filters_yx = G W Gᵀ
               C.products[y, x, t, o] += C.tiles_yx[y, x, t, c] * C.filters_yx[y, x, c, o]
               C.results_yx = Aᵀ C.products A
               C[h, w, o] = C.results_yx[h % 4, w % 4, h // 4 * 14 + w // 4, o]

        Args:
            stage: A sum of products of floats over a 3 × 3 window of stride 1, which has not been
                scheduled or attached yet.
            tile: 2 for F(2 × 2, 3 × 3), or 4 for F(4 × 4, 3 × 3).
            float64_filters: Whether the weights are transformed in float64, and rounded once. That
                costs a call nothing if they are constant.

        Returns:
            The names of the new stages.
        """
        source, size = self._stage(stage), checked_count("tile", tile)
        if size not in ALGORITHMS:
            raise ScheduleError(f"tile must be {' or '.join(map(str, ALGORITHMS))}, got {size}")
        if not isinstance(float64_filters, bool):
            raise ScheduleError(f"float64_filters must be True or False, got {float64_filters!r}")
        graph, names = self._add(winograd.winograd, source, size, float64_filters)
        self._commit(graph, Step("winograd", None, (source.name, size, float64_filters)))
        return names

    def create_group(
        self, outputs: Tensors, inputs: Tensors = (), include_inputs: bool = False
    ) -> GroupHandle:
        """Returns a group of stages, whose `compute_at` and `compute_root` move them together.

            for i: B...              →    for i_0:                # group.compute_at("D", "i_0")
            for i: C...                     for i: B...
            for i_0: for i_1: D...          for i: C...
                                            for i_1: D...

        Args:
            outputs: The last stages of the group.
            inputs: The tensors where it starts. By default it has all that `outputs` depend on.
            include_inputs: Whether the stages among `inputs` are members too.
        """
        if not isinstance(include_inputs, bool):
            raise ScheduleError(f"include_inputs must be True or False, got {include_inputs!r}")
        if len(self._groups) >= MAX_GROUPS:
            raise ScheduleError(f"the schedule is at its limit of {MAX_GROUPS} groups")
        last, first = ([self._name(each) for each in as_tuple(end)] for end in (outputs, inputs))
        group = groups.Group(tuple(last), tuple(first), include_inputs)
        self._members(group)
        name = fresh_name("group", [*self.workload.tensors, *self._groups])
        self._groups = self._groups | {name: group}
        self._commit(self.graph, Step("create_group", None, (last, first, include_inputs)))
        return GroupHandle(self, name)

    def normalize(self) -> Self:
        """Returns the schedule unchanged. It exists for TVM's users: loops always start at 0."""
        return self

    @classmethod
    def from_json(cls, workload: Workload, text: str | bytes) -> Self:
        """Replays `trace.to_json()` on a fresh schedule of `workload`."""
        schedule = cls(workload)
        for step in Trace.from_json(text):
            try:
                repeat(schedule, step)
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
        """Tries a primitive that adds stages, within the limit on their number."""
        if len(self.graph.stages) > SPARE_STAGES:
            limit = SPARE_STAGES + STAGES_PER_TENSOR * len(self.workload.names)
            if len(self.graph.stages) >= limit:
                reason = f"a schedule of {self.workload} is at its limit of {limit} stages"
                raise ScheduleError(reason)
        return self._try(primitive, *args)


class GroupHandle(StageHandle):
    """A group made by `create_group`. It takes `compute_at` and `compute_root`, and no others."""

    __slots__ = ()

    @property
    def stages(self) -> list[str]:
        """The names of its members, each after those that it reads."""
        return self._schedule._members(self._schedule._groups[self.name])

    def _move(self, place: Attachment | None) -> Graph:
        return self._schedule._try(self._schedule._groups[self.name].attach, place)

    def compute_at(self, stage: str | Tensor, loop: str) -> None:
        """Attaches all its members, as one, to `loop` of the consumer `stage`."""
        place = Attachment(self._schedule._stage(stage).name, loop, after=False)
        self._commit(self._move(place), "compute_at", place.host, loop)

    def compute_root(self) -> None:
        """Moves all its members to the top level."""
        self._commit(self._move(None), "compute_root")

    def __repr__(self) -> str:
        return f"<{self.name} of {', '.join(self._schedule._groups[self.name].outputs)}>"


def repeat(schedule: Schedule, step: Step) -> None:
    """Takes a step of a trace."""
    receiver = schedule if step.stage is None else schedule[step.stage]
    getattr(receiver, step.primitive)(*step.args, **dict(step.keywords))


def _unpickled(
    kind: type[Schedule], workload: Workload, trace: str, trusted: list[str]
) -> Schedule:
    """Restores a schedule and the trust in its intrinsics. A pickle can run any code anyway."""
    intrinsic.trusted.update(trusted)
    return kind.from_json(workload, trace)
