"""Which stages run ahead of time: once, when a kernel is bound to its constants.

A nest at the top level does if nothing in it is an output, and all that it reads is constant or
comes from another such nest. What the other nests read of all that is kept in the *packed block*.
"""

from __future__ import annotations

from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.stage import Graph

_NONE: frozenset[str] = frozenset()


def precomputed(graph: Graph) -> frozenset[str]:
    """The constant inputs, and the stages that run ahead of time."""
    workload = graph.workload
    if not workload.constants:
        return _NONE
    nests: dict[str, list[str]] = {root: [] for root in legality.root_order(graph)}
    for name, stage in graph.stages.items():
        nests[[name, *legality.enclosing(graph, stage)][-1]].append(name)
    known = {workload.names[tensor] for tensor in workload.constants}
    for members in nests.values():
        definitions = [graph.stages[name].definition for name in members]
        needs = {name for each in definitions for name in each.sources}
        needs.difference_update(members, *[each.states for each in definitions])
        if needs <= known and not any(name in graph.outputs for name in members):
            known.update(members)
    return frozenset(known)


def packed(graph: Graph) -> list[str]:
    """The stages, and then the constants, that the packed block holds."""
    known, readers = precomputed(graph), graph.wiring.readers
    names = [name for name in (*graph.stages, *graph.inputs) if name in known]
    return [name for name in names if not known.issuperset(readers.get(name, ()))]
