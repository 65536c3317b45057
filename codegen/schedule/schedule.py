"""The schedule that users hold: it checks arguments, applies primitives and keeps the trace."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from metaschedule.codegen.errors import InputError, ScheduleError, one_of, whole_number
from metaschedule.codegen.language.tensor import MAX_ELEMENTS, Tensor
from metaschedule.codegen.language.workload import Workload, as_workload
from metaschedule.codegen.schedule import caching, gemm, layout, loops, placement, printer
from metaschedule.codegen.schedule.bounds import LoopNest, nests_of
from metaschedule.codegen.schedule.layout import IndexMap
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.stage import (
    PARALLEL,
    SCOPES,
    UNROLL,
    VECTOR,
    Attachment,
    Stage,
    initial_graph,
)
from metaschedule.codegen.schedule.trace import Step, Trace

T = TypeVar("T")
Done: TypeAlias = tuple[str, str | None, tuple[Any, ...], tuple[tuple[str, Any], ...]]  # a `Step`


def _count(what: str, value: object) -> int:
    count = whole_number(what, value, error=ScheduleError)
    if count > MAX_ELEMENTS:
        raise ScheduleError(f"{what} is {count}; the limit is 2^40")
    return count


def _scope(scope: str) -> str:
    try:
        return one_of("scope", scope, SCOPES)
    except InputError as error:
        raise ScheduleError(str(error)) from None


class Schedule:
    """How a workload is computed. `s["C"]` gives a stage's primitives; `print(s)` the loop nest.

    Stages, tensors and loops go by name. An illegal primitive raises `ScheduleError` and changes
    nothing.
    """

    def __init__(self, workload: Workload | str) -> None:
        self.workload = as_workload(workload)
        self.graph = initial_graph(self.workload)
        self._steps: list[Done] = []
        self._nests: Callable[[], LoopNest | None] = lambda: None

    @property
    def stages(self) -> list[str]:
        """The names of the stages, each after those that it reads."""
        return list(self.graph.stages)

    @property
    def trace(self) -> Trace:
        return Trace(tuple(map(Step._make, self._steps)))

    @property
    def nests(self) -> LoopNest:
        """The inferred bounds of the schedule as it is now."""
        nests = self._nests()
        if nests is None or nests.graph is not self.graph:
            nests = nests_of(self.graph)
            # Weakly, since bounds are large, and a search holds thousands of schedules.
            self.graph, self._nests = nests.graph, weakref.ref(nests)
        return nests

    def __getitem__(self, stage: str | Tensor) -> StageHandle:
        return StageHandle(self, self._stage(stage).name)

    def copy(self) -> Schedule:
        """An independent schedule in the same state. Nearly free."""
        twin = Schedule.__new__(Schedule)
        twin.workload, twin.graph, twin._steps = self.workload, self.graph, list(self._steps)
        twin._nests = self._nests
        return twin

    def cache_read(self, tensor: str | Tensor, scope: str, readers: str | Sequence[str]) -> str:
        """Makes `readers` read a copy of `tensor`, and returns the name of the stage that copies.

        C[i] = A[i] + 1    →    A.local[ax0] = A[ax0];  C[i] = A.local[i] + 1
        """
        name, scope = self._name(tensor), _scope(scope)
        stages = [
            self._stage(e) for e in (readers if isinstance(readers, list | tuple) else [readers])
        ]
        self.graph, cache = self._try(caching.cache_read, name, scope, stages)
        self._steps.append(("cache_read", None, (name, scope, [s.name for s in stages]), ()))
        return cache

    def cache_write(self, stage: str | Tensor, scope: str) -> str:
        """Moves the computation, with its loops, to a new stage, and returns that stage's name.

        C[i] += A[i, k]    →    C.local[i] += A[i, k];  C[i] = C.local[i]
        """
        source, scope = self._stage(stage), _scope(scope)
        self.graph, cache = self._try(caching.cache_write, source, scope)
        self._steps.append(("cache_write", None, (source.name, scope), ()))
        return cache

    def rfactor(self, stage: str | Tensor, loop: str, factor_axis: int = 0) -> str:
        """Turns a reduction loop into axis `factor_axis` of a new stage of partial results.

        C[i] += A[i, k_0 * 8 + k_1]    →    C.rf[k_1, i] += A[i, k_0 * 8 + k_1]
                                            C[i] += C.rf[k_1, i]
        """
        source = self._stage(stage)
        axis = whole_number("factor_axis", factor_axis, -MAX_ELEMENTS, ScheduleError)
        self.graph, partial = self._try(caching.rfactor, source, loop, axis)
        self._steps.append(("rfactor", None, (source.name, loop), (("factor_axis", axis),)))
        return partial

    @staticmethod
    def from_json(workload: Workload | str, text: str | bytes) -> Schedule:
        """Replays `trace.to_json()` on a fresh schedule of `workload`."""
        schedule = Schedule(workload)
        for step in Trace.from_json(text):
            receiver = schedule if step.stage is None else schedule[step.stage]
            try:
                getattr(receiver, step.primitive)(*step.args, **dict(step.keywords))
            except TypeError:
                raise InputError(f"cannot read the trace: bad arguments in {step}") from None
        return schedule

    def __str__(self) -> str:
        return printer.render(self.nests)

    def __repr__(self) -> str:
        return f"<Schedule of {self.workload}, {len(self._steps)} steps>"

    def __reduce__(self) -> tuple[Callable[..., Schedule], tuple[Workload, str]]:
        return Schedule.from_json, (self.workload, self.trace.to_json())

    def _name(self, given: object) -> str:
        if isinstance(given, str):
            return given
        if isinstance(given, StageHandle):
            return given.name
        if isinstance(given, Tensor):
            return self.workload.names.get(given, given.name)
        raise ScheduleError(f"expected the name of a stage or a tensor, got {given!r}")

    def _stage(self, given: object) -> Stage:
        if type(given) is str and given in self.graph.stages:
            return self.graph.stages[given]
        name = self._name(given)
        if name not in self.graph.stages:
            why = f"there is no stage {name!r}"
            if name in self.workload.names.values():
                why = f"{name} {'is an input' if name in self.graph.inputs else 'has been inlined'}"
            raise ScheduleError(f"{why}; the stages are: {', '.join(self.graph.stages)}")
        return self.graph.stages[name]

    def _try(self, primitive: Callable[..., T], *args: Any) -> T:
        try:
            return primitive(self.graph, *args)
        except Illegal as error:
            raise self._refusal(error, str) from None

    def _refusal(self, error: Illegal, hint: Callable[[], str]) -> ScheduleError:
        nests, stage, loop = LoopNest(self.graph), error.stage, error.loop
        return ScheduleError(
            error.reason, lambda: f"\n{printer.render(nests, stage, loop)}\n{hint()}".rstrip()
        )


class StageHandle:
    """The primitives of one stage. Each docstring shows the loops before and after."""

    __slots__ = ("_schedule", "name")

    def __init__(self, schedule: Schedule, name: str) -> None:
        self._schedule = schedule
        self.name = name

    @property
    def loops(self) -> list[str]:
        """The names of the loops, outermost first."""
        return [loop.name for loop in self._schedule._stage(self.name).loops]

    @property
    def extents(self) -> dict[str, int]:
        """Each loop's extent, which for an attached stage depends on where it is."""
        return {var.name: var.extent for var in self._schedule.nests[self.name].vars}

    @property
    def gemm_kinds(self) -> dict[str, str | None]:
        """Sorts a contraction's loops into "B", "M", "N" and "K"; None for a mixed fusion."""
        stage = self._schedule._stage(self.name)
        view = gemm.gemm_view(stage.definition)
        if view is None:
            raise ScheduleError(f"{self.name} is no contraction: it is not a sum of products")
        return gemm.loop_kinds(stage, view)

    def _try(self, primitive: Callable[..., T], *args: Any, hint: Callable[[], str] = str) -> T:
        schedule = self._schedule
        try:
            return primitive(schedule.graph, schedule._stage(self.name), *args)
        except Illegal as error:
            raise schedule._refusal(error, hint) from None

    def _done(self, graph: Any, primitive: str, *args: Any, **keywords: Any) -> None:
        self._schedule.graph = graph
        self._schedule._steps.append((primitive, self.name, args, tuple(keywords.items())))

    def split(
        self,
        loop: str,
        factor: int | None = None,
        nparts: int | None = None,
        factors: Sequence[int] | None = None,
    ) -> tuple[str, ...]:
        """Returns the new loops, outermost first. An extent that does not divide is guarded.

            for i in range(20)    →    for i_0 in range(4): for i_1 in range(6): if i < 20

        `factor` is the inner extent and `nparts` the outer; `factors` lists several inner ones.
        """
        if (factor is None) + (nparts is None) + (factors is None) != 2:
            raise ScheduleError("split takes exactly one of factor, nparts and factors")
        given: dict[str, Any]
        if factor is not None:
            given = {"factor": _count("factor", factor)}
            extents: tuple[int, ...] = (0, given["factor"])
        elif nparts is not None:
            given = {"nparts": _count("nparts", nparts)}
            extents = (given["nparts"], 0)
        elif isinstance(factors, list | tuple):
            given = {"factors": [_count("each of factors", each) for each in factors]}
            extents = (0, *given["factors"])
        else:
            raise ScheduleError(f"factors must be a list of extents, got {factors!r}")
        graph, names = self._try(loops.split, loop, extents)
        self._done(graph, "split", loop, **given)
        return names

    def fuse(self, *names: str) -> str:
        """Joins adjacent loops into one. With no loops, adds an outermost loop of extent 1.

        for i in range(4): for j in range(6)    →    for i.j in range(24)
        """
        graph, fused = self._try(loops.fuse, names)
        if len(names) != 1:
            self._done(graph, "fuse", *names)
        return fused

    def reorder(self, *names: str) -> None:
        """Puts the named loops in this order, in the places that they hold between them.

        for i: for j: for k    →    for k: for j: for i        # reorder("k", "i")
        """
        self._done(self._try(loops.reorder, names), "reorder", *names)

    def tile(self, x: str, y: str, fx: int, fy: int) -> tuple[str, str, str, str]:
        """Splits two loops and moves both inner parts inside.

        for x: for y    →    for x_0: for y_0: for x_1 in range(fx): for y_1 in range(fy)
        """
        trial = self._schedule.copy()
        stage = trial[self.name]
        (xo, xi), (yo, yi) = stage.split(x, factor=fx), stage.split(y, factor=fy)
        stage.reorder(xo, yo, xi, yi)
        self._schedule.graph, self._schedule._steps = trial.graph, trial._steps
        return xo, yo, xi, yi

    def parallel(self, loop: str) -> None:
        """Shares the iterations among threads. Inside another parallel loop, one thread has all."""
        self._done(self._try(loops.set_kind, loop, PARALLEL), "parallel", loop)

    def vectorize(self, loop: str) -> None:
        """Runs the iterations in vector lanes, as many at a time as the target has."""
        self._done(self._try(loops.set_kind, loop, VECTOR), "vectorize", loop)

    def unroll(self, loop: str, factor: int | None = None) -> None:
        """Repeats the body once for each iteration, or `factor` times within a shorter loop."""
        given = {} if factor is None else {"factor": _count("factor", factor)}
        graph = self._try(loops.set_kind, loop, UNROLL, given.get("factor"))
        self._done(graph, "unroll", loop, **given)

    def _attach(self, primitive: str, host: str | Tensor, loop: str, after: bool) -> None:
        graph, name = self._schedule.graph, self._schedule._stage(host).name

        def alternatives() -> str:
            places = placement.legal_places(graph, graph.stages[self.name], after)
            calls = [f"  {Step(primitive, self.name, (at.host, at.loop))}" for at in places]
            return "\n".join(["", "Legal places:", *calls] if calls else ["", "No place is legal."])

        place = Attachment(name, loop, after)
        self._done(self._try(placement.attach, place, hint=alternatives), primitive, name, loop)

    def compute_at(self, stage: str | Tensor, loop: str) -> None:
        """Computes, in each iteration of a consumer's loop, just what is needed there.

        for i: B[i] = ...          →    for i_0:
        for i_0: for i_1: C...            for i: B[i_0 * 8 + i] = ...      # a buffer of 8
                                          for i_1: C...
        """
        self._attach("compute_at", stage, loop, after=False)

    def reverse_compute_at(self, stage: str | Tensor, loop: str) -> None:
        """Computes, in each iteration of a producer's loop, what its finished part allows.

        for i_0: for i_1: B...     →    for i_0:
        for i: C[i] = B[i] + 1            for i_1: B...                    # a buffer of 8
                                          for i: C[i_0 * 8 + i] = ...
        """
        self._attach("reverse_compute_at", stage, loop, after=True)

    def compute_root(self) -> None:
        """Computes all of the stage at the top level, which is where every stage starts."""
        self._done(self._try(placement.attach, None), "compute_root")

    def compute_inline(self) -> None:
        """Puts the stage's expression wherever it is read, and removes the stage.

        B[i] = A[i] * 2;  C[i] = B[i] + 1    →    C[i] = A[i] * 2 + 1
        """
        self._done(self._try(placement.inline), "compute_inline")

    def reverse_compute_inline(self) -> None:
        """Moves the stage into its one producer, whose name and loops go on."""
        self._done(self._try(placement.reverse_inline), "reverse_compute_inline")

    def decompose_reduction(self, loop: str) -> None:
        """Initialises the results in a nest of their own, in front of `loop`.

        for i: for k: C[i] += ...    →    for i: C[i] = 0
                                          for i: for k: C[i] += ...
        """
        self._done(self._try(loops.decompose_reduction, loop), "decompose_reduction", loop)

    def transform_layout(self, index_map: Callable[..., Any]) -> list[str]:
        """Stores the buffer in another order, padded where needed, and returns the new loops.

        B[i, j] = ...    →    B[ax0, ax1, ax2] = ...    # lambda i, j: (j // 8, i, j % 8)
        """
        rank = len(self._schedule._stage(self.name).definition.axes)
        try:
            data = index_map if isinstance(index_map, IndexMap) else IndexMap.of(index_map, rank)
            if data.rank != rank:
                raise InputError(f"an index map must be a function that takes {rank} indices")
        except InputError as error:
            raise ScheduleError(f"cannot change the layout of {self.name}: {error}") from None
        self._done(self._try(layout.transform_layout, data), "transform_layout", data)
        return self.loops

    def set_scope(self, scope: str) -> None:
        """Says where the buffer lives. On a CPU, a small "local" one is on the stack."""
        graph, scope = self._schedule.graph, _scope(scope)
        if self.name in graph.outputs and scope != "global":
            raise ScheduleError(f"{self.name} is an output, so it is global; use cache_write")
        stage = self._schedule._stage(self.name)._replace(scope=scope)
        self._done(graph.with_stage(stage), "set_scope", scope)

    def __repr__(self) -> str:
        return f"<stage {self.name}: {', '.join(self.loops)}>"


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
