"""The compiled counterpart of `schedule.bounds` and `schedule.relations`."""

from __future__ import annotations

from metaschedule.codegen.affine import MAX_SIZE
from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.forms import ZERO, Form
from metaschedule.codegen.compact.graph import Box, Graph, Loop, Nest, Relation, Stage
from metaschedule.codegen.compact.legality import tiled_axes
from metaschedule.codegen.compact.terms import Read
from metaschedule.codegen.language.tensor import MAX_ITERATIONS
from metaschedule.common.native.marks import Paused, blanks, compiled, empty
from metaschedule.common.native.numbers import ceil_div

_FOREIGN = 1 << 20  # a level that no loop has


@compiled
def whole(shape: list[int]) -> Box:
    return Box([ZERO] * len(shape), shape)


@compiled
def _clipped(box: Box, shape: list[int]) -> Box:
    for dim, limit in enumerate(shape):
        start, extent = box.base[dim], box.extents[dim]
        if not start.terms:
            first = min(max(start.const, 0), limit - 1)
            start, extent = forms.constant(first), max(min(start.const + extent, limit) - first, 1)
        elif start.size > MAX_SIZE:
            extent = limit
        box.base[dim], box.extents[dim] = start if extent < limit else ZERO, min(extent, limit)
    return box


@compiled
def extended(axes: list[int], relations: list[Relation]) -> list[int]:
    """The extent of each slot, from those of the axes."""
    extents = axes[:]
    for relation in relations:
        size, exact = 1, 1.0
        for each in relation.factors or [extents[part] for part in relation.parts]:
            size, exact = size * max(each, 1), exact * max(each, 1)
        if exact > MAX_ITERATIONS:
            raise Paused
        for each in relation.factors:
            extents.append(each or ceil_div(extents[relation.whole], size))
        if not relation.factors:
            extents.append(size)
    return extents


@compiled
def axis_values(relations: list[Relation], extents: list[int], values: list[Form]) -> list[int]:
    """Extends `values` from the present loops back to the axes. Returns the slots that overflow."""
    overflows = empty(int)
    for relation in relations[::-1]:
        parts = relation.parts
        if relation.factors:
            value, size = forms.constant(0), 1
            for part in parts[::-1]:
                value.add(values[part], size)
                size *= extents[part]
            # Features break ties by the order of the terms, so it is that of a real schedule.
            values[relation.whole] = Form(value.terms[::-1], value.const)
            if parts[0] in overflows or size != extents[relation.whole]:
                overflows = [each for each in overflows if each != parts[0]] + [relation.whole]
        elif parts:
            _spread(values[relation.whole], parts, extents, values)
    return overflows


@compiled
def _spread(rest: Form, parts: list[int], extents: list[int], values: list[Form]) -> None:
    """Gives each of `parts` its digit of `rest`."""
    for n in range(len(parts) - 1, 0, -1):
        rest, values[parts[n]] = forms.divided(rest, extents[parts[n]])
    values[parts[0]] = rest


@compiled
def _new_nest(stage: Stage, region: Box, host: Nest | None, consumers: list[Nest]) -> Nest:
    definition = stage.definition
    loops = host.loops[: host.first + stage.depth] if host else empty(Loop)
    first, extents = len(loops), extended(region.extents + definition.reduce_shape, stage.relations)
    values = [ZERO] * len(extents)
    for each in stage.loops:
        extent, level = extents[each.slot], len(loops)
        values[each.slot] = forms.variable(level, extent) if extent > 1 else ZERO
        loops.append(Loop(
            each.name, each.slot, each.feeds, each.spatial, each.reduces, each.kind,
            each.unroll_factor, extent, level,
        ))  # fmt: skip
    overflows = axis_values(stage.relations, extents, values)
    point = values[: len(definition.names)]
    for dim, base in enumerate(region.base):
        if len(base.terms) or base.const:
            point[dim] = base.plus(point[dim], 1)
    reads = [
        Read(read.tensor, [forms.substituted(at, point) if at else None for at in read.indices])
        for read in definition.reads
    ]
    return Nest(
        stage, definition, region, host, consumers, first, loops, extents, point, overflows, values,
        reads,
    )  # fmt: skip


@compiled
def needed(stage: Stage, depth: int, consumers: list[Nest]) -> Box:
    """What `consumers` read of a stage in one iteration of the `depth` outermost loops."""
    shape = stage.definition.shape
    box, is_first = Box([ZERO] * len(shape), shape[:]), True
    is_whole = [0] * len(shape)
    for nest in consumers:
        for read in nest.reads:
            if read.tensor.key != stage.name.key:
                continue
            for dim, at in enumerate(read.indices):
                start, extent = forms.swept(at, depth) if at else (ZERO, shape[dim])
                known = box.base[dim]
                if at is None or is_whole[dim] or not (is_first or not start.plus(known, -1).terms):
                    start, extent, is_whole[dim] = ZERO, shape[dim], 1
                elif not is_first:
                    end = max(start.const + extent, known.const + box.extents[dim])
                    start = Form(known.terms, min(start.const, known.const))
                    extent = end - start.const
                box.base[dim], box.extents[dim] = start, extent
            is_first = False
    return _clipped(box, shape)


@compiled
def _tile(nest: Nest, depth: int) -> Box:
    """What one iteration of its first `depth` loops writes, not yet clipped."""
    box = Box(empty(Form), empty(int))
    for dim in range(len(nest.definition.shape)):
        start, extent = forms.swept(nest.point[dim], nest.first + depth)
        box.base.append(start)
        box.extents.append(extent)
    return box


@compiled
def _tiled_reads(stage: Stage, host: Stage) -> list[Form | None]:
    """Where a follower reads each axis of its host that the loops around it tile."""
    tiled = tiled_axes(host, stage.depth)
    for read in stage.definition.reads:
        if read.tensor.key == host.name.key:
            return [at if tiled >> dim & 1 else None for dim, at in enumerate(read.indices)]
    return blanks(Form, 0)


@compiled
def _finished(stage: Stage, host: Nest) -> Box:
    """The box that a follower runs over."""
    tile, shape = _tile(host, stage.depth), stage.definition.shape
    box = Box([ZERO] * len(shape), shape[:])
    for dim, at in enumerate(_tiled_reads(stage, host.stage)):
        own = at.variable if at else None
        if at and own:
            box.base[-1 - own.innermost] = tile.base[dim].shifted(-at.const)
            box.extents[-1 - own.innermost] = tile.extents[dim]
    return _clipped(box, shape)


@compiled
def nest_of(graph: Graph, stage: Stage) -> Nest:
    """Works a nest out again only if what it follows from has changed."""
    nest = stage.nest
    if nest and stage.seen == graph.version:
        return nest
    host = nest_of(graph, stage.host) if stage.host else None
    consumers = consumers_of(graph, stage) if stage.leads else empty(Nest)
    holds = nest is not None and nest.host is host and len(nest.consumers) == len(consumers)
    for n, each in enumerate(consumers):
        holds = holds and nest is not None and nest.consumers[n] is each
    if not nest or not holds:
        region = whole(stage.definition.shape)
        if host:
            depth = host.first + stage.depth
            region = _finished(stage, host) if stage.after else needed(stage, depth, consumers)
        nest = _new_nest(stage, region, host, consumers)
    stage.nest, stage.seen = nest, graph.version
    return nest


@compiled
def consumers_of(graph: Graph, stage: Stage) -> list[Nest]:
    """The last first, which keeps recursion shallow."""
    return [nest_of(graph, reader) for reader in stage.readers[::-1]]


@compiled
def stored_at(nest: Nest) -> list[Form]:
    """The indices that it writes."""
    scattered = nest.definition.stored_at
    if scattered is None:
        return nest.point[: len(nest.definition.shape)]
    return [forms.substituted(each, nest.point) for each in scattered]


@compiled
def _is_box(host: Nest, depth: int, tile: Box) -> bool:
    ratio = 1.0
    for loop in host.loops[host.first + depth :]:
        if loop.spatial:
            ratio *= loop.extent
            for slot in host.overflows:
                if slot >= len(tile.extents) and host.values[slot].uses(loop.level):
                    return False
            if loop.reduces:
                return False
    size = 1.0
    for extent in tile.extents:
        size *= extent
    return ratio == size


@compiled
def _owners(host: Nest, axes: list[Form]) -> list[Form]:
    """For each slot, the iteration that computes the point `axes`."""
    values = [ZERO] * len(host.extents)
    for dim, base in enumerate(host.region.base):
        values[dim] = axes[dim].plus(base, -1)
    for relation in host.stage.relations:
        if relation.factors:
            _spread(values[relation.whole], relation.parts, host.extents, values)
        else:
            parts, extents = (
                [values[e] for e in relation.parts],
                [host.extents[e] for e in relation.parts],
            )
            values[relation.whole] = forms.flattened(parts, extents)
    return values


@compiled
def _domain(nest: Nest) -> list[Form]:
    """The conditions on a follower's axes that leave exactly the points that its host finished."""
    host, stage = nest.host, nest.stage
    if not host or not stage.after:
        return empty(Form)
    tile, conditions, point = _tile(host, stage.depth), _domain(host), empty(Form)
    axes = [forms.axis(dim, extent) for dim, extent in enumerate(host.definition.shape)]
    for dim, at in enumerate(_tiled_reads(stage, host.stage)):
        point.append(at or forms.variable(_FOREIGN + dim, host.definition.shape[dim]))
        if at:
            offset = axes[dim].plus(tile.base[dim], -1)
            conditions.append(offset)
            conditions.append(forms.below(offset, tile.extents[dim]))
    if not _is_box(host, stage.depth, tile):
        owners = _owners(host, axes)
        for loop in host.own[: stage.depth]:
            miss = owners[loop.slot].plus(host.values[loop.slot], -1)
            conditions.append(miss)
            conditions.append(miss.times(-1))
    return [forms.substituted(each, point) for each in conditions]


@compiled
def guard_count(nest: Nest) -> int:
    """How many conditions an iteration must pass."""
    if nest.stage.window:
        return nest.stage.window.guards
    guards = [forms.below(nest.values[slot], nest.extents[slot]) for slot in nest.overflows]
    for dim, base in enumerate(nest.region.base):
        if len(base.terms) or base.const:
            guards.append(nest.point[dim])
            guards.append(forms.below(nest.point[dim], nest.definition.shape[dim]))
    for each in nest.definition.where + _domain(nest):
        guards.append(forms.substituted(each, nest.point))
    return len(forms.undecided(guards))


@compiled
def storage(graph: Graph, stage: Stage) -> tuple[Box, int]:
    """The box that a tensor's buffer holds, and how many loops stand around the buffer."""
    if not stage.scheduled:
        return whole(stage.shape), 0
    nest, depth = nest_of(graph, stage), len(stage.loops)
    if stage.window:
        return stage.window.box, stage.window.depth
    if stage.leads:
        return nest.region, nest.first
    is_kept = stage.is_output or stage.definition.states is not None or not stage.readers
    for reader in stage.readers:
        is_kept |= reader.host is not stage or not reader.after
        depth = min(depth, reader.depth)
    if is_kept:
        return whole(stage.shape), 0
    if stage.init_depth >= 0:
        depth = min(depth, stage.init_depth)
    return _clipped(_tile(nest, depth), stage.definition.shape), nest.first + depth
