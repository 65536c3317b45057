"""Passes through a search space, paused at each decision, in steps of bounded width."""

from __future__ import annotations

import ctypes
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cache, partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

import numpy as np

from metaschedule.codegen.compact.export import definition_of
from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.native.library import Arena, items_at
from metaschedule.cost_model.features.cpu import columns
from metaschedule.envs import observation, stepping
from metaschedule.envs.observation import PARTS, setting_of
from metaschedule.envs.space.actions import ACTIONS, run_length
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.cpu.compiled.play import DEFAULT_PLACE, INLINE, PLAIN
from metaschedule.envs.space.cpu.compiled.rules import read_report
from metaschedule.envs.space.cpu.compiled.space import CompiledSpace, packed
from metaschedule.envs.space.draft import KINDS, Asking, Choice, Decision, Draft, Effect, Effects
from metaschedule.envs.space.space import Space
from metaschedule.envs.stepping import ANSWERED, ASKING, ENDED, NO_ACTION, STARTING, UNUSED, Slot
from metaschedule.workloads.compiling import Schedule

NOTHING_TO_DECIDE = Decision("finish", "finish", ("finish",))
_KINDS = {kind: n for n, kind in enumerate(KINDS)}
_ROLES: dict[Any, int] = dict.fromkeys(["root", "none", "stop"], DEFAULT_PLACE) | {"inline": INLINE}
_OPTION, _NO_EFFECT, _LARGEST = struct.Struct("3q6d").pack, Effect(), 2**62


class _Slot(ctypes.Structure):
    _fields_ = [(field.name, ctypes.c_int64) for field in fields(Slot)]


class _Tables:
    """The memory that compiled code reads and writes, with a row for each episode."""

    def __init__(self, count: int) -> None:
        self.slots = (_Slot * count)()
        self.observations = np.zeros((count, observation.WIDTH), np.float32)
        self.masks = np.zeros((count, ACTIONS), np.int8)
        self.masks[:, 0] = 1
        self.features = np.zeros((count, 1 + columns.WIDTH))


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


class _PythonRules:
    """The part of an episode that runs in Python, where its space is not compiled."""

    def __init__(self, space: Space) -> None:
        self.draft: Draft = space.new_draft()
        self.questions: Asking[Candidate] = space.decide(self.draft)
        self.asked: Decision | None = None
        self.answers: dict[str, Choice] = {}
        self.candidate: Candidate | None = None
        self._posed: tuple[Any, ...] = ()  # what compiled code points into

    def go_on(self, slot: _Slot) -> None:
        answer, self.asked, last = None, None, self.asked
        if last:
            answer = self.answers[last.name] = last.choices[slot.first]
        try:
            asked = self.asked = None if self.candidate else self.questions.send(answer)
        except StopIteration as stop:
            asked, self.candidate = None, stop.value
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


class Answers:
    """Answers by the names of their decisions, which compiled code can read if they are plain."""

    def __init__(self, by_name: Mapping[str, Choice]) -> None:
        self.by_name, self.packed = by_name, packed(by_name)


class Episode:
    """One episode after another. Each legal action stands for a run of a decision's choices.

    A run is one choice, unless the decision has more than `ACTIONS`. Then it takes several steps,
    each of which narrows the run.
    """

    def __init__(self, space: Space | None = None, actions: Iterable[int] = ()) -> None:
        self._arena, self._slot = Arena(), _Slot(action=NO_ACTION)
        self._compiled: CompiledSpace | None = None
        self._rules: _PythonRules | None = None
        self._candidate: Candidate | None = None
        self._setting: Any = None
        self._lodge(_Tables(1), 0)
        if space:
            self.begin(space)
            self.advance()
        for action in actions:
            self.step(action)

    def _lodge(self, tables: _Tables, row: int) -> None:
        """Moves its state to a row of these tables."""
        tables.slots[row], earlier = self._slot, getattr(self, "_rows", ())
        self._rows = tables.observations[row], tables.masks[row], tables.features[row]
        for new, old in zip(self._rows, earlier, strict=False):
            new[:] = old
        slot = self._slot = tables.slots[row]
        slot.observation, slot.mask, slot.features = (each.ctypes.data for each in self._rows)
        slot.arena, self._address = self._arena.address, ctypes.addressof(slot)

    def begin(self, space: Space) -> None:
        """Ends any episode. The next `advance`, here or of its batch, starts one in this space."""
        setting, compiled = setting_of(space.workload, space.target), space.compiled
        rules, slot = None if compiled else _PythonRules(space), self._slot
        slot.status = UNUSED  # first, since its state points into what is now let go
        self.space, self._setting, self._compiled, self._rules = space, setting, compiled, rules
        slot.setting, slot.start = setting.address, compiled.start.address if compiled else 0
        self._candidate, slot.hints, slot.status = None, space.rules.hints, STARTING

    def ask_python(self) -> None:
        """If a rule raises an exception, the episode needs a new beginning."""
        assert self._rules
        self._slot.status = UNUSED
        self._rules.go_on(self._slot)

    def advance(self) -> None:
        if stepping.visit(self._address, 0, 1):
            self.ask_python()

    def step(self, action: int) -> int:
        """Takes an action from 0 to 31. Returns the legal one that it stands for."""
        self._slot.action = action
        self.advance()
        return int(self._slot.taken)

    def undo(self) -> None:
        """Takes back the last action, by playing the others again."""
        actions = self.actions[:-1]
        self.begin(self.space)
        self.advance()
        for action in actions:
            self.step(action)

    @property
    def has_begun(self) -> bool:
        return self._slot.status in (ASKING, ENDED)

    @property
    def done(self) -> bool:
        return bool(self._slot.status == ENDED)

    @property
    def actions(self) -> tuple[int, ...]:
        return items_at(self._slot.actions, "q") if self.has_begun else ()

    def observe(self) -> dict[str, Array]:
        row = self._rows[0].copy()
        return {key: row[part] for key, part in PARTS.items()}

    def mask(self) -> Array:
        return np.array(self._rows[1])

    @property
    def candidate(self) -> Candidate:
        """That of an episode that is `done`."""
        assert self.done
        if not self._candidate and self._compiled:
            text, row = ctypes.string_at(self._slot.decisions), self._rows[2].tobytes()
            self._candidate = self.space.checked(self._compiled.candidate(text, row))
        found = self._candidate or (self._rules and self._rules.candidate)
        assert found
        return found

    @property
    def asked(self) -> Decision:
        """The pending decision, with all its choices."""
        found = self._rules and self._rules.asked
        if self._compiled and self._slot.status == ASKING:
            progress = read_report(stepping.report(self._address, False))
            found = progress.decisions[-1] if progress.is_pending else None
        return found or NOTHING_TO_DECIDE

    def _runs(self) -> list[range]:
        whole = range(self._slot.first, self._slot.first + self._slot.count)
        size = run_length(len(whole))
        return [whole[start : start + size] for start in range(0, len(whole), size)]

    @property
    def decision(self) -> Decision | None:
        """What the next action answers: action `n` picks `choices[n]`."""
        if self.done:
            return None
        asked, runs = self.asked, self._runs()
        if len(runs) == len(asked.choices):
            return asked
        parts = [tuple(asked.choices[n] for n in run) for run in runs]
        weights = [
            sum(asked.weights[n] for n in run) if asked.weights else len(run) for run in runs
        ]
        choices = parts if len(parts[0]) > 1 else [part[0] for part in parts]
        return asked._replace(
            choices=choices, weights=weights if self.space.rules.hints else None, effect=None
        )

    def action_for(self, answers: Answers) -> int | None:
        """The action that leads to the pending decision's answer among these, if one does."""
        if self._slot.status != ASKING:
            return None
        if self._compiled and answers.packed:
            action = stepping.action_for(self._address, answers.packed, len(answers.by_name))
            return action if action < ACTIONS else None
        asked = self.asked
        choice = answers.by_name.get(asked.name)
        at = asked.choices.index(choice) if choice in asked.choices else -1
        return next((action for action, run in enumerate(self._runs()) if at in run), None)

    @property
    def answers(self) -> dict[str, Choice]:
        """Those that actions have given so far."""
        if self._rules:
            return self._rules.answers
        given = json.loads(ctypes.string_at(stepping.decisions(self._address)))
        asked = read_report(stepping.report(self._address, True)).decisions
        return {e.name: given[e.name] for e in asked if len(e.choices) > 1 and e.name in given}

    @property
    def schedule(self) -> Schedule:
        """As far as the rules have made it."""
        if self._rules or self.done:
            return self._rules.draft.schedule if self._rules else self.candidate.schedule
        assert self._compiled
        return self._compiled.after(read_report(stepping.report(self._address, True)).steps)

    def __reduce__(self) -> tuple[Any, ...]:
        """Neither a paused generator nor compiled state can be copied, so a copy replays."""
        return Episode, (self.space, self.actions) if self.has_begun else ()


@cache
def _helpers(process: int, count: int) -> SimpleQueue[Callable[[], None]]:
    """The queue of some threads, for each process, since a fork has none of its parent's threads.

    A `ThreadPoolExecutor` would hang if Ctrl-C came while it held one of its locks.
    """
    jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    for _ in range(count):
        Thread(target=serve, name="metaschedule", daemon=True).start()
    return jobs


class Batch:
    """Episodes that are stepped together. Each can still be stepped alone.

    `slots` has a record for each, with the fields of a `Slot`. The other arrays are overwritten at
    every step.
    """

    def __init__(self, episodes: Sequence[Episode], threads: int = 1) -> None:
        self.episodes, self.threads, self._sharing = episodes, threads, Lock()
        self._tables = tables = _Tables(len(episodes))
        for row, episode in enumerate(episodes):
            episode._lodge(tables, row)
        self.slots: Array = np.ctypeslib.as_array(tables.slots)
        self.masks, self._address = tables.masks, ctypes.addressof(tables.slots)

    def _share(self, parts: int) -> int:
        """Visits the slots in several threads. Even after Ctrl-C, none of them outlasts this."""
        count, locks, is_wanted = len(self.episodes), [Lock() for _ in range(parts)], True
        results: SimpleQueue[int | Exception] = SimpleQueue()

        def visit(n: int) -> None:
            ends = count * n // parts, count * (n + 1) // parts
            with locks[n]:
                try:
                    results.put(is_wanted and stepping.visit_beside_others(self._address, *ends))
                except Exception as error:
                    results.put(error)

        with self._sharing:  # against a second caller, which the GIL does not keep out
            try:
                for n in range(1, parts):
                    _helpers(os.getpid(), parts - 1).put(partial(visit, n))
                visit(0)
                waiting = 0
                for _ in range(parts):
                    if isinstance(result := results.get(), Exception):
                        raise result
                    waiting += result
                return waiting
            finally:
                is_wanted = False
                for lock in locks:
                    with lock:
                        pass

    def advance(self, actions: Array | None = None) -> None:
        """Starts the episodes that have been begun, and takes an action in each of the others
        that is running, unless its action is `NO_ACTION`."""
        count, parts = len(self.episodes), min(self.threads, len(self.episodes))
        if actions is not None:
            self.slots["action"] = actions
        waiting = stepping.visit(self._address, 0, count) if parts == 1 else self._share(parts)
        for n in np.flatnonzero(self.slots["status"] == ANSWERED).tolist() if waiting else ():
            self.episodes[n].ask_python()

    def observe(self) -> dict[str, Array]:
        table = self._tables.observations
        return {key: table[:, part].copy() for key, part in PARTS.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self.episodes, self.threads)
