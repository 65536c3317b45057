"""`s["C"]`: checks the arguments of a stage's primitives, applies them and notes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.tensor import MAX_ELEMENTS, Tensor
from metaschedule.codegen.schedule import gemm, global_checks
from metaschedule.codegen.schedule import intrinsic as intrinsics
from metaschedule.codegen.schedule.index_map import IndexMap
from metaschedule.codegen.schedule.primitives import (
    binding,
    implicit_gemm,
    layout,
    loops,
    placement,
    pragmas,
    prefetching,
    tensorizing,
)
from metaschedule.codegen.schedule.stage import (
    INTRINSICS,
    PARALLEL,
    SCOPES,
    TAGS,
    THREADS,
    UNROLL,
    VECTOR,
    VTHREAD,
    Attachment,
    Graph,
    Pragma,
    Prefetch,
)
from metaschedule.codegen.schedule.state import Named, ScheduleState
from metaschedule.codegen.schedule.trace import Step
from metaschedule.common.errors import InputError, ScheduleError, one_of, whole_number

T = TypeVar("T")


def count_of(what: str, value: object, least: int = 1) -> int:
    count = whole_number(what, value, least, ScheduleError)
    if count > MAX_ELEMENTS:
        raise ScheduleError(f"{what} is {count}; the limit is 2^40")
    return count


def one_word(what: str, word: object, known: Iterable[str]) -> str:
    try:
        return one_of(what, word, known)
    except InputError as error:
        raise ScheduleError(str(error)) from None


class StageHandle(Named):
    """The primitives of one stage. Each docstring shows the loops before and after."""

    __slots__ = ("_schedule",)

    def __init__(self, schedule: ScheduleState, name: str) -> None:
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
    def gemm(self) -> gemm.GemmSchedule:
        """A contraction as C = A × B: its loops' kinds and roles, and its tiles."""
        view = gemm_view(self._schedule._stage(self.name).definition)
        if view is None:
            raise ScheduleError(f"{self.name} is no contraction: it is not a sum of products")
        return gemm.GemmSchedule(self._schedule.nests[self.name], view)

    @property
    def gemm_kinds(self) -> dict[str, str | None]:
        """Sorts a contraction's loops into "B", "M", "N" and "K"; None for a mixed fusion."""
        return self.gemm.kinds

    def _try(self, primitive: Callable[..., T], *args: Any, hint: Callable[[], str] = str) -> T:
        return self._schedule._try(primitive, self._schedule._stage(self.name), *args, hint=hint)

    def _try_with_global_checks(self, primitive: Callable[..., Graph], *args: Any) -> Graph:
        """For a primitive that puts conditions on later ones."""
        graph = self._try(lambda *given: global_checks.checked(primitive(*given)), *args)
        self._schedule._has_global_checks = True
        return graph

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
            given = {"factor": count_of("factor", factor)}
            extents: tuple[int, ...] = (0, given["factor"])
        elif nparts is not None:
            given = {"nparts": count_of("nparts", nparts)}
            extents = (given["nparts"], 0)
        elif isinstance(factors, list | tuple):
            given = {"factors": [count_of("each of factors", each) for each in factors]}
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
        stage = StageHandle(trial, self.name)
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
        given = {} if factor is None else {"factor": count_of("factor", factor)}
        graph = self._try(loops.set_kind, loop, UNROLL, given.get("factor"))
        self._done(graph, "unroll", loop, **given)

    def _attach(self, primitive: str, host: str | Tensor, loop: str, after: bool) -> None:
        graph, name = self._schedule.graph, self._schedule._stage(host).name

        def alternatives() -> str:
            places = global_checks.legal_places(graph, graph.stages[self.name], after)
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
        graph, scope = self._schedule.graph, one_word("scope", scope, SCOPES)
        if self.name in graph.outputs and scope != "global":
            raise ScheduleError(f"{self.name} is an output, so it is global; use cache_write")
        graph = self._try(lambda graph, stage: graph.with_stage(stage._replace(scope=scope)))
        self._done(graph, "set_scope", scope)

    def storage_align(self, axis: str, factor: int, offset: int) -> None:
        """Pads the buffer, so that the stride of `axis` is `offset` more than a multiple of
        `factor`. That spreads a column over the banks of shared memory, or over a cache's sets.

            B[i * 32 + j]    →    B[i * 33 + j]        # storage_align("i", 32, 1)
        """
        factor = count_of("factor", factor)
        offset = whole_number("offset", offset, 0, ScheduleError)
        graph = self._try(layout.storage_align, axis, factor, offset)
        self._done(graph, "storage_align", axis, factor, offset)

    def set_axis_separators(self, separators: Sequence[int | str]) -> None:
        """Starts a new run of axes at each of these, given by name or by position. A run is
        flattened, and is a row of its own: it starts on a cache line, with a spare one after it.

            B[i * 20 + j]    →    B[i * 48 + j]        # set_axis_separators(["j"])
        """
        if not isinstance(separators, list | tuple):
            raise ScheduleError(f"separators must be a list of axes, got {separators!r}")
        given = [
            each if isinstance(each, str) else whole_number("a separator", each, 0, ScheduleError)
            for each in separators
        ]
        self._done(self._try(layout.set_axis_separators, given), "set_axis_separators", given)

    def prefetch(self, tensor: str | Tensor, loop: str, offset: int) -> None:
        """Asks the caches for what `loop`, with the stages attached under it, will use of `tensor`
        in `offset` iterations. The tensor may be the stage itself, which it will write.

            for i:                    →    for i:
              for j: ... A[i, j]             prefetch A[i + 2, :], a cache line at a time
                                             for j: ... A[i, j]
        """
        note = Prefetch(self._schedule._name(tensor), count_of("offset", offset))
        graph = self._try_with_global_checks(prefetching.prefetch, loop, note)
        self._done(graph, "prefetch", note.tensor, loop, note.offset)

    def rolling_buffer(self) -> None:
        """Keeps what an attached producer computed in earlier iterations, for as long as it is
        read, and computes only what is new.

            for y:                         →    for y:
              for r in range(3):                  for r in range(3):
                B[r] = f(y + r)                     if y == 0 or r == 2: B[(y + r) % 3] = f(y + r)
              C[y] = B[0] + B[1] + B[2]           C[y] = B[y % 3] + B[(y + 1) % 3] + B[(y + 2) % 3]
        """
        graph = self._try_with_global_checks(
            lambda graph, stage: graph.with_settings(stage, rolls=True)
        )
        self._done(graph, "rolling_buffer")

    def pragma(self, loop: str, key: str, value: int = 1) -> None:
        """Sets an option for `loop` and all that is inside it, attached stages included.

            for i in range(9): for k in range(4)    →    for i in range(9): for k in unroll(4)

        That is "auto_unroll_max_step" at 16: it unrolls from the inside out, up to that many
        statements. With "unroll_explicit" at 0, unrolling is left to LLVM's own pass.
        """
        key = one_word("pragma", key, pragmas.KEYS)
        value = int(value) if isinstance(value, bool) else value
        note = Pragma(key, whole_number(key, value, 0, ScheduleError))
        self._done(self._try(pragmas.pragma, loop, note), "pragma", loop, *note)

    def reindex(self, tensor: str | Tensor) -> list[str]:
        """Takes the axes of a tensor that it reads one to one, so that it can follow any tile of
        that tensor. Its own layout stays. Returns the new loops.

            for h: for w: D[h, w] = C[h * 7 + w]    →    for m: D[m // 7, m % 7] = C[m]
        """
        name = self._schedule._stage(tensor).name
        self._done(self._try(implicit_gemm.reindex, name), "reindex", name)
        return self.loops

    def bind(self, loop: str, tag: str) -> None:
        """Gives each iteration to a GPU's block, thread or virtual thread.

            for i in range(32)    →    i = threadIdx.x

        A reduction loop on `threadIdx` is a cross-thread reduction. Virtual threads take turns at
        each statement.
        """
        tag = one_word("tag", tag, (*TAGS, *[f"{VTHREAD}.{axis}" for axis in "xyz"]))
        tag = VTHREAD if tag.startswith(VTHREAD) else tag
        self._done(self._try(binding.bind, loop, tag), "bind", loop, tag)

    def env_threads(self, tag: str, extent: int) -> None:
        """Launches the stage's kernel with this many threads, whatever is bound to them.

        i = threadIdx.x    →    i = threadIdx.x;  if i < 20        # 20 iterations on 32 threads
        """
        tag, extent = one_word("tag", tag, THREADS), count_of("extent", extent)
        self._done(self._try(binding.env_threads, tag, extent), "env_threads", tag, extent)

    def set_store_predicate(self, tag: str, index: int = 0) -> None:
        """Says which of the threads that hold the same result stores it. It is the first, if not.

        if threadIdx.x == 0: C[i] = total    →    if threadIdx.x == 31: C[i] = total
        """
        tag, index = one_word("tag", tag, THREADS), count_of("index", index, least=0)
        graph = self._try(binding.set_store_predicate, tag, index)
        self._done(graph, "set_store_predicate", tag, index)

    def double_buffer(self, buffers: int = 2) -> None:
        """Computes an attached producer `buffers - 1` iterations before it is needed.

        for k: B = fetch(k); use(B)    →    B[0] = fetch(0)
                                            for k: B[(k + 1) % 2] = fetch(k + 1); use(B[k % 2])
        """
        buffers = whole_number("buffers", buffers, 2, ScheduleError)
        self._done(self._try(binding.double_buffer, buffers), "double_buffer", buffers)

    def tensorize(self, loop: str, intrinsic: str | intrinsics.Intrinsic) -> None:
        """Replaces the loops from `loop` inward by an intrinsic that computes the same.

            for i: for j: for k: C[i, j] += A[i, k] * B[k, j]    →    mma(C, A, B)

        On a CPU it is a `TensorIntrinsic`. On a GPU the loops have 16 iterations each, and go to
        the lanes of a warp: "mma" multiplies fragments on the tensor cores, "ldmatrix" copies a
        tile of shared memory to a fragment, and "per_lane" has each lane compute the elements that
        it holds of one.
        """
        if isinstance(intrinsic, intrinsics.Intrinsic | dict):
            given = intrinsics.as_intrinsic(intrinsic)
            graph = self._try_with_global_checks(tensorizing.tensorize, loop, given)
            self._done(graph, "tensorize", loop, given.to_data())
            return
        intrinsic = one_word("intrinsic", intrinsic, INTRINSICS)
        self._done(self._try(binding.tensorize, loop, intrinsic), "tensorize", loop, intrinsic)

    def __repr__(self) -> str:
        return f"<stage {self.name}: {', '.join(self.loops)}>"


class GroupHandle(StageHandle):
    """A group of stages. It has `compute_at` and `compute_root`, and refuses other primitives."""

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
        self._done(self._move(place), "compute_at", place.host, loop)

    def compute_root(self) -> None:
        """Moves all its members to the top level."""
        self._done(self._move(None), "compute_root")

    def __repr__(self) -> str:
        return f"<{self.name} of {', '.join(self._schedule._groups[self.name].outputs)}>"
