"""Schedules scans: what does not depend on its neighbours goes outside the steps, side by side."""

from __future__ import annotations

from metaschedule.codegen.schedule import scans
from metaschedule.envs.space.analysis import points
from metaschedule.envs.space.draft import Draft, Tiling
from metaschedule.envs.space.places import can_inline, evaluations

MOST_REPEATS = 4  # of a cell's stage that is inlined


def untouched_scans(draft: Draft) -> list[str]:
    stages = draft.schedule.graph.stages
    found = draft.consumers_first() if draft.schedule.workload.cells else []
    return [name for name in found if stages[name].definition.states and stages[name].is_untouched]


def cell_stages(draft: Draft, name: str) -> list[str]:
    """Consumers first."""
    graph = draft.schedule.graph
    return scans.cell(graph, graph.stages[name])[::-1]


def prepare_scan(draft: Draft, name: str) -> tuple[str, list[str], list[str]]:
    """Inlines the cell's elementwise stages. Returns the loop of time, then the others of several
    iterations: those that are independent, and those that are coupled."""
    for each in cell_stages(draft, name):
        repeats = evaluations(draft, each) / points(draft.definition(each).axes)
        if repeats <= MOST_REPEATS and can_inline(draft, each):
            draft.schedule[each].compute_inline()
    graph = draft.schedule.graph
    time, *axes = draft.definition(name).axes
    coupled = scans.coupled_axes(graph, graph.stages[name])
    draft.tilings[name] = Tiling(name, ())
    return time.name, [e.name for e in axes if e.hi and e.name not in coupled], coupled
