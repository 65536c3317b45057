"""Bounds inference: the one analysis behind features, masks, printing and lowering.

Reading guide. Each stage computes a `Box` of its tensor. The box has a constant size, and its
corner is an affine form in the loops around the stage. A `Nest` is one stage with its box and its
loops' extents. A `LoopNest` holds the nests of a whole graph; start at its `__getitem__`.

- A root computes its whole tensor.
- An attached producer computes a box that covers what its consumers read in one iteration
  (`needed`). The box may be too large, which only costs time. In shared memory it covers the reads
  of all the threads of a block. A `rolling` producer skips what earlier iterations computed.
- A follower must compute each of its points exactly once (`_consumer_region`). It runs over the box
  around its host's tile. If that tile is not a box, as under a fused loop that was split across
  rows, a condition keeps only the points whose input this iteration produced.

An iteration that may fall outside a tensor or a split gets a *guard*. Recent nests are cached by
all that they depend on, so schedules that differ in one stage share the work on the other stages.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language.definition import Definition, Read
from metaschedule.codegen.language.dtypes import BYTES, fields
from metaschedule.codegen.schedule import legality, relations, rolling
from metaschedule.codegen.schedule.stage import (
    PLAIN,
    SHARED,
    TAGS,
    THREADS,
    VTHREAD,
    Graph,
    Loop,
    Stage,
)

LINE = 64  # bytes in a CPU's cache line


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    base: tuple[Affine, ...]
    extents: tuple[int, ...]
    ring: int | None = None  # a dimension that wraps around

    def local(self, indices: Sequence[Affine]) -> list[Affine]:
        found = [index - base for index, base in zip(indices, self.base, strict=True)]
        if self.ring is not None:
            found[self.ring] %= self.extents[self.ring]
        return found


def whole(shape: tuple[int, ...]) -> Box:
    return Box((affine.ZERO,) * len(shape), shape)


def _clipped(spans: Sequence[tuple[Affine, int]], shape: tuple[int, ...]) -> Box:
    base, extents = [], []
    for (start, extent), limit in zip(spans, shape, strict=True):
        if extent >= limit and not start.const:
            pass
        elif not start.terms:
            first = min(max(start.const, 0), limit - 1)
            extent = max(min(start.const + extent, limit) - first, 1)
            start = affine.constant(first)
        elif start.size > affine.MAX_SIZE:
            extent = limit
        base.append(start if extent < limit else affine.ZERO)
        extents.append(min(extent, limit))
    return Box(tuple(base), tuple(extents))


# A loop has one variable for as long as any form uses it, whichever schedule that belongs to.
_variables: WeakValueDictionary[tuple[str, str, int], Var] = WeakValueDictionary()


def _variable(stage: str, loop: str, extent: int) -> Var:
    key = stage, loop, extent
    return _variables.get(key) or _variables.setdefault(key, Var(loop, extent))


class Nest:
    """One stage with its inferred bounds.

    Attributes:
        region: The box of its tensor that it computes.
        vars: A variable, with its extent, for each of the stage's loops.
        loops: Each of those variables with its loop.
        outer: The loops of other stages that enclose it, outermost first.
        depth: How many of those loops belong to its `host`.
        point: The value of each axis, as a form in `outer` and `vars`.
    """

    __slots__ = (
        "_can_roll", "_guards", "_reads", "depth", "extents", "host", "loops", "outer",
        "overflows", "point", "region", "stage", "vars", "window",
    )  # fmt: skip

    def __init__(self, stage: Stage, region: Box, host: Nest | None = None) -> None:
        definition = stage.definition
        self.stage = stage
        self.region = region
        self.host = host
        self.depth = 0
        self.outer: tuple[tuple[Var, Loop], ...] = ()
        if host and stage.attachment:
            self.depth = host.stage.position(stage.attachment.loop) + 1
            self.outer = (*host.outer, *host.loops[: self.depth])
        sizes = region.extents + definition.reduce_shape
        extents = dict(zip(definition.axis_names, sizes, strict=True))
        self.extents = relations.extended(extents, stage.relations)
        self.vars: tuple[Var, ...] = tuple(
            [_variable(stage.name, e.name, extents[e.name]) for e in stage.loops]
        )
        values = {var.name: affine.value_of(var) for var in self.vars}
        self.overflows = relations.axis_values(stage.relations, extents, values)
        self.loops: list[tuple[Var, Loop]] = list(zip(self.vars, stage.loops, strict=True))
        self.point = {axis: values[axis.name] for axis in definition.reduce_axes}
        for axis, base in zip(definition.axes, region.base, strict=True):
            value = values[axis.name]
            self.point[axis] = base + value if base.terms or base.const else value
        self._guards: tuple[Affine, ...] | None = None
        self._reads: list[Read] | None = None
        self._can_roll: bool | None = None
        self.window: rolling.Window | None = None
        if stage.settings.rolls:
            with suppress(legality.Illegal):  # which `global_checks` reports
                self.window = self.rolling_window()

    @property
    def domain(self) -> Sequence[Affine]:
        """For a follower, or a rolling producer: conditions on its axes."""
        if self.window:
            return self.window.fresh
        if self.host and not self.stage.computed_at:
            return _consumer_domain(self.stage.definition, self.host, self.depth)
        return ()

    @property
    def guards(self) -> tuple[Affine, ...]:
        """The conditions under which an iteration runs."""
        if self._guards is None:
            definition, guards = self.stage.definition, list(self.overflows.values())
            for axis, base in zip(definition.axes, self.region.base, strict=True):
                if base.terms or base.const:
                    value = self.point[axis]
                    if value.lo < 0:
                        guards.append(value)
                    if value.hi > axis.hi:
                        guards.append(affine.below(value, axis.extent))
            guards += [each.substitute(self.point) for each in (*definition.where, *self.domain)]
            self._guards = affine.undecided(guards) if guards else ()
        return self._guards

    @property
    def reads(self) -> list[Read]:
        if self._reads is None:
            point = self.point
            self._reads = [
                Read(tensor, tuple([index and index.substitute(point) for index in indices]))
                for tensor, indices in self.stage.definition.reads
            ]
        return self._reads

    def rolling_window(self) -> rolling.Window:
        """Plans the stage as a rolling buffer. Raises `Illegal` if it cannot be one."""
        guards, host = list[Affine](), self.host
        while host:
            guards, host = [*guards, *host.guards], host.host
        return rolling.window(self.stage, self.region.base, self.region.extents, self.outer, guards)

    @property
    def can_roll(self) -> bool:
        if self._can_roll is None:
            self._can_roll = legality.is_legal(self.rolling_window)
        return self._can_roll

    def lineage(self) -> dict[str, Stage]:
        """Returns the stage and all the stages that enclose it, by name."""
        return {self.stage.name: self.stage, **(self.host.lineage() if self.host else {})}

    @property
    def stored_at(self) -> list[Affine]:
        """The indices of the element that an iteration writes."""
        definition = self.stage.definition
        if definition.scatter:
            return [index.substitute(self.point) for index in definition.scatter.indices]
        return [self.point[axis] for axis in definition.axes]

    def moving(self, depth: int, in_block: bool) -> set[Var]:
        """Returns the variables that vary within one iteration of the `depth` outermost loops.

        `depth` counts the `outer` loops too. With `in_block`, all thread indices are included.
        """
        found = {
            *[var for var, _ in self.outer[depth:]],
            *self.vars[max(depth - len(self.outer), 0) :],
        }
        if in_block:
            loops = (*self.outer, *self.loops)
            found.update([var for var, e in loops if e.kind in THREADS or e.kind == VTHREAD])
        return found

    def tile(self, depth: int) -> list[tuple[Affine, int]]:
        """Returns each axis's (start, extent) in one iteration of the first `depth` loops."""
        moving = set(self.vars[depth:])
        return [self.point[axis].sweep(moving) for axis in self.stage.definition.axes]

    def box(self, depth: int) -> Box:
        return _clipped(self.tile(depth), self.stage.definition.shape)

    def init_depth(self) -> int:
        """Returns how many of the stage's loops enclose its reduction's initialisation."""
        if self.stage.init_before is not None:
            return self.stage.position(self.stage.init_before)
        loops = self.stage.loops
        return next((n for n, loop in enumerate(loops) if loop.reduces), len(loops))


class Storage(NamedTuple):
    """A stage's buffer: the box that it holds, and the loops around it, outermost first."""

    box: Box
    outer: tuple[tuple[Var, Loop], ...]
    is_whole: bool = False  # it outlives the loop nest, so it holds all of the tensor


def pitches(extents: Sequence[int], stage: Stage | None = None, line: int = LINE) -> list[int]:
    """Returns the size of a row-major buffer, followed by the stride of each dimension.

    The padding is what `stage` asks for. A separated row takes whole cache lines, plus a spare one.
    """
    settings = stage.settings if stage else PLAIN
    found, rules = [1], {dim: (factor, offset) for dim, factor, offset in settings.alignments}
    for dim in reversed(range(len(extents))):
        if stage and dim + 1 in settings.separators:
            step = line // min(BYTES[each] for each in fields(stage.definition.dtype))
            found[0] += -found[0] % step + step
        factor, offset = rules.get(dim, (1, 0))
        found[0] += (offset - found[0]) % factor
        found.insert(0, found[0] * extents[dim])
    return found


def hull(reads: Sequence[tuple[Affine | None, set[Var]]], extent: int) -> tuple[Affine, int]:
    """Returns one (start, extent) that covers several indices, each with its moving variables."""
    spans = []
    for index, moving in reads:
        if index is None:
            return affine.ZERO, extent
        spans.append(index.sweep(moving))
    if len(spans) == 1:
        return spans[0]
    terms = spans[0][0].terms
    if any(start.terms != terms for start, _ in spans):
        return affine.ZERO, extent
    first = min(start.const for start, _ in spans)
    return Affine(terms, first), max(start.const + size for start, size in spans) - first


def needed(
    tensor: str,
    shape: tuple[int, ...],
    depth: int,
    consumers: tuple[Nest, ...],
    in_block: bool,
) -> Box:
    """Returns the box that `consumers` read in one iteration of the `depth` outermost loops."""
    reads = [
        (read.indices, moving)
        for nest in consumers
        for moving in [nest.moving(depth, in_block)]
        for read in nest.reads
        if read.tensor == tensor
    ]
    if not reads:
        return whole(shape)
    if len(reads) == 1:
        ((indices, moving),) = reads
        pairs = zip(indices, shape, strict=True)
        return _clipped([at.sweep(moving) if at else (affine.ZERO, n) for at, n in pairs], shape)
    spans = [hull([(at[dim], moving) for at, moving in reads], n) for dim, n in enumerate(shape)]
    return _clipped(spans, shape)


def _tile_is_box(host: Nest, depth: int, tile: Sequence[tuple[Affine, int]]) -> bool:
    """Whether the inner loops fill `tile`. Each iteration writes a new point, so counting tells."""
    inner = host.loops[depth:]
    spatial = {var for var, loop in inner if loop.spatial}
    axes = {axis.name for axis in host.stage.definition.axes}
    return (
        not any(loop.spatial and loop.reduces for _, loop in inner)
        and all(name in axes or spatial.isdisjoint(c.vars) for name, c in host.overflows.items())
        and math.prod([var.extent for var in spatial]) == math.prod([n for _, n in tile])
    )


def _tiled_reads(consumer: Definition, host: Nest, depth: int) -> dict[Var, Affine]:
    """Returns where a follower reads each axis of its host that the loops around it tile."""
    tiled = legality.tiled_axes(host.lineage(), host.stage, depth)
    indices = next(r.indices for r in consumer.reads if r.tensor == host.stage.name)
    pairs = zip(host.stage.definition.axes, indices, strict=True)
    return {axis: index for axis, index in pairs if axis.name in tiled and index}


def _consumer_region(consumer: Definition, host: Nest, depth: int) -> Box:
    """Returns the box that a follower runs over."""
    spans, moving = {e: (affine.ZERO, e.extent) for e in consumer.axes}, set(host.vars[depth:])
    for axis, index in _tiled_reads(consumer, host, depth).items():
        if own := (index - index.const).as_var():
            start, extent = host.point[axis].sweep(moving)
            spans[own] = (start - index.const, extent)
    return _clipped(list(spans.values()), consumer.shape)


def _consumer_domain(consumer: Definition, host: Nest, depth: int) -> list[Affine]:
    """Returns the conditions that select a follower's points from its box."""
    axes, tile = host.stage.definition.axes, host.tile(depth)
    conditions, read_at = list(host.domain), _tiled_reads(consumer, host, depth)
    for axis, (start, extent) in zip(axes, tile, strict=True):
        if axis in read_at:
            offset = affine.of(axis) - start
            conditions += [offset, affine.below(offset, extent)]
    if not _tile_is_box(host, depth, tile):
        point = {axis.name: affine.ZERO for axis in host.stage.definition.reduce_axes}
        for axis, base in zip(axes, host.region.base, strict=True):
            point[axis.name] = affine.of(axis) - base
        owner = relations.loop_values(host.stage, host.extents, point)
        for var in host.vars[:depth]:
            miss = owner[var.name] - affine.value_of(var)
            conditions += [miss, -miss]
    return [condition.substitute(read_at) for condition in conditions]


@lru_cache(maxsize=128)
def _placed(stage: Stage, host: Nest | None, region: Box | None) -> Nest:
    """Builds a stage's nest. `region` is given only for an attached producer."""
    if host is None or stage.attachment is None:
        return Nest(stage, whole(stage.definition.shape))
    if region:
        return Nest(stage, region, host)
    depth = host.stage.position(stage.attachment.loop) + 1
    return Nest(stage, _consumer_region(stage.definition, host, depth), host)


class LoopNest:
    """The bounds of a whole graph. Each stage's `Nest` is inferred when it is first asked for.

    Equal graphs share one instance through `nests_of`, and with it the results stored in `memo`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.memo: dict[Any, Any] = {}
        self._nests: dict[str, Nest] = {}

    def __getitem__(self, name: str) -> Nest:
        if nest := self._nests.get(name):
            return nest
        stage, host, region = self.graph.stages[name], None, None
        if place := stage.attachment:
            host = self[place.host]
            if not place.after:
                depth = len(host.outer) + host.stage.loops.positions[place.loop] + 1
                shape, readers = stage.definition.shape, self.consumers(name)
                region = needed(name, shape, depth, readers, stage.scope == SHARED)
        # If another thread stored a nest first, keep it: attached stages already refer to it.
        return self._nests.setdefault(name, _placed(stage, host, region))

    def consumers(self, name: str) -> tuple[Nest, ...]:
        """Returns the nests that read a tensor, last first, which keeps recursion shallow."""
        return tuple(map(self.__getitem__, reversed(self.graph.wiring.readers[name])))

    def guests_at(self, name: str, position: int) -> list[Nest]:
        """Returns the nests that are attached to a stage's loop at `position`."""
        guests = (self[each.name] for each in self.graph.guests(name))
        return [nest for nest in guests if nest.depth == position + 1]

    def all(self) -> list[Nest]:
        """Returns all nests in order. Inferring consumers first keeps the recursion shallow."""
        return [self[name] for name in reversed(self.graph.stages)][::-1]

    def storage(self, name: str) -> Storage:
        """Returns a stage's buffer, which holds only the values that are live at one time."""
        nest = self[name]
        stage = nest.stage
        if window := nest.window:
            box = _clipped(window.spans, stage.definition.shape)
            if window.size < box.extents[window.ring]:
                base, extents = list(box.base), list(box.extents)
                base[window.ring], extents[window.ring] = affine.ZERO, window.size
                box = Box(tuple(base), tuple(extents), window.ring)
            return Storage(box, nest.outer[: window.depth])
        if stage.computed_at:
            return Storage(nest.region, nest.outer)
        places = [consumer.attachment for consumer in self.graph.consumers(name)]
        followers = [place for place in places if place and place.after and place.host == name]
        kept = name in self.graph.outputs or stage.definition.states
        if kept or not places or len(followers) < len(places):
            return Storage(whole(stage.definition.stored_shape), (), is_whole=True)
        depth = min([stage.position(place.loop) + 1 for place in followers])
        if stage.init_before and not any(loop.kind in TAGS for loop in stage.loops):
            depth = min(depth, nest.init_depth())  # a CPU's partial results are in the buffer
        return Storage(nest.box(depth), (*nest.outer, *nest.loops[:depth]))


nests_of = lru_cache(maxsize=256)(LoopNest)
