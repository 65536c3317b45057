"""Bounds inference: the one analysis behind features, masks, printing and lowering.

Reading guide. Each stage computes a box of its tensor, whose size is constant and whose corner is
a form in the loops around it.

- A root computes everything.
- An attached producer computes a box that holds all that its consumers read in one iteration
  (`needed`). The box may be too large, which costs time alone. In shared memory it holds what
  all the threads of a block read. A `rolling` one skips what an earlier iteration has computed.
- An attached consumer must compute each of its points exactly once (`_finished`). It runs over
  the box around its host's tile. Where that tile is not a box, as under a fused loop that was split
  across rows, a condition keeps the points whose input this very iteration produced.

Whatever may fall outside a tensor or a split gets a guard. A stage's result is cached under all
that it depends on, so schedules that differ in one stage share the work on the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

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
    Fuse,
    Graph,
    Loop,
    Split,
    Stage,
)

LINE = 64  # bytes


@dataclass(frozen=True, eq=False, slots=True)
class Box:
    """Only `_box` makes them, so they compare by identity."""

    base: tuple[Affine, ...]
    extents: tuple[int, ...]
    ring: int | None = None  # a dimension that wraps around

    def local(self, indices: Sequence[Affine]) -> list[Affine]:
        found = [index - base for index, base in zip(indices, self.base, strict=True)]
        if self.ring is not None:
            found[self.ring] %= self.extents[self.ring]
        return found


_box = lru_cache(maxsize=2048)(Box)


@lru_cache(maxsize=1024)
def whole(shape: tuple[int, ...]) -> Box:
    return _box((affine.ZERO,) * len(shape), shape)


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
    return _box(tuple(base), tuple(extents))


@lru_cache(maxsize=8192)
def _variable(stage: str, loop: str, extent: int) -> tuple[Var, Affine]:
    """Schedules share their loops' variables, and so the work of simplifying forms in them."""
    var = Var(loop, extent)
    return var, affine.of(var) if extent > 1 else affine.ZERO


class _Frame(NamedTuple):
    """What follows from a stage's splits and fusions, wherever it is and whatever it reads."""

    extents: dict[str, int]
    variables: dict[str, Var]
    values: dict[str, Affine]
    overflows: dict[str, Affine]


@lru_cache(maxsize=512)
def _frame(
    stage: str, axes: tuple[str, ...], sizes: tuple[int, ...], steps: tuple[Split | Fuse, ...]
) -> _Frame:
    extents = relations.extended(dict(zip(axes, sizes, strict=True)), steps)
    gone = {
        name
        for step in steps
        for name in ([step.parent] if isinstance(step, Split) else step.parts)
    }
    variables, values = {}, {}
    for name, extent in extents.items():
        if name not in gone:
            variables[name], values[name] = _variable(stage, name, extent)
    return _Frame(extents, variables, values, relations.axis_values(steps, extents, values))


class Nest:
    """One stage's loops, with their extents, in their place.

    `vars` has a variable for each loop, and `outer` the loops of other stages around them. `point`
    gives each axis as a form in those variables, `reads` each load's indices, and `guards` the
    conditions under which an iteration runs.
    """

    __slots__ = (
        "_guards", "_reads", "depth", "domain", "extents", "host", "outer", "overflows", "point",
        "region", "stage", "vars", "window",
    )  # fmt: skip

    def __init__(
        self, stage: Stage, region: Box, host: Nest | None = None, domain: Sequence[Affine] = ()
    ) -> None:
        definition = stage.definition
        self.stage = stage
        self.region = region
        self.host = host
        self.domain = domain  # for a follower, or a rolling producer: conditions on its axes
        self.depth = 0
        self.outer: tuple[tuple[Var, Loop], ...] = ()
        if host and stage.attachment:
            self.depth = host.stage.position(stage.attachment.loop) + 1
            around = zip(host.vars[: self.depth], host.stage.loops, strict=False)
            self.outer = (*host.outer, *around)
        sizes = region.extents + definition.reduce_shape
        frame = _frame(stage.name, definition.axis_names, sizes, stage.relations)
        self.extents, variables, values, self.overflows = frame
        self.vars: tuple[Var, ...] = tuple([variables[loop.name] for loop in stage.loops])
        self.point = {axis: values[axis.name] for axis in definition.reduce_axes}
        for axis, base in zip(definition.axes, region.base, strict=True):
            value = values[axis.name]
            self.point[axis] = base + value if base.terms or base.const else value
        self._guards: tuple[Affine, ...] | None = None
        self._reads: list[Read] | None = None
        self.window: rolling.Window | None = None
        if stage.settings.rolls:
            with suppress(legality.Illegal):  # which `global_checks` reports
                self.window = self.rolling_window()
                self.domain = self.window.fresh

    @property
    def guards(self) -> tuple[Affine, ...]:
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
        """What its stage would keep as a rolling buffer. Raises `Illegal` if it cannot be one."""
        guards, host = list[Affine](), self.host
        while host:
            guards, host = [*guards, *host.guards], host.host
        return rolling.window(self.stage, self.region.base, self.region.extents, self.outer, guards)

    @property
    def can_roll(self) -> bool:
        return legality.is_legal(self.rolling_window)

    def lineage(self) -> dict[str, Stage]:
        """Its stage and those that it is inside."""
        return {self.stage.name: self.stage, **(self.host.lineage() if self.host else {})}

    @property
    def loops(self) -> list[tuple[Var, Loop]]:
        return list(zip(self.vars, self.stage.loops, strict=True))

    @property
    def stored_at(self) -> list[Affine]:
        """The indices that it writes."""
        definition = self.stage.definition
        if definition.scatter:
            return [index.substitute(self.point) for index in definition.scatter.indices]
        return [self.point[axis] for axis in definition.axes]

    def moving(self, depth: int, in_block: bool) -> set[Var]:
        """The variables that run during one iteration of the `depth` outermost loops of all:
        in one thread, or `in_block` in all that run it side by side."""
        found = {
            *[var for var, _ in self.outer[depth:]],
            *self.vars[max(depth - len(self.outer), 0) :],
        }
        if in_block:
            loops = (*self.outer, *self.loops)
            found.update([var for var, e in loops if e.kind in THREADS or e.kind == VTHREAD])
        return found

    def tile(self, depth: int) -> list[tuple[Affine, int]]:
        """(start, extent) on each axis, of what one iteration of its first `depth` loops writes."""
        moving = set(self.vars[depth:])
        return [self.point[axis].sweep(moving) for axis in self.stage.definition.axes]

    def box(self, depth: int) -> Box:
        return _clipped(self.tile(depth), self.stage.definition.shape)

    def init_depth(self) -> int:
        """How many of its loops stand outside a reduction's initialisation."""
        if self.stage.init_before is not None:
            return self.stage.position(self.stage.init_before)
        loops = self.stage.loops
        return next((n for n, loop in enumerate(loops) if loop.reduces), len(loops))


class Storage(NamedTuple):
    """A stage's buffer: the box that it holds, and the loops around it, outermost first."""

    box: Box
    outer: tuple[tuple[Var, Loop], ...]


def pitches(extents: Sequence[int], stage: Stage | None = None, line: int = LINE) -> list[int]:
    """The size of a row-major buffer, and then the stride of each dimension, padded as `stage`
    asks. A separate row is whole lines of `line` bytes, with one to spare."""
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
    """One interval for several indices, each with the variables that run."""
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


@lru_cache(maxsize=256)
def needed(
    tensor: str,
    shape: tuple[int, ...],
    depth: int,
    consumers: tuple[Nest, ...],
    in_block: bool,
) -> Box:
    """What `consumers` read of a tensor in one iteration of the `depth` outermost loops."""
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


def _is_box(host: Nest, depth: int, tile: Sequence[tuple[Affine, int]]) -> bool:
    """Distinct iterations write distinct points, so as many of them as the box holds fill it."""
    inner = list(zip(host.vars[depth:], host.stage.loops[depth:], strict=True))
    spatial = {var for var, loop in inner if loop.spatial}
    axes = {axis.name for axis in host.stage.definition.axes}
    return (
        not any(loop.spatial and loop.reduces for _, loop in inner)
        and all(name in axes or spatial.isdisjoint(c.vars) for name, c in host.overflows.items())
        and math.prod([var.extent for var in spatial]) == math.prod([n for _, n in tile])
    )


@lru_cache(maxsize=256)
def _finished(consumer: Definition, host: Nest, depth: int) -> tuple[Box, list[Affine]]:
    """The box that a consumer runs over, and the conditions that leave exactly its points."""
    axes = host.stage.definition.axes
    tile = host.tile(depth)
    tiled = legality.tiled_axes(host.lineage(), host.stage, depth)
    indices = next(r.indices for r in consumer.reads if r.tensor == host.stage.name)
    spans = {axis: (affine.ZERO, axis.extent) for axis in consumer.axes}
    conditions = list(host.domain)
    read_at: dict[Var, Affine] = {}
    for axis, index, (start, extent) in zip(axes, indices, tile, strict=True):
        if axis.name in tiled and index is not None:
            read_at[axis] = index
            offset = affine.of(axis) - start
            conditions += [offset, affine.below(offset, extent)]
            if own := (index - index.const).as_var():
                spans[own] = (start - index.const, extent)
    if not _is_box(host, depth, tile):
        point = {axis.name: affine.ZERO for axis in host.stage.definition.reduce_axes}
        for axis, base in zip(axes, host.region.base, strict=True):
            point[axis.name] = affine.of(axis) - base
        owner = relations.loop_values(host.stage, host.extents, point)
        for var in host.vars[:depth]:
            miss = owner[var.name] - (affine.of(var) if var.hi else affine.ZERO)
            conditions += [miss, -miss]
    region = _clipped(list(spans.values()), consumer.shape)
    return region, [condition.substitute(read_at) for condition in conditions]


@lru_cache(maxsize=1024)
def _placed(stage: Stage, host: Nest | None, region: Box | None) -> Nest:
    """`region` is that of an attached producer."""
    if host is None or stage.attachment is None:
        return Nest(stage, whole(stage.definition.shape))
    if region:
        return Nest(stage, region, host)
    depth = host.stage.position(stage.attachment.loop) + 1
    region, domain = _finished(stage.definition, host, depth)
    return Nest(stage, region, host, domain)


class LoopNest:
    """The bounds of a whole graph, worked out stage by stage as they are asked for.

    Equal graphs share one, through `nests_of`, and so share whatever else is noted in its `memo`.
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
        # If another thread was quicker, its guests already use that one's variables.
        return self._nests.setdefault(name, _placed(stage, host, region))

    def consumers(self, name: str) -> tuple[Nest, ...]:
        """The last first, which keeps recursion shallow."""
        return tuple(map(self.__getitem__, reversed(self.graph.wiring.readers[name])))

    def all(self) -> list[Nest]:
        """In the graph's order. Consumers are worked out first, which keeps recursion shallow."""
        return [self[name] for name in reversed(self.graph.stages)][::-1]

    def storage(self, name: str) -> Storage:
        """A buffer holds no more than is alive at once."""
        nest = self[name]
        stage = nest.stage
        if window := nest.window:
            box = _clipped(window.spans, stage.definition.shape)
            if window.size < box.extents[window.ring]:
                base, extents = list(box.base), list(box.extents)
                base[window.ring], extents[window.ring] = affine.ZERO, window.size
                box = _box(tuple(base), tuple(extents), window.ring)
            return Storage(box, nest.outer[: window.depth])
        if stage.attachment and not stage.attachment.after:
            return Storage(nest.region, nest.outer)
        places = [consumer.attachment for consumer in self.graph.consumers(name)]
        followers = [place for place in places if place and place.after and place.host == name]
        kept = name in self.graph.outputs or stage.definition.states
        if kept or not places or len(followers) < len(places):
            return Storage(whole(stage.definition.stored_shape), ())
        depth = min([stage.position(place.loop) + 1 for place in followers])
        if stage.init_before and not any(loop.kind in TAGS for loop in stage.loops):
            depth = min(depth, nest.init_depth())  # a CPU's partial results are in the buffer
        around = zip(nest.vars[:depth], stage.loops, strict=False)
        return Storage(nest.box(depth), (*nest.outer, *around))


nests_of = lru_cache(maxsize=1024)(LoopNest)
