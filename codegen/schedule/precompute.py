"""Finds the stages that are precomputed: run once, when a kernel is bound to its constants.

A top-level loop nest is precomputed if it holds no output, and reads only constants and other
precomputed nests. The values that the remaining nests read from these are kept in the *packed
block*.
"""

from __future__ import annotations

from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.stage import Graph


def precomputed(graph: Graph) -> frozenset[str]:
    """Returns the names of the constant inputs and of the precomputed stages."""
    workload = graph.workload
    if not workload.constants:
        return frozenset()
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
