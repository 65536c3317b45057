"""The question of `FitUntiledStages` about where a stage is computed."""

from __future__ import annotations

import math

from metaschedule.codegen.compact import terms
from metaschedule.codegen.compact.bounds import consumers_of
from metaschedule.codegen.compact.graph import UNROLL, VECTOR, Graph, Stage
from metaschedule.codegen.compact.names import word
from metaschedule.codegen.lowering import unrolling
from metaschedule.common.native.marks import compiled
from metaschedule.common.native.numbers import largest, product, total
from metaschedule.envs.space.cpu.compiled.accesses import accesses_of, is_packed
from metaschedule.envs.space.cpu.compiled.places import Place, all_places
from metaschedule.envs.space.cpu.compiled.play import LOCATION, Play, Question, question_on
from metaschedule.envs.space.cpu.compiled.split_reduction import wants_tiling

MAX_MASKED_GATHERS = 64  # each may become a branch for every lane, which LLVM is slow to compile
_LIGHT = terms.LOAD | terms.INDEX | terms.SELECT | terms.TEST | terms.AND | terms.CONST
_LIGHT |= terms.CAST | terms.POSITION | terms.WORD


@compiled
def _cycles(graph: Graph, stage: Stage) -> float:
    weight = 10.0 if stage.definition.has(terms.TRANSCENDENTAL) else 1.0
    return weight * stage.definition.iterations / graph.program.machine.lanes(stage.definition)


@compiled
def may_move(play: Play, source: Stage) -> bool:
    """Whether it is a stage that may yet be placed inside a consumer."""
    if not source.scheduled or source.is_ahead or play.notes.tiling(source):
        return False
    return play.job.chain is None or not wants_tiling(play, source)


@compiled
def cycles_with_producers(play: Play, stage: Stage) -> float:
    stages = play.graph.stages
    is_inside = [int(each is stage) for each in stages]
    for each in stages[::-1]:
        for source in each.sources:
            if is_inside[each.rank] and may_move(play, source):
                is_inside[source.rank] = 1
    return total([_cycles(play.graph, each) for each in stages if is_inside[each.rank]])


@compiled
def _gathers(graph: Graph, stage: Stage) -> int:
    """How many unrolled reads of the stage take lanes that are not neighbours."""
    count = 0
    for nest in consumers_of(graph, stage):
        copies, vector, lanes = 1, None, graph.program.machine.lanes(nest.definition)
        for loop in nest.own:
            if loop.kind == UNROLL:
                copies *= unrolling.unrolled_copies(loop.extent, loop.unroll_factor)
            elif loop.kind == VECTOR:
                copies, vector = copies * unrolling.most_vector_copies(loop.extent, lanes), loop
        if vector and copies > MAX_MASKED_GATHERS // len(nest.reads):
            for read in accesses_of(graph, nest)[1:]:
                count += copies * (read.tensor is stage and read.is_strided(vector))
    return count


@compiled
def _grows(stage: Stage) -> bool:
    """Whether it is larger than all that it reads, as when weights are widened or broadcast."""
    sizes = [float(product(each.shape) * each.definition.width) for each in [stage] + stage.sources]
    return sizes[0] > total(sizes[1:])


@compiled
def _is_sensible(graph: Graph, stage: Stage, place: Place) -> bool:
    """A stage that runs ahead of time is free at the root; only reading less could beat that."""
    if place.inlined is None:
        return not (stage.is_ahead and place.host is not None)
    if stage.definition.has(terms.SELECT) and _gathers(graph, stage) > MAX_MASKED_GATHERS:
        return False
    return not stage.is_ahead or (is_packed(stage) and _grows(stage))


@compiled
def _extra_cycles(stage: Stage, place: Place, own: float) -> float:
    if place.inlined is not None:
        return (place.recompute - 1) * own * (1 if stage.definition.has(~_LIGHT) else 0.1)
    if not place.host:  # a pass through memory, which later producers cannot join
        return 0.5 * own + 500
    starts = place.recompute * product(stage.definition.shape) / place.elements
    return (place.recompute - 1) * own + 8 * starts


@compiled
def location_question(play: Play, stage: Stage) -> Question:
    """Places that would multiply the work are left out, and so is the root in a fused chain."""
    graph, own = play.graph, cycles_with_producers(play, stage)
    found = [place for place in all_places(graph, stage) if _is_sensible(graph, stage, place)]
    found = found[1:] if play.job.chain and len(found) > 1 else found
    work = total([_cycles(graph, each) for each in graph.stages])
    weights = [
        1 / math.pow(1 + 2 * max(_extra_cycles(stage, e, own), 0) / work, 6.0) for e in found
    ]
    question, least = question_on(stage, word(".location"), LOCATION), 0.01 * largest(weights)
    for n, place in enumerate(found):
        if weights[n] >= least:
            place.offer(question, weights[n])
    return question
