"""The postprocessor that binds whatever the rules have left on one thread."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.stage import INTRINSICS, TAGS
from metaschedule.envs.space.draft import Draft
from metaschedule.envs.space.postprocessors.rewrite_parallel_vectorize_unroll import parallel_run


@dataclass(frozen=True)
class RewriteUnboundBlocks:
    """Spreads over a GPU each top-level stage that no rule has bound to threads.

    Args:
        threads: The size of the blocks into which its fused, outer data-parallel loops are cut.
    """

    threads: int = 256

    def __call__(self, draft: Draft) -> None:
        s = draft.schedule
        bound = {
            [name, *legality.enclosing(s.graph, stage)][-1]
            for name, stage in s.graph.stages.items()
            if any(loop.kind in TAGS + INTRINSICS for loop in stage.loops)
        }
        for name in legality.root_order(s.graph):
            if name not in bound and (run := parallel_run(draft, name, s[name].extents)):
                count = math.prod([s[name].extents[loop] for loop in run])
                block, thread = s[name].split(s[name].fuse(*run), min(count, self.threads))
                s[name].bind(block, "blockIdx.x")
                s[name].bind(thread, "threadIdx.x")
