"""Tiles a reduction around a register tile. Sizes need not divide; the tails are peeled.

    parallel blocks                      one fused loop
      reduction blocks
        tiles of the block
          the rest of the reduction      partly unrolled
            rows, then a few vectors     the accumulators

Each size is a multiple of the one inside it, so an axis has one tail at most.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache, partial

from metaschedule.codegen.affine import Part
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.schedule.stage import Attachment
from metaschedule.envs.space.analysis import (
    ALWAYS_PARALLEL,
    Access,
    accesses,
    arrange,
    ask_parallel,
    ceil_div,
    fill,
    follower,
    packs_for_free,
)
from metaschedule.envs.space.constants import unless_ahead
from metaschedule.envs.space.cpu import register_tiles
from metaschedule.envs.space.cpu.split_reduction import shares_operands
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect, Tiling
from metaschedule.envs.space.rules.tile_tree import Tiles

MAX_UNROLLED = 320  # vector updates in one pass of the innermost loop
MIN_DEPTH, MAX_DEPTH = 32, 4096  # steps between loading the accumulators and storing them
FEW_USES = 16
SHARPNESS = 8  # how strongly sampling prefers the choices that look better


@lru_cache(maxsize=4096)
def _periods(definition: Definition) -> dict[str, int]:
    """Axes that an index divides: groups of channels, or the phases of a transposed stride."""
    periods: dict[str, int] = {}
    for read in definition.reads:
        for atom in (atom for index in read.indices if index for atom in index.terms):
            axis = (atom.arg - atom.arg.const).as_var() if isinstance(atom, Part) else None
            if isinstance(atom, Part) and axis in definition.axes and atom.by < axis.extent:
                periods.setdefault(axis.name, atom.by)
    return periods


@lru_cache(maxsize=4096)
def _block_sizes(count: int, cores: int, exact: bool) -> tuple[int, ...]:
    """Tiles to a block, for an axis of `count` tiles: each makes its blocks as even as can be."""
    powers = [2**n for n in range(min(count.bit_length(), 8))]
    parts = {*powers, 3, cores, 2 * cores, 3 * cores, *(ceil_div(count, n) for n in powers)}
    return tuple(
        sorted(n for n in {ceil_div(count, p) for p in parts} if not exact or count % n == 0)
    )


@lru_cache(maxsize=4096)
def _balanced(
    sizes: tuple[int, ...], count: int, cores: int, others: int, real: float
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """The sizes that keep the cores busy, with their weights. The other axes can give `others`
    jobs, whose share of real work is `real`."""
    balance = {}
    for size in sizes:
        most = others * ceil_div(count, size)
        even = (real * fill(count, size)) ** (1 / ceil_div(most, cores))
        balance[size] = even * fill(most, cores)
    kept = tuple([n for n, each in balance.items() if each >= 0.7 * max(balance.values())])
    return kept, tuple([balance[n] ** SHARPNESS for n in kept])


def _of_tile(fixed: int, each: int, tree: Tiles, others: int, lanes: int, size: int) -> Effect:
    return Effect(fixed + each * size, tree.branches[size].merit, others * -(-size // lanes))


def _of_block(fixed: int, each: int, others: int, count: int, size: int) -> Effect:
    return Effect(fixed + each * size, 0, 0, 0, others * -(-count // size))


class _Stage:
    def __init__(self, draft: Draft, name: str) -> None:
        self.draft, self.name = draft, name
        self.definition = definition = draft.definition(name)
        self.lanes = draft.target.lanes(definition.dtype)
        self.cycles = definition.iterations / self.lanes
        stage = draft.schedule[name]
        self.exact = {stage.split(axis, by)[1] for axis, by in _periods(definition).items()}
        self.extents = stage.extents
        loops = draft.schedule.graph.stages[name].loops
        self.spatial = [e.name for e in loops if not e.reduces and self.extents[e.name] > 1]
        self.summed = [e.name for e in loops if e.reduces and self.extents[e.name] > 1]
        self.accesses = accesses(draft, name)
        self.tile = dict.fromkeys(self.spatial, 1)
        self.block = dict(self.extents)  # what one block covers of each loop

    def footprint(self, sizes: dict[str, int]) -> float:
        total = 0
        for access in self.accesses:
            count = 1
            for loop in access.strides:
                count *= sizes.get(loop, 1)
            total += count
        return total * BYTES[self.definition.dtype]

    def footprint_along(self, sizes: dict[str, int], loop: str) -> tuple[int, int]:
        """The bytes that do not depend on the size of `loop`, and those for each of its steps."""
        parts, sizes = [0, 0], sizes | {loop: 1}
        for access in self.accesses:
            count = BYTES[self.definition.dtype]
            for each in access.strides:
                count *= sizes.get(each, 1)
            parts[loop in access.strides] += count
        return parts[0], parts[1]

    def accumulators(self, tile: dict[str, int], vector: str) -> int:
        return math.prod(tile.values()) // tile[vector] * ceil_div(tile[vector], self.lanes)

    def reuse(self, read: Access) -> int:
        return math.prod([n for loop, n in self.extents.items() if loop not in read.strides])

    def ask_register_tile(self) -> Asking[str]:
        draft, name, lanes = self.draft, self.name, self.lanes
        if name in draft.lane_partials:
            vector = self.spatial[-1]
        else:
            merits = register_tiles.good_axes(draft, name)
            vector = yield Decision(
                f"{name}.vector_axis",
                "axis",
                list(merits),
                [m**SHARPNESS for m in merits.values()],
                name,
                effect=lambda loop: Effect(vector_use=merits[loop]),
            )
        order = [vector, *(loop for loop in reversed(self.spatial) if loop != vector)]
        tree = register_tiles.tiles(
            tuple(self.extents[loop] for loop in order),
            tuple(tuple(loop in read.strides for loop in order) for read in self.accesses[1:]),
            tuple(loop in self.exact for loop in order),
            (self.extents[vector],) if name in draft.lane_partials else (),
            lanes,
            draft.target,
        )
        for loop in order:
            rest = self.accumulators(self.tile, vector), lanes if loop == vector else 1
            effect = partial(_of_tile, *self.footprint_along(self.tile, loop), tree, *rest)
            self.tile[loop] = yield Decision(
                f"{name}.registers.{loop}", "vector" if loop == vector else "registers",
                list(tree.branches), [each.merit**SHARPNESS for each in tree.branches.values()],
                name, self.extents[loop], effect, f"{name}.{loop}",
            )  # fmt: skip
            tree = tree.branches[self.tile[loop]]
        return str(vector)

    def ask_blocks(self) -> Asking[int]:
        """Returns the number of blocks. Choices that would starve the cores are left out."""
        cores = self.draft.target.parallel_units if self.cycles > ALWAYS_PARALLEL / 10 else 1
        counts = {loop: ceil_div(self.extents[loop], self.tile[loop]) for loop in self.spatial}
        jobs, later, real = 1, math.prod(counts.values()), 1.0
        for loop, count in counts.items():
            later //= count
            if count == 1:
                continue
            every = _block_sizes(count, self.draft.target.parallel_units, loop in self.exact)
            sizes, weights = _balanced(every, count, cores, jobs * later, real)
            fixed, each = self.footprint_along(self.block, loop)
            effect = partial(_of_block, fixed, each * self.tile[loop], jobs, count)
            size = yield Decision(
                f"{self.name}.block.{loop}", "tile", sizes, weights, self.name, count, effect,
                f"{self.name}.{loop}",
            )  # fmt: skip
            self.block[loop] = size * self.tile[loop]
            jobs, real = jobs * ceil_div(count, size), real * fill(count, size)
        return jobs

    def arrives_in_order(self, read: Access, vector: str) -> bool:
        """Whether it can be packed at no cost, so that any tile reads it as one stream."""
        packs = self.name not in self.draft.lane_partials
        return packs and packs_for_free(self.draft, self.name, read.tensor, vector)

    def ask_depth(self, vector: str) -> Asking[str | None]:
        """Returns the reduction loop that is cut into blocks, if one is."""
        if not self.summed:
            return None
        loop = max(self.summed, key=self.extents.__getitem__)
        extent = self.extents[loop]
        others = math.prod(self.extents[each] for each in self.summed) // extent
        # An operand that is used only a few times comes from far away, and is best read a few
        # whole rows at a time. Otherwise short passes only cost more trips of the accumulators.
        reads = [each for each in self.accesses[1:] if not self.arrives_in_order(each, vector)]
        reuse = min(self.reuse(read) for read in reads or self.accesses)
        least = 4 if reuse <= FEW_USES else MIN_DEPTH if self.cycles > ALWAYS_PARALLEL else 128
        halves = {ceil_div(extent, 2**n) for n in range(1, extent.bit_length())}
        sizes = {ceil_div(size, 8) * 8 if size > 4 else size for size in halves}
        choices = [n for n in sorted(sizes) if n < extent and least <= n * others <= MAX_DEPTH]
        choices.append(extent)
        typical = 16 if reuse <= FEW_USES else 1024
        fixed, each = self.footprint_along(self.block | self.tile, loop)
        self.block[loop] = yield Decision(
            f"{self.name}.depth",
            "reduction_tile",
            choices,
            [min(size * others, typical) * (2 if size == extent else 1) for size in choices],
            self.name,
            extent,
            lambda size: Effect(fixed + each * size),
        )
        return loop if self.block[loop] < extent else None

    def ask_unroll(self, loops: list[str], vector: str) -> Asking[None]:
        """`loops` are the reduction loops around the register tile."""
        count, size = self.accumulators(self.tile, vector), self.footprint(self.tile)
        extents = [self.block[loop] for loop in self.summed]
        steps, whole = {1}, 1
        for extent in reversed(extents):
            steps |= {whole * n for n in (2, 4, 8) if whole == 1 and 2 * n <= extent}
            whole *= extent
            steps.add(whole)
        choices = sorted(n for n in steps if n == 1 or n * count <= MAX_UNROLLED)
        left = yield Decision(
            f"{self.name}.unroll", "unroll", choices,
            [min(n * count, 48, 4000 / (n * count)) for n in choices], self.name, whole,
            lambda n: Effect(n * size, 0, count),
        )  # fmt: skip
        for loop, extent in zip(reversed(loops), reversed(extents), strict=True):
            if left > 1:
                self.draft.schedule[self.name].unroll(loop, None if left >= extent else left)
                left //= extent

    def ask_order(self, level: str, loops: dict[str, str], vector: str) -> Asking[list[str]]:
        """The loops of one level, with that of the vector axis outermost or innermost."""
        others = [loop for axis, loop in loops.items() if axis != vector]
        if vector not in loops or not others:
            return list(loops.values())
        order = yield Decision(f"{self.name}.{level}", "order", ("outer", "inner"), stage=self.name)
        return [loops[vector], *others] if order == "outer" else [*others, loops[vector]]

    def schedule(self) -> Asking[None]:
        draft, name = self.draft, self.name
        stage = draft.schedule[name]
        vector = yield from self.ask_register_tile()
        jobs = yield from self.ask_blocks()
        cut = yield from self.ask_depth(vector)
        blocks, tiles, inner = dict[str, str](), dict[str, str](), dict[str, str]()
        for loop in self.spatial:
            size, extent = self.tile[loop], self.extents[loop]
            sizes = [ceil_div(extent, self.block[loop]), ceil_div(self.block[loop], size), size]
            levels = [
                level for level, n in zip((blocks, tiles, inner), sizes, strict=True) if n > 1
            ]
            factors = [n for n in sizes if n > 1][1:]
            parts = stage.split(loop, factors=factors) if factors else (loop,)
            for level, part in zip(levels, parts, strict=True):
                level[loop] = part
        passes, summed = [], list(self.summed)
        if cut:
            first, summed[summed.index(cut)] = stage.split(cut, self.block[cut])
            passes = [first]
        outer = yield from self.ask_order("block_order", blocks, vector)
        middle = yield from self.ask_order("tile_order", tiles, vector)
        rows = [loop for axis, loop in inner.items() if axis != vector]
        lanes = [inner[vector]] if vector in inner else []
        arrange(draft.schedule, name, [*outer, *passes, *middle, *summed, *rows, *lanes])
        outer = [stage.fuse(*outer)] if len(outer) > 1 else outer
        if (yield from ask_parallel(name, draft.target.parallel_units, self.cycles, jobs)):
            stage.parallel(outer[0])
        for loop in rows:
            stage.unroll(loop)
        for loop in lanes:
            stage.vectorize(loop)
        yield from self.ask_unroll(summed, vector)
        tiling = Tiling(name, (*outer, *passes, *middle), inner.get(vector), tuple(rows))
        places = {"block": outer} if cut else {"tile": middle, "block": outer}
        yield from self.ask_fusion(tiling, {k: v[-1] for k, v in places.items() if v}, bool(cut))

    def ask_fusion(
        self, tiling: Tiling, loops: dict[str, str], several_passes: bool
    ) -> Asking[None]:
        """Moves the elementwise consumers in. With none, a block may be summed in a cache."""
        draft, s, name = self.draft, self.draft.schedule, self.name
        consumer = follower(draft, name)
        if consumer is None and several_passes and loops:
            size = self.footprint(self.block)
            cached = yield Decision(
                f"{name}.cache_write",
                "fusion",
                (0, 1),
                (3, 1),
                name,
                effect=lambda on: Effect(size * on),
            )
            name, consumer = (s.cache_write(name, "global"), name) if cached else (name, None)
        draft.tilings[name] = tiling
        if consumer is None or not loops:
            return
        sizes = {"tile": self.footprint(self.tile), "block": self.footprint(self.block)}
        where = yield Decision(
            f"{self.name}.fusion", "fusion", list(loops), [3, 1][: len(loops)], name,
            effect=lambda at: Effect(sizes[at]),
        )  # fmt: skip
        at = Attachment(name, loops[where], after=True)
        while is_legal(placement.attach, s.graph, s.graph.stages[consumer], at):
            s[consumer].reverse_compute_at(at.host, at.loop)
            host, consumer = consumer, follower(draft, consumer)
            if consumer is None:
                break
            at = Attachment(host, s[host].fuse(), after=True)


@dataclass(frozen=True)
class RegisterTiling:
    def __call__(self, draft: Draft) -> Asking[None]:
        for name in draft.consumers_first():
            stage = draft.schedule.graph.stages[name]
            if (
                stage.definition.reducer
                and math.prod(stage.definition.shape) > 1
                and not (stage.relations or stage.attachment or name in draft.combiners)
                and (name not in draft.lane_partials or shares_operands(draft, name))
            ):
                yield from unless_ahead(draft, name, _Stage(draft, name).schedule())
