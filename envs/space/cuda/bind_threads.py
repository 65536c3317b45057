"""Gives each thread of a GPU a few results of every stage that no other rule has taken."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from metaschedule.codegen.cuda.plan import VECTOR_BYTES, WARP
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.common.native.numbers import ceil_div
from metaschedule.envs.space.analysis import gpu_of, has_data_reuse, points
from metaschedule.envs.space.cuda.analysis import POWERS, attach_reductions, is_free
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect
from metaschedule.workloads.compiling import Schedule

MAX_RESULTS = 16  # of a thread
MAX_NODES = 4096  # of the expression, in all its unrolled copies


def _effect(size: int, count: int, factor: int) -> Effect:
    return Effect(accumulators=factor * size, jobs=count / factor / WARP)


def _unroll(s: Schedule, name: str, tile: list[str], limit: int) -> None:
    """The tile goes inside any reduction loops, and those are unrolled from the inside out."""
    stage, definition = s[name], s.graph.stages[name].definition
    summed = [axis.name for axis in definition.reduce_axes]
    if summed and tile:
        stage.reorder(*summed, *tile)
    extents, steps = stage.extents, 1
    for loop in reversed(tile):
        (stage.vectorize if loop == tile[-1] else stage.unroll)(loop)
        steps *= extents[loop]
    for loop in reversed(summed):
        room = min(limit, MAX_NODES // len(definition.nodes)) // steps
        if extents[loop] > room:
            if factors := [n for n in (2, 4, 8) if n <= room]:
                stage.unroll(loop, factors[-1])
            break
        stage.unroll(loop)
        steps *= extents[loop]


@dataclass(frozen=True)
class BindThreads:
    """Binds to a GPU's threads every stage that no earlier rule has scheduled.

    A thread computes a vector along the last axis, for a few rows of the axis before it. A
    reduction that only this stage reads is computed by the same thread, in registers.

    Args:
        thread_extents: The choices for the number of threads in a block.
        unroll_max_steps: The choices for how many statements a reduction may be unrolled to.
    """

    thread_extents: tuple[int, ...] = (32, 64, 128, 256, 512)
    unroll_max_steps: tuple[int, ...] = (0, 16, 64, 160)

    def __call__(self, draft: Draft) -> Asking[None]:
        capacity = 512 * gpu_of(draft, self).multiprocessors
        for name in draft.consumers_first():
            if is_free(draft.schedule.graph, name):
                yield from self._schedule(draft, name, capacity)

    def _schedule(self, draft: Draft, name: str, capacity: int) -> Asking[None]:
        s, definition = draft.schedule, draft.definition(name)
        near = [draft.definition(e) for e in (name, *definition.sources) if is_free(s.graph, e)]
        count, reuse = points(definition.axes), any(map(has_data_reuse, near))
        most = min(MAX_RESULTS, max(MAX_NODES // max(len(each.nodes) for each in near), 1))
        stage, tile, size = s[name], list[str](), 1
        for axis in [each for each in definition.axes if each.hi][:-3:-1]:
            vectors = [n for n in POWERS if n * BYTES[definition.dtype] <= VECTOR_BYTES]
            sizes = range(1, 9 if reuse else 3) if tile else vectors
            sizes = [n for n in sizes if not axis.extent % n and n * size <= most]
            weights = [min(count / (n * capacity), 1) * n ** (0.5 if tile else 0.9) for n in sizes]
            factor = yield Decision(
                f"{name}.{'rows' if tile else 'vector'}", "registers" if tile else "vector", sizes,
                [weight**2 for weight in weights], name, axis.extent,
                partial(_effect, size, count),
            )  # fmt: skip
            tile.insert(0, stage.split(axis.name, factor)[1])
            count, size = count // factor, size * factor
        choices = [n for n in self.thread_extents if n < 2 * count] or [count]
        threads = yield Decision(
            f"{name}.threads", "tile", choices, [min(n, 128) for n in choices], name, count,
            lambda n: Effect(jobs=ceil_div(count, n)),
        )  # fmt: skip
        summed = [axis.name for axis in definition.reduce_axes]
        outer = [loop for loop in stage.loops if loop not in tile + summed]
        if tile:
            stage.reorder(*outer, *tile)
        fused = stage.fuse(*outer)
        members = attach_reductions(s, name, fused, count, size)
        block, thread = stage.split(fused, threads)
        stage.bind(block, "blockIdx.x")
        stage.bind(thread, "threadIdx.x")
        limits = self.unroll_max_steps if summed or members else (0,)
        limit = yield Decision(
            f"{name}.unroll.steps", "unroll", limits, [n + 8 for n in limits], name
        )
        _unroll(s, name, tile, limit)
        for each in members:
            _unroll(s, each, [axis.name for axis in draft.definition(each).axes], limit)
