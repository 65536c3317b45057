"""Runs compiled rules, and reports to Python what they have asked and done."""

from __future__ import annotations

from metaschedule.codegen.compact.export import write_steps
from metaschedule.codegen.compact.graph import Graph
from metaschedule.codegen.compact.names import Json, word
from metaschedule.common.native.marks import (
    UNSET,
    Bytes,
    compiled,
    compiled_class,
    completes,
    empty,
)
from metaschedule.envs.space.cpu.compiled.fit_untiled import fit_untiled
from metaschedule.envs.space.cpu.compiled.fuse_chains import fuse_chain, join_chain
from metaschedule.envs.space.cpu.compiled.pack_operands import pack_operands
from metaschedule.envs.space.cpu.compiled.places import place_anywhere
from metaschedule.envs.space.cpu.compiled.play import (
    FIT_UNTILED,
    FUSE_CHAINS,
    JOIN_CHAIN,
    PACK_OPERANDS,
    REGISTER_TILING,
    SPLIT_REDUCTION,
    Chooser,
    Job,
    Notes,
    Option,
    Play,
    Question,
)
from metaschedule.envs.space.cpu.compiled.register_tiling import tile_reduction
from metaschedule.envs.space.cpu.compiled.split_reduction import split_reduction


@compiled_class
class Start:
    """An exported draft, and the rules to run on it, in order."""

    graph: Graph
    notes: Notes
    rules: list[int]
    hints: bool  # whether the questions show their weights


@compiled
def new_play(start: Start, chooser: Chooser | None) -> Play:
    given = start.notes
    notes = Notes(given.tilings[:], given.lane_partials[:], given.packs[:], given.combiners[:])
    return Play(start.graph.copy(), notes, start.rules[::-1], chooser, empty(Question), start.hints)


@compiled
def _queue(play: Play) -> list[Job]:
    """Consumers go first, so that a producer chooses among loops that are final."""
    rule = play.rules[-1]
    if rule != PACK_OPERANDS:
        return [Job(rule, stage) for stage in play.graph.stages]
    tiled = [play.graph.table.get(each.name) for each in play.notes.tilings[::-1]]
    return [Job(rule, stage) for stage in tiled if stage]


@compiled
def _run(play: Play) -> None:
    play.cursor = play.settled
    while play.rules:
        if play.queue is None:
            play.queue = _queue(play)
        while play.queue:
            play.job, position = play.queue[-1], len(play.queue) - 1
            rule, stage, chain = play.job.rule, play.job.stage, play.job.chain
            if rule == SPLIT_REDUCTION:
                split_reduction(play, stage)
            elif rule == FUSE_CHAINS:
                fuse_chain(play, stage)
            elif chain and rule == JOIN_CHAIN:
                join_chain(play, stage, chain)
            elif rule == REGISTER_TILING:
                tile_reduction(play, stage)
            elif rule == PACK_OPERANDS:
                pack_operands(play, stage)
            elif rule == FIT_UNTILED:
                fit_untiled(play, stage)
            else:
                place_anywhere(play, stage)
            play.queue.pop(position)
            play.settled, play.phase, play.work, play.is_silent = play.cursor, 0, 0, False
        play.rules.pop()
        play.queue = UNSET


@compiled
def advance(play: Play) -> bool:
    """Runs up to a `pending` question, or to the end. Returns whether it has reached the end.

    With neither, a rule has failed, as it may after a step that a `Schedule` would have refused.
    """
    return completes(_run, play)


@compiled
def _write_choice(text: Json, option: Option) -> None:
    if option.label:
        text.string(option.label)
    else:
        text.integer(option.value)


@compiled
def decisions_of(play: Play) -> Json:
    text = Json(empty(int))
    text.put(word("{"))
    for question in play.asked:
        if question.answer and not question.is_silent:
            text.key(question.name)
            _write_choice(text, question.answer)
    text.close(word("}"))
    return text


@compiled_class
class Report:
    """`text` is a JSON list of steps and of questions. `numbers` has the weight and the effect of
    each of the questions' choices."""

    text: Bytes
    numbers: list[float]


@compiled
def _write_question(text: Json, question: Question, numbers: list[float]) -> None:
    text.put(word("["))
    for name in [question.name, question.stage, question.group]:
        text.string(name)
    for number in [
        question.kind,
        question.extent,
        int(question.is_weighted),
        int(question.has_effects),
        int(question.is_optional),
    ]:
        text.integer(number)
    for each in question.options:
        _write_choice(text, each)
        for value in [
            each.weight,
            each.footprint,
            each.vector_use,
            each.accumulators,
            each.recompute,
            each.jobs,
        ]:
            numbers.append(value)
    text.close(word("]"))


@compiled
def report_of(play: Play, first_step: int, first_question: int) -> Report:
    text, numbers = Json(empty(int)), empty(float)
    text.put(word("["))
    write_steps(play.graph.steps[first_step:], text)
    text.put(word("["))
    for question in play.asked[first_question:]:
        if not question.is_silent:
            _write_question(text, question, numbers)
    text.close(word("]"))
    text.integer(len(play.graph.steps))
    text.integer(len(play.asked))
    text.integer(int(play.pending is not None))
    text.integer(int(not play.rules))
    text.close(word("]"))
    return Report(text.finished(), numbers)
