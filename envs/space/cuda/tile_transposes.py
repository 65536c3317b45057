"""The rule that transposes through a GPU's shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.codegen.schedule.stage import SHARED
from metaschedule.envs.space.analysis import accesses, gpu_of
from metaschedule.envs.space.cuda.analysis import is_free
from metaschedule.envs.space.draft import Asking, Decision, Draft, Fetch

SIDE = 32


@dataclass(frozen=True)
class TileTransposes:
    """Transposes tiles in shared memory, so that a GPU both reads and writes along rows.

    It applies to an elementwise stage that reads a tensor once, along another axis than its last.
    """

    def __call__(self, draft: Draft) -> Asking[None]:
        gpu_of(draft, self)
        for name in draft.consumers_first():
            if is_free(draft.schedule.graph, name) and not draft.definition(name).reducer:
                yield from self._schedule(draft, name)

    def _schedule(self, draft: Draft, name: str) -> Asking[None]:
        s, definition = draft.schedule, draft.definition(name)
        long = [axis.name for axis in definition.axes if axis.hi]
        turned = [
            (read.tensor, axis)
            for read, (_, indices) in zip(accesses(draft, name)[1:], definition.reads, strict=True)
            for axis in long[:-1]
            if read.strides.get(axis) == 1 and long[-1] in read.strides
            and sum(each.tensor == read.tensor for each in definition.reads) == 1
            and all(index and (not index.terms or index.as_var()) for index in indices)
            and len(read.strides) == sum(bool(e and e.hi > e.lo) for e in indices)
        ]  # fmt: skip
        if not turned:
            return
        (tensor, down), across, stage = turned[0], long[-1], s[name]
        useful = math.prod([min(stage.extents[axis], SIDE) for axis in (down, across)]) / SIDE**2
        rows = yield Decision(
            f"{name}.transpose", "pack", (0, 4, 8, 16), (0.2, *[useful] * 3), name
        )
        if not rows:
            return
        others = [loop for loop in stage.loops if loop not in (down, across)]
        high, turn, y = stage.split(down, factors=[SIDE // rows, rows])
        wide, x = stage.split(across, SIDE)
        stage.reorder(*others, high, wide, y, x, turn)
        stage.bind(stage.fuse(*others, high, wide), "blockIdx.x")
        stage.bind(y, "threadIdx.y")
        stage.bind(x, "threadIdx.x")
        stage.unroll(turn)
        cache = s.cache_read(tensor, SHARED, [name])
        s[cache].compute_at(name, x)
        s[cache].storage_align(next(e for e, n in s[cache].extents.items() if n > 1), 2, 1)
        draft.fetches[cache] = Fetch(1, unroll=8)
