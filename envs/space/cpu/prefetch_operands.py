"""Offers to prefetch the operands of a tiled stage, and the sources of their packed copies."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.codegen.schedule.stage import SERIAL
from metaschedule.envs.space.analysis import accesses
from metaschedule.envs.space.draft import Asking, Decision, Draft


@dataclass(frozen=True)
class PrefetchOperands:
    """Offers to prefetch the operands of each tiled stage, and its next tile of results.

    It comes after the rules that shape loops.

    Args:
        distances: How far ahead to ask, in iterations of the stage's innermost loop that is not
            unrolled.
    """

    distances: tuple[int, ...] = (4, 16)

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in draft.consumers_first():
            if name in draft.tilings or name in draft.packs or name in draft.lane_partials:
                yield from self._ask(draft, name)

    def _ask(self, draft: Draft, name: str) -> Asking[None]:
        s, nest = draft.schedule, draft.schedule.nests[name]
        real = [
            var for var, loop in nest.loops
            if var.hi and (loop.kind == SERIAL or (loop.unroll_factor or var.extent) < var.extent)
        ]  # fmt: skip
        if not real:
            return
        loop, found = real[-1], accesses(draft, name)
        depth = len(nest.outer) + nest.vars.index(loop)
        gathered = {read.tensor for read in nest.reads if None in read.indices}
        moving = [each.tensor for each in found[1:] if each.strides.get(loop.name)]
        for tensor in dict.fromkeys(each for each in moving if each not in gathered):
            if tensor in s.graph.stages and len(s.nests.storage(tensor).outer) > depth:
                continue
            choices = (0, *[n for n in self.distances if n < loop.extent])
            if ahead := (
                yield Decision(f"{name}.prefetch.{tensor}", "prefetch", choices, stage=name)
            ):
                s[name].prefetch(tensor, loop.name, ahead)
        tiles = [
            var for var in real if name in draft.tilings and var.name in draft.tilings[name].outer
        ]
        moves = tiles and not s.nests.storage(name).outer and tiles[-1].name in found[0].strides
        if moves and (yield Decision(f"{name}.prefetch", "prefetch", (0, 1), stage=name)):
            s[name].prefetch(name, tiles[-1].name, 1)
