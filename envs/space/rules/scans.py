"""Schedules scans: what does not depend on its neighbours goes outside the steps, side by side."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.codegen.cuda.plan import WARP
from metaschedule.codegen.language.dtypes import BYTES, fields
from metaschedule.codegen.schedule import scans
from metaschedule.envs.space.analysis import ask_parallel, ceil_div, fill, points
from metaschedule.envs.space.cuda.analysis import gpu_of
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect, Tiling
from metaschedule.envs.space.places import can_inline, evaluations

MOST_REPEATS = 4  # of a cell's stage that is inlined


def _scans(draft: Draft) -> list[str]:
    stages = draft.schedule.graph.stages
    found = draft.consumers_first() if draft.schedule.workload.cells else []
    return [name for name in found if stages[name].definition.states and stages[name].is_untouched]


def _cell(draft: Draft, name: str) -> list[str]:
    """Consumers first."""
    graph = draft.schedule.graph
    return scans.cell(graph, graph.stages[name])[::-1]


def _prepare(draft: Draft, name: str) -> tuple[str, list[str], list[str]]:
    """Inlines the cell's elementwise stages. Returns the loop of time, then the others of several
    iterations: those that are independent, and those that are coupled."""
    for each in _cell(draft, name):
        repeats = evaluations(draft, each) / points(draft.definition(each).axes)
        if repeats <= MOST_REPEATS and can_inline(draft, each):
            draft.schedule[each].compute_inline()
    graph = draft.schedule.graph
    time, *axes = draft.definition(name).axes
    coupled = scans.coupled_axes(graph, graph.stages[name])
    draft.tilings[name] = Tiling(name, ())
    return time.name, [e.name for e in axes if e.hi and e.name not in coupled], coupled


@dataclass(frozen=True)
class TileScans:
    """On a CPU. Each block of the longest independent axis takes all its steps on one thread."""

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in _scans(draft):
            yield from self._schedule(draft, name)

    def _schedule(self, draft: Draft, name: str) -> Asking[None]:
        stage, cores = draft.schedule[name], draft.target.parallel_units
        time, free, _ = _prepare(draft, name)
        extents, lanes = stage.extents, draft.target.lanes(draft.definition(name).dtype)
        vector = next((e for e in reversed(stage.loops[1:]) if extents[e] > 1), None)
        if free:
            axis = max(free, key=lambda e: extents[e] / (lanes if e == vector else 1))
            extent, unit = extents[axis], lanes if axis == vector else 1
            counts = {1, *[cores << n for n in range(4)], ceil_div(extent, 4 * unit)}
            sizes = sorted({min(ceil_div(extent, n * unit) * unit, extent) for n in counts})
            size = yield Decision(
                f"{name}.block.{axis}", "tile", sizes,
                [fill(ceil_div(extent, n), cores) for n in sizes], name, extent,
                lambda n: Effect(vector_use=fill(n, unit), jobs=ceil_div(extent, n)),
            )  # fmt: skip
            block, inner = stage.split(axis, size)
            stage.reorder(block, *[loop for loop in stage.loops if loop != block])
            vector = inner if axis == vector else vector
            work = sum(draft.definition(e).iterations for e in (name, *_cell(draft, name))) / lanes
            if (yield from ask_parallel(name, cores, work, ceil_div(extent, size))):
                stage.parallel(block)
        if vector:
            stage.vectorize(vector)
        elif not _cell(draft, name):
            stage.unroll(time, 4)


@dataclass(frozen=True)
class BindScans:
    """On a GPU. Independent axes go to blocks, and coupled ones to the threads of each, which share
    the cell's stages. With no coupled axis, each thread has a recurrence of its own."""

    thread_extents: tuple[int, ...] = (32, 64, 128, 256, 512)

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in _scans(draft):
            yield from self._schedule(draft, name)

    def _schedule(self, draft: Draft, name: str) -> Asking[None]:
        s, stage = draft.schedule, draft.schedule[name]
        time, free, coupled = _prepare(draft, name)
        order = [*free, time, *coupled]
        stage.reorder(*[loop for loop in stage.loops if loop not in order], *order)
        outer = stage.fuse(*free)
        spread = stage.fuse(*coupled) if coupled else outer
        count = stage.extents[spread]
        choices = [n for n in self.thread_extents if n < 2 * count] or [min(count, WARP)]
        threads = yield Decision(
            f"{name}.threads", "tile", choices, [fill(count, n) for n in choices], name, count,
            lambda n: Effect(vector_use=fill(count, n)),
        )  # fmt: skip
        rest, thread = stage.split(spread, threads)
        stage.bind(outer if coupled else rest, "blockIdx.x")
        stage.bind(thread, "threadIdx.x")
        cell = _cell(draft, name) if coupled else []
        nbytes = sum(
            math.prod(s.nests[each].region.extents) * BYTES[field]
            for each in cell
            for field in fields(draft.definition(each).dtype)
        )
        for each in cell:
            if nbytes > gpu_of(draft, self).shared_bytes // 2:
                s[each].compute_at(name, thread)
            else:
                own = s[each].fuse(*[axis.name for axis in draft.definition(each).axes])
                s[each].bind(s[each].split(own, threads)[1], "threadIdx.x")
