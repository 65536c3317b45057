"""The rules that make a schedule legal. The primitives and the search space's masks share them.

Reading guide. Attachments arrange the stages in trees (see `stage` for the terms). An attached
producer runs at the start of each iteration of its host's loop, and a follower runs at the end.
`check` accepts a graph when:

1. every consumer of an attached producer is inside the loop that the producer is attached to;
2. a follower reads, in each iteration, only what its host has just finished;
3. no other stage reads a stage from inside that stage's own tree, where it is unfinished;
4. the trees can run one after another, with no cycle among them.

Scans and a few primitives have further rules, which are in `global_checks`.
"""

from __future__ import annotations

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter

from metaschedule.codegen.schedule.stage import Graph, Stage, Wiring

MAX_LOOPS = 96  # of one stage
MAX_NESTING = 256  # loops and stages inside one another; it bounds the depth of recursion


class Illegal(Exception):
    """A broken rule. `Schedule` turns it into a `ScheduleError` that shows the nest."""

    def __init__(self, reason: str, stage: str | None = None, loop: str | None = None) -> None:
        self.reason = reason
        self.stage = stage
        self.loop = loop


def refusal(prefix: str, stage: str, loop: str | None = None) -> Callable[[str], Illegal]:
    """Returns a function that makes the error "`prefix`: reason" from a reason."""
    return lambda reason: Illegal(f"{prefix}: {reason}", stage, loop)


def is_legal(primitive: Callable[..., object], *args: object) -> bool:
    """Whether `primitive(*args)` returns, rather than raises `Illegal`."""
    try:
        primitive(*args)
    except Illegal:
        return False
    return True


def position_of(stage: Stage, loop: str) -> int:
    position = stage.loops.positions.get(loop, -1) if isinstance(loop, str) else -1
    if position < 0:
        names = ", ".join(each.name for each in stage.loops) or "none"
        raise Illegal(f"{stage.name} has no loop {loop!r}; its loops are: {names}", stage.name)
    return position


def require_own_axes(stage: Stage, action: str) -> None:
    """Refuses a reindexed stage and a scan, whose storage no primitive may change."""
    if stage.definition.scatter:
        raise Illegal(f"cannot {action}: {stage.name} has been reindexed", stage.name)
    if stage.definition.states:
        reason = f"{stage.name} is a scan, which is computed and stored whole, as its state is read"
        raise Illegal(f"cannot {action}: {reason}", stage.name)


def enclosing(graph: Graph, stage: Stage) -> dict[str, int]:
    """Maps each stage around `stage`, innermost first, to how many of its loops enclose it."""
    depths: dict[str, int] = {}
    while stage.attachment:
        host, loop, _ = stage.attachment
        if host not in graph.stages:
            raise Illegal(f"{stage.name} is attached to {host}; move it first", stage.name)
        if host in depths:
            raise Illegal(f"{host} would be computed inside itself", host)
        guest, stage = stage, graph.stages[host]
        if loop not in stage.loops.positions:
            reason = f"{guest.name} is attached to {host} at {loop}; move it first"
            raise Illegal(reason, host, loop)
        depths[host] = stage.loops.positions[loop] + 1
    return depths


def check_nesting(graph: Graph) -> None:
    deepest = MAX_LOOPS  # if all attached stages were inside one another
    for stage in graph.stages.values():
        deepest += len(stage.loops) + 1 if stage.attachment else 0
    if deepest < MAX_NESTING:
        return
    levels: dict[str, int] = {}  # the loops and stages around each stage, itself included
    for name, stage in graph.stages.items():
        path: dict[str, Stage] = {}
        while stage.attachment and stage.name not in levels and stage.name not in path:
            path[stage.name], stage = stage, graph.stages.get(stage.attachment.host, stage)
        level = levels.setdefault(stage.name, 1)
        for guest in reversed(path.values()):
            assert guest.attachment
            level = levels[guest.name] = level + stage.position(guest.attachment.loop) + 2
            stage = guest
        if levels[name] + len(graph.stages[name].loops) > MAX_NESTING:
            raise Illegal(
                f"{name} would be nested too deeply; the limit is {MAX_NESTING} loops and stages"
            )


def tiled_axes(stages: dict[str, Stage], stage: Stage, depth: int) -> set[str]:
    """Returns the axes that one iteration of the first `depth` loops covers only in part."""
    tiled = {axis for loop in stage.loops[:depth] for axis in loop.feeds}
    if stage.attachment:
        host = stages[stage.attachment.host]
        outer = tiled_axes(stages, host, host.position(stage.attachment.loop) + 1)
        for read in stage.definition.reads:
            if read.tensor == host.name:
                for axis, index in zip(host.definition.axes, read.indices, strict=True):
                    if axis.name in outer and index is not None:
                        tiled.update(var.name for var in index.vars)
    return tiled


def _check_follower(graph: Graph, stage: Stage, host: Stage, depth: int) -> None:
    at = host.loops[depth - 1].name
    refuse = refusal(f"{stage.name} cannot follow {host.name} at {at}", host.name, at)
    reads = [read.indices for read in stage.definition.reads if read.tensor == host.name]
    if not reads:
        raise refuse(f"it does not read {host.name}")
    if host.definition.scatter:
        raise refuse(f"{host.name} has been reindexed")
    if place := host.computed_at:
        raise refuse(f"{host.name} is computed only as far as {place.host} needs it")
    for loop in host.loops[:depth]:
        if loop.reduces:
            raise refuse(f"inside the reduction loop {loop.name}, the result is not finished")
    tiled = tiled_axes(graph.stages, host, depth)
    for dim, axis in enumerate(host.definition.axes):
        if axis.name in tiled:
            index = reads[0][dim]
            if (
                index is None
                or any(indices[dim] != index for indices in reads)
                or any(var in stage.definition.reduce_axes for var in index.vars)
                or index.lo < 0
                or index.hi >= axis.extent
            ):
                raise refuse(f"along {axis.name} it reads what other iterations compute")
    if host.definition.where and "select" in stage.definition.ops:
        pairs = zip(host.definition.axes, reads[0], strict=True)
        read_at = {axis: index for axis, index in pairs if axis.name in tiled and index}
        for condition in host.definition.where:
            least, span = condition.sweep(set(host.definition.axes) - read_at.keys())
            if least.substitute(read_at).lo + span <= 0:
                raise refuse("under a condition, it may point into padding, which is not computed")


def check_initialisation(stage: Stage, before: str) -> None:
    for loop in stage.loops[: stage.position(before)]:
        if loop.reduces:
            action = f"{stage.name} cannot be initialised in front of {before}"
            reason = f"that is inside the reduction loop {loop.name}"
            raise Illegal(f"{action}: {reason}", stage.name, before)


def _root_order(wiring: Wiring, hosts: tuple[str | None, ...]) -> list[str]:
    host_of, tree = dict(zip(wiring.definitions, hosts, strict=True)), {}
    for name in host_of:
        tree[name] = name
        while host := host_of[tree[name]]:
            tree[name] = host
    needs: dict[str, list[str]] = {name: [] for name in host_of if tree[name] == name}
    for name, definition in wiring.definitions.items():
        sources = [tree[source] for source in definition.sources if source in tree]
        needs[tree[name]] += [source for source in sources if source != tree[name]]
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        nests = " and ".join(error.args[1][:-1])
        raise Illegal(f"the loop nests of {nests} would each need the other first") from None


def _nests_are_in_order(graph: Graph) -> bool:
    """Whether each tree reads only earlier trees. It rules out a cycle faster than sorting does."""
    stages = graph.stages
    rank = {name: n for n, name in enumerate(stages)}
    for name, stage in stages.items():
        while place := stage.attachment:
            stage = stages[place.host]
        rank[name] = rank[stage.name]
    return all(
        rank[name] <= rank[reader] for name in stages for reader in graph.wiring.readers[name]
    )


def root_order(graph: Graph) -> list[str]:
    """The stages at the top level, in an order in which they can run."""
    places = [stage.attachment for stage in graph.stages.values()]
    if True not in [place.after for place in places if place]:  # the graph's own order will do
        return [name for name, stage in graph.stages.items() if not stage.attachment]
    return _root_order(graph.wiring, tuple([place.host if place else None for place in places]))


def check(graph: Graph, *changed: str) -> Graph:
    """Returns the graph, or raises `Illegal` if it breaks a rule at the top of this file.

    The check is incremental. It assumes that the graph was legal before the `changed` stages were
    added, removed or altered, and looks only at them, the stages inside them, and their readers.
    """
    stages, moved, follows = graph.stages, list(changed), False
    guests: dict[str, list[str]] = {}
    for name, stage in stages.items():
        if place := stage.attachment:
            guests.setdefault(place.host, []).append(name)
            follows |= place.after
    if not guests and not any(stage.init_before for stage in stages.values()):
        return graph
    check_nesting(graph)
    affected = set(moved)
    for name in moved:
        moved += guests.pop(name, ())
        affected.update([name], graph.wiring.readers.get(name, ()))
    around = {name: enclosing(graph, stage) for name, stage in stages.items() if name in affected}
    for name in around:
        stage = stages[name]
        place = stage.attachment
        if stage.init_before is not None:
            check_initialisation(stage, stage.init_before)
        if place and place.after:
            _check_follower(graph, stage, graph.stages[place.host], around[name][place.host])
        elif place and name in graph.outputs:
            raise Illegal(
                f"{name} is an output, so all of it must be computed: it cannot be computed "
                f"inside {place.host}", place.host, place.loop
            )  # fmt: skip
        for source in stage.definition.sources:
            if source not in stages:
                continue
            if at := stages[source].computed_at:
                depth = position_of(stages[at.host], at.loop) + 1
                if name != at.host and around[name].get(at.host, 0) < depth:
                    raise Illegal(
                        f"{source} cannot be computed in {at.host} at {at.loop}: its consumer "
                        f"{name} is outside that loop; attach consumers first", at.host, at.loop
                    )  # fmt: skip
            elif place and not (place.after and place.host == source):
                root = [*around[name]][-1]
                if root == [source, *enclosing(graph, stages[source])][-1]:
                    raise Illegal(
                        f"{name} would read {source} inside the loops of {root}, where it is not "
                        "finished", place.host, place.loop
                    )  # fmt: skip
    if follows and not _nests_are_in_order(graph):
        root_order(graph)
    return graph
