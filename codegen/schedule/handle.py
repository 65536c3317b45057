"""`s["C"]`: checks the arguments of a stage's primitives, applies them and records them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.schedule import gemm, global_checks, relations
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
    Pragma,
    Prefetch,
)
from metaschedule.codegen.schedule.state import Handle, checked_choice, checked_count
from metaschedule.codegen.schedule.trace import Step
from metaschedule.common.errors import InputError, ScheduleError, whole_number

_TAGS = (*TAGS, *[f"{VTHREAD}.{axis}" for axis in "xyz"])


class StageHandle(Handle):
    """The scheduling primitives of one stage, as returned by `s["C"]`.

    A primitive changes the schedule in place, and adds a step to its trace. Loops, stages and
    tensors are given by name. Each docstring shows the loops before and after.

    Raises:
        ScheduleError: From any primitive, if an argument does not meet the conditions stated for
            it, or if the result would be illegal. The schedule is then unchanged.
    """

    __slots__ = ()

    @property
    def loops(self) -> list[str]:
        """The names of the loops, outermost first."""
        return [loop.name for loop in self._schedule._stage(self.name).loops]

    @property
    def extents(self) -> dict[str, int]:
        """Each loop's extent, by name. For an attached stage it depends on the attachment."""
        stage = self._schedule.graph.stages[self.name]
        if stage.attachment:
            return {var.name: var.extent for var in self._schedule.nests[self.name].vars}
        found = relations.root_extents(stage)
        return {loop.name: found[loop.name] for loop in stage.loops}

    @property
    def gemm(self) -> gemm.GemmSchedule:
        """The stage viewed as C = A × B. Raises `ScheduleError` unless it is a contraction."""
        view = gemm_view(self._schedule._stage(self.name).definition)
        if view is None:
            raise ScheduleError(f"{self.name} is no contraction: it is not a sum of products")
        return gemm.GemmSchedule(self._schedule.nests[self.name], view)

    @property
    def gemm_kinds(self) -> dict[str, str | None]:
        """Each loop's kind in `gemm`: "B", "M", "N" or "K", or None for a mixed fusion."""
        return self.gemm.kinds

    def split(
        self,
        loop: str,
        factor: int | None = None,
        nparts: int | None = None,
        factors: Sequence[int] | None = None,
    ) -> tuple[str, ...]:
        """Splits a loop into nested loops. An extent that does not divide evenly is guarded.

            for i in range(20)    →    for i_0 in range(4): for i_1 in range(6): if i < 20

        Args:
            loop: A serial loop.
            factor: The extent of the inner loop. Give exactly one of these three arguments.
            nparts: The extent of the outer loop.
            factors: The extents of several inner loops.

        Returns:
            The names of the new loops, outermost first.
        """
        if (factor is None) + (nparts is None) + (factors is None) != 2:
            raise ScheduleError("split takes exactly one of factor, nparts and factors")
        given: dict[str, Any]
        if factor is not None:
            given = {"factor": checked_count("factor", factor)}
            extents: tuple[int, ...] = (0, given["factor"])
        elif nparts is not None:
            given = {"nparts": checked_count("nparts", nparts)}
            extents = (given["nparts"], 0)
        elif isinstance(factors, list | tuple):
            given = {"factors": [checked_count("each of factors", each) for each in factors]}
            extents = (0, *given["factors"])
        else:
            raise ScheduleError(f"factors must be a list of extents, got {factors!r}")
        graph, names = self._try(loops.split, loop, extents)
        self._commit(graph, "split", loop, **given)
        return names

    def fuse(self, *names: str) -> str:
        """Joins loops into one, and returns the name of the fused loop.

            for i in range(4): for j in range(6)    →    for i.j in range(24)

        Args:
            *names: Adjacent serial loops, in order. With none, an outer loop of extent 1 is added.
        """
        graph, fused = self._try(loops.fuse, names)
        if len(names) != 1:
            self._commit(graph, "fuse", *names)
        return fused

    def reorder(self, *names: str) -> None:
        """Permutes some of the loops, and leaves the others where they are.

            for i: for j: for k    →    for k: for j: for i        # reorder("k", "i")

        Args:
            *names: Distinct loops, in their new order from the outside in.
        """
        self._commit(self._try(loops.reorder, names), "reorder", *names)

    def tile(self, x: str, y: str, fx: int, fy: int) -> tuple[str, str, str, str]:
        """Splits two loops, and moves both inner parts inside both outer parts.

            for x: for y    →    for x_0: for y_0: for x_1 in range(fx): for y_1 in range(fy)

        Args:
            x: The serial loop that will be outermost.
            y: Another serial loop.
            fx: The tile's extent along `x`.
            fy: The tile's extent along `y`.

        Returns:
            The names of the four new loops, outermost first.
        """
        trial = self._schedule.copy()
        stage = StageHandle(trial, self.name)
        (xo, xi), (yo, yi) = stage.split(x, factor=fx), stage.split(y, factor=fy)
        stage.reorder(xo, yo, xi, yi)
        self._schedule.graph, self._schedule._steps = trial.graph, trial._steps
        return xo, yo, xi, yi

    def parallel(self, loop: str) -> None:
        """Shares a loop's iterations among CPU threads. Nested in another, it runs serially.

            for i in range(64)    →    for i in parallel(64)

        Args:
            loop: A serial loop that is neither a reduction loop nor a scan's time.
        """
        self._commit(self._try(loops.set_kind, loop, PARALLEL), "parallel", loop)

    def vectorize(self, loop: str) -> None:
        """Runs a loop's iterations in vector lanes, as many at a time as the target has.

            for i in range(16): B[i] = A[i]    →    B[0:8] = A[0:8];  B[8:16] = A[8:16]

        Args:
            loop: A serial loop that is neither a reduction loop (see `rfactor`) nor a scan's time.
        """
        self._commit(self._try(loops.set_kind, loop, VECTOR), "vectorize", loop)

    def unroll(self, loop: str, factor: int | None = None) -> None:
        """Replaces a loop by copies of its body.

            for i in range(2): B[i] = A[i]    →    B[0] = A[0];  B[1] = A[1]

        Args:
            loop: A serial loop.
            factor: If given, the body is copied this many times inside a shorter loop.
        """
        given = {} if factor is None else {"factor": checked_count("factor", factor)}
        graph = self._try(loops.set_kind, loop, UNROLL, given.get("factor"))
        self._commit(graph, "unroll", loop, **given)

    def decompose_reduction(self, loop: str) -> None:
        """Initialises a reduction's results in a loop nest of their own.

            for i: for k: C[i] += ...    →    for i: C[i] = 0
                                              for i: for k: C[i] += ...

        Args:
            loop: The loop that the initialisation precedes. No reduction loop may enclose it.
        """
        self._commit(self._try(loops.decompose_reduction, loop), "decompose_reduction", loop)

    def prefetch(self, tensor: str | Tensor, loop: str, offset: int) -> None:
        """Makes a loop ask the CPU's caches for the data that a later iteration will use.

            for i:                    →    for i:
              for j: ... A[i, j]             prefetch A[i + 2, :], a cache line at a time
                                             for j: ... A[i, j]

        Args:
            tensor: A tensor that the loop reads, but not by a gather; or this stage's own result.
            loop: A loop that is not in or under a vectorized or tensorized loop.
            offset: How many iterations ahead to fetch.
        """
        note = Prefetch(self._schedule._name(tensor), checked_count("offset", offset))
        graph = self._try_with_global_checks(prefetching.prefetch, loop, note)
        self._commit(graph, "prefetch", note.tensor, loop, note.offset)

    def pragma(self, loop: str, key: str, value: int = 1) -> None:
        """Sets an option for a loop and everything inside it, including attached stages.

            for i in range(9): for k in range(4)    →    for i in range(9): for k in unroll(4)

        Args:
            loop: Any loop.
            key: `"auto_unroll_max_step"` unrolls from the inside out, up to `value` statements (16
                above). `"unroll_explicit"` with the value 0 leaves that unrolling to LLVM.
                On a CPU, `"stream_constants"` prefetches the next panel of each large constant,
                spread over the tiles that use this one. `"skip_padding"` leaves out the products of
                a padded border's zeros, if the workload has `finite_constants`.
            value: The option's value: at most 4,096 for the first key, and 0 or 1 for the others.
        """
        key = checked_choice("pragma", key, pragmas.KEYS)
        value = int(value) if isinstance(value, bool) else value
        note = Pragma(key, whole_number(key, value, 0, ScheduleError))
        self._commit(self._try(pragmas.pragma, loop, note), "pragma", loop, *note)

    def bind(self, loop: str, tag: str) -> None:
        """Gives each iteration of a loop to a GPU's block, thread or virtual thread.

            for i in range(32)    →    i = threadIdx.x

        Args:
            loop: A serial loop. A reduction loop may only be bound to a `threadIdx`, which makes a
                cross-thread reduction.
            tag: `"blockIdx.x"` or `"threadIdx.x"`, or their y or z, each once in a stage; or
                `"vthread"`. Virtual threads are interleaved in one thread, statement by statement.
        """
        tag = checked_choice("tag", tag, _TAGS)
        tag = VTHREAD if tag.startswith(VTHREAD) else tag
        self._commit(self._try(binding.bind, loop, tag), "bind", loop, tag)

    def env_threads(self, tag: str, extent: int) -> None:
        """Sets how many GPU threads the stage's kernel launches, whatever is bound to them.

            i = threadIdx.x    →    i = threadIdx.x;  if i < 20        # 20 iterations on 32 threads

        Args:
            tag: `"threadIdx.x"`, `"threadIdx.y"` or `"threadIdx.z"`.
            extent: The number of threads along that dimension.
        """
        tag, extent = checked_choice("tag", tag, THREADS), checked_count("extent", extent)
        self._commit(self._try(binding.env_threads, tag, extent), "env_threads", tag, extent)

    def set_store_predicate(self, tag: str, index: int = 0) -> None:
        """Chooses which of the GPU threads that hold the same result stores it.

            if threadIdx.x == 0: C[i] = total    →    if threadIdx.x == 31: C[i] = total

        Args:
            tag: A `threadIdx` dimension that none of the stage's data-parallel loops is bound to.
            index: The index of the thread that stores.
        """
        tag, index = checked_choice("tag", tag, THREADS), checked_count("index", index, least=0)
        graph = self._try(binding.set_store_predicate, tag, index)
        self._commit(graph, "set_store_predicate", tag, index)

    def tensorize(self, loop: str, intrinsic: str | intrinsics.Intrinsic) -> None:
        """Replaces the innermost loops by an intrinsic that computes the same thing.

            for i: for j: for k: C[i, j] += A[i, k] * B[k, j]    →    mma(C, A, B)

        Args:
            loop: The outermost loop to replace. It and the loops inside it must be serial.
            intrinsic: On a CPU, a `TensorIntrinsic` that matches the loops. On a GPU, where the
                loops have 16 iterations each and go to the lanes of a warp, one of three names.
                `"mma"` multiplies fragments on the tensor cores, `"ldmatrix"` copies a tile of
                shared memory to a fragment, and `"per_lane"` has each lane compute the elements of
                a fragment that it holds.
        """
        if isinstance(intrinsic, intrinsics.Intrinsic | dict):
            given = intrinsics.as_intrinsic(intrinsic)
            graph = self._try_with_global_checks(tensorizing.tensorize, loop, given)
            self._commit(graph, "tensorize", loop, given.to_data())
            return
        intrinsic = checked_choice("intrinsic", intrinsic, INTRINSICS)
        self._commit(self._try(binding.tensorize, loop, intrinsic), "tensorize", loop, intrinsic)

    def _attach(self, primitive: str, host: str | Tensor, loop: str, after: bool) -> None:
        graph, name = self._schedule.graph, self._schedule._stage(host).name

        def alternatives() -> str:
            places = global_checks.legal_places(graph, graph.stages[self.name], after)
            calls = [f"  {Step(primitive, self.name, (at.host, at.loop))}" for at in places]
            return "\n".join(["", "Legal places:", *calls] if calls else ["", "No place is legal."])

        place = Attachment(name, loop, after)
        self._commit(self._try(placement.attach, place, hint=alternatives), primitive, name, loop)

    def compute_at(self, stage: str | Tensor, loop: str) -> None:
        """Computes this producer inside a consumer's loop, only as far as each iteration needs.

            for i: B[i] = ...          →    for i_0:
            for i_0: for i_1: C...            for i: B[i_0 * 8 + i] = ...      # a buffer of 8
                                              for i_1: C...

        Args:
            stage: The stage to attach to. This stage must not be an output.
            loop: A loop of `stage` that encloses all of this stage's consumers.
        """
        self._attach("compute_at", stage, loop, after=False)

    def reverse_compute_at(self, stage: str | Tensor, loop: str) -> None:
        """Computes this consumer inside a producer's loop, on each tile as it is finished.

            for i_0: for i_1: B...     →    for i_0:
            for i: C[i] = B[i] + 1            for i_1: B...                    # a buffer of 8
                                              for i: C[i_0 * 8 + i] = ...

        Args:
            stage: A producer that is not itself placed by `compute_at`.
            loop: One of its loops, outside its reduction loops. Each point of this stage must read
                only one tile of `stage`.
        """
        self._attach("reverse_compute_at", stage, loop, after=True)

    def compute_root(self) -> None:
        """Moves the stage back to the top level, where every stage starts.

            for i_0:                   →    for i: B...
              for i: B...                   for i_0: for i_1: C...
              for i_1: C...

        Raises:
            ScheduleError: If that leaves it outside a loop where one of its producers is computed.
        """
        self._commit(self._try(placement.attach, None), "compute_root")

    def compute_inline(self) -> None:
        """Substitutes the stage's expression wherever it is read, and removes the stage.

            B[i] = A[i] * 2;  C[i] = B[i] + 1    →    C[i] = A[i] * 2 + 1

        Raises:
            ScheduleError: If the stage is an output, a reduction or a scan, or has attached stages.
        """
        self._commit(self._try(placement.inline), "compute_inline")

    def reverse_compute_inline(self) -> None:
        """Merges the stage into its producer, which keeps its name and its loops.

            B[i] = A[i] * 2;  C[i] = B[i] + 1    →    B[i] = A[i] * 2 + 1      # stored as C

        Raises:
            ScheduleError: Unless the stage is the only reader of its only producer, reads it one to
                one, and neither is a reduction.
        """
        self._commit(self._try(placement.reverse_inline), "reverse_compute_inline")

    def transform_layout(self, index_map: Callable[..., Any]) -> list[str]:
        """Stores the buffer in another order, padded where needed. Returns the new loops' names.

            B[i, j] = ...    →    B[ax0, ax1, ax2] = ...    # lambda i, j: (j // 8, i, j % 8)

        The stage must not be an output, and its loops must not have been scheduled yet.

        Args:
            index_map: A one-to-one function from old indices to new ones, using `+ - * // %`.
        """
        rank = len(self._schedule._stage(self.name).definition.axes)
        try:
            data = index_map if isinstance(index_map, IndexMap) else IndexMap.of(index_map, rank)
            if data.rank != rank:
                raise InputError(f"an index map must be a function that takes {rank} indices")
        except InputError as error:
            raise ScheduleError(f"cannot change the layout of {self.name}: {error}") from None
        self._commit(self._try(layout.transform_layout, data), "transform_layout", data)
        return self.loops

    def set_scope(self, scope: str) -> None:
        """Chooses the memory that holds the stage's buffer. The loops do not change.

        Args:
            scope: `"global"`, `"shared"`, `"local"` or `"fragment"`. An output must stay global. On
                a CPU, a small local buffer is on the stack.
        """
        graph, scope = self._schedule.graph, checked_choice("scope", scope, SCOPES)
        if self.name in graph.outputs and scope != "global":
            raise ScheduleError(f"{self.name} is an output, so it is global; use cache_write")
        graph = self._try(lambda graph, stage: graph.with_stage(stage._replace(scope=scope)))
        self._commit(graph, "set_scope", scope)

    def storage_align(self, axis: str, factor: int, offset: int) -> None:
        """Pads the buffer, to spread a column over a cache's sets or shared memory's banks.

            B[i * 32 + j]    →    B[i * 33 + j]        # storage_align("i", 32, 1)

        Args:
            axis: The axis whose stride is padded. The stage must not be an output.
            factor: The stride becomes a multiple of this, plus `offset`.
            offset: A number of elements, less than `factor`.
        """
        factor = checked_count("factor", factor)
        offset = whole_number("offset", offset, 0, ScheduleError)
        graph = self._try(layout.storage_align, axis, factor, offset)
        self._commit(graph, "storage_align", axis, factor, offset)

    def set_axis_separators(self, separators: Sequence[int | str]) -> None:
        """Stores runs of axes as separate rows, each aligned to a cache line and padded by one.

            B[i * 20 + j]    →    B[i * 48 + j]        # set_axis_separators(["j"])

        Args:
            separators: The axes that start a new run, by name or position, in order. The first axis
                is not allowed, and the stage must not be an output.
        """
        if not isinstance(separators, list | tuple):
            raise ScheduleError(f"separators must be a list of axes, got {separators!r}")
        given = [
            each if isinstance(each, str) else whole_number("a separator", each, 0, ScheduleError)
            for each in separators
        ]
        self._commit(self._try(layout.set_axis_separators, given), "set_axis_separators", given)

    def rolling_buffer(self) -> None:
        """Keeps an attached producer's values for later iterations, and computes only new ones.

            for y:                         →    for y:
              for r in range(3):                  for r in range(3):
                B[r] = f(y + r)                     if y == 0 or r == 2: B[(y + r) % 3] = f(y + r)
              C[y] = B[0] + B[1] + B[2]           C[y] = B[y % 3] + B[(y + 1) % 3] + B[(y + 2) % 3]

        Raises:
            ScheduleError: Unless a serial loop around it slides its region by less than its size.
        """
        graph = self._try_with_global_checks(
            lambda graph, stage: graph.with_settings(stage, rolls=True)
        )
        self._commit(graph, "rolling_buffer")

    def reindex(self, tensor: str | Tensor) -> list[str]:
        """Iterates over another tensor's axes, so that the stage can follow any tile of it.

            for h: for w: D[h, w] = C[h * 7 + w]    →    for m: D[m // 7, m % 7] = C[m]

        Args:
            tensor: A stage that this one reads one to one. This stage keeps its layout, and must be
                neither a reduction nor scheduled yet.

        Returns:
            The names of the new loops.
        """
        name = self._schedule._stage(tensor).name
        self._commit(self._try(implicit_gemm.reindex, name), "reindex", name)
        return self.loops

    def double_buffer(self, buffers: int = 2) -> None:
        """On a GPU, computes a producer that was placed by `compute_at` some iterations early.

            for k: B = fetch(k); use(B)    →    B[0] = fetch(0)
                                                for k: B[(k + 1) % 2] = fetch(k + 1); use(B[k % 2])

        Args:
            buffers: The number of buffers, from 2 to 8. It runs `buffers - 1` iterations early.
        """
        buffers = whole_number("buffers", buffers, 2, ScheduleError)
        self._commit(self._try(binding.double_buffer, buffers), "double_buffer", buffers)

    def __repr__(self) -> str:
        return f"<stage {self.name}: {', '.join(self.loops)}>"
