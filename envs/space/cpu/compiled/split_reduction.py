"""Spreads a reduction over threads and vector lanes, where its results alone cannot fill them.

Each of the two is an `rfactor`, of a split that need not divide.
"""

from __future__ import annotations

import math

from metaschedule.codegen.compact.bounds import nest_of
from metaschedule.codegen.compact.graph import Graph, Loop, Nest, Stage
from metaschedule.codegen.compact.loops import edit_of
from metaschedule.codegen.compact.names import join, precedes, word
from metaschedule.codegen.compact.primitives import rfactor
from metaschedule.codegen.compact.terms import contraction
from metaschedule.common.native.marks import cast, compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, fill, largest, product
from metaschedule.envs.space.analysis import NEVER_PARALLEL
from metaschedule.envs.space.cpu.compiled.accesses import Access, accesses_of, contiguous
from metaschedule.envs.space.cpu.compiled.play import (
    RFACTOR,
    Play,
    Question,
    ask,
    question_on,
    recall,
)
from metaschedule.envs.space.cpu.compiled.register_tiles import axis_merits, spatial_loops

FEW_RESULTS_PER_CORE = 8


@compiled
def shares_operands(stage: Stage) -> bool:
    sizes = contraction(stage.definition)
    return sizes is not None and sizes.rows * sizes.columns > 1


@compiled
def wants_tiling(play: Play, stage: Stage) -> bool:
    """Whether it is a reduction that `RegisterTiling` has yet to take."""
    definition, key = stage.definition, stage.name.key
    if not definition.reducer or product(definition.shape) == 1 or key in play.notes.combiners:
        return False
    adds_lanes = key in play.notes.lane_partials and not shares_operands(stage)
    return not adds_lanes and not play.notes.tiling(stage)


@compiled_class
class Run:
    """Reduction loops that every access sees as one."""

    loops: list[Loop]
    extent: int


@compiled
def _runs(nest: Nest, accesses: list[Access]) -> list[Run]:
    runs = empty(Run)
    for loop in [each for each in nest.own if each.reduces]:
        if len(runs) and contiguous(accesses, runs[-1].loops[-1], loop):
            runs[-1] = Run(runs[-1].loops + [loop], runs[-1].extent * loop.extent)
        else:
            runs.append(Run([loop], loop.extent))
    return runs


@compiled
def _factor(graph: Graph, stage: Stage, run: Run, size: int, into_lanes: bool) -> Stage:
    edit = edit_of(nest_of(graph, stage))
    outer, inner = edit.split(edit.fuse(run.loops), size)
    edit.commit(graph)
    return rfactor(graph, stage, inner if into_lanes else outer, into_lanes)


@compiled
def _threads_question(stage: Stage, extent: int, cores: int, lanes: int) -> Question:
    question, results = (
        question_on(stage, word(".threads"), RFACTOR, extent),
        product(stage.definition.shape),
    )
    question.offer(1, 0.3 if results < FEW_RESULTS_PER_CORE * cores else 2).jobs = results
    for each, weight in ((1, 1.0), (4, 0.3)):
        if extent >= 4 * lanes * each * cores:
            question.offer(each * cores, weight).jobs = each * cores * results
    return question


@compiled
def _over_threads(play: Play, stage: Stage) -> Stage:
    """Returns the stage that now has the reduction's work."""
    definition, cores = stage.definition, play.machine.cores
    lanes, results = play.machine.lanes(definition), product(definition.shape)
    # Results that lie side by side in a large operand are best kept in one thread's stream.
    streams = len(definition.shape) > 0 and results == definition.shape[-1]
    has_enough = results >= FEW_RESULTS_PER_CORE * cores * lanes and not streams
    if cores == 1 or definition.iterations < NEVER_PARALLEL * lanes or has_enough:
        return stage
    nest = nest_of(play.graph, stage)
    runs = _runs(nest, accesses_of(play.graph, nest))
    run = runs[0]
    for each in runs:
        run = each if each.extent > run.extent else run
    parts = (recall(play) or ask(play, _threads_question(stage, run.extent, cores, lanes))).value
    if parts == 1:
        return stage
    play.note(play.notes.combiners, word("combiners"), stage)
    return _factor(
        play.graph, stage, run, ceil_div(run.extent, parts * 4 * lanes) * 4 * lanes, False
    )


@compiled
def _run_for_lanes(nest: Nest, accesses: list[Access], lanes: int) -> Run | None:
    """The longest that the reads take element by element."""
    found = None
    for run in _runs(nest, accesses):
        steps = [each.along(run.loops[-1]) for each in accesses[1:]]
        if run.extent < lanes or 1 not in steps or [each for each in steps if each not in (0, 1)]:
            continue
        if (
            not found
            or run.extent > found.extent
            or (run.extent == found.extent and precedes(found.loops[0].name, run.loops[0].name))
        ):
            found = run
    return found


@compiled
def _lanes_question(
    nest: Nest, accesses: list[Access], extent: int, lanes: int, label: Stage
) -> Question:
    depth, is_shared = product(nest.definition.reduce_shape), shares_operands(nest.stage)
    unfactored = axis_merits(nest, spatial_loops(nest), accesses, lanes, None)
    widths, merits = [1], [largest(unfactored) or 0.1]
    for width in [lanes << n for n in range(2 if is_shared else 4) if lanes << n <= extent]:
        # Adding up the lanes costs about as much as a dozen steps; one accumulator waits on itself.
        merit = math.pow(fill(extent, width), 0.5) * depth / (depth + 12 * lanes + width)
        widths.append(width)
        merits.append(
            merit * math.pow(lanes / width if is_shared else min(width / (4 * lanes), 1), 0.25)
        )
    question = question_on(nest.stage, word(""), RFACTOR, extent)
    question.name = join(label.name, word(".lanes"))
    for n, width in enumerate(widths):
        if merits[n] > 0.4 * largest(merits):
            option = question.offer(width, math.pow(merits[n], 4.0))
            option.vector_use, option.accumulators = (
                fill(extent, width) * (width > 1),
                width // lanes,
            )
    return question


@compiled
def _over_lanes(play: Play, stage: Stage, label: Stage) -> None:
    nest, lanes = nest_of(play.graph, stage), play.machine.lanes(stage.definition)
    accesses = accesses_of(play.graph, nest)
    run = _run_for_lanes(nest, accesses, lanes)
    if run:
        answer = recall(play) or ask(
            play, _lanes_question(nest, accesses, run.extent, lanes, label)
        )
        if answer.value > 1:
            partial = _factor(play.graph, stage, run, answer.value, True)
            play.note(play.notes.lane_partials, word("lane_partials"), partial)
            play.note(play.notes.combiners, word("combiners"), stage)


@compiled
def split_reduction(play: Play, stage: Stage) -> None:
    """The rule `SplitReduction`."""
    if not play.phase:
        if product(stage.definition.reduce_shape) == 1 or len(stage.relations) or stage.is_ahead:
            return
        play.work = cast(int, _over_threads(play, stage))
        play.settle()
    _over_lanes(play, cast(Stage, play.work), stage)
