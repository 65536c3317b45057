"""The compiled counterpart of `schedule.legality`, which states the rules."""

from __future__ import annotations

from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.graph import Graph, Stage
from metaschedule.codegen.compact.terms import SELECT, Read, axes_in
from metaschedule.codegen.schedule.legality import MAX_NESTING
from metaschedule.common.native.marks import compiled, empty


@compiled
def reads_of(reader: Stage, tensor: Stage) -> list[Read]:
    return [read for read in reader.definition.reads if read.tensor.key == tensor.name.key]


@compiled
def tiled_axes(stage: Stage, depth: int) -> int:
    """A bit for each axis of which one iteration of the first `depth` loops covers only a part."""
    tiled = 0
    for n in range(depth):
        tiled |= stage.loops[n].feeds
    if stage.host:
        outer = tiled_axes(stage.host, stage.depth)
        for read in reads_of(stage, stage.host):
            for dim, at in enumerate(read.indices):
                tiled |= axes_in(at) if at and outer >> dim & 1 else 0
    return tiled


@compiled
def _may_read_padding(host: Stage, point: list[Form | None]) -> bool:
    """`point` has the forms at which the host's tiled axes are read."""
    shape = host.definition.shape
    levels = [forms.axis(n, e) if point[n] else forms.variable(n, e) for n, e in enumerate(shape)]
    for condition in host.definition.where:
        least, span = forms.swept(forms.substituted(condition, levels), 0)
        if forms.substituted(least, [at or forms.ZERO for at in point]).lo + span <= 0:
            return True
    return False


@compiled
def _may_follow(stage: Stage, host: Stage) -> bool:
    reads = reads_of(stage, host)
    if not reads or host.definition.stored_at is not None or host.leads:
        return False
    for n in range(stage.depth):
        if host.loops[n].reduces:
            return False
    tiled, rank = tiled_axes(host, stage.depth), len(stage.definition.shape)
    point = [at if tiled >> dim & 1 else None for dim, at in enumerate(reads[0].indices)]
    for dim, at in enumerate(point):
        if tiled >> dim & 1:
            if not at or axes_in(at) >> rank or at.lo < 0 or at.hi >= host.definition.shape[dim]:
                return False
            for read in reads[1:]:
                other = read.indices[dim]
                if not other or other.key != at.key:
                    return False
    return not (stage.definition.has(SELECT) and _may_read_padding(host, point))


@compiled
def loops_around(stage: Stage, host: Stage) -> int:
    """How many of the host's loops stand around another stage."""
    while stage.host and stage.host is not host:
        stage = stage.host
    return stage.depth if stage.host else 0


@compiled
def _is_legal(stage: Stage) -> bool:
    host = stage.host
    if host and not (_may_follow(stage, host) if stage.after else not stage.is_output):
        return False
    for source in stage.sources:
        if source.host and not source.after:
            if stage is not source.host and loops_around(stage, source.host) < source.depth:
                return False
        elif host and not (stage.after and host is source) and stage.root is source.root:
            return False
    return True


@compiled
def is_shallow(graph: Graph, limit: int) -> bool:
    """Whether no stage is nested in more loops and stages than that, or inside itself."""
    for stage in graph.stages:
        levels = 1 + len(stage.loops)
        while stage.host and levels <= limit:
            levels, stage = levels + stage.depth + 1, stage.host
        if levels > limit:
            return False
    return True


@compiled
def _can_be_ordered(graph: Graph) -> bool:
    """Whether no two nests would each need the other first."""
    edges = empty(Stage)  # in pairs: a root, and one that needs it
    is_in_order = True
    for stage in graph.stages:
        for reader in stage.readers:
            if stage.root is not reader.root:
                edges.append(stage.root)
                edges.append(reader.root)
                is_in_order &= stage.root.rank < reader.root.rank
    longest = [0] * len(graph.stages)  # path to each root, which only a cycle lets grow for ever
    for _ in range(0 if is_in_order else len(graph.stages) + 1):
        is_in_order = True
        for n in range(0, len(edges), 2):
            if longest[edges[n + 1].rank] <= longest[edges[n].rank]:
                longest[edges[n + 1].rank], is_in_order = longest[edges[n].rank] + 1, False
    return is_in_order


@compiled
def is_legal(graph: Graph, doubtful: list[Stage]) -> bool:
    """For a graph that was legal before a change, which can have harmed only these stages."""
    if not is_shallow(graph, MAX_NESTING):
        return False
    for stage in doubtful:
        if not _is_legal(stage):
            return False
    for stage in graph.stages:
        if stage.after:
            return _can_be_ordered(graph)
    return True
