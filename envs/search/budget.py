"""One budget of trials over many tasks: what `tune_tasks` and `MetaScheduleTasks-v0` share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.definition import definitions_of, main_stage
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.expr import TRANSCENDENTAL
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, whole_number
from metaschedule.cost_model.model import CostModel
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.search.search import Agent, Search
from metaschedule.envs.search.trials import Proposer, Trial
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.workloads.tasks import Task

ROUND = 8  # trials in a round, unless the budget would then give a task fewer than four rounds
FEWEST_TRIES, MOST_TRIES = 4, 32  # the bounds on a task's trials to find a first working kernel
HINTS = 6  # similar tasks whose best decisions an agent is shown
PEERS_WITHIN = 4  # similar tasks have roofline times within this factor
COLUMNS = (
    "open", "share", "trials", "gain", "stale", "roofline", "peers", "failures", "count", "flops",
    "intensity",
)  # fmt: skip
TRIAL_BITS = 20  # the column `trials` is log2(1 + trials) over this
Observation: TypeAlias = dict[str, Array]
Allocator: TypeAlias = Callable[[Observation], Any]


def checked_action(action: Any, count: int) -> int:
    """Returns an action as a Python integer, if it is one below `count` or an array of just one."""
    if type(action) is np.int64:
        action = int(action)
    elif type(action) is not int and np.size(action) == 1:
        action = np.asarray(action).item()
    if type(action) is not int or not 0 <= action < count:
        raise InputError(f"an action must be an integer from 0 to {count - 1}, got {action!r}")
    return action


def checked_trials(trials: object, tasks: Sequence[Task]) -> int:
    count = whole_number("trials", trials)
    if count < len(tasks):
        raise InputError(f"{len(tasks)} tasks need at least {len(tasks)} trials, got {count}")
    return count


def _structure(workload: Workload) -> object:
    stages = definitions_of(workload)
    main = stages[main_stage(stages)]
    functions = frozenset(op for each in stages.values() for op in each.ops if op in TRANSCENDENTAL)
    return main.dtype, bool(gemm_view(main)), len(main.reduce_axes), functions


def _peers(tasks: Sequence[Task], limits: Array) -> Array:
    """Which tasks are alike in structure and in size."""
    structures = [_structure(task.workload) for task in tasks]
    alike = np.array([[one == other for other in structures] for one in structures])
    return np.asarray(alike & (np.abs(np.log(limits[:, None] / limits)) <= np.log(PEERS_WITHIN)))


def _progress(history: Sequence[Record]) -> tuple[float, float, float]:
    """Returns the observation's columns `gain`, `stale` and `failures` for one task."""
    times = [record.seconds for record in history]
    best = min(times, default=math.inf)
    if best == math.inf:
        return 0, 0, bool(times)
    before = min(times[: (len(times) + 1) // 2])
    stale = 1 - (times.index(best) + 1) / len(times)
    return 1 - best / before, stale, times.count(math.inf) / len(times)


class Budget:
    """Shares trials among tasks: first until each has a kernel, and then in granted rounds."""

    def __init__(
        self, tasks: Sequence[Task], target: Target, rules: Rules, agent: Agent, model: CostModel,
        trials: int, queries: int | None, seed: int, earlier: Sequence[Record] = (),
    ) -> None:  # fmt: skip
        self.tasks, self.trials = tasks, trials
        self.round = min(max(trials // (4 * len(tasks)), 1), ROUND)
        self.searches: list[Search] = []
        training_records: list[Record] = []
        for task in tasks:
            own = [record for record in earlier if record.workload == task.workload]
            seeds = [seed, int(task.workload.key[:8], 16), len(own)]
            space = Space(task.workload, target, rules)
            self.searches.append(Search(space, model, 0, None, seeds, own, training_records))
        if (untried := sum(not each.history for each in self.searches)) > self.left:
            raise InputError(
                f"{untried} of the tasks have no trial yet, and the others already have "
                f"{len(earlier)}; trials must be at least {len(earlier) + untried}"
            )
        self._max_queries = queries
        self._proposers = [Proposer(search, agent) for search in self.searches]
        self._tries = [min(max(trials // len(tasks), FEWEST_TRIES), MOST_TRIES)] * len(tasks)
        self._owed: Counter[int] = Counter()  # trials that are granted, and not yet begun
        self._rounds = 0
        self._counts = np.array([task.count for task in tasks], float)
        self._limits = np.array([target.roofline_seconds(task.workload) for task in tasks])
        self._peers = _peers(tasks, self._limits)

    @property
    def left(self) -> int:
        return max(self.trials - sum(each.begun for each in self.searches), 0)

    @property
    def queries(self) -> int:
        return sum(each.queries for each in self.searches)

    @property
    def best_seconds(self) -> Array:
        return np.array([each.best_seconds for each in self.searches])

    @property
    def seconds(self) -> float:
        """The total time of the tasks that have a kernel, each counted as often as it runs."""
        return float(self._counts @ np.nan_to_num(self.best_seconds, posinf=0))

    @property
    def open(self) -> Array:
        """Which tasks may be granted a round."""
        more = [not each.spent for each in self._proposers]
        return np.asarray(np.isfinite(self.best_seconds) & more & (self._unassigned() > 0))

    def _without_kernel(self) -> list[int]:
        """The tasks that still try for their first kernel, those with the fewest trials first."""
        waiting = [
            n
            for n, each in enumerate(self._proposers)
            if each.search.best_seconds == math.inf and self._tries[n] and not each.spent
        ]
        return sorted(waiting, key=lambda n: self.searches[n].begun)

    def _unassigned(self) -> int:
        return self.left - self._owed.total() - sum(self._tries[n] for n in self._without_kernel())

    def grant(self, action: int) -> int:
        """Gives the next round to that task, or to an open one if it is closed. Returns which."""
        legal: list[int] = np.flatnonzero(self.open).tolist()
        if not legal:
            return action
        self._rounds += 1
        task = action if action in legal else legal[(action + self._rounds) % len(legal)]
        self._owed[task] += min(self.round, self._unassigned())
        return task

    def take(self, allocator: Allocator | None = None, max_waiting: int = 1) -> Trial | None:
        """Returns the next trial that may begin, if there is one.

        `allocator` is asked for more rounds while fewer than `max_waiting` are waiting.
        """
        for n in self._without_kernel():
            if self.left and not self.searches[n].in_flight and (trial := self._propose(n)):
                self._tries[n] -= 1
                return trial
        while True:
            for n in [n for n in self._owed if self._proposers[n].is_ready]:
                trial = self._propose(n)
                self._owed -= Counter({n: 1 if trial else self._owed[n]})
                if trial:
                    return trial
            waiting = self._owed.total() / self.round
            if not allocator or waiting >= min(max_waiting, len(self.tasks)) or not self.open.any():
                return None
            self.grant(checked_action(allocator(self.observe()), len(self.tasks)))

    def _propose(self, n: int) -> Trial | None:
        """Asks the agent for a task's next trial.

        The agent is told that the task will keep its share of the budget so far, so that all the
        searches reach their final phase when the budget does.
        """
        search, left = self.searches[n], self.left
        all_trials = sum(
            each.search.begun + self.round for each in self._proposers if not each.spent
        )
        expected = max(left * (search.begun + self.round) // all_trials, self._owed[n], 1)
        search.trials = search.begun + expected
        if self._max_queries is not None:
            unused = self._max_queries - self.queries
            search.max_queries = search.queries + unused * expected // left
        search.hints = self._hints(n)
        return self._proposers[n].take()

    def _hints(self, n: int) -> list[Record]:
        """The best trials of similar tasks, those nearest their rooflines first."""
        nearness = self._limits / self.best_seconds * self._peers[n]
        peers = [other for other in np.argsort(-nearness) if other != n and nearness[other]]
        return [best for other in peers[:HINTS] if (best := self.searches[other].best)]

    def observe(self) -> Observation:
        best = self.best_seconds
        roofline = self._limits / best
        top = (self._peers * roofline).max(axis=1)
        gain, stale, failures = zip(*(_progress(e.history) for e in self.searches), strict=True)
        trials = np.array([each.begun + self._owed[n] for n, each in enumerate(self.searches)])
        flops, nbytes = np.array(
            [(t.workload.flops, t.workload.touched_bytes) for t in self.tasks], float
        ).T
        rows = np.column_stack([
            self.open, self._counts * np.nan_to_num(best, posinf=0) / (self.seconds or 1),
            np.log2(1 + trials) / TRIAL_BITS, gain, stale, roofline,
            roofline / np.where(top > 0, top, 1), failures, np.log2(1 + self._counts) / 10,
            np.log2(1 + flops) / 44, np.log2(1 + flops / nbytes) / 12,
        ])  # fmt: skip
        return {
            "budget": np.array([(self.left - self._owed.total()) / self.trials], np.float32),
            "tasks": rows.clip(0, 1).astype(np.float32).ravel(),
        }


def total_seconds(tasks: Sequence[Task], times: Sequence[float]) -> float:
    """Adds up the finite times, each as often as its task runs."""
    return sum(task.count * s for task, s in zip(tasks, times, strict=True) if s < math.inf)


def task_table(tasks: Sequence[Task], times: Sequence[float], history: Sequence[Record]) -> str:
    total = total_seconds(tasks, times)
    lines = [f"count  trials  failed  {'µs each':>10}  GFLOP/s   share  task"]
    for task, seconds in zip(tasks, times, strict=True):
        own = [record.ok for record in history if record.workload == task.workload]
        speed = f"{'no kernel':>10}{'':17}"
        if seconds < math.inf:
            rate, share = task.workload.flops / seconds / 1e9, task.count * seconds / total
            speed = f"{seconds * 1e6:10,.2f}  {rate:7,.1f}  {share:6.1%}"
        lines.append(
            f"{task.count:5}  {len(own):6}  {own.count(False):6}  {speed}  {task.workload}"
        )
    return "\n".join(lines)
