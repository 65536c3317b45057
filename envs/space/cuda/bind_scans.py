"""Spreads a scan over a GPU's blocks and threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.codegen.cuda.plan import WARP
from metaschedule.codegen.language.dtypes import BYTES, fields
from metaschedule.common.native.numbers import fill
from metaschedule.envs.space.analysis import gpu_of
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect
from metaschedule.envs.space.rules.scans import cell_stages, prepare_scan, untouched_scans


@dataclass(frozen=True)
class BindScans:
    """Schedules scans on a GPU.

    Independent axes go to blocks. Axes along which a step reads other points of the state go to a
    block's threads. If there is no such axis, each thread runs a recurrence of its own.

    Args:
        thread_extents: The choices for the number of threads in a block.
    """

    thread_extents: tuple[int, ...] = (32, 64, 128, 256, 512)

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in untouched_scans(draft):
            yield from self._schedule(draft, name)

    def _schedule(self, draft: Draft, name: str) -> Asking[None]:
        s, stage = draft.schedule, draft.schedule[name]
        time, free, coupled = prepare_scan(draft, name)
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
        cell = cell_stages(draft, name) if coupled else []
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
