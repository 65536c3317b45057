"""How a scan may be scheduled: its steps run in order, and its cell inside each of them."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise

from metaschedule.codegen.language.recurrence import independent_axes
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.bounds import LoopNest, Nest
from metaschedule.codegen.schedule.legality import Illegal, enclosing
from metaschedule.codegen.schedule.stage import BLOCKS, SERIAL, UNROLL, Attachment, Graph, Stage


@lru_cache(maxsize=256)
def _independent(workload: Workload, name: str) -> list[int]:
    return independent_axes(next(e for e in workload.cells if workload.names[e.scan] == name))


def coupled_axes(graph: Graph, scan: Stage) -> list[str]:
    """Returns the axes, other than time, along which a step reads the state at other indices."""
    free = [0, *_independent(graph.workload, scan.name)]
    return [axis.name for dim, axis in enumerate(scan.definition.axes) if dim not in free]


def time_loops(scan: Stage) -> list[int]:
    return [n for n, loop in enumerate(scan.loops) if loop.is_time]


def each_step(scan: Stage) -> Attachment:
    """Returns the attachment at which a stage is computed once in each step of `scan`."""
    return Attachment(scan.name, scan.loops[time_loops(scan)[-1]].name, after=False)


def cell(graph: Graph, scan: Stage) -> list[str]:
    """Returns the stages that depend on the scan's states, each after those that it reads."""
    found = dict.fromkeys(scan.definition.states)
    for name, stage in graph.stages.items():
        if name != scan.name and not found.keys().isdisjoint(stage.definition.sources):
            found[name] = None
    return [name for name in found if name in graph.stages]


def _check_loops(graph: Graph, nest: Nest) -> None:
    scan, steps = nest.stage, time_loops(nest.stage)
    name, coupled = scan.name, coupled_axes(graph, scan)
    if scan.attachment:
        raise Illegal(f"{name} is a scan, so it is computed whole, at the top level", name)
    for position, loop in enumerate(scan.loops):
        if loop.is_time and (loop.kind not in (SERIAL, UNROLL) or len(loop.feeds) > 1):
            raise Illegal(
                f"{loop.name} runs over the steps of the scan {name}, and each needs the last: "
                "it may be split and unrolled, and no more", name, loop.name
            )  # fmt: skip
        apart = position < steps[-1] or loop.kind in BLOCKS
        if apart and (axes := [axis for axis in coupled if axis in loop.feeds]):
            where = "over blocks" if loop.kind in BLOCKS else "outside its steps"
            raise Illegal(
                f"a step of {name} reads the state at other values of {axes[0]}, so {loop.name} "
                f"cannot run {where}", name, loop.name
            )  # fmt: skip
    time = nest.point[scan.definition.axes[0]]
    strides = [time.stride(nest.vars[n]) for n in steps if nest.vars[n].hi]
    if None in strides or any((a or 0) <= (b or 0) for a, b in pairwise(strides)):
        raise Illegal(f"the steps of the scan {name} must run in order", name)


def check(nests: LoopNest, name: str) -> None:
    graph, scan = nests.graph, nests.graph.stages[name]
    _check_loops(graph, nests[name])
    depth, place = time_loops(scan)[-1] + 1, each_step(scan)
    for member in map(graph.stages.__getitem__, cell(graph, scan)):
        why = f"{member.name} depends on the state of {name}, so it"
        if enclosing(graph, member).get(name, 0) < depth:
            raise Illegal(f"{why} must be computed inside {place.loop}", name, place.loop)
        ahead = member.settings.buffers > 1 and member.attachment == place
        if ahead or len(nests.storage(member.name).outer) < depth:
            raise Illegal(f"{why} cannot be kept from one step to another", name, place.loop)
