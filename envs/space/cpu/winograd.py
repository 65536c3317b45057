"""Offers Winograd's algorithm for 3 × 3 convolutions, with the transforms around the products.

    the filters' transform                ahead of time, if they are constant
    parallel blocks of channels and of tiles
      the transform of the block's tiles  or else for all blocks, before this loop
      for each place in a tile
        a matrix product, in register tiles
      the transform back, and the elementwise work that follows

Everything is vectorized over channels. An image or a result in another layout is transposed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from metaschedule.codegen.affine import Var
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.expr import Expr, walk
from metaschedule.codegen.language.normal import vars_in
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.codegen.schedule.handle import StageHandle
from metaschedule.codegen.schedule.minimal_filtering import TAPS
from metaschedule.codegen.schedule.primitives.winograd import Convolution, convolution, count
from metaschedule.codegen.schedule.stage import LOCAL
from metaschedule.codegen.schedule.state import adopt
from metaschedule.common.native.numbers import ceil_div, fill
from metaschedule.envs.space.analysis import ALGORITHM, ahead, ask_parallel, can_inline, follower
from metaschedule.envs.space.cpu import winograd_plans
from metaschedule.envs.space.cpu.compiled.tile_sizes import SHARPNESS
from metaschedule.envs.space.cpu.winograd_plans import (
    BLOCK,
    DIRECT,
    INLINE,
    TILES,
    Plan,
    Sizes,
)
from metaschedule.envs.space.draft import Asking, Choice, Decision, Draft, Effect, Tiling

_KINDS = (ALGORITHM, ALGORITHM, "vector", "registers", "tile", "tile", "location")  # of a `Plan`
_COPYING = frozenset(["load", "index", "test", "and", "select", "const", "cast"])
PREFETCHED_BYTES = 4096  # of stored filters, ahead of the products
INLINE_DEPTH = 32  # input channels whose weights stay in the nearest cache for all of a tile's rows


def _loads(factor: Expr) -> list[Expr]:
    return [node for node in walk(factor) if node.op == "load"]


def _strided_dimension(draft: Draft, load: Expr, channel: Var) -> int | None:
    """The one dimension that a load reads by `channel`, unless its neighbours are adjacent."""
    shape = draft.schedule.graph.tensor_type(load.value)[0]
    dims = [dim for dim, index in enumerate(load.args) if channel in vars_in(index)]
    return dims[0] if len(dims) == 1 and max(shape[dims[0] + 1 :], default=1) > 1 else None


def _store_last(stage: StageHandle, dim: int) -> None:
    stage.transform_layout(lambda *at: (*at[:dim], *at[dim + 1 :], at[dim]))


def _candidates(draft: Draft) -> Iterator[tuple[str, Convolution]]:
    """The convolutions that no rule has scheduled, and whose channels make a matrix product."""
    for name in draft.consumers_first() if draft.target.backend == "cpu" else ():
        graph = draft.schedule.graph
        stage = graph.stages.get(name)
        if stage and (found := convolution(graph, stage)) and found.inputs and found.outputs:
            is_free = stage.is_untouched and not (stage.attachment or graph.guests(name))
            if is_free and name not in draft.tilings and name not in ahead(draft):
                yield name, found


def _sizes(draft: Draft, found: Convolution) -> Sizes:
    return Sizes(
        tuple([found.tiles(size) for size in TILES.values()]),
        count([*found.batch, *[side.axis for side in found.sides]]),
        count(found.groups), count(found.inputs), count(found.outputs), found.image.dtype,
        ahead(draft).issuperset(load.value for load in _loads(found.filter)),
        draft.schedule.workload.working_set,
    )  # fmt: skip


def _effect(draft: Draft, sizes: Sizes, plan: Plan) -> Effect:
    if plan.algorithm == DIRECT:
        return Effect()
    lanes, span = draft.target.lanes(sizes.dtype), TILES[plan.algorithm] + TAPS - 1
    parts = ceil_div(sizes.outputs, plan.channels)
    tiles = sizes.tiles[list(TILES).index(plan.algorithm)]
    return Effect(
        footprint=span**2 * plan.tiles * (sizes.inputs + plan.channels) * BYTES[sizes.dtype],
        vector_use=fill(sizes.outputs, lanes),
        accumulators=plan.rows * (span if plan.filters == INLINE else ceil_div(plan.width, lanes)),
        recompute=parts if plan.image == BLOCK else 1,
        jobs=sizes.groups * parts * ceil_div(tiles, plan.tiles),
    )


def _ask_plan(draft: Draft, name: str, sizes: Sizes) -> Asking[Plan]:
    """Each choice weighs by the best plan that it leaves within reach."""
    cycles, chosen = winograd_plans.plans(sizes, draft.target), list[Choice]()
    for field, kind in zip(Plan._fields, _KINDS, strict=True):
        best = winograd_plans.best_plans(sizes, draft.target, tuple(chosen))
        least = min(map(cycles.__getitem__, best.values()))
        power = 2 if kind == ALGORITHM else 2 * SHARPNESS
        weights = [(least / cycles[plan]) ** power for plan in best.values()]
        effects = {choice: _effect(draft, sizes, plan) for choice, plan in best.items()}
        label = name if field == ALGORITHM else f"{name}.winograd"
        answer = yield Decision(
            f"{label}.{field}", kind, list(best), weights, name, effect=effects.__getitem__,
            omitted=DIRECT if field == ALGORITHM else None,
        )  # fmt: skip
        if answer == DIRECT:
            break
        chosen.append(answer)
    return best[answer]


def _prepare_image(draft: Draft, name: str, found: Convolution) -> None:
    """Inlines the image's padding, and gives it a copy with channels last if it needs one."""
    s = draft.schedule
    for source in dict.fromkeys(load.value for load in _loads(found.image)):
        stage = s.graph.stages.get(source)
        only_copies = stage and stage.definition.ops <= _COPYING and stage.is_untouched
        if only_copies and len(s.graph.consumers(source)) == 1 and can_inline(draft, source):
            trial = s.copy()
            trial[source].compute_inline()
            if inlined := convolution(trial.graph, trial.graph.stages[name]):
                adopt(s, trial)
                found = inlined
    strided = {e.value: _strided_dimension(draft, e, found.inputs[-1]) for e in _loads(found.image)}
    for source, dim in strided.items():
        if dim is not None:
            draft.packs.add(copy := s.cache_read(source, "global", [name]))
            _store_last(s[copy], dim)


def _prepare_result(draft: Draft, name: str, found: Convolution) -> tuple[str, str]:
    """Returns the stage to transform, and the one that will write the tiles, with channels last.

    That is an elementwise consumer if it can be, or else the stage itself, or else its cache.
    """
    s, definition, consumer = draft.schedule, draft.definition(name), follower(draft, name)
    dim = definition.axes.index(found.values[found.outputs[-1]].vars[0])
    after = draft.definition(consumer) if consumer else None
    if consumer and after and not (after.reducer or after.states or after.where or after.scatter):
        index = next(read.indices[dim] for read in after.reads if read.tensor == name)
        is_last = index and index.as_var() is [axis for axis in after.axes if axis.hi][-1]
        if is_last and name not in s.graph.outputs and s.graph.stages[consumer].is_untouched:
            return name, consumer
    if max(definition.shape[dim + 1 :], default=1) == 1:
        return name, name
    cache = s.cache_write(name, "global")
    _store_last(s[cache], dim)
    if consumer and can_inline(draft, name):
        s[name].compute_inline()
    return cache, cache


class _Scheduler:
    """Applies one plan to one convolution."""

    def __init__(self, draft: Draft, name: str, found: Convolution, plan: Plan) -> None:
        self.draft, self.s, self.plan, self.label = draft, draft.schedule, plan, name
        self.sizes = sizes = _sizes(draft, found)
        self.lanes = draft.target.lanes(sizes.dtype)
        self.gathers_filters = not sizes.is_constant and any(
            _strided_dimension(draft, load, found.outputs[-1]) is not None
            for load in _loads(found.filter)
        )
        source, self.head = _prepare_result(draft, name, found)
        found = convolution(self.s.graph, self.s.graph.stages[source]) or found
        _prepare_image(draft, source, found)
        is_ahead = sizes.is_constant and plan.filters != INLINE
        self.stages = self.s.winograd(source, TILES[plan.algorithm], float64_filters=is_ahead)
        if source != self.head:
            self.s[source].compute_inline()
        self.s[self.head].reindex(self.stages.results_yx)
        self.s[self.stages.results_yx].compute_inline()
        self.s[self.stages.tiles].compute_inline()

    def _done(self, stage: StageHandle, *outer: str) -> None:
        self.draft.tilings[stage.name] = Tiling(stage.name, outer)

    def _transform(
        self, stage: StageHandle, first: str, outer: str, y: str, x: str, lanes: str
    ) -> None:
        """Unrolls a tile of a transform along x. The `first` one, along y, stays on the stack."""
        stage.unroll(y)
        stage.unroll(x)
        stage.vectorize(lanes)
        half = self.s[first]
        half.compute_at(stage.name, outer)
        half.set_scope(LOCAL)
        half.reorder("x", "y")
        half.unroll("x")
        half.unroll("y")
        half.vectorize(half.loops[-1])
        self._done(half)

    def _stagger(self, stage: StageHandle) -> None:
        """Puts a tile's places an odd number of cache lines apart, and so in different sets."""
        line = LINE // BYTES[self.sizes.dtype]
        stage.storage_align("x", 2 * line, line)

    def results(self, is_parallel: bool) -> str:
        """Returns the loop over the jobs."""
        head, plan = self.s[self.head], self.plan
        blocks, tiles = head.split("t", plan.tiles)
        parts, channels = head.split("o", plan.channels)
        vectors, lanes = head.split(channels, min(self.lanes, plan.channels))
        head.reorder("g", parts, blocks, tiles, vectors, "y", "x", lanes)
        jobs = head.fuse("g", parts, blocks)
        if is_parallel:
            head.parallel(jobs)
        self._transform(head, self.stages.results_y, vectors, "y", "x", lanes)
        self._done(head, jobs)
        return jobs

    def filters(self, is_parallel: bool) -> None:
        s, stages, width = self.s, self.stages, self.plan.width
        if self.plan.filters == INLINE or self.gathers_filters:
            self.draft.packs.add(stages.filters)
            s[stages.filters].transform_layout(
                lambda y, x, g, c, o: (g, o // width, (c * TAPS + y) * TAPS + x, o % width)
            )
        else:
            s[stages.filters].compute_inline()
        if self.plan.filters == INLINE:
            s[stages.filters_yx].compute_inline()
            s[stages.filters_y].compute_inline()
            return
        stage = s[stages.filters_yx]
        stage.transform_layout(lambda y, x, g, c, o: (y, x, g, o // width, c, o % width))
        y, x, g, panels, c, o = stage.loops
        lanes = self.draft.target.lanes(self.draft.definition(stages.filters_y).dtype)
        vectors, o = stage.split(o, min(lanes, width))
        stage.reorder(g, panels, c, vectors, y, x, o)
        jobs = stage.fuse(g, panels, c)
        if is_parallel:
            stage.parallel(jobs)
        self._transform(stage, stages.filters_y, vectors, y, x, o)
        self._done(stage, jobs)

    def products(self, jobs: str, steps: int) -> tuple[str, str, int]:
        """Returns the arguments of the prefetch of its filters."""
        stage, plan, depth = self.s[self.stages.products], self.plan, self.sizes.inputs
        stage.compute_at(self.head, jobs)
        tiles, rows = stage.split("t", plan.rows)
        panels, width = stage.split("o", plan.width)
        if plan.filters == INLINE:
            passes, summed = stage.split("c", min(INLINE_DEPTH, depth))
            stage.reorder("g", panels, passes, tiles, "y", summed, "x", rows, width)
            unrolled, prefetch = ["y", "x", rows], (self.stages.filters, summed, INLINE_DEPTH)
        else:
            summed, inner = stage.split("c", steps)
            stage.reorder("g", "y", "x", panels, tiles, summed, inner, rows, width)
            offset = ceil_div(PREFETCHED_BYTES, steps * plan.width * BYTES[self.sizes.dtype])
            unrolled, prefetch = [inner, rows], (self.stages.filters_yx, summed, offset)
        for loop in unrolled:
            stage.unroll(loop)
        stage.vectorize(width)
        self._stagger(stage)
        self._done(stage)
        return prefetch

    def image(self, jobs: str, is_parallel: bool) -> None:
        stage = self.s[self.stages.tiles_yx]
        vectors, lanes = stage.split("c", min(self.lanes, self.sizes.inputs))
        stage.reorder("g", "t", vectors, "y", "x", lanes)
        if self.plan.image == BLOCK:
            stage.compute_at(self.head, jobs)
        elif is_parallel:
            stage.parallel(vectors := stage.fuse("g", "t", vectors))
        self._transform(stage, self.stages.tiles_y, vectors, "y", "x", lanes)
        self._stagger(stage)
        self._done(stage)

    def apply(self) -> Asking[None]:
        draft, sizes, plan, label = self.draft, self.sizes, self.plan, f"{self.label}.winograd"
        cores, jobs = draft.target.parallel_units, int(_effect(draft, sizes, plan).jobs)
        cycles = cores * winograd_plans.plans(sizes, draft.target)[plan]
        is_parallel = yield from ask_parallel(self.label, cores, cycles, jobs)
        steps = [n for n in (2, 4) if plan.filters != INLINE and not sizes.inputs % n] or [1]
        unrolled = yield Decision(f"{label}.unroll", "unroll", steps, None, self.label)
        loop = self.results(is_parallel)
        self.filters(is_parallel)
        prefetch = self.products(loop, unrolled)
        self.image(loop, is_parallel)
        self.s[self.stages.products].prefetch(*prefetch)


@dataclass(frozen=True)
class Winograd:
    """Asks whether a 3 × 3 convolution of stride 1 is direct, F(2×2, 3×3) or F(4×4, 3×3).

    It schedules the last two itself, and leaves a direct one to later rules. They round
    differently, so a list of rules that has this one is relaxed. It is for CPUs.
    """

    is_relaxed: ClassVar[bool] = True

    def may_apply(self, draft: Draft) -> bool:
        """Whether it would ask anything."""
        return any(_candidates(draft))

    def __call__(self, draft: Draft) -> Asking[None]:
        for name, found in _candidates(draft):
            plan = yield from _ask_plan(draft, name, _sizes(draft, found))
            if plan.algorithm != DIRECT:
                yield from _Scheduler(draft, name, found, plan).apply()
