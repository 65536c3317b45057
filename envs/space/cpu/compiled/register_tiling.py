"""Tiles a reduction around a register tile. Sizes need not divide; the tails are peeled.

    parallel blocks                      one fused loop
      passes over the reduction
        tiles of the block
          the rest of the reduction      partly unrolled
            rows, then a few vectors     the accumulators

Each size is a multiple of the one inside it, so an axis has one tail at most.

In a fused chain the block is given. A contraction that is computed inside another's block cannot be
followed, so its epilogue takes the loops over tiles, and it is computed at the innermost of those.
"""

from __future__ import annotations

from metaschedule.codegen.compact import graph as loop_kinds
from metaschedule.codegen.compact import primitives
from metaschedule.codegen.compact.bounds import nest_of
from metaschedule.codegen.compact.graph import Graph, Loop, Nest, Stage
from metaschedule.codegen.compact.legality import reads_of
from metaschedule.codegen.compact.loops import Edit, edit_of
from metaschedule.codegen.compact.names import Name, join, word
from metaschedule.common.native.marks import UNSET, cast, compiled, compiled_class, empty
from metaschedule.common.native.numbers import add_in_order, ceil_div, product
from metaschedule.envs.space.cpu.compiled.accesses import accesses_of, is_packed
from metaschedule.envs.space.cpu.compiled.play import (
    FIT_UNTILED,
    FUSION,
    ORDER,
    UNROLL,
    Job,
    Play,
    Question,
    Tiling,
    ask,
    ask_parallel,
    question_on,
    recall,
)
from metaschedule.envs.space.cpu.compiled.register_tiles import spatial_loops
from metaschedule.envs.space.cpu.compiled.split_reduction import wants_tiling
from metaschedule.envs.space.cpu.compiled.tile_sizes import Sizes, ask_sizes

MAX_UNROLLED = 320  # vector updates in one pass of the innermost loop


@compiled_class
class Level:
    """The loops of one level of the tiling, in the order of their axes."""

    others: list[Loop]
    vector: Loop | None = None  # that of the vector axis

    def ordered(self, is_vector_outer: bool) -> list[Loop]:
        if not self.vector:
            return self.others
        return [self.vector] + self.others if is_vector_outer else self.others + [self.vector]


@compiled_class
class Tiler:
    sizes: Sizes
    given: list[Loop]  # the loop over a chain's blocks, if the stage is its head
    epilogue: Nest | None = None  # that takes the loops over tiles
    edit: Edit = UNSET
    levels: list[Level] = UNSET  # blocks, their tiles, and a tile's inside
    passes: list[Loop] = UNSET
    summed: list[Loop] = UNSET
    consumer: Stage | None = None  # that may follow the stage,
    tile_depth: int = 0  # inside this many loops for each tile or for each block; or 0
    block_depth: int = 0
    label: Name = UNSET  # of its decisions: the stage's name before any `cache_write`

    def _to_split(self, loop: Loop) -> Loop:
        """The loop itself, or the epilogue's for the same axis."""
        if not self.epilogue:
            return loop
        at = reads_of(self.epilogue.stage, self.sizes.stage)[0].indices[loop.slot]
        assert at
        return self.epilogue.own[-1 - at.terms[0].atom.innermost]

    def split(self) -> None:
        sizes, self.edit = self.sizes, edit_of(self.epilogue or self.sizes.nest)
        self.levels = [Level(self.given[:]), Level(empty(Loop)), Level(empty(Loop))]
        for loop in sizes.spatial:
            tile, block = sizes.tile[loop.level], sizes.block[loop.level]
            extents = [ceil_div(loop.extent, block), ceil_div(block, tile), tile]
            factors, own = [each for each in extents if each > 1][1:], self._to_split(loop)
            parts = self.edit.split_levels(own, factors, word("split_levels")) if factors else [own]
            for n, level in enumerate([e for n, e in enumerate(self.levels) if extents[n] > 1]):
                if loop is sizes.vector:
                    level.vector = parts[n]
                else:
                    level.others.append(parts[n])
        self.passes, self.summed = empty(Loop), sizes.summed[:]
        if sizes.cut:
            outer, inner = self.edit.split(sizes.cut, sizes.block[sizes.cut.level])
            self.passes, self.summed[self.summed.index(sizes.cut)] = [outer], inner

    def move_into_epilogue(self, graph: Graph, tiles: list[Loop]) -> None:
        """Leaves the stage with one register tile, inside those loops of its epilogue."""
        sizes, edit = self.sizes, self.edit
        edit.arrange(tiles + self.levels[2].ordered(False))
        edit.commit(graph)
        primitives.attach(graph, sizes.stage, edit.stage, edit.position(tiles[-1].slot) + 1, False)
        self.edit, self.levels[2] = edit_of(nest_of(graph, sizes.stage)), Level(empty(Loop))
        for loop in [each for each in sizes.spatial if sizes.tile[each.level] > 1]:
            if loop is sizes.vector:
                self.levels[2].vector = loop
            else:
                self.levels[2].others.append(loop)

    def unroll_question(self) -> Question:
        """How many steps of the reduction loops around the register tile are unrolled."""
        count, size = self.sizes.accumulators, self.sizes.footprint(self.sizes.tile)
        steps, whole = [1], 1
        for loop in self.summed[::-1]:
            for factor in [n for n in [2, 4, 8] if whole == 1 and 2 * n <= loop.extent]:
                add_in_order(steps, factor)
            whole *= loop.extent
            add_in_order(steps, whole)
        question = question_on(self.sizes.stage, word(".unroll"), UNROLL, whole)
        for n in steps:
            if n == 1 or n <= MAX_UNROLLED // count:
                option = question.offer(n, min(min(n * count, 48), 4000 / (n * count)))
                option.footprint, option.accumulators = n * size, count
        return question

    def finish(
        self, blocks: list[Loop], tiles: list[Loop], is_parallel: bool, steps: int
    ) -> list[Loop]:
        """Orders and marks the loops. Returns those outside the register tile."""
        edit, inside, shape = self.edit, self.levels[2], self.sizes.stage.definition.shape
        if inside.vector is self.sizes.vector and self.sizes.stage.host:
            width = self.sizes.tile[self.sizes.vector.level]
            is_part = self.sizes.vector.slot < len(shape) and width < shape[self.sizes.vector.slot]
            if is_part:  # the split fixes a width that would otherwise follow from the bounds
                inside.vector = edit.split(self.sizes.vector, width)[1]
        edit.arrange(blocks + self.passes + tiles + self.summed + inside.ordered(False))
        outer = [edit.fuse(blocks)] if blocks else blocks
        if is_parallel:
            edit.mark(outer[0], loop_kinds.PARALLEL)
        for loop in inside.others:
            edit.mark(loop, loop_kinds.UNROLL)
        if inside.vector:
            edit.mark(inside.vector, loop_kinds.VECTOR)
        for loop in self.summed[::-1]:
            if steps > 1:
                edit.mark(loop, loop_kinds.UNROLL, 0 if steps >= loop.extent else steps)
                steps //= loop.extent
        return outer + self.passes + tiles


@compiled
def _new_tiler(play: Play, stage: Stage) -> Tiler:
    """First splits each axis that an index divides: groups of channels, or the phases of a
    transposed stride. Tiles must divide those parts, and the axes that a chain's block cuts."""
    definition, edit = stage.definition, edit_of(nest_of(play.graph, stage))
    exact = empty(int)
    for read in definition.reads:
        for index in [at for at in read.indices if at]:
            for term in index.terms:
                axis = term.atom.arg.variable if term.atom.arg else None
                slot = -1 - axis.innermost if axis and term.atom.by <= axis.hi else -1
                is_whole = 0 <= slot < len(definition.shape) and edit.position(slot) >= 0
                if is_whole and edit.loops[edit.position(slot)].extent == definition.shape[slot]:
                    exact.append(edit.split(edit.loops[edit.position(slot)], term.atom.by)[1].slot)
    if exact:
        edit.commit(play.graph)
    nest, lanes = nest_of(play.graph, stage), play.machine.lanes(definition)
    summed = [loop for loop in nest.own if loop.reduces and loop.extent > 1]
    loops, chain, settled = spatial_loops(nest), play.job.chain, play.job.settled
    for loop in loops[settled:] if chain else empty(Loop):
        if loop.slot >= len(definition.shape) or loop.extent < definition.shape[loop.slot]:
            exact.append(loop.slot)
    sizes = Sizes(
        play.machine, nest, accesses_of(play.graph, nest), loops[settled:], summed, exact,
        stage.name.key in play.notes.lane_partials, lanes,
        chain.cycles if chain else definition.iterations / lanes, chain,
    )  # fmt: skip
    return Tiler(sizes, loops[:settled])


@compiled
def _order_question(sizes: Sizes, topic: Name) -> Question:
    """In a chain's block, whole rows are best taken in turn if what they share stays in cache."""
    question, outer = question_on(sizes.stage, topic, ORDER), 1.0
    question.is_weighted, question.has_effects = sizes.chain is not None, False
    if sizes.chain:
        outer = 3.0 if sizes.panel_bytes() > sizes.machine.caches[0] / 2 else 0.4
    question.offer_label(word("outer"), outer, 1)
    question.offer_label(word("inner"), 1.0, 0)
    return question


@compiled
def _ask_order(play: Play, sizes: Sizes, level: Level, topic: Name) -> list[Loop]:
    """The loops of one level, with that of the vector axis outermost or innermost."""
    if not level.vector or not level.others:
        return level.ordered(True)
    return level.ordered((recall(play) or ask(play, _order_question(sizes, topic))).value == 1)


@compiled
def follower(play: Play, stage: Stage) -> Stage | None:
    """As `analysis.follower`."""
    if len(stage.readers) != 1 or is_packed(stage):
        return None
    consumer, shape, used = stage.readers[0], stage.definition.shape, empty(int)
    reads = reads_of(consumer, stage)
    if consumer.host or play.notes.tiling(consumer) or len(reads) > 1:
        return None
    for dim, index in enumerate(reads[0].indices):
        axis = index.variable if index and not index.const else None
        if shape[dim] > 1:
            if not axis or axis.key in used:
                return None
            used.append(axis.key)
    is_free = not consumer.definition.reducer or consumer.name.key in play.notes.combiners
    return consumer if is_free and consumer.definition.iterations == product(shape) else None


@compiled
def _cache_question(sizes: Sizes) -> Question:
    question = question_on(sizes.stage, word(".cache_write"), FUSION)
    question.offer(0, 3.0)
    question.offer(1, 1.0).footprint = sizes.footprint(sizes.block)
    return question


@compiled
def _arrange(play: Play, tiler: Tiler) -> None:
    """A stage that no consumer can follow may sum each block in a cache, which its copy follows."""
    sizes, stage = tiler.sizes, tiler.sizes.stage
    blocks = _ask_order(play, sizes, tiler.levels[0], word(".block_order"))
    tiles = _ask_order(play, sizes, tiler.levels[1], word(".tile_order"))
    jobs = product([loop.extent for loop in blocks])
    is_parallel = ask_parallel(play, stage, sizes.cycles, jobs)
    steps = (recall(play) or ask(play, tiler.unroll_question())).value
    tiler.consumer, tiler.label, is_cached = follower(play, stage), stage.name, False
    if not tiler.consumer and sizes.cut and blocks:
        is_cached = (recall(play) or ask(play, _cache_question(sizes))).value == 1
    if play.job.epilogue:
        settled = len(tiles) if tiler.epilogue else 0
        play.queue.append(Job(FIT_UNTILED, play.job.epilogue, sizes.chain, settled))
    if tiler.epilogue:
        tiler.move_into_epilogue(play.graph, tiles)
        tiles = empty(Loop)
    outer, inside = tiler.finish(blocks, tiles, is_parallel, steps), tiler.levels[2]
    tiler.edit.commit(play.graph)
    if is_cached:
        tiler.consumer = primitives.cache_write(play.graph, stage)
    vector, rows = inside.vector.name if inside.vector else None, [e.name for e in inside.others]
    play.note_tiling(Tiling(stage.name, tiler.label, [loop.name for loop in outer], vector, rows))
    tiler.block_depth = tiler.edit.position(outer[0].slot) + 1 if blocks else 0
    tiler.tile_depth = (
        tiler.edit.position(outer[-1].slot) + 1 if len(tiles) and not sizes.cut else 0
    )


@compiled
def _fusion_question(tiler: Tiler) -> Question:
    sizes, question = tiler.sizes, question_on(tiler.sizes.stage, word(""), FUSION)
    question.name = join(tiler.label, word(".fusion"))
    if tiler.tile_depth:
        tile = question.offer_label(word("tile"), 3.0, tiler.tile_depth)
        tile.footprint = sizes.footprint(sizes.tile)
    if tiler.block_depth:
        block = question.offer_label(word("block"), 1 if tiler.tile_depth else 3, tiler.block_depth)
        block.footprint = sizes.footprint(sizes.block)
    return question


@compiled
def _fuse_consumers(play: Play, host: Stage, consumer: Stage | None, depth: int) -> None:
    """Moves a chain of elementwise consumers in, each after the one before."""
    while consumer and primitives.can_attach(play.graph, consumer, host, depth, True):
        primitives.attach(play.graph, consumer, host, depth, True)
        host, consumer, depth = consumer, follower(play, consumer), 1
        if consumer:
            edit = edit_of(nest_of(play.graph, host))
            edit.fuse(empty(Loop))
            edit.commit(play.graph)


@compiled
def _can_share_tiles(sizes: Sizes, epilogue: Stage) -> bool:
    """Whether there are several tiles, each finished in one pass, along axes of the epilogue."""
    several = [loop for loop in sizes.spatial if sizes.tile[loop.level] < loop.extent]
    is_plain = not len(sizes.stage.relations) and not len(epilogue.relations)
    return len(several) > 0 and is_plain and not sizes.cut


@compiled
def tile_reduction(play: Play, stage: Stage) -> None:
    """The rule `RegisterTiling`."""
    if not play.work:
        is_taken = len(stage.relations) > 0 or stage.host is not None
        if not wants_tiling(play, stage) or (is_taken and not play.job.chain):
            return
        play.work, play.is_silent = cast(int, _new_tiler(play, stage)), stage.is_ahead
    tiler = cast(Tiler, play.work)
    if not tiler.sizes.spatial:  # a block has one of its results
        play.queue.append(Job(FIT_UNTILED, stage, play.job.chain, play.job.settled))
        return
    if not play.phase:
        ask_sizes(play, tiler.sizes)
        if play.job.epilogue and _can_share_tiles(tiler.sizes, play.job.epilogue):
            tiler.epilogue = nest_of(play.graph, play.job.epilogue)
        tiler.split()
        play.settle()
    if play.phase == 1:
        _arrange(play, tiler)
        play.settle()
    if tiler.consumer and (tiler.tile_depth or tiler.block_depth):
        depth = (recall(play) or ask(play, _fusion_question(tiler))).value
        _fuse_consumers(play, stage, tiler.consumer, depth)
