"""On a GPU, a scan's cell may read only what its own block has finished.

A producer's box can hold more than is needed. A CPU computes the excess from whatever the state
holds there, and drops it. On a GPU that read would race with a write. Lowering leaves
out reads of later steps; those of another block's part are refused here.
"""

from __future__ import annotations

import math

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.schedule import scans
from metaschedule.codegen.schedule.bounds import LoopNest, Nest
from metaschedule.codegen.schedule.stage import BLOCKS, Split, Stage
from metaschedule.common.errors import ScheduleError


def _is_outermost(stage: Stage, loop: str) -> bool:
    """Whether a loop that runs past its end thereby runs past the end of an axis."""
    for relation in reversed(stage.relations):
        if isinstance(relation, Split) and loop in relation.children:
            if loop != relation.children[0]:
                return False
            loop = relation.parent
        elif not isinstance(relation, Split) and loop == relation.fused and relation.parts:
            loop = relation.parts[0]
    return True


def _is_own(index: Affine, point: Affine, together: set[Var], box: set[Var]) -> bool:
    """Whether `index` stays among the values of `point` that the loops `together` cover."""
    if index == point or together.issuperset(point.vars):
        return True
    moving = [var for var in point.vars if var in together]
    start, extent = point.sweep(together)
    first, span = index.sweep(together | box)
    solid = all(map(point.stride, moving)) and extent == math.prod([e.extent for e in moving])
    return solid and (first - start).lo >= 0 and (first - start).hi + span <= extent


def _reads_elsewhere(scan: Nest, member: Nest, free: list[int]) -> bool:
    definition, region = member.stage.definition, member.region
    together = scan.moving(scans.time_loops(scan.stage)[-1] + 1, in_block=True)
    together -= {var for var, loop in scan.loops if loop.kind in BLOCKS}
    box = {*definition.reduce_axes, *[var for var, _ in member.outer if var not in scan.vars]}
    anywhere: dict[Var, Affine] = {}
    for axis, base, extent in zip(definition.axes, region.base, region.extents, strict=True):
        box.add(var := Var(axis.name, extent))
        anywhere[axis] = base + affine.value_of(var)
    return not all(
        _is_own(index.substitute(anywhere).recombined(), scan.stored_at[dim], together, box)
        for tensor, indices in definition.reads
        for dim, index in enumerate(indices)
        if tensor in scan.stage.definition.states and dim in free and index
    )


def check(nests: LoopNest, name: str) -> None:
    graph, scan = nests.graph, nests[name]
    axes, coupled = scan.stage.definition.axes, scans.coupled_axes(graph, scan.stage)
    free = [dim for dim, axis in enumerate(axes) if dim and axis.name not in coupled]
    feeds = {var: loop.feeds for var, loop in scan.loops}
    overshoots = any(
        not _is_outermost(scan.stage, loop) and not feeds[var].issubset(coupled)
        for loop, condition in scan.overflows.items()
        for var in condition.vars
    )
    for member in scans.cell(graph, scan.stage):
        if overshoots or _reads_elsewhere(scan, nests[member], free):
            raise ScheduleError(
                f"{member} is computed on more than a step of {name} needs, so it would read the "
                "state where that is not finished: inline it, or split by factors that divide"
            )
