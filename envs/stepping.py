"""Steps episodes in compiled code. Each has a `Slot`, in a table that `episode` owns.

An episode of a compiled space runs here from its start to its features. In any other, the rules run
in Python, which is given each answer and then poses the next question.

A slot is `described` when it has the features and the decisions of its schedule so far, which
neutral answers complete until the episode ends. A `visit` also walks the cost model's trees for
those, and copies the observations, so that threads share that work too.
"""

from __future__ import annotations

import math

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
from metaschedule.cost_model.features.cpu.columns import WIDTH
from metaschedule.cost_model.forest import UNIT, Trees, add_leaves
from metaschedule.envs import observation
from metaschedule.envs.observation import Setting
from metaschedule.envs.space.actions import ACTIONS, run_length
from metaschedule.envs.space.cpu.compiled import driver
from metaschedule.envs.space.cpu.compiled.driver import Report, Start
from metaschedule.envs.space.cpu.compiled.play import (
    Chooser,
    Option,
    Play,
    Question,
    neutral,
    replayed,
)
from metaschedule.envs.space.cpu.compiled.space import completed, conclude
from metaschedule.envs.space.draft import KINDS

# An episode has never begun, is about to, waits for an action, waits for Python, or has ended.
UNUSED, STARTING, ASKING, ANSWERED, ENDED = range(5)
NO_ACTION = -1
OTHER_KIND = len(KINDS)
_PART_ENDS = tuple(part.stop for part in observation.PARTS.values())


@compiled_class
class Slot:
    arena: memory.Arena
    texts: memory.Arena  # has only `decisions`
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
    has_changed: int  # whether the last action may have changed the schedule so far
    is_described: int
    decisions: Bytes
    estimate: (
        float  # the analytic seconds, if the trees were walked after the last move, or infinity;
    )
    error: float  # and the trees' sum
    earlier: Slot | None  # in a visit's chain of the slots that wait for the trees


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
def _describe(slot: Slot) -> None:
    play, start = slot.play, slot.start
    assert play is not None and start is not None and slot.status in (ASKING, ENDED)
    if not slot.is_described:
        memory.use_scratch()  # nothing reads the bounds that this leaves in the graph
        whole = play if slot.status == ENDED else completed(start, play)
        slot.decisions = conclude(whole, slot.features, memory.clear(slot.texts))
        slot.is_described = 1


describe = Entry(_describe)


@compiled
def _go_on(slot: Slot) -> None:
    play, slot.status = slot.play, ANSWERED
    if play:
        has_ended = driver.advance(play)
        assert has_ended or play.pending is not None
        _present(slot, play.pending)


@compiled
def _restart(slot: Slot) -> None:
    memory.use_scratch()
    observation.show_start(slot.observation, slot.setting)
    memory.use(memory.clear(slot.arena))
    slot.steps, slot.actions, slot.question, slot.is_described = 0, empty(int), None, 0
    slot.play = driver.new_play(slot.start, None) if slot.start else None
    _go_on(slot)


@compiled
def _act(slot: Slot, question: Question, action: int) -> None:
    if action >= slot.legal:  # masked ones go round the legal ones, from a start that varies
        action = (
            action + (checksum(question.name, 0) if slot.play else slot.checksum)
        ) % slot.legal
    observation.remember(slot.observation, question.kind, action)
    slot.taken, slot.has_changed, slot.steps = action, not slot.steps, slot.steps + 1
    slot.actions.append(action)
    size = run_length(slot.count)
    slot.first, slot.count = slot.first + action * size, min(size, slot.count - action * size)
    if slot.count > 1:
        _show(slot)
    else:
        answer = question.answer = question.options[slot.first]
        if slot.play is not None and answer is not neutral(question):
            slot.has_changed, slot.is_described = 1, 0
        _go_on(slot)


@compiled
def _move(slot: Slot, is_dense: bool) -> bool:
    """Starts its episode or takes its action. Returns whether that calls for a prediction."""
    action, slot.action, slot.estimate = slot.action, NO_ACTION, math.inf
    memory.use(slot.arena)
    if slot.status == STARTING:
        _restart(slot)
    elif slot.status == ASKING and slot.question and action >= 0:
        _act(slot, slot.question, action)
        return slot.play is not None and (
            slot.status == ENDED or (is_dense and slot.has_changed > 0)
        )
    return False


@compiled
def _predict(last: Slot | None, trees: Trees) -> None:
    """Walks the trees for a chain of slots together, which shares the loading of each tree."""
    memory.use_scratch()
    chain = empty(Slot)
    while last:
        chain.append(last)
        last = last.earlier
    rows, sums = memory.allocate(len(chain) * WIDTH), cast(Ints, memory.allocate(len(chain)))
    table = cast(Floats32, rows)
    for n, slot in enumerate(chain):
        sums[n] = 0
        for column in range(WIDTH):
            table[n * WIDTH + column] = slot.features[1 + column]
    add_leaves(trees, rows, len(chain), WIDTH, sums)
    for n, slot in enumerate(chain):
        slot.estimate, slot.error = slot.features[0], sums[n] * UNIT + trees.base


@compiled
def _copy_observation(row: Floats32, copies: Floats32, n: int, count: int) -> None:
    """`copies` has a matrix of `count` rows for each of the parts, one after another."""
    start = 0
    for end in _PART_ENDS:
        offset = start * count + n * (end - start) - start
        for at in range(start, end):
            copies[offset + at] = row[at]
        start = end


@compiled
def _visit(
    slots: int,
    count: int,
    trees: Trees | None,
    is_dense: bool,
    copies: int,
    claims: int,
    part: int,
    parts: int,
) -> int:
    """Starts the episodes that are about to begin, and takes the actions that the others have.
    Returns how many wait for Python.

    Each of several threads goes through its own `part` of the slots, which its caches hold. It then
    helps with the other parts, from their far ends. `claims` has a word of 0 for each slot.
    """
    waiting, last = 0, cast(Slot, 0)
    for turn in range(parts):
        owner = (part + turn) % parts
        first, end = count * owner // parts, count * (owner + 1) // parts
        for step in range(end - first):
            n = end - 1 - step if turn else first + step
            if claims and not memory.claim(claims + n * memory.WORD):
                break
            slot = cast(Slot, slots + n * SLOT_BYTES)
            if _move(slot, is_dense):
                _describe(slot)
                slot.earlier, last = last, slot
            if copies:
                _copy_observation(slot.observation, cast(Floats32, copies), n, count)
            waiting += slot.status == ANSWERED
    if trees is not None and last is not None:
        _predict(last, trees)
    return waiting


visit = Entry(_visit)
visit_beside_others = Entry(_visit, concurrent=True)


@Entry
@compiled
def move(slot: Slot) -> int:
    """As a `visit` of one slot that predicts nothing, with fewer arguments to convert."""
    _move(slot, False)
    return int(slot.status == ANSWERED)


@Entry
@compiled
def predict(slot: Slot, trees: Trees) -> None:
    _describe(slot)
    slot.earlier = None
    _predict(slot, trees)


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
def report(slot: Slot, of_all: bool) -> Report:
    """Of all the questions so far, or only of the last one."""
    memory.use_scratch()
    play = _running(slot)
    return driver.report_of(play, len(play.graph.steps), 0 if of_all else len(play.asked) - 1)


@Entry
@compiled
def decisions(slot: Slot) -> Bytes:
    memory.use_scratch()
    return driver.decisions_of(_running(slot)).finished()
