"""The questions of `RegisterTiling` about sizes: of the tile, the blocks and the passes."""

from __future__ import annotations

import math

from metaschedule.codegen.compact.graph import Loop, Machine, Nest, Stage
from metaschedule.codegen.compact.names import Name, join, word
from metaschedule.common.native.marks import UNSET, compiled, compiled_class, empty
from metaschedule.common.native.numbers import add_in_order, ceil_div, fill, largest, product
from metaschedule.envs.space.analysis import ALWAYS_PARALLEL
from metaschedule.envs.space.cpu.compiled import play as kinds
from metaschedule.envs.space.cpu.compiled import register_tiles
from metaschedule.envs.space.cpu.compiled.accesses import Access, packs_for_free, reuse
from metaschedule.envs.space.cpu.compiled.play import (
    Chain,
    Play,
    Question,
    ask,
    question_on,
    recall,
)

MIN_DEPTH, MAX_DEPTH = 32, 4096  # steps between loading the accumulators and storing them
FEW_USES = 16
KEEP_AXIS, KEEP_BLOCK = 0.4, 0.7  # of the best merit
SHARPNESS = 8.0  # how strongly sampling prefers the choices that look better


@compiled_class
class Sizes:
    """Loops of one iteration are left out of the lists. `tile` and `block` go by level."""

    machine: Machine
    nest: Nest
    accesses: list[Access]
    spatial: list[Loop]
    summed: list[Loop]
    exact: list[int]  # the slots of the loops that sizes must divide
    is_lane_partial: bool
    lanes: int
    cycles: float
    chain: Chain | None  # whose block it is computed in
    vector: Loop = UNSET
    tile: list[int] = UNSET
    block: list[int] = UNSET  # what one block, and one pass of the reduction, cover of each loop
    jobs: int = 1  # the blocks
    cut: Loop | None = None  # the reduction loop that is taken in several passes

    @property
    def stage(self) -> Stage:
        return self.nest.stage

    @property
    def accumulators(self) -> int:
        count = 1
        for loop in self.spatial:
            count *= ceil_div(self.tile[loop.level], self.lanes if loop is self.vector else 1)
        return count

    def footprint_along(self, sizes: list[int], loop: Loop) -> tuple[float, float]:
        """Of a tile of these sizes: the bytes that do not depend on its size along one loop, and
        those for each step of that."""
        fixed = each = 0.0
        for access in self.accesses:
            nbytes = float(self.nest.definition.width)
            for level, stride in enumerate(access.strides):
                nbytes *= sizes[level] if stride and level != loop.level else 1
            if access.along(loop):
                each += nbytes
            else:
                fixed += nbytes
        return fixed, each

    def footprint(self, sizes: list[int]) -> float:
        fixed, each = self.footprint_along(sizes, self.vector)
        return fixed + each * sizes[self.vector.level]

    def _on_loop(self, topic: Name, loop: Loop, kind: int, extent: int) -> Question:
        question = question_on(self.stage, join(topic, loop.name), kind, extent)
        question.group = join(join(self.stage.name, word(".")), loop.name)
        return question

    def axis_question(self) -> Question:
        question = question_on(self.stage, word(".vector_axis"), kinds.AXIS)
        merits = register_tiles.axis_merits(
            self.nest, self.spatial, self.accesses, self.lanes, self.chain
        )
        for n, merit in enumerate(merits):
            if merit >= KEEP_AXIS * largest(merits):
                weight = math.pow(merit, SHARPNESS)
                question.offer_label(self.spatial[n].name, weight, n).vector_use = merit
        return question

    def _problem(self, order: list[Loop]) -> register_tiles.Problem:
        uses, exact, extent = [0] * (len(self.accesses) - 1), 0, order[0].extent
        for position, loop in enumerate(order):
            exact |= (loop.slot in self.exact) << position
            for n in range(len(uses)):
                uses[n] |= (self.accesses[n + 1].along(loop) != 0) << position
        widths = [extent] if self.is_lane_partial else register_tiles.widths_of(extent, self.lanes)
        extents = [loop.extent for loop in order]
        return register_tiles.Problem(self.machine, self.lanes, extents, uses, exact, widths)

    def tile_question(self, order: list[Loop], position: int) -> Question:
        """The sizes of the good tiles that agree with the answers for the loops before."""
        loop, chosen = order[position], [self.tile[each.level] for each in order[:position]]
        kind, others = kinds.REGISTERS if position else kinds.VECTOR, self.accumulators
        question = self._on_loop(word(".registers."), loop, kind, loop.extent)
        fixed, each = self.footprint_along(self.tile, loop)
        for tile in register_tiles.best_tiles(self._problem(order), chosen):
            option = question.offer(tile.size(position), math.pow(tile.merit, SHARPNESS))
            option.footprint, option.vector_use = fixed + each * option.value, tile.merit
            option.accumulators = others * ceil_div(option.value, 1 if position else self.lanes)
        return question

    def _block_sizes(self, loop: Loop, count: int) -> list[int]:
        """Tiles to a block, for `count` tiles: each makes its blocks as even as can be."""
        cores, sizes = self.machine.cores, empty(int)
        powers = [1 << n for n in range(8) if 1 << n <= count]
        for parts in (
            [3, cores, 2 * cores, 3 * cores] + powers + [ceil_div(count, n) for n in powers]
        ):
            if loop.slot not in self.exact or not count % ceil_div(count, parts):
                add_in_order(sizes, ceil_div(count, parts))
        return sizes

    def block_question(self, loop: Loop, later: int, real: float) -> Question:
        """Sizes that would starve the cores are left out. The `later` loops can give that many
        jobs, and `real` is the share of real work in those of the earlier ones."""
        cores = self.machine.cores if self.cycles > ALWAYS_PARALLEL / 10 else 1
        count = ceil_div(loop.extent, self.tile[loop.level])
        sizes, merits = self._block_sizes(loop, count), empty(float)
        fixed, each = self.footprint_along(self.block, loop)
        for size in sizes:
            most = self.jobs * later * ceil_div(count, size)
            merits.append(
                math.pow(real * fill(count, size), 1 / ceil_div(most, cores)) * fill(most, cores)
            )
        question, least = (
            self._on_loop(word(".block."), loop, kinds.TILE, count),
            KEEP_BLOCK * largest(merits),
        )
        for n, size in enumerate(sizes):
            if merits[n] >= least:
                option = question.offer(size, math.pow(merits[n], SHARPNESS))
                option.footprint = fixed + each * self.tile[loop.level] * size
                option.jobs = self.jobs * ceil_div(count, size)
        return question

    def panel_bytes(self) -> float:
        """Of the operands that the tiles along the other axes share, over the whole vector axis."""
        found = 0.0
        for read in self.accesses[1:]:
            if read.along(self.vector) and reuse(read, self.spatial) > 1:
                loops = [each for each in self.summed + self.spatial if read.along(each)]
                found += product([each.extent for each in loops]) * read.tensor.definition.width
        return found

    def _least_reuse(self) -> int:
        """Of the operands that cannot be packed at no cost, for any tile to read as one stream."""
        reads = [
            read
            for read in self.accesses[1:]
            if self.is_lane_partial or not packs_for_free(self.nest, read.tensor, self.vector)
        ]
        least = self.nest.definition.iterations + FEW_USES
        for read in reads or self.accesses:
            least = min(least, reuse(read, self.nest.loops))
        return least

    def depth_question(self, loop: Loop) -> Question:
        # An operand that is used only a few times comes from far away, and is best read a few
        # whole rows at a time. Otherwise short passes only cost more trips of the accumulators.
        is_streamed = self.chain is None and self._least_reuse() <= FEW_USES
        others, sizes = 1, [loop.extent]
        least = 4 if is_streamed else MIN_DEPTH if self.cycles > ALWAYS_PARALLEL else 128
        for each in self.summed:
            others *= 1 if each is loop else each.extent
        parts = 2
        while parts <= loop.extent:
            size, parts = ceil_div(loop.extent, parts), 2 * parts
            size = ceil_div(size, 8) * 8 if size > 4 else size
            if size < loop.extent and least <= size * others <= MAX_DEPTH:
                add_in_order(sizes, size)
        one_pass = [
            each.extent if each in self.summed else self.tile[each.level]
            for each in self.nest.loops
        ]
        fixed, step = self.footprint_along(one_pass, loop)
        question = question_on(self.stage, word(".depth"), kinds.REDUCTION_TILE, loop.extent)
        for size in sizes:
            weight = min(size * others, 16 if is_streamed else 1024) * (1 + (size == loop.extent))
            question.offer(size, weight).footprint = fixed + step * size
        return question


@compiled
def _ask_tile(play: Play, sizes: Sizes) -> None:
    chosen = (
        -1 if sizes.is_lane_partial else (recall(play) or ask(play, sizes.axis_question())).value
    )
    sizes.vector, sizes.tile = sizes.spatial[chosen], [1] * len(sizes.nest.loops)
    order = [sizes.vector] + [loop for loop in sizes.spatial[::-1] if loop is not sizes.vector]
    for position, loop in enumerate(order):
        answer = recall(play) or ask(play, sizes.tile_question(order, position))
        sizes.tile[loop.level] = answer.value


@compiled
def _ask_blocks(play: Play, sizes: Sizes) -> None:
    sizes.block, sizes.jobs, later, real = [loop.extent for loop in sizes.nest.loops], 1, 1, 1.0
    if sizes.chain:  # its block is given
        for loop in [e for e in sizes.nest.loops if e not in sizes.summed + sizes.spatial]:
            sizes.block[loop.level] = 1
        return
    for loop in sizes.spatial:
        later *= ceil_div(loop.extent, sizes.tile[loop.level])
    for loop in sizes.spatial:
        count = ceil_div(loop.extent, sizes.tile[loop.level])
        later //= count
        if count > 1:
            size = (recall(play) or ask(play, sizes.block_question(loop, later, real))).value
            sizes.block[loop.level] = size * sizes.tile[loop.level]
            sizes.jobs, real = sizes.jobs * ceil_div(count, size), real * fill(count, size)


@compiled
def ask_sizes(play: Play, sizes: Sizes) -> None:
    _ask_tile(play, sizes)
    _ask_blocks(play, sizes)
    if sizes.summed:
        loop = sizes.summed[0]
        for each in sizes.summed:
            loop = each if each.extent > loop.extent else loop
        sizes.block[loop.level] = (recall(play) or ask(play, sizes.depth_question(loop))).value
        sizes.cut = loop if sizes.block[loop.level] < loop.extent else None
