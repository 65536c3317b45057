"""Spreads a reduction over threads and vector lanes, where its results alone cannot fill them."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.envs.space.analysis import (
    NEVER_PARALLEL,
    accesses,
    contiguous,
    fill,
    points,
)
from metaschedule.envs.space.constants import ahead
from metaschedule.envs.space.cpu import register_tiles
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect
from metaschedule.envs.space.memory import per_graph

FEW_RESULTS_PER_CORE = 8


def shares_operands(draft: Draft, name: str) -> bool:
    view = gemm_view(draft.definition(name))
    return view is not None and view.sizes["M"] * view.sizes["N"] > 1


@per_graph
def _runs(draft: Draft, name: str) -> list[tuple[list[str], int]]:
    """The reduction loops in groups that every access sees as one, with each group's extent."""
    found, runs = accesses(draft, name), list[tuple[list[str], int]]()
    loops = draft.schedule.graph.stages[name].loops
    extents = draft.schedule[name].extents
    for loop in (each.name for each in loops if each.reduces):
        if runs and contiguous(found, runs[-1][0][-1], loop, extents[loop]):
            runs[-1] = ([*runs[-1][0], loop], runs[-1][1] * extents[loop])
        else:
            runs.append(([loop], extents[loop]))
    return runs


@per_graph
def _lanes(draft: Draft, name: str, label: str) -> tuple[Decision, list[str]] | None:
    """How many lanes to sum in, and the loops to take them from."""
    definition = draft.definition(name)
    lanes, reads = draft.target.lanes(definition.dtype), accesses(draft, name)[1:]
    runs = [
        (extent, loops)
        for loops, extent in _runs(draft, name)
        if {each.strides.get(loops[-1], 0) for each in reads} - {0} == {1} and extent >= lanes
    ]
    if not runs:
        return None
    extent, loops = max(runs)
    depth = points(definition.reduce_axes)
    shared = shares_operands(draft, name)
    widths = [n * lanes for n in ((1, 2) if shared else (1, 2, 4, 8)) if n * lanes <= extent]
    # Adding up the lanes costs about as much as a dozen steps; one accumulator waits on itself.
    merits = {
        width: fill(extent, width) ** 0.5
        * depth / (depth + 12 * lanes + width)
        * (lanes / width if shared else min(width / (4 * lanes), 1)) ** 0.25
        for width in widths
    }  # fmt: skip
    merits = {1: max(register_tiles.axis_merits(draft, name).values(), default=0.1), **merits}
    choices = [width for width, merit in merits.items() if merit > 0.4 * max(merits.values())]
    decision = Decision(
        f"{label}.lanes",
        "rfactor",
        choices,
        [merits[each] ** 4 for each in choices],
        name,
        extent,
        lambda n: Effect(vector_use=fill(extent, n) * (n > 1), accumulators=n // lanes),
    )
    return decision, loops


@dataclass(frozen=True)
class SplitReduction:
    """Each of the two is an `rfactor`, of a split that need not divide."""

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in draft.consumers_first():
            stage = draft.schedule.graph.stages[name]
            is_free = not stage.relations and name not in ahead(draft)
            if points(stage.definition.reduce_axes) > 1 and is_free:
                partial = yield from self._over_threads(draft, name)
                yield from self._over_lanes(draft, partial, name)

    def _over_threads(self, draft: Draft, name: str) -> Asking[str]:
        definition, cores = draft.definition(name), draft.target.parallel_units
        lanes, results = draft.target.lanes(definition.dtype), points(definition.axes)
        last = definition.axes[-1] if definition.axes else None
        # Results that lie side by side in a large operand are best kept in one thread's stream.
        streams = last is not None and results == last.extent
        if (
            cores == 1
            or definition.iterations < NEVER_PARALLEL * lanes
            or (results >= FEW_RESULTS_PER_CORE * cores * lanes and not streams)
        ):
            return name
        loops, extent = max(_runs(draft, name), key=lambda run: run[1])
        choices = [1] + [n * cores for n in (1, 4) if extent >= 4 * lanes * n * cores]
        scarce = results < FEW_RESULTS_PER_CORE * cores
        parts = yield Decision(
            f"{name}.threads", "rfactor", choices, [0.3 if scarce else 2, 1, 0.3][: len(choices)],
            name, extent, lambda n: Effect(jobs=n * results),
        )  # fmt: skip
        if parts == 1:
            return name
        stage = draft.schedule[name]
        share = -(-extent // (parts * 4 * lanes)) * 4 * lanes
        outer, _ = stage.split(stage.fuse(*loops), share)
        draft.combiners.add(name)
        return draft.schedule.rfactor(name, outer, factor_axis=0)

    def _over_lanes(self, draft: Draft, name: str, label: str) -> Asking[None]:
        if (question := _lanes(draft, name, label)) and (width := (yield question[0])) > 1:
            stage = draft.schedule[name]
            _, inner = stage.split(stage.fuse(*question[1]), width)
            draft.lane_partials.add(draft.schedule.rfactor(name, inner, factor_axis=-1))
            draft.combiners.add(name)
