"""Pragmas: options for everything inside a loop. `applied` carries out those that unroll.

The CPU's lowering carries out the other two, in `skipping` and `streaming`.
"""

from __future__ import annotations

from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.bounds import LoopNest, nests_of
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.primitives import loops
from metaschedule.codegen.schedule.stage import (
    BLOCKS,
    PARALLEL,
    SERIAL,
    UNROLL,
    VTHREAD,
    Graph,
    Pragma,
    Stage,
)

MAX_STEP, EXPLICIT = "auto_unroll_max_step", "unroll_explicit"
SKIP_PADDING, STREAM_CONSTANTS = "skip_padding", "stream_constants"
KEYS = {MAX_STEP: 4096, EXPLICIT: 1, SKIP_PADDING: 1, STREAM_CONSTANTS: 1}  # and the largest values
DEFAULTS = {MAX_STEP: 0, EXPLICIT: 1}


def pragma(graph: Graph, stage: Stage, name: str, note: Pragma) -> Graph:
    loop = stage.loops[legality.position_of(stage, name)]
    if note.value > KEYS[note.key]:
        reason = f"{note.key} is {note.value}; the limit is {KEYS[note.key]}"
        raise Illegal(reason, stage.name, name)
    others = [each for each in loop.pragmas if each.key != note.key]
    return loops.with_loop(graph, stage, loop._replace(pragmas=(*others, note)))


class _Unroller:
    def __init__(self, nests: LoopNest) -> None:
        self.nests, self.graph = nests, nests.graph

    def steps(self, name: str, depth: int, options: dict[str, int]) -> float:
        """Unrolls from `depth` inward. Returns the statement count, or infinity for a loop."""
        nest = self.nests[name]
        if depth == len(nest.vars):
            return 1
        loop, extent = nest.stage.loops[depth], nest.vars[depth].extent
        options = options | dict(loop.pragmas)
        steps = self.steps(name, depth + 1, options)
        for guest in self.nests.guests_at(name, depth):
            steps += self.steps(guest.stage.name, 0, options)
        kind, factor = loop.kind, loop.unroll_factor
        if kind == SERIAL and extent > 1 and steps * extent <= options[MAX_STEP]:
            kind = UNROLL
        stays = kind in (SERIAL, PARALLEL, *BLOCKS) or (factor or extent) < extent
        copies = extent if kind in (UNROLL, VTHREAD) else 1
        steps *= float("inf") if stays and extent > 1 else copies
        if kind == UNROLL and not options[EXPLICIT]:
            kind, factor = SERIAL, factor or extent
        left = tuple(each for each in loop.pragmas if each.key not in DEFAULTS)
        if (changed := loop._replace(kind=kind, unroll_factor=factor, pragmas=left)) != loop:
            self.graph = loops.with_loop(self.graph, self.graph.stages[name], changed)
        return steps


def applied(nests: LoopNest) -> LoopNest:
    """Returns the bounds of the schedule with the unrolling pragmas carried out and removed."""
    stages = nests.graph.stages.values()
    noted = (loop for stage in stages if stage.loops.noted for loop in stage.loops)
    if not any(each.key in DEFAULTS for loop in noted for each in loop.pragmas):
        return nests
    unroller = _Unroller(nests)
    nests.all()
    for root in legality.root_order(nests.graph):
        unroller.steps(root, 0, DEFAULTS)
    return nests_of(unroller.graph)
