"""The postprocessor that rejects loops whose trip counts vary."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.codegen.compact.bounds import guard_count, nest_of
from metaschedule.codegen.compact.export import exported
from metaschedule.codegen.compact.graph import Graph
from metaschedule.codegen.schedule.stage import BLOCKS, THREADS
from metaschedule.common.native.library import Entry
from metaschedule.common.native.marks import Paused, compiled, completes
from metaschedule.common.native.memory import use_scratch
from metaschedule.envs.space.draft import Draft, Rejected


@compiled
def _stop_at_a_guard(graph: Graph) -> None:
    for stage in graph.stages[::-1]:
        if guard_count(nest_of(graph, stage)):
            raise Paused


@Entry
@compiled
def _is_unguarded(given: Graph) -> bool:
    use_scratch()
    return completes(_stop_at_a_guard, given.copy())


@dataclass(frozen=True)
class DisallowDynamicLoops:
    """Rejects a candidate in which a loop's trip count depends on other loops.

    That happens in the tail of a split, and in a region that may overhang its tensor. A guard on a
    GPU's thread or block, or in a cooperative fetch, only switches a thread off, and is allowed.
    """

    def __call__(self, draft: Draft) -> None:
        nests, target = draft.schedule.nests, draft.target
        if target.backend == "cpu" and _is_unguarded(exported(nests, target).address):
            return  # with no bounds inferred in Python; the features use the same export
        for nest in nests.all():
            loops = (*nest.outer, *nest.loops) if nest.guards else ()
            bound = {var for var, loop in loops if loop.kind in BLOCKS + THREADS}
            for guard in nest.guards if nest.stage.name not in draft.fetches else ():
                own = [var for var in nest.vars if var in guard.vars]
                if own and len(guard.vars) > 1 and bound.isdisjoint(guard.vars):
                    raise Rejected(f"the extent of {own[-1]} in {nest.stage.name} is dynamic")
