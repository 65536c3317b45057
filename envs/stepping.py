"""Steps episodes in compiled code. Each has a `Slot`, in a table that `episode` owns.

An episode of a compiled space runs here from its start to its features. In any other, the rules run
in Python, which is given each answer and then poses the next question.
"""

from __future__ import annotations

from metaschedule.codegen.compact.names import checksum, word
from metaschedule.codegen.compact.terms import Definition
from metaschedule.common.native import memory
from metaschedule.common.native.library import Entry
from metaschedule.common.native.marks import (
    Bytes,
    Floats,
    Floats32,
    Ints,
    cast,
    compiled,
    compiled_class,
    empty,
    size_of,
)
from metaschedule.envs import observation
from metaschedule.envs.observation import Setting
from metaschedule.envs.space.actions import ACTIONS, run_length
from metaschedule.envs.space.cpu.compiled import driver
from metaschedule.envs.space.cpu.compiled.driver import Report, Start
from metaschedule.envs.space.cpu.compiled.play import Chooser, Option, Play, Question, replayed
from metaschedule.envs.space.cpu.compiled.space import conclude
from metaschedule.envs.space.draft import KINDS

# An episode has never begun, is about to, waits for an action, waits for Python, or has ended.
UNUSED, STARTING, ASKING, ANSWERED, ENDED = range(5)
NO_ACTION = -1
OTHER_KIND = len(KINDS)


@compiled_class
class Slot:
    arena: memory.Arena
    observation: Floats32
    mask: Bytes
    features: Floats
    setting: Setting
    start: Start | None  # of a compiled space
    hints: int  # 0 if every action is to have the same prior
    status: int
    action: int  # that is to be taken
    taken: int  # the last action, made legal
    steps: int
    actions: list[int]
    play: Play | None
    question: Question | None
    checksum: int  # of the name of a question that Python has posed
    first: int  # the choices that are still open,
    count: int
    legal: int  # and the actions that they are shared among
    decisions: Bytes  # of an episode of a compiled space that has ended


SLOT_BYTES, OPTION_BYTES = size_of(Slot), size_of(Option)


@compiled
def _show(slot: Slot) -> None:
    """With no legal action, action 0 is marked, so that sampling under the mask works."""
    memory.use_scratch()
    row, question, shown, slot.legal = slot.observation, slot.question, slot.legal, 0
    if question:
        slot.legal = observation.show_choices(
            row, question, slot.first, slot.count, slot.setting.machine, slot.hints != 0
        )
    observation.erase_choices(row, slot.legal, shown)
    observation.show_decision(row, question, slot.legal, slot.steps)
    for action in range(ACTIONS):
        slot.mask[action] = action < max(slot.legal, 1)


@compiled
def _present(slot: Slot, question: Question | None) -> None:
    """An episode with nothing to decide still takes one step."""
    if not question and not slot.steps:
        question = Question(word("finish"), OTHER_KIND, None, None, empty(Option))
        question.offer_label(word("finish"), 1.0)
    slot.question, slot.status = question, ASKING if question else ENDED
    slot.first, slot.count = 0, len(question.options) if question else 0
    _show(slot)


@compiled
def _go_on(slot: Slot) -> None:
    play, slot.status = slot.play, ANSWERED
    if play:
        has_ended = driver.advance(play)
        assert has_ended or play.pending is not None
        _present(slot, play.pending)
        if slot.status == ENDED:
            memory.use_scratch()  # nothing reads the bounds that this leaves in the graph
            slot.decisions = conclude(play, slot.features, slot.arena)


@compiled
def _restart(slot: Slot) -> None:
    memory.use_scratch()
    observation.show_start(slot.observation, slot.setting)
    memory.use(memory.clear(slot.arena))
    slot.steps, slot.actions, slot.question = 0, empty(int), None
    slot.play = driver.new_play(slot.start, None) if slot.start else None
    _go_on(slot)


@compiled
def _act(slot: Slot, question: Question, action: int) -> None:
    if action >= slot.legal:  # masked ones go round the legal ones, from a start that varies
        action = (
            action + (checksum(question.name, 0) if slot.play else slot.checksum)
        ) % slot.legal
    observation.remember(slot.observation, question.kind, action)
    slot.taken, slot.steps = action, slot.steps + 1
    slot.actions.append(action)
    size = run_length(slot.count)
    slot.first, slot.count = slot.first + action * size, min(size, slot.count - action * size)
    if slot.count > 1:
        _show(slot)
    else:
        question.answer = question.options[slot.first]
        _go_on(slot)


@compiled
def _visit(slots: int, first: int, end: int) -> int:
    """Starts the episodes that are about to begin, and takes the actions that the others have.
    Returns how many wait for Python."""
    waiting = 0
    for n in range(first, end):
        slot = cast(Slot, slots + n * SLOT_BYTES)
        action, slot.action = slot.action, NO_ACTION
        memory.use(slot.arena)
        if slot.status == STARTING:
            _restart(slot)
        elif slot.status == ASKING and slot.question and action >= 0:
            _act(slot, slot.question, action)
        waiting += slot.status == ANSWERED
    return waiting


visit = Entry(_visit)
visit_beside_others = Entry(_visit, concurrent=True)


@Entry
@compiled
def pose(
    slot: Slot, options: int, count: int, kind: int, extent: int, definition: Definition | None
) -> None:
    """Python's next question, whose `Option`s must last until it is answered; or with none, the
    end of the episode."""
    memory.use(slot.arena)
    offered = [cast(Option, options + n * OPTION_BYTES) for n in range(count)]
    _present(slot, Question(word(""), kind, None, definition, offered, extent) if count else None)


@compiled
def _running(slot: Slot) -> Play:
    """In any other state, the slot's play is missing, or points into memory that is gone."""
    assert slot.play is not None and slot.status in (ASKING, ENDED)
    return slot.play


@Entry
@compiled
def action_for(slot: Slot, wanted: Ints, count: int) -> int:
    """The action that leads to the `Chooser.wanted` answer, or `ACTIONS` if none does."""
    memory.use_scratch()
    question = slot.question
    assert question
    answer = replayed(question, Chooser(0, False, wanted, count))
    for n in range(slot.count):
        if answer and cast(int, answer) == cast(int, question.options[slot.first + n]):
            return n // run_length(slot.count)
    return ACTIONS


@Entry
@compiled
def report(slot: Slot, with_steps: bool) -> Report:
    """Of all the steps and the questions so far, or only of the last question."""
    memory.use_scratch()
    play = _running(slot)
    if with_steps:
        return driver.report_of(play, 0, 0)
    return driver.report_of(play, len(play.graph.steps), len(play.asked) - 1)


@Entry
@compiled
def decisions(slot: Slot) -> Bytes:
    memory.use_scratch()
    return driver.decisions_of(_running(slot)).finished()
