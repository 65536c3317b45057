"""One run of compiled rules: the compiled counterpart of `Draft` and `Decision`."""

from __future__ import annotations

import math

from metaschedule.codegen.compact.graph import Graph, Machine, Stage, Step
from metaschedule.codegen.compact.names import Name, join, word
from metaschedule.codegen.compact.terms import Definition
from metaschedule.common.native.marks import UNSET, Ints, Paused, compiled, compiled_class, empty
from metaschedule.common.native.memory import random_share
from metaschedule.envs.space.analysis import ALWAYS_PARALLEL, SERIAL_WEIGHT, repays_threads
from metaschedule.envs.space.draft import KINDS

TILE, VECTOR, REGISTERS, REDUCTION_TILE, LOCATION, PACK, FUSION = range(7)
UNROLL, PARALLEL, RFACTOR, AXIS, ORDER = range(7, len(KINDS))
SPLIT_REDUCTION, REGISTER_TILING, PACK_OPERANDS, FIT_UNTILED, PLACE_ANYWHERE = range(5)  # the rules
FUSE_CHAINS, JOIN_CHAIN = range(5, 7)  # the second only as a job that the first leaves
PLAIN, DEFAULT_PLACE, INLINE = range(3)  # the roles of a choice, which an observation shows


@compiled_class
class Option:
    """A choice, which is its `label` or else its `value`, with its weight and its `Effect`."""

    value: int
    label: Name | None
    role: int
    weight: float
    footprint: float = 0.0
    vector_use: float = 0.0
    accumulators: float = 0.0
    recompute: float = 0.0
    jobs: float = 0.0


@compiled_class
class Question:
    name: Name
    kind: int
    stage: Name | None
    definition: Definition | None  # of the stage
    options: list[Option]
    extent: int = 0
    group: Name | None = None
    is_weighted: bool = True
    has_effects: bool = True
    is_silent: bool = False  # it took its likeliest answer, and is no decision
    answer: Option | None = None
    is_optional: bool = False  # decisions that do not name it stand for its first choice

    def offer(self, value: int, weight: float) -> Option:
        self.options.append(Option(value, None, PLAIN, weight))
        return self.options[-1]

    def offer_label(self, label: Name, weight: float, value: int = 0) -> Option:
        """The rule gets `value` back with the answer."""
        role = INLINE if label.key == word("inline").key else PLAIN
        role = DEFAULT_PLACE if label.key in (word("root").key, word("none").key) else role
        self.options.append(Option(value, label, role, weight))
        return self.options[-1]


@compiled
def question_on(stage: Stage, topic: Name, kind: int, extent: int = 0) -> Question:
    """Its name is the stage's, followed by `topic`."""
    return Question(
        join(stage.name, topic), kind, stage.name, stage.definition, empty(Option), extent
    )


@compiled_class
class Tiling:
    """As `draft.Tiling`, for the stage of this `name`."""

    name: Name
    label: Name
    outer: list[Name]
    vector: Name | None
    rows: list[Name]


@compiled_class
class Notes:
    """What one rule leaves for another, as in a `Draft`. Stages go by the keys of their names."""

    tilings: list[Tiling]
    lane_partials: list[int]
    packs: list[int]
    combiners: list[int]

    def tiling(self, stage: Stage) -> Tiling | None:
        for each in self.tilings:
            if each.name.key == stage.name.key:
                return each
        return None


@compiled_class
class Chooser:
    """Answers questions as `Space.sample` does, or as `Space.replay` does."""

    rng: int  # the address of a NumPy bit generator, or 0
    is_weighted: bool
    wanted: Ints  # for each decision, the key of its name, its `Wanted` sort, and its value
    count: int
    is_neutral: bool = False  # where no answer is wanted, it gives the `neutral` one


WANTS_LABEL, WANTS_NUMBER = range(2)


@compiled_class
class Chain:
    """Stages that are computed a block at a time, inside one loop of the last contraction."""

    head: Stage
    members: list[Stage]  # those that are to move into it, producers first
    cycles: float  # of them all


@compiled_class
class Job:
    """One rule's turn on one stage. The other fields are for a stage of a fused chain."""

    rule: int
    stage: Stage
    chain: Chain | None = None
    settled: int = 0  # how many of its outermost loops of several iterations stay as they are
    epilogue: Stage | None = None  # an elementwise consumer that waits for its tiles


@compiled_class
class Play:
    graph: Graph
    notes: Notes
    rules: list[int]  # those that are yet to finish, the last first
    chooser: Chooser | None
    asked: list[Question]
    hints: bool
    cursor: int = 0  # in `asked`,
    settled: int = 0  # and where that starts when the rule is called again
    queue: list[Job] = UNSET  # those that the rule has yet to finish, the last first
    job: Job = UNSET  # the present one, which may add to the queue after its last question
    phase: int = 0  # these three are the rule's, for the present stage
    work: int = 0  # the address of any object
    is_silent: bool = False  # no trial is spent on a stage that runs ahead of time

    @property
    def machine(self) -> Machine:
        return self.graph.program.machine

    @property
    def pending(self) -> Question | None:
        return self.asked[-1] if len(self.asked) and not self.asked[-1].answer else None

    def settle(self) -> None:
        """The answers so far have been acted on, and will not be recalled."""
        self.settled, self.phase = self.cursor, self.phase + 1

    def note(self, keys: list[int], kind: Name, stage: Stage) -> None:
        """Adds a stage to one of the notes' lists, which is called `kind` in a `Draft`."""
        keys.append(stage.name.key)
        self.graph.steps.append(Step(kind, stage.name, empty(Name), empty(int)))

    def note_tiling(self, tiling: Tiling) -> None:
        self.notes.tilings.append(tiling)
        names = [tiling.label, tiling.vector or word("")] + tiling.outer + tiling.rows
        self.graph.steps.append(Step(word("tilings"), tiling.name, names, [len(tiling.rows)]))


@compiled
def _sampled(question: Question, chooser: Chooser) -> Option:
    """Draws as `candidate.pick` does."""
    options, share, total = question.options, random_share(chooser.rng), 0.0
    for each in options:
        total += each.weight if question.is_weighted and chooser.is_weighted else 0
    if not total:
        return options[int(share * len(options))]
    reached = 0.0
    for each in options:
        reached += each.weight
        if reached > share * total:
            return each
    return options[-1]


@compiled
def neutral(question: Question) -> Option:
    """As `space.neutral.neutral_of`."""
    found = question.options[0]
    for each in question.options:
        if each.role == DEFAULT_PLACE:
            return each
        if not each.label and (found.label is not None or each.value < found.value):
            found = each
    return found


@compiled
def replayed(question: Question, chooser: Chooser) -> Option | None:
    for n in range(0, 3 * chooser.count, 3):
        if chooser.wanted[n] != question.name.key:
            continue
        is_number, value = chooser.wanted[n + 1] == WANTS_NUMBER, chooser.wanted[n + 2]
        for each in question.options:
            if is_number == (each.label is None) and value == (
                each.label.key if each.label else each.value
            ):
                return each
        if is_number and chooser.rng and not question.options[0].label:
            nearest, least = question.options[0], math.inf
            for each in question.options:
                distance = abs(math.asinh(each.value) - math.asinh(value))
                if distance < least:
                    nearest, least = each, distance
            return nearest
    if question.is_optional and chooser.count:
        is_named = question.name.key in [chooser.wanted[3 * n] for n in range(chooser.count)]
        return None if is_named else question.options[0]
    return None


@compiled
def recall(play: Play) -> Option | None:
    """The answer to the next question, if that has been asked before."""
    if play.cursor == len(play.asked):
        return None
    play.cursor += 1
    return play.asked[play.cursor - 1].answer


@compiled
def ask(play: Play, question: Question) -> Option:
    play.asked.append(question)
    question.is_silent, chooser = play.is_silent, play.chooser
    question.is_weighted = question.is_weighted and play.hints
    if question.is_silent or len(question.options) == 1:
        for each in question.options:
            if not question.answer or each.weight > question.answer.weight:
                question.answer = each
    elif chooser:
        question.answer = replayed(question, chooser)
        if chooser.rng and not question.answer:
            question.answer = _sampled(question, chooser)
        if chooser.is_neutral and not question.answer:
            question.answer = neutral(question)
    if not question.answer:
        raise Paused
    play.cursor += 1
    return question.answer


@compiled
def _threads_question(stage: Stage, cycles: float, jobs: int) -> Question:
    question = question_on(stage, word(".parallel"), PARALLEL)
    question.offer(0, SERIAL_WEIGHT).jobs = 1
    question.offer(1, cycles).jobs = jobs
    return question


@compiled
def ask_parallel(play: Play, stage: Stage, cycles: float, jobs: int) -> bool:
    """As `analysis.ask_parallel`."""
    if not repays_threads(play.machine.cores, cycles, jobs):
        return False
    if cycles > ALWAYS_PARALLEL:
        return True
    return (recall(play) or ask(play, _threads_question(stage, cycles, jobs))).value == 1
