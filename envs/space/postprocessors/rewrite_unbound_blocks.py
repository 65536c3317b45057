"""Spreads over a GPU each stage at the top level that no rule has bound."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.stage import INTRINSICS, SERIAL, TAGS
from metaschedule.envs.space.draft import Draft


@dataclass(frozen=True)
class RewriteUnboundBlocks:
    """Its outer data-parallel loops are fused, and cut into blocks of `threads`."""

    threads: int = 256

    def __call__(self, draft: Draft) -> None:
        s = draft.schedule
        bound = {
            [*nest.lineage()][-1]
            for nest in s.nests.all()
            if any(loop.kind in TAGS + INTRINSICS for loop in nest.stage.loops)
        }
        for name in legality.root_order(s.graph):
            run, hosting = (
                list[str](),
                {e.attachment and e.attachment.loop for e in s.graph.guests(name)},
            )
            for loop in s.graph.stages[name].loops if name not in bound else ():
                if (
                    not legality.independent(loop)
                    or loop.kind != SERIAL
                    or hosting.intersection(run)
                ):
                    break
                run.append(loop.name)
            if (count := math.prod([s[name].extents[loop] for loop in run])) > 1:
                block, thread = s[name].split(s[name].fuse(*run), min(count, self.threads))
                s[name].bind(block, "blockIdx.x")
                s[name].bind(thread, "threadIdx.x")
