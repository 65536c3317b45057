"""Checks what scans, rolling buffers, prefetches and intrinsics require of the whole schedule.

These requirements depend on extents and on other stages, so any later primitive may break them.
Once a schedule uses one of these features, `check` runs after every primitive.
"""

from __future__ import annotations

from typing import Any, TypeVar

from metaschedule.codegen.schedule import scans
from metaschedule.codegen.schedule.bounds import nests_of
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.primitives import placement, prefetching, tensorizing
from metaschedule.codegen.schedule.stage import Attachment, Graph, Stage

T = TypeVar("T")


def check(graph: Graph) -> None:
    nests = nests_of(graph)
    if check in nests.memo:
        return
    nests.all()
    for name, stage in graph.stages.items():
        if stage.definition.states:
            scans.check(nests, name)
        if stage.settings.rolls and not nests[name].window:
            nests[name].rolling_window()  # raises the reason why it cannot roll
        if stage.loops.noted:
            prefetching.fetches(nests, name)
        if stage.settings.intrinsic:
            tensorizing.check(nests, name)
    nests.memo[check] = True


def checked(result: T) -> T:
    """Checks and returns a primitive's result, which is a graph or starts with one."""
    given: Any = result
    check(given if isinstance(given, Graph) else given[0])
    return result


def legal_places(graph: Graph, stage: Stage, after: bool) -> list[Attachment]:
    """Every loop that `stage` may be attached to."""

    def attach(place: Attachment) -> None:
        check(placement.attach(graph, stage, place))

    places = (
        Attachment(host.name, loop.name, after)
        for host in graph.stages.values()
        for loop in host.loops
    )
    return [place for place in places if is_legal(attach, place)]
