"""The rule that divides a long reduction among a GPU's blocks."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.common.native.numbers import ceil_div
from metaschedule.envs.space.analysis import gpu_of, points
from metaschedule.envs.space.cuda.analysis import POWERS, by_merit, is_free
from metaschedule.envs.space.cuda.cross_thread_reduction import LAUNCH_STEPS, reads_along_rows
from metaschedule.envs.space.draft import Asking, Draft, Effect


@dataclass(frozen=True)
class SpreadReduction:
    """Divides a long reduction among blocks, if its results alone cannot fill a GPU.

    It uses `rfactor`, on a split that need not divide. A second launch adds up the parts.
    """

    def __call__(self, draft: Draft) -> Asking[None]:
        s, capacity = draft.schedule, 1024 * gpu_of(draft, self).multiprocessors
        for name in draft.consumers_first():
            definition = draft.definition(name)
            results, depth = points(definition.axes), points(definition.reduce_axes)
            if depth < 256 or name in draft.combiners or not is_free(s.graph, name):
                continue
            lanes = 2048 if reads_along_rows(draft, name) else 32  # a block reads these at once
            costs = {
                parts: (depth / (parts * lanes) + 2)
                * max(results * parts * min(lanes, 512) / capacity, 1)
                + LAUNCH_STEPS * (parts > 1)
                for parts in POWERS
                if parts == 1 or (depth >= 64 * parts and results * parts <= capacity)
            }
            effect = {n: Effect(jobs=n * results) for n in costs}.__getitem__
            parts = yield by_merit(f"{name}.blocks", "rfactor", costs, name, depth, effect, worst=2)
            if parts > 1:
                stage = s[name]
                fused = stage.fuse(*[axis.name for axis in definition.reduce_axes])
                s.rfactor(name, stage.split(fused, 8 * ceil_div(depth, 8 * parts))[0])
                draft.combiners.add(name)
