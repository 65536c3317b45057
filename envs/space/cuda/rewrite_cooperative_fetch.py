"""The postprocessor that spreads the filling of shared tiles over a block's threads."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.codegen.cuda.plan import LANES, WARP
from metaschedule.codegen.schedule.legality import enclosing
from metaschedule.codegen.schedule.stage import INTRINSICS, THREADS
from metaschedule.envs.space.draft import Draft


def _block(draft: Draft, name: str) -> dict[str, int]:
    """The extents, by tag, of the thread loops around a stage, innermost last."""
    graph, found = draft.schedule.graph, dict.fromkeys(reversed(THREADS), 1)
    for host in enclosing(graph, graph.stages[name]):
        loops, extents = graph.stages[host].loops, draft.schedule[host].extents
        found |= {loop.kind: extents[loop.name] for loop in loops if loop.kind in THREADS}
        if host in draft.intrinsics or any(loop.kind in INTRINSICS for loop in loops):
            found[LANES] = WARP
    return {tag: extent for tag, extent in found.items() if extent > 1}


@dataclass(frozen=True)
class RewriteCooperativeFetch:
    """Has all of a block's threads fill each tile in `draft.fetches` together, in vector loads.

    In a kernel for tensor cores, the lanes of every warp take part.
    """

    def __call__(self, draft: Draft) -> None:
        for name, (width, unroll) in draft.fetches.items():
            stage, block = draft.schedule[name], _block(draft, name)
            fused = stage.fuse(*stage.loops)
            outer, *threads, vector = stage.split(fused, factors=[*block.values(), width])
            for loop, tag in zip(threads, block, strict=True):
                stage.bind(loop, tag)
            if width > 1:
                stage.vectorize(vector)
            if unroll:
                stage.unroll(outer, unroll)
