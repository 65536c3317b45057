"""The register tiles that suit a reduction on a target, each with a rough merit from 0 to 1."""

from __future__ import annotations

from metaschedule.codegen.compact.graph import Loop, Machine, Nest
from metaschedule.codegen.lowering.unrolling import most_vector_copies
from metaschedule.common.native import memory
from metaschedule.common.native.marks import cast, compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, fill, gcd, mixed, product
from metaschedule.envs.space.cpu.compiled.accesses import Access, packs_for_free, reuse
from metaschedule.envs.space.cpu.compiled.play import Chain
from metaschedule.envs.space.cpu.compiled.remembering import known, use_lasting

LATENCY = 4  # cycles of a multiply-add
KEEP_TILE = 0.6  # of the best merit


@compiled
def spatial_loops(nest: Nest) -> list[Loop]:
    return [loop for loop in nest.own if not loop.reduces and loop.extent > 1]


@compiled
def _packing_cost(nest: Nest, loops: list[Loop], read: Access, chain: Chain | None) -> float:
    """The copies of an element, for each use. One copy can serve all the blocks of a chain, but
    what a block computes itself is not packed."""
    uses = reuse(read, loops)
    if not chain:
        return 1.5 / uses
    in_all = nest.definition.iterations // product(read.tensor.shape)
    return 1.0 if read.tensor in chain.members else 1.5 / max(uses, in_all)


@compiled
def axis_merits(
    nest: Nest, loops: list[Loop], accesses: list[Access], lanes: int, chain: Chain | None
) -> list[float]:
    """How well each of the loops would fill vectors, less what strided access would cost."""
    merits, depth = empty(float), product(nest.definition.reduce_shape)
    for loop in loops:
        cost = 1.0 if accesses[0].along(loop) == 1 else 1.05 + 2 * lanes / depth
        for read in accesses[1:]:
            if read.is_strided(loop) and not packs_for_free(nest, read.tensor, loop):
                gather = 0.5 if read.along(loop) == 2 else lanes
                cost += min(gather, lanes * _packing_cost(nest, loops, read, chain))
        merits.append(fill(loop.extent, lanes) / cost)
    return merits


@compiled_class
class Tile:
    """It is `width` along the vector loop, and over 1 along at most two other loops."""

    merit: float
    width: int
    first: int  # the positions of those loops, or 0; and their sizes
    first_size: int
    second: int
    second_size: int

    def size(self, position: int) -> int:
        if position in (0, self.first):
            return self.first_size if position else self.width
        return self.second_size if position == self.second else 1


@compiled_class
class Problem:
    """What the tiles depend on. Loops go by position, with the vector loop first."""

    machine: Machine
    lanes: int
    extents: list[int]
    uses: list[int]  # for each read, a bit for each loop that it depends on
    exact: int  # a bit for each loop that a tile must divide
    widths: list[int]  # along the vector loop

    def key(self) -> int:
        key = mixed(
            mixed(self.lanes, self.exact), self.machine.registers + 256 * self.machine.vector_pipes
        )
        for each in self.extents + [-1] + self.uses + [-1] + self.widths:
            key = mixed(key, each)
        return key

    def _step_cycles(self, tile: Tile, width: int, first: int, second: int) -> float:
        """Of the whole tile, or of one at the end of a loop, which has these smaller sizes."""
        vectors, loads = ceil_div(width, self.lanes), 0
        for used in self.uses:
            rows = (first if used >> tile.first & 1 else 1) * (
                second if used >> tile.second & 1 else 1
            )
            loads += rows * (vectors if used & 1 else 1)
        work = vectors * first * second / self.machine.vector_pipes
        return max(max(work, loads / 2), LATENCY) + 0.1 * loads

    def merit(self, tile: Tile) -> float:
        """0 for a tile that is not allowed."""
        columns, points = self.extents[0], product(self.extents)
        rows = self.extents[tile.first] if tile.first else 1
        planes = self.extents[tile.second] if tile.second else 1
        ragged = (columns % tile.width > 0) | (rows % tile.first_size > 0) << tile.first
        if self.exact & (ragged | (planes % tile.second_size > 0) << tile.second):
            return 0.0
        cycles = 0.0
        for tails in range(8):
            width, count = _run(columns, tile.width, tails & 4)
            first, more = _run(rows, tile.first_size, tails & 2)
            second, most = _run(planes, tile.second_size, tails & 1)
            if width and first and second:
                times = count * more * most * (points // (columns * rows * planes))
                cycles += self._step_cycles(tile, width, first, second) * times
        return (
            (0.97 if tile.second else 1)
            * points
            / (self.lanes * self.machine.vector_pipes * cycles)
        )

    def _consider(self, tile: Tile, least: float, kept: list[Tile]) -> float:
        merit = self.merit(tile)
        if merit >= least:
            kept.append(
                Tile(merit, tile.width, tile.first, tile.first_size, tile.second, tile.second_size)
            )
        return merit

    def search(self, least: float, kept: list[Tile]) -> float:
        """Keeps the tiles with at least this merit. Returns the best merit."""
        best, count = 0.0, len(self.extents)
        for width in self.widths:
            # One row of operands stays loaded.
            budget = max((self.machine.registers - 1) // ceil_div(width, self.lanes) - 1, 1)
            tile = Tile(0.0, width, 0, 1, 0, 1)
            best = max(best, self._consider(tile, least, kept))
            for first in range(1, count):
                for size in range(2, min(self.extents[first], budget) + 1):
                    tile.first, tile.first_size, tile.second, tile.second_size = first, size, 0, 1
                    best = max(best, self._consider(tile, least, kept))
                    for second in range(first + 1, count):
                        for other in range(2, min(self.extents[second], budget // size) + 1):
                            tile.second, tile.second_size = second, other
                            best = max(best, self._consider(tile, least, kept))
        return best


@compiled
def _run(extent: int, size: int, is_tail: int) -> tuple[int, int]:
    """The size and the number of a loop's whole tiles, or of its tail."""
    return (extent % size, 1) if is_tail else (size, extent // size)


@compiled
def widths_of(extent: int, lanes: int) -> list[int]:
    return [min((n + 1) * lanes, extent) for n in range(most_vector_copies(extent, lanes))]


@compiled_class
class Tiles:
    items: list[Tile]


@compiled
def _remembered(key: int) -> list[Tile]:
    """The list is empty if the key is new."""
    slot = known(key)
    if not slot.value:
        slot.value = cast(int, Tiles(empty(Tile)))
    return cast(Tiles, slot.value).items


@compiled
def _good_tiles(problem: Problem, key: int) -> list[Tile]:
    tiles = _remembered(key)
    if not tiles:
        best = problem.search(2.0**62, tiles)
        if not best:  # no whole number of vectors divides the loop, so take part of one
            problem.widths = [gcd(problem.extents[0], problem.lanes)]
            best = problem.search(2.0**62, tiles)
        problem.search(KEEP_TILE * best, tiles)
    return tiles


@compiled
def _keep_best(best: list[Tile], tile: Tile, position: int) -> None:
    for n, each in enumerate(best):
        if each.size(position) == tile.size(position):
            best[n] = tile if tile.merit > each.merit else each
            return
    best.append(tile)
    for n in range(len(best) - 1, 0, -1):
        if best[n - 1].size(position) > tile.size(position):
            best[n - 1], best[n] = tile, best[n - 1]


@compiled
def best_tiles(problem: Problem, chosen: list[int]) -> list[Tile]:
    """Of the good tiles that have the `chosen` sizes along the first loops, the best for each size
    along the next, in the order of those sizes.

    Each thread remembers them, since they take longer to find than all the rest of an episode. The
    list is good until the next call.
    """
    whole = problem.key()
    earlier, key = use_lasting(), mixed(whole, 0)
    for size in chosen:
        key = mixed(key, size)
    best = _remembered(key)
    if not best:
        for tile in _good_tiles(problem, whole):
            n = 0
            while n < len(chosen) and tile.size(n) == chosen[n]:
                n += 1
            if n == len(chosen):
                _keep_best(best, tile, n)
    memory.use(earlier)
    return best
