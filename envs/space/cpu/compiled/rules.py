"""The compiled rules as plain generators, which work on any draft and beside any other rules."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import msgspec

from metaschedule.codegen.compact import export
from metaschedule.common.errors import InputError
from metaschedule.common.native import memory
from metaschedule.common.native.image import Image
from metaschedule.common.native.library import Arena, Entry, items_at, words_at
from metaschedule.common.native.marks import compiled
from metaschedule.envs.space.cpu.compiled import driver, play
from metaschedule.envs.space.cpu.compiled.driver import Report, Start
from metaschedule.envs.space.cpu.compiled.play import Play
from metaschedule.envs.space.cpu.roll_stencils import RollStencils
from metaschedule.envs.space.draft import (
    KINDS,
    Asking,
    Decision,
    Draft,
    Effect,
    Effects,
    Rule,
    Tiling,
)

_NUMBERS = 1 + len(Effect._fields)  # for each choice, in a report


class Progress(NamedTuple):
    """A `Report`, as Python reads it."""

    steps: list[list[Any]]
    decisions: list[Decision]
    all_steps: int
    all_questions: int
    is_pending: int
    has_ended: int


def decoded(text: bytes) -> Any:
    """Reads compiled code's JSON. The fast decoder refuses a name with a lone surrogate."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError):
        return json.loads(text)


def read_report(address: int, with_effects: bool = True) -> Progress:
    text, numbers_at = words_at(address, 2)
    (steps, questions, *counts), decisions = decoded(ctypes.string_at(text)), []
    numbers, end = items_at(numbers_at, "d"), 0
    for (
        name,
        stage,
        group,
        kind,
        extent,
        is_weighted,
        has_effects,
        is_optional,
        *choices,
    ) in questions:
        own = numbers[end : (end := end + _NUMBERS * len(choices))]
        starts = range(0, len(own), _NUMBERS) if has_effects and with_effects else ()
        effect = Effects(choices, [own[n + 1 : n + _NUMBERS] for n in starts]) if starts else None
        weights = own[::_NUMBERS] if is_weighted else None
        decision = Decision(name, KINDS[kind], choices, weights, stage, extent, effect, group)
        decisions.append(decision._replace(omitted=choices[0]) if is_optional else decision)
    return Progress(steps, decisions, *counts)


def start_of(draft: Draft, rules: list[int], hints: bool = True) -> Image:
    name = export.name
    tilings = [
        play.Tiling(
            name(stage),
            name(label),
            [*map(name, outer)],
            name(vector) if vector else None,
            [*map(name, rows)],
        )
        for stage, (label, outer, vector, rows) in draft.tilings.items()
    ]
    sets = draft.lane_partials, draft.packs, draft.combiners
    notes = play.Notes(tilings, *[[export.spelled(stage).key for stage in each] for each in sets])
    return Image(Start(export.graph_of(draft.schedule.nests, draft.target), notes, rules, hints))


def take_steps(draft: Draft, steps: Sequence[Sequence[Any]]) -> None:
    """Does to a draft what compiled rules have done to its export."""
    for step in steps:
        kind, stage, *arguments = step
        if kind == "tilings":
            label, vector, *loops, count = arguments
            outer, rows = loops[: len(loops) - count], loops[len(loops) - count :]
            draft.tilings[stage] = Tiling(label, tuple(outer), vector or None, tuple(rows))
        elif kind in ("lane_partials", "packs", "combiners"):
            getattr(draft, kind).add(stage)
        else:
            export.replay(draft.schedule, step)


@Entry
@compiled
def _begin(arena: memory.Arena, start: Start) -> Play:
    memory.use(arena)
    return driver.new_play(start, None)


@Entry
@compiled
def _resume(arena: memory.Arena, given: Play, choice: int, steps: int, questions: int) -> Report:
    memory.use(arena)
    question = given.pending
    if question:
        question.answer = question.options[choice]
    driver.advance(given)
    memory.use_scratch()
    return driver.report_of(given, steps, questions)


def converse(
    arena: Arena, start: Image, on_steps: Callable[[list[Any]], None] | None
) -> Asking[int]:
    """Runs compiled rules, and yields every decision. Returns the finished `Play`'s address."""
    address, choice, steps, questions = _begin(arena.address, start.address), 0, 0, 0
    while True:
        first_step = steps if on_steps else 2**62
        progress = read_report(_resume(arena.address, address, choice, first_step, questions))
        steps, questions = progress.all_steps, progress.all_questions
        if on_steps:
            on_steps(progress.steps)
        for decision in progress.decisions:
            answer = yield decision
            if answer not in decision.choices:
                raise InputError(
                    f"{decision.name} must be one of {decision.choices}, got {answer!r}"
                )
            choice = decision.choices.index(answer)
        if progress.has_ended:
            return address
        if not progress.is_pending:
            raise RuntimeError("a compiled rule has failed, or has run out of memory")


@dataclass(frozen=True)
class CompiledRule:
    number: ClassVar[int]

    def __call__(self, draft: Draft) -> Asking[None]:
        yield from _run([self.number], draft)


def _run(numbers: list[int], draft: Draft) -> Asking[None]:
    """Runs rules on one export of the draft, or on none if they could find nothing to do."""
    graph = draft.schedule.graph
    untiled = graph.stages.keys() - draft.tilings.keys()
    reduces = any(each.definition.reducer and not each.relations for each in graph.stages.values())
    has_work = {
        play.SPLIT_REDUCTION: reduces,
        play.FUSE_CHAINS: reduces,
        play.REGISTER_TILING: reduces,
        play.PACK_OPERANDS: draft.tilings,
        play.FIT_UNTILED: untiled,
        play.PLACE_ANYWHERE: untiled.difference(graph.outputs),
    }
    if any(has_work[number] for number in numbers):
        sets = map(frozenset, (draft.lane_partials, draft.packs, draft.combiners))
        memo, key = draft.schedule.nests.memo, (draft.target, repr(draft.tilings), *sets, *numbers)
        start = memo.get(key) or memo.setdefault(key, start_of(draft, numbers))
        yield from converse(Arena(), start, partial(take_steps, draft))


class _Neighbours(list[CompiledRule]):
    """Compiled rules that run as one. An error about it shows the list."""

    def __call__(self, draft: Draft) -> Asking[None]:
        return _run([rule.number for rule in self], draft)


def joined(rules: Sequence[Rule], draft: Draft) -> Iterator[Rule]:
    """The rules, with neighbouring compiled ones as one. Each must run before the next is taken."""
    waiting = _Neighbours()
    for rule in rules:
        if isinstance(rule, CompiledRule) and type(rule).__module__ == __name__:
            waiting.append(rule)
        elif type(rule) is not RollStencils or rule.may_apply(draft) or not waiting:
            if waiting:
                yield waiting
            waiting = _Neighbours()
            yield rule
    if waiting:
        yield waiting


@dataclass(frozen=True)
class SplitReduction(CompiledRule):
    """Offers to spread a reduction over threads, and over vector lanes, by `rfactor`. It asks
    where the reduction's results alone cannot fill them."""

    number = play.SPLIT_REDUCTION


@dataclass(frozen=True)
class FuseChains(CompiledRule):
    """Offers to compute a contraction, and the contractions that lead up to it, a block at a time.

    The blocks are one parallel loop, and no intermediate is stored whole. The stages inside are
    tiled and fitted at once, as `RegisterTiling` and `FitUntiledStages` would.
    """

    number = play.FUSE_CHAINS


@dataclass(frozen=True)
class RegisterTiling(CompiledRule):
    """Tiles each reduction into parallel blocks, passes and a register tile, and moves its
    elementwise consumers in. The sizes need not divide their loops."""

    number = play.REGISTER_TILING


@dataclass(frozen=True)
class PackOperands(CompiledRule):
    """Offers to copy a tiled stage's operands into the order in which its tile reads them.

    Packing is `cache_read`, `transform_layout` and `compute_at`, at any level of the tiling. A
    constant is packed ahead of time, however few its uses.
    """

    number = play.PACK_OPERANDS


@dataclass(frozen=True)
class FitUntiledStages(CompiledRule):
    """Asks where each untiled stage is computed, and fits its loops to vectors and threads."""

    number = play.FIT_UNTILED


@dataclass(frozen=True)
class RandomComputeLocation(CompiledRule):
    """Asks where each untiled producer is computed: inline, at the root, or in a consumer's loop.
    All places have the same weight."""

    number = play.PLACE_ANYWHERE
