"""Computes a chain of contractions a block at a time, so that no intermediate is stored whole.

    parallel blocks of the last contraction      the head
      each earlier contraction's part            in register tiles, with its epilogue
      the parts of the stages in between         where `FitUntiledStages` would put them
      the head's register tiles                  and the consumers that follow them

This rule only makes the loop over blocks, and moves stages into it. It leaves each stage's loops to
a job of `RegisterTiling` or of `FitUntiledStages`. Those jobs run consumers first, so the part of a
stage that a block needs is final before its tile is chosen.
"""

from __future__ import annotations

import math

from metaschedule.codegen.compact import primitives
from metaschedule.codegen.compact.bounds import nest_of
from metaschedule.codegen.compact.graph import Loop, Stage
from metaschedule.codegen.compact.loops import edit_of
from metaschedule.codegen.compact.names import join, word
from metaschedule.common.native.marks import cast, compiled, compiled_class, empty
from metaschedule.common.native.numbers import product
from metaschedule.envs.space.cpu.compiled import play as kinds
from metaschedule.envs.space.cpu.compiled.chain_blocks import (
    KEEP_BLOCK,
    MAX_RECOMPUTE,
    Block,
    Outline,
    good_blocks,
    is_free,
    outline_of,
)
from metaschedule.envs.space.cpu.compiled.places import Place, legal_places, move
from metaschedule.envs.space.cpu.compiled.play import (
    Chain,
    Job,
    Play,
    Question,
    ask,
    question_on,
    recall,
)
from metaschedule.envs.space.cpu.compiled.register_tiling import follower
from metaschedule.envs.space.cpu.compiled.split_reduction import shares_operands, wants_tiling
from metaschedule.envs.space.cpu.compiled.tile_sizes import SHARPNESS

UNFUSED_SHARE = 0.4  # the weight of not fusing beside that of all the blocks, if it is as fast
LEAST_VECTORS = 96  # that a contraction computes each time that it starts
HUGE_BYTES = 2**25  # of intermediates, above which not fusing is hardly ever sampled


@compiled_class
class Offer:
    outline: Outline
    blocks: list[Block]
    least: float  # the cycles of the best

    def _add(self, question: Question, value: int, block: Block) -> float:
        option = question.offer(value, math.pow(self.least / block.cycles, 2 * SHARPNESS))
        option.footprint, option.recompute, option.jobs = block.nbytes, block.recompute, block.jobs
        return option.weight

    def rows_question(self) -> Question:
        """Its answer is the rows of a block, or 0 if the chain is not fused."""
        outline, best = self.outline, empty(Block)
        for block in self.blocks:
            if not len(best) or best[-1].rows != block.rows:
                best.append(block)
            elif block.cycles < best[-1].cycles:
                best[-1] = block
        head = outline.tail[0]
        rows = product([head.shape[axis] for axis in outline.row_axes])
        question, weights = question_on(head, word(".chain"), kinds.TILE, rows), 0.0
        unfused, question.is_optional = question.offer(0, 0.0), True
        for block in best:
            weights += self._add(question, block.rows, block)
        merit = math.pow(min(self.least / outline.unfused(0.0, 0.0), 1.2), SHARPNESS)
        unfused.weight = weights * UNFUSED_SHARE * merit
        unfused.weight *= 1e-6 if outline.intermediate > HUGE_BYTES else 1
        unfused.footprint, unfused.recompute = outline.intermediate, 1
        return question

    def batch_question(self, rows: int) -> Question:
        head, axis = self.outline.tail[0], self.outline.batch
        topic = join(word(".chain."), head.definition.names[axis])
        question = question_on(head, topic, kinds.TILE, head.shape[axis])
        for block in self.blocks:
            if block.rows == rows:
                self._add(question, block.sizes[axis], block)
        return question


@compiled
def _offer(play: Play, head: Stage) -> Offer | None:
    graph, tail = play.graph, [head]
    if len([each for each in graph.stages[: head.rank] if each.definition.reducer]) == 0:
        return None
    if not wants_tiling(play, head) or not shares_operands(head) or not is_free(graph, head):
        return None
    consumer = follower(play, head)
    while consumer:
        tail.append(consumer)
        consumer = follower(play, consumer)
    outline = outline_of(graph, tail)
    if not outline:
        return None
    blocks, least = good_blocks(outline), math.inf
    for block in blocks:
        least = min(least, block.cycles)
    return Offer(outline, blocks, least) if blocks else None


@compiled
def _cut_into_blocks(play: Play, head: Stage, block: Block, work: float) -> Chain:
    nest, outer, inner = nest_of(play.graph, head), empty(Loop), empty(Loop)
    edit = edit_of(nest)
    for loop in [each for each in nest.own if each.extent > 1]:
        size = loop.extent if loop.reduces else block.sizes[loop.slot]
        if size == 1:
            outer.append(loop)
        elif size == loop.extent:
            inner.append(loop)
        else:
            first, second = edit.split(loop, size)
            outer.append(first)
            inner.append(second)
    edit.arrange(outer + inner)
    edit.fuse(outer)
    edit.commit(play.graph)
    return Chain(head, _up_to_reductions(block.members), work)


@compiled
def _up_to_reductions(members: list[Stage]) -> list[Stage]:
    """Producers first. What comes before every reduction is left to `FitUntiledStages`."""
    kept = empty(Stage)
    for stage in members[::-1]:
        if stage.definition.reducer or len([each for each in stage.sources if each in kept]):
            kept.append(stage)
    return kept


@compiled
def fuse_chain(play: Play, stage: Stage) -> None:
    """The rule `FuseChains`."""
    if not play.work:
        found = _offer(play, stage)
        if not found:
            return
        play.work = cast(int, found)
    offer = cast(Offer, play.work)
    rows, axis = (recall(play) or ask(play, offer.rows_question())).value, offer.outline.batch
    if not rows:
        return
    blocks = [block for block in offer.blocks if block.rows == rows]
    if axis >= 0:
        size = (recall(play) or ask(play, offer.batch_question(rows))).value
        blocks = [block for block in blocks if block.sizes[axis] == size]
    chosen = offer.outline.block(blocks[0].sizes, rows)
    chain = _cut_into_blocks(play, stage, chosen, offer.outline.work)
    for member in chain.members:
        play.queue.append(Job(kinds.JOIN_CHAIN, member, chain))
    play.queue.append(Job(kinds.REGISTER_TILING, stage, chain, 1))


@compiled
def _places_in(play: Play, stage: Stage, chain: Chain) -> list[Place]:
    """The block's loop and those inside it, or none if the real bounds make it no member."""
    is_taken = stage.host is not None or play.notes.tiling(stage) is not None
    places = empty(Place) if is_taken else legal_places(play.graph, stage)[1:]
    if len(places) and places[0].host is chain.head and places[0].recompute <= 2 * MAX_RECOMPUTE:
        return places
    return empty(Place)


@compiled
def _location_question(play: Play, stage: Stage, places: list[Place]) -> Question:
    """For a stage that will be tiled. An inner loop keeps its buffer small and its rows adjacent,
    which matters if the block's part outgrows the nearest cache."""
    question, block = question_on(stage, word(".location"), kinds.LOCATION), places[0]
    least = LEAST_VECTORS * play.machine.lanes(stage.definition)
    inner = 2.0 if block.nbytes > play.machine.caches[0] else 0.3
    block.offer(question, 1.0)
    for place in places[1:]:
        if place.elements >= least and place.recompute <= block.recompute / KEEP_BLOCK:
            place.offer(question, inner * math.pow(block.recompute / place.recompute, SHARPNESS))
    return question


@compiled
def _contraction_before(play: Play, stage: Stage, chain: Chain) -> Stage | None:
    """The member of which the stage is the epilogue."""
    for source in stage.sources:
        waits = source in chain.members and wants_tiling(play, source) and shares_operands(source)
        if waits and not stage.definition.reducer and follower(play, source) is stage:
            return source
    return None


@compiled
def join_chain(play: Play, stage: Stage, chain: Chain) -> None:
    """Moves a member into the block. An epilogue goes with its contraction."""
    places = _places_in(play, stage, chain)
    if not places:
        return
    contraction = _contraction_before(play, stage, chain)
    if not contraction and not wants_tiling(play, stage):
        play.queue.append(Job(kinds.FIT_UNTILED, stage, chain))
        return
    answer = recall(play) or ask(play, _location_question(play, stage, places))
    move(play.graph, stage, answer)
    host = stage.host
    if not contraction:
        play.queue.append(Job(kinds.REGISTER_TILING, stage, chain))
    elif host and primitives.can_attach(play.graph, contraction, host, stage.depth, False):
        move(play.graph, contraction, answer)
        play.queue.append(Job(kinds.REGISTER_TILING, contraction, chain, 0, stage))
