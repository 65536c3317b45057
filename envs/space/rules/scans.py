"""What the CPU's and the GPU's rules for scans have in common."""

from __future__ import annotations

from metaschedule.codegen.schedule import scans
from metaschedule.envs.space.analysis import can_inline, evaluations, points
from metaschedule.envs.space.draft import Draft, Tiling

MOST_REPEATS = 4  # how often inlining may compute each point of a cell's stage


def untouched_scans(draft: Draft) -> list[str]:
    """The scans that no rule has scheduled yet, consumers first."""
    stages = draft.schedule.graph.stages
    found = draft.consumers_first() if draft.schedule.workload.cells else []
    return [name for name in found if stages[name].definition.states and stages[name].is_untouched]


def cell_stages(draft: Draft, name: str) -> list[str]:
    """The stages that are computed in each step of a scan, consumers first."""
    graph = draft.schedule.graph
    return scans.cell(graph, graph.stages[name])[::-1]


def prepare_scan(draft: Draft, name: str) -> tuple[str, list[str], list[str]]:
    """Inlines the elementwise stages of a scan's cell, and sorts the scan's axes.

    Returns the loop over steps, the independent axes, and the coupled axes, along which a step
    reads other points of the state. Axes of one iteration are not listed as independent.
    """
    for each in cell_stages(draft, name):
        repeats = evaluations(draft, each) / points(draft.definition(each).axes)
        if repeats <= MOST_REPEATS and can_inline(draft, each):
            draft.schedule[each].compute_inline()
    graph = draft.schedule.graph
    time, *axes = draft.definition(name).axes
    coupled = scans.coupled_axes(graph, graph.stages[name])
    draft.tilings[name] = Tiling(name, ())
    return time.name, [e.name for e in axes if e.hi and e.name not in coupled], coupled
