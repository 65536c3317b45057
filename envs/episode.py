"""Passes through a search space, paused at each decision, in steps of bounded width."""

from __future__ import annotations

import ctypes
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cache, partial
from itertools import takewhile
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.target import Target
from metaschedule.common.native.image import Image
from metaschedule.common.native.library import Arena, items_at
from metaschedule.cost_model.features.cpu import columns
from metaschedule.cost_model.forest import Forest
from metaschedule.envs import observation, stepping
from metaschedule.envs.observation import PARTS, setting_of
from metaschedule.envs.python_rules import PythonRules
from metaschedule.envs.space.actions import ACTIONS, run_length
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.cpu.compiled.rules import read_report
from metaschedule.envs.space.cpu.compiled.space import CompiledSpace, packed
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.space.presets import RuleSet
from metaschedule.envs.space.space import Space
from metaschedule.envs.stepping import ANSWERED, ASKING, ENDED, NO_ACTION, STARTING, UNUSED, Slot
from metaschedule.workloads.compiling import Schedule

NOTHING_TO_DECIDE = Decision("finish", "finish", ("finish",))
KEPT_PREPARED = 1024


class _Slot(ctypes.Structure):
    _fields_ = [
        (e.name, ctypes.c_double if e.type == "float" else ctypes.c_int64) for e in fields(Slot)
    ]


class _Tables:
    """The memory that compiled code reads and writes, with a row for each episode."""

    def __init__(self, count: int) -> None:
        self.slots = (_Slot * count)()
        self.observations = np.zeros((count, observation.WIDTH), np.float32)
        self.masks = np.zeros((count, ACTIONS), np.int8)
        self.masks[:, 0] = 1
        self.features = np.zeros((count, 1 + columns.WIDTH))


class Prepared(NamedTuple):
    """A space, with what all its episodes need."""

    space: Space
    setting: Image
    compiled: CompiledSpace | None
    roofline_seconds: float
    words: tuple[int, int, bool]  # a slot's `setting`, `start` and `hints`

    @staticmethod
    def of(space: Space) -> Prepared:
        workload, target, compiled = space.workload, space.target, space.compiled
        setting, limit = setting_of(workload, target), target.roofline_seconds(workload)
        words = setting.address, compiled.start.address if compiled else 0, space.rules.hints
        return Prepared(space, setting, compiled, limit, words)


_prepared: dict[tuple[int, int, int], Prepared] = {}


def prepared(workload: Workload, target: Target, rules: RuleSet) -> Prepared:
    """Looks the arguments up by identity, since hashing them would take longer than an episode's
    other work in Python. An entry keeps them alive, so their identities are not reused."""
    key = id(workload), id(target), id(rules)
    if (found := _prepared.get(key)) is None:
        if len(_prepared) >= KEPT_PREPARED:
            _prepared.clear()
        found = _prepared[key] = Prepared.of(Space(workload, target, rules))
    return found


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
        self._arenas, self._slot = (Arena(), Arena()), _Slot(action=NO_ACTION)
        self._compiled: CompiledSpace | None = None
        self._rules: PythonRules | None = None
        self._candidate: Candidate | None = None
        self._text = b""  # the decisions of that candidate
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
        slot.arena, slot.texts = (each.address for each in self._arenas)
        self._address = ctypes.addressof(slot)

    def begin(self, given: Space | Prepared) -> None:
        """Ends any episode. The next `advance`, here or of its batch, starts one in this space."""
        ready = given if isinstance(given, Prepared) else Prepared.of(given)
        space, _, compiled, _, words = ready
        rules, slot = None if compiled else PythonRules(space), self._slot
        slot.status = UNUSED  # first, since its state points into what is now let go
        self.prepared, self.space, self._compiled, self._rules = ready, space, compiled, rules
        slot.setting, slot.start, slot.hints = words
        self._text, slot.status = b"", STARTING

    def ask_python(self) -> None:
        """If a rule raises an exception, the episode needs a new beginning."""
        assert self._rules
        self._slot.status = UNUSED
        self._rules.go_on(self._slot)

    def advance(self) -> None:
        if stepping.move(self._address):
            self.ask_python()

    def step(self, action: int) -> int:
        """Takes an action from 0 to 31. Returns the legal one that it stands for."""
        self._slot.action = action
        self.advance()
        return int(self._slot.taken)

    def predict(self, forest: Forest | None) -> None:
        """Walks the trees for the `candidate`, if the space is compiled. See `predictions`."""
        if forest and self._compiled:
            stepping.predict(self._address, forest.address(columns.WIDTH))

    def undo(self) -> None:
        """Takes back the last action, by playing the others again."""
        actions = self.actions[:-1]
        self.begin(self.prepared)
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
    def has_changed(self) -> bool:
        """Whether the last action may have changed the `candidate`. The first one always has."""
        return bool(self._slot.has_changed)

    @property
    def candidate(self) -> Candidate:
        """The schedule so far. Until the episode is `done`, neutral answers complete it."""
        slot, compiled = self._slot, self._compiled
        if not compiled:
            assert self._rules
            return self._rules.candidate or self._rules.partial
        if not slot.is_described or slot.status < ASKING:
            stepping.describe(self._address)
        text, row = self.description()
        if text != self._text or not self._candidate:
            self._candidate, self._text = self.space.checked(compiled.candidate(text, row)), text
        return self._candidate

    def description(self) -> tuple[bytes, bytes]:
        """The decisions and the features from which its compiled space makes the candidate."""
        return ctypes.string_at(self._slot.decisions), self._rows[2].tobytes()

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
    def answered(self) -> Sequence[tuple[Decision, Choice]]:
        """Each decision that actions have answered so far, with its answer."""
        if self._rules:
            return self._rules.answered
        candidate, pending = self.candidate, self.asked.name
        earlier = takewhile(lambda each: each.name != pending, candidate.asked)
        return [(each, candidate.decisions[each.name]) for each in earlier]

    @property
    def schedule(self) -> Schedule:
        """That of the `candidate`, which must not be changed."""
        return self.candidate.schedule

    @property
    def nests(self) -> LoopNest:
        """The bounds of `schedule`. The episode keeps them, and with them what has been worked out
        from them, which a large batch would otherwise push out of their cache."""
        self._nests = self.schedule.nests
        return self._nests

    def __reduce__(self) -> tuple[Any, ...]:
        """Neither a paused generator nor compiled state can be copied, so a copy replays."""
        return Episode, (self.space, self.actions) if self.has_begun else ()


def predictions(episodes: Sequence[Episode]) -> list[float]:
    """The seconds by the trees that were walked after each episode's last action. They are infinite
    if none were, or if only a real schedule can tell whether the candidate is rejected."""
    factors = np.exp([each._slot.error for each in episodes]).tolist()
    return [each._slot.estimate * factor for each, factor in zip(episodes, factors, strict=True)]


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
        self.status, self._actions = self.slots["status"], self.slots["action"]
        self.masks, self._address = tables.masks, ctypes.addressof(tables.slots)
        self._copies: Array | None = None

    @property
    def running(self) -> Array:
        return np.asarray(self.status == ASKING)

    @property
    def steps(self) -> Array:
        return self.slots["steps"]

    @property
    def legal(self) -> Array:
        """How many actions are legal in each episode."""
        return self.slots["legal"]

    @property
    def candidates(self) -> list[Candidate]:
        return [each.candidate for each in self.episodes]

    def _share(self, parts: int, arguments: tuple[int, ...]) -> int:
        """Visits the slots in several threads. Even after Ctrl-C, none of them outlasts this.

        The threads take over each other's slots, so one that is late to start is not waited for.
        """
        locks, is_wanted = [Lock() for _ in range(parts)], True
        claims, results = (ctypes.c_int64 * len(self.episodes))(), list[int | Exception]()

        def visit(n: int) -> None:
            with locks[n]:
                try:
                    if is_wanted:
                        results.append(stepping.visit_beside_others(*arguments, claims, n, parts))
                except Exception as error:
                    results.append(error)

        def wait() -> None:
            nonlocal is_wanted
            is_wanted = False
            for lock in locks:
                with lock:
                    pass

        with self._sharing:  # against a second caller, which the GIL does not keep out
            try:
                for n in range(1, parts):
                    _helpers(os.getpid(), parts - 1).put(partial(visit, n))
                visit(0)
                wait()
            finally:
                wait()
        waiting = 0
        for result in results:
            if isinstance(result, Exception):
                raise result
            waiting += result
        return waiting

    def advance(
        self,
        actions: Array | None = None,
        forest: Forest | None = None,
        is_dense: bool = False,
        observes: bool = False,
    ) -> None:
        """Starts the episodes that have been begun, and takes an action in each of the others.

        Args:
            actions: One for each episode. It has no effect if it is `NO_ACTION`, or if the episode
                is not running.
            forest: Is walked as by `Episode.predict`, for each episode that ends.
            is_dense: Whether it is also walked for each that `has_changed`.
            observes: Whether to make the arrays that the next call of `observe` returns.
        """
        count, parts = len(self.episodes), min(self.threads, len(self.episodes))
        if actions is not None:
            self._actions[:] = actions
        self._copies = None
        copies = np.empty(count * observation.WIDTH, np.float32) if observes else None
        trees = forest.address(columns.WIDTH) if forest else 0
        given = self._address, count, trees, is_dense, 0 if copies is None else copies.ctypes.data
        if stepping.visit(*given, 0, 0, 1) if parts == 1 else self._share(parts, given):
            for n in np.flatnonzero(self.status == ANSWERED).tolist():
                self.episodes[n].ask_python()
        else:
            self._copies = copies

    def observe(self) -> dict[str, Array]:
        copies, self._copies, count = self._copies, None, len(self.episodes)
        if copies is None:
            return {key: self._tables.observations[:, part].copy() for key, part in PARTS.items()}
        return {
            key: copies[count * part.start : count * part.stop].reshape(count, -1)
            for key, part in PARTS.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self.episodes, self.threads)
