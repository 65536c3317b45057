"""The part of an episode that runs in Python, where its space is not compiled."""

from __future__ import annotations

import ctypes
import struct
import zlib
from collections.abc import Iterable
from typing import Any

from metaschedule.codegen.compact.export import definition_of
from metaschedule.envs import stepping
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.cpu.compiled.play import DEFAULT_PLACE, INLINE, PLAIN
from metaschedule.envs.space.draft import KINDS, Asking, Choice, Decision, Draft, Effect, Effects
from metaschedule.envs.space.neutral import completed, neutral_of
from metaschedule.envs.space.space import Space

_KINDS = {kind: n for n, kind in enumerate(KINDS)}
_ROLES: dict[Any, int] = dict.fromkeys(["root", "none", "stop"], DEFAULT_PLACE) | {"inline": INLINE}
_OPTION, _NO_EFFECT, _LARGEST = struct.Struct("3q6d").pack, Effect(), 2**62


def _options(decision: Decision) -> bytes:
    """Its choices, as `Option`s that lie one after another."""
    choices, effect = decision.choices, decision.effect
    weights = decision.weights or [1] * len(choices)
    effects: Iterable[Any] = map(effect, choices) if effect else [_NO_EFFECT] * len(choices)
    if isinstance(effect, Effects) and effect.choices is choices:
        effects = effect.rows
    size = decision.size or (lambda _: 0)
    return b"".join([
        _OPTION(each if 0 <= each < _LARGEST else _LARGEST * (each > 0), 0, PLAIN, weight, *more)
        if isinstance(each, int)
        else _OPTION(min(size(each), _LARGEST), 0, _ROLES.get(each, PLAIN), weight, *more)
        if type(each) is str
        else _OPTION(0, 0, PLAIN, weight, *more)
        for each, weight, more in zip(choices, weights, effects, strict=True)
    ])  # fmt: skip


class PythonRules:
    """Runs a space's rules, and poses their questions to an episode's `stepping.Slot`."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.draft: Draft = space.new_draft()
        self.questions: Asking[Candidate] = space.decide(self.draft)
        self.asked: Decision | None = None
        self.answers: dict[str, Choice] = {}
        self.answered: list[tuple[Decision, Choice]] = []
        self.candidate: Candidate | None = None
        self._posed: tuple[Any, ...] = ()  # what compiled code points into
        self._partial: Candidate | None = None
        self._is_neutral = False  # whether that has only neutral answers to the later decisions

    @property
    def partial(self) -> Candidate:
        if self._partial is None and self.space.rules.incremental:
            self._partial = Candidate(
                self.draft.schedule.copy(), self.space.target, {**self.answers}
            )
        elif self._partial is None:
            self._partial, self._is_neutral = completed(self.space, self.answers)
        return self._partial

    def _outdates(self, partial: Candidate, answered: Decision) -> bool:
        if self.space.rules.incremental:
            return partial.schedule.graph is not self.draft.schedule.graph
        return not self._is_neutral or self.answers[answered.name] != neutral_of(answered)

    def go_on(self, slot: ctypes.Structure) -> None:
        answer, self.asked, last = None, None, self.asked
        if last:
            answer = self.answers[last.name] = last.choices[slot.first]
            self.answered.append((last, answer))
        try:
            asked = self.asked = None if self.candidate else self.questions.send(answer)
        except StopIteration as stop:
            asked, self.candidate = None, stop.value
        if last and (self._partial is None or self._outdates(self._partial, last)):
            self._partial, slot.has_changed = None, True
        if not asked:
            stepping.pose(ctypes.addressof(slot), 0, 0, 0, 0, 0)
            return
        stage = self.draft.schedule.graph.stages.get(asked.stage or "")
        options, shown = self._posed = (
            _options(asked),
            stage and definition_of(stage.definition),
        )
        slot.checksum = zlib.crc32(asked.name.encode(errors="surrogatepass"))
        kind, extent = _KINDS.get(asked.kind, stepping.OTHER_KIND), min(int(asked.extent), _LARGEST)
        count = len(asked.choices)
        stepping.pose(ctypes.addressof(slot), options, count, kind, extent, shown and shown.address)
