"""The default CPU space in compiled code: from answers to features, with no `Schedule`."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from metaschedule.codegen.compact.export import spelled
from metaschedule.codegen.compact.legality import is_shallow
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.legality import MAX_LOOPS, MAX_NESTING
from metaschedule.codegen.schedule.schedule import SPARE_STAGES
from metaschedule.codegen.target import Target
from metaschedule.common.native import memory
from metaschedule.common.native.library import Arena, Entry
from metaschedule.common.native.marks import Bytes, Floats, Ints, cast, compiled
from metaschedule.cost_model.features.cpu.columns import WIDTH
from metaschedule.cost_model.features.cpu.features import describe_graph
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.cpu.compiled import driver
from metaschedule.envs.space.cpu.compiled.driver import Report, Start
from metaschedule.envs.space.cpu.compiled.play import WANTS_LABEL, WANTS_NUMBER, Chooser, Play
from metaschedule.envs.space.cpu.compiled.rules import (
    CompiledRule,
    converse,
    decoded,
    read_report,
    start_of,
    take_steps,
)
from metaschedule.envs.space.cpu.narrow_products import UseDotProducts, WidenOperands
from metaschedule.envs.space.cpu.roll_stencils import RollStencils
from metaschedule.envs.space.draft import Asking, Choice, Decision, Draft, Rule
from metaschedule.envs.space.postprocessors.fit_to_model import FitToModel
from metaschedule.envs.space.rules.auto_inline import AutoInline
from metaschedule.workloads.compiling import Schedule

# Within these, no step of the rules can pass a limit of schedules.
MOST_ELEMENTS, SAFE_NESTING = 2**34, MAX_NESTING - MAX_LOOPS // 2
ROW_BYTES = 8 * (1 + WIDTH)
_WANTED = struct.Struct("3q")


@compiled
def conclude(play: Play, row: Floats, texts: memory.Arena) -> Bytes:
    """Writes a finished play's estimate and features, and returns its decisions in `texts`.

    The estimate is infinite if only a real schedule can tell whether the candidate is rejected.
    """
    describe_graph(play.graph, row)
    spare = SPARE_STAGES + len(play.graph.program.tensors.slots) // 2  # at most 2 for each tensor
    if len(play.graph.stages) > spare or not is_shallow(play.graph, SAFE_NESTING):
        row[0] = math.inf
    decisions = driver.decisions_of(play)
    memory.use(texts)
    return decisions.finished()


@compiled
def _played(start: Start, rng: int, is_weighted: bool, wanted: Ints, count: int) -> Play | None:
    """None if an answer is missing."""
    memory.use_scratch()
    play = driver.new_play(start, Chooser(rng, is_weighted, wanted, count))
    has_ended = driver.advance(play)
    assert has_ended or play.pending is not None
    return play if has_ended else None


@compiled
def completed(start: Start, given: Play) -> Play:
    """A finished play in the scratch arena, with the answers of `given` and then neutral ones."""
    memory.use_scratch()
    chooser = Chooser(0, False, cast(Ints, memory.allocate(3 * len(given.asked))), 0, True)
    for question in given.asked:
        answer, wanted, at = question.answer, chooser.wanted, 3 * chooser.count
        if answer:
            wanted[at], wanted[at + 1] = (
                question.name.key,
                WANTS_LABEL if answer.label else WANTS_NUMBER,
            )
            wanted[at + 2] = answer.label.key if answer.label else answer.value
            chooser.count += 1
    play = driver.new_play(start, chooser)
    has_ended = driver.advance(play)
    assert has_ended
    return play


@Entry
@compiled
def _sample(
    start: Start,
    rng: int,
    is_weighted: bool,
    count: int,
    rows: int,
    texts: Ints,
    arena: memory.Arena,
) -> None:
    for n in range(count):
        play = _played(start, rng, is_weighted, texts, 0)
        assert play
        texts[n] = cast(int, conclude(play, cast(Floats, rows + n * ROW_BYTES), arena))


@Entry
@compiled
def _replay(start: Start, rng: int, wanted: Ints, count: int, row: Floats) -> int:
    play = _played(start, rng, True, wanted, count)
    return cast(int, conclude(play, row, memory.this_thread().scratch)) if play else 0


@Entry
@compiled
def _report(start: Start, wanted: Ints, count: int, first_step: int, first_question: int) -> Report:
    play = _played(start, 0, True, wanted, count)
    assert play
    return driver.report_of(play, first_step, first_question)


@Entry
@compiled
def _conclude(play: Play, row: Floats, arena: memory.Arena) -> Bytes:
    memory.use(arena)
    return conclude(play, row, arena)


@lru_cache(maxsize=8192, typed=True)
def _wanted(name: str, answer: Choice) -> bytes:
    if isinstance(answer, str):
        return _WANTED.pack(spelled(name).key, WANTS_LABEL, spelled(answer).key)
    if not isinstance(answer, int):
        raise TypeError
    return _WANTED.pack(spelled(name).key, WANTS_NUMBER, answer)


def packed(decisions: Mapping[str, Choice]) -> bytes | None:
    """The decisions as a `Chooser` wants them, or None if they are not plain enough."""
    try:
        return b"".join(map(_wanted, decisions, decisions.values()))
    except (TypeError, AttributeError, struct.error):
        return None


class CompiledCandidate(Candidate):
    """Has its features from the start, and works out the rest when it is first read."""

    _space: CompiledSpace
    _text: bytes  # the decisions, in JSON
    _row: bytes

    @property
    def workload(self) -> Workload:
        return self._space.workload

    @property
    def is_certain(self) -> bool:
        """Whether a real schedule is sure to take its steps."""
        return not self._row.startswith(_INFINITY)

    @property
    def described(self) -> bytes | None:
        """The estimate and the features, unless the schedule has been changed since."""
        fields = vars(self)
        if "schedule" in fields and fields["schedule"].graph is not fields.get("_graph"):
            return None
        return self._row

    @property
    def identity(self) -> bytes | None:
        """Its workload and its decisions, unless the schedule has been changed since."""
        return self._space.key + self._text if self.described else None

    def decides_as(self, other: Candidate) -> bool:
        if isinstance(other, CompiledCandidate) and other._space is self._space:
            return self._text == other._text  # which saves decoding
        return super().decides_as(other)

    @cached_property
    def decisions(self) -> dict[str, Choice]:
        found: dict[str, Choice] = decoded(self._text)
        return found

    @cached_property
    def asked(self) -> Sequence[Decision]:
        report = self._space.report(self._text, steps=False)
        return [each for each in read_report(report, False).decisions if len(each.choices) > 1]

    @cached_property
    def schedule(self) -> Schedule:
        schedule = self._space.after(read_report(self._space.report(self._text, steps=True)).steps)
        vars(self)["_graph"] = schedule.graph
        return schedule


_INFINITY = struct.pack("d", math.inf)
_Row = ctypes.c_char * ROW_BYTES


class CompiledSpace:
    """Its rules go on from `draft`, which the rules that ask nothing have made."""

    def __init__(self, draft: Draft, rules: list[int], hints: bool) -> None:
        self.target, self._schedule = draft.target, draft.schedule
        self.workload = draft.schedule.workload
        self.key, self.start = self.workload.key.encode(), start_of(draft, rules, hints)

    def candidate(self, text: bytes, row: bytes) -> CompiledCandidate:
        made = object.__new__(CompiledCandidate)
        vars(made).update(target=self.target, _space=self, _text=text, _row=row)
        return made

    def after(self, steps: Sequence[Sequence[Any]]) -> Schedule:
        draft = Draft(self._schedule.copy(), self.target)
        take_steps(draft, steps)
        FitToModel()(draft)  # which changes no feature
        return draft.schedule

    def report(self, text: bytes, steps: bool) -> int:
        """Of the steps or else of the questions, for the decisions in `text`."""
        decisions, skipped = decoded(text), 2**62
        firsts = (0, skipped) if steps else (skipped, 0)
        return _report(self.start.address, packed(decisions), len(decisions), *firsts)

    def decide(self) -> Asking[Candidate]:
        """As `Space.decide`."""
        arena, answer, row = Arena(), None, _Row()
        questions = converse(arena, self.start, None)
        while True:
            try:
                decision = questions.send(answer)
            except StopIteration as stop:
                text = ctypes.string_at(_conclude(stop.value, row, arena.address))
                return self.candidate(text, row.raw)
            answer = (yield decision) if len(decision.choices) > 1 else decision.choices[0]

    def samples(
        self, rng: np.random.Generator, count: int, weighted: bool
    ) -> list[CompiledCandidate]:
        arena, source = Arena(), rng.bit_generator
        rows, texts = ctypes.create_string_buffer(count * ROW_BYTES), (ctypes.c_char_p * count)()
        with source.lock:
            generator = source.ctypes.bit_generator
            _sample(
                self.start.address, generator, bool(weighted), count, rows, texts, arena.address
            )
        data = rows.raw
        return [
            self.candidate(text or b"", data[n * ROW_BYTES : (n + 1) * ROW_BYTES])
            for n, text in enumerate(texts[:])
        ]

    def replay(
        self, decisions: Mapping[str, Choice], rng: np.random.Generator | None
    ) -> CompiledCandidate | None:
        """None if an answer is missing, or if the arguments are not plain enough for it."""
        wanted, source = packed(decisions), getattr(rng, "bit_generator", None)
        if wanted is None or (rng and not source):
            return None
        row = _Row()
        with source.lock if source else nullcontext():
            generator = source and source.ctypes.bit_generator
            text = _replay(self.start.address, generator, wanted, len(decisions), row)
        return self.candidate(ctypes.string_at(text), row.raw) if text else None


def compiled_space(
    workload: Workload, target: Target, rules: Sequence[Rule], hints: bool = True
) -> CompiledSpace | None:
    """The space of the default `rules`, or None if those that are not compiled may ask anything."""
    if workload.cells or max(math.prod(each.shape) for each in workload.names) > MOST_ELEMENTS:
        return None
    draft = Draft(Schedule(workload), target)
    for rule in rules:
        if isinstance(rule, UseDotProducts | WidenOperands | AutoInline):
            rule(draft)
        elif isinstance(rule, RollStencils) and rule.may_apply(draft):
            return None
    numbers = [rule.number for rule in rules if isinstance(rule, CompiledRule)]
    return CompiledSpace(draft, numbers, hints)
