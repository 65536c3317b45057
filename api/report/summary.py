"""A database's figures: for each target, its tasks, and the models that they make up."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import Error
from metaschedule.cost_model.records.history import History, surest_seconds
from metaschedule.cost_model.records.record import Record
from metaschedule.cost_model.records.tables import Model
from metaschedule.report.roof import Roof, roof_of

EXAMPLES = 3  # how many are shown of each cause of failure


class Nest(NamedTuple):
    loops: str = ""
    primitives: str = ""
    error: str = ""


class Task:
    """A workload on one target. With no working kernel, `seconds` and its rates are None."""

    def __init__(self, history: History) -> None:
        self.workload, self.records = history.workload, history.records
        self.best = replace(history, relaxed=True).best  # the page marks a relaxed one
        self.number = 0  # on the page, among its target's
        self.failed = sum(not record.ok for record in self.records)
        self.disturbed = sum(record.disturbed for record in self.records)
        self.limit = 0.0  # the least time under its target's roof, once that is known
        self.intensity = self.workload.flops / self.workload.touched_bytes
        self.seconds = surest_seconds(self.best) if self.best else None
        self.gflops = self.seconds and self.workload.flops / self.seconds / 1e9
        self.gigabytes = self.seconds and self.workload.touched_bytes / self.seconds / 1e9

    @property
    def of_roof(self) -> float | None:
        return self.seconds and self.limit / self.seconds

    @cached_property
    def times(self) -> Array:
        """Each trial's first timing, which is infinite for a failure."""
        return np.array([record.seconds for record in self.records])

    @cached_property
    def best_so_far(self) -> Array:
        return np.minimum.accumulate(self.times)

    @property
    def best_trial(self) -> int:
        assert self.best
        return self.records.index(self.best) + 1

    @cached_property
    def nest(self) -> Nest:
        assert self.best
        try:
            return Nest(str(self.best.schedule), self.best.schedule.trace.as_python())
        except Error as error:
            return Nest(error=str(error).partition("\n")[0])


class Row(NamedTuple):
    task: Task
    runs: int  # in one pass of the model

    @property
    def seconds(self) -> float:
        return self.runs * (self.task.seconds or 0)


class Group:
    """A model's tasks, the costliest first. A group with no name has the tasks of no model."""

    def __init__(self, name: str | None, rows: Sequence[Row], namesake: int = 0) -> None:
        self.name = name
        self.namesake = namesake  # its place among the models of its name, if there are several
        self.rows = sorted(rows, key=lambda row: -row.seconds)
        self.timed = [row for row in self.rows if row.task.seconds]
        self.seconds = math.fsum(row.seconds for row in self.timed)
        self.flops = sum(row.runs * row.task.workload.flops for row in self.timed)
        self.trials = sum(len(row.task.records) for row in self.rows)

    @property
    def drift(self) -> float:
        """The ratio of the total to what the same kernels took in their trials."""
        firsts = [runs * task.best.seconds for task, runs in self.rows if task.best]
        return self.seconds / math.fsum(firsts) if firsts else 1.0

    @property
    def progress(self) -> tuple[Array, Array]:
        """The trials that lowered the total time, once every task had a time, and those totals."""
        ids = {row.task: np.array([r.id for r in row.task.records], int) for row in self.rows}
        order = np.sort(np.concatenate(list(ids.values())))
        gains = [ids[t][np.unique(t.best_so_far, return_index=True)[1]] for t, _ in self.timed]
        moments = np.unique(np.concatenate([*gains, order[-1:]]))
        totals = np.zeros(len(moments))
        for task, runs in self.timed:
            done = np.searchsorted(ids[task], moments, "right")
            totals += runs * np.append(np.inf, task.best_so_far)[done]
        known = np.isfinite(totals)
        return np.searchsorted(order, moments[known]) + 1, totals[known]


class Example(NamedTuple):
    task: Task
    record: Record
    alike: int  # how many have this message, apart from its numbers


class Cause(NamedTuple):
    status: str
    trials: int
    tasks: int
    examples: list[Example]


def _cause(status: str, failures: Sequence[tuple[Task, Record]]) -> Cause:
    kinds: dict[str, list[tuple[Task, Record]]] = {}
    for task, record in failures:
        kinds.setdefault(re.sub(r"\d+", "", record.detail), []).append((task, record))
    commonest = sorted(kinds.values(), key=len, reverse=True)[:EXAMPLES]
    examples = [Example(*alike[0], len(alike)) for alike in commonest]
    return Cause(status, len(failures), len({task for task, _ in failures}), examples)


@dataclass(eq=False)
class Section:
    """Everything that was timed under one target's key."""

    key: str
    target: Target
    roof: Roof
    groups: list[Group]
    tasks: list[Task]

    @property
    def trials(self) -> int:
        return sum(len(task.records) for task in self.tasks)

    @property
    def failed(self) -> int:
        return sum(task.failed for task in self.tasks)

    @cached_property
    def causes(self) -> list[Cause]:
        """The causes of failure, the commonest first."""
        failures: dict[str, list[tuple[Task, Record]]] = {}
        for task in self.tasks:
            for record in task.records:
                if not record.ok:
                    failures.setdefault(record.status, []).append((task, record))
        return sorted((_cause(*each) for each in failures.items()), key=lambda c: -c.trials)


def _section(histories: Sequence[History], models: Sequence[Model]) -> Section:
    target, key = histories[0].target, histories[0].key
    tried = {each.workload: Task(each) for each in histories}
    tasks: dict[Workload, Task] = {}  # of the models, untried ones included
    groups, names, seen = [], Counter(model.name for model in models), Counter[str]()
    for name, pairs in models:
        seen[name] += 1
        if any(workload in tried for workload, _ in pairs):
            for workload in {workload for workload, _ in pairs} - tasks.keys():
                untried = History(workload, target, key, [], ())
                tasks[workload] = tried.get(workload) or Task(untried)
            rows = [Row(tasks[workload], count) for workload, count in pairs]
            groups.append(Group(name, rows, seen[name] if names[name] > 1 else 0))
    if loose := [Row(task, 1) for workload, task in tried.items() if workload not in tasks]:
        groups.append(Group(None, loose))
    ordered = list(dict.fromkeys(row.task for group in groups for row in group.rows))
    roof = roof_of(target, key)
    for number, task in enumerate(ordered, 1):
        task.number = number
        if task.best and task.seconds and not task.best.is_relaxed:  # which does less arithmetic
            roof.cover(number, task.workload, task.seconds)
    for task in ordered:
        task.limit = roof.seconds(task.workload)
    return Section(key, target, roof, groups, ordered)


def sections(histories: Sequence[History], models: Sequence[Model]) -> list[Section]:
    """Makes a section for each target. It shows the models that have any trial there."""
    by_key: dict[str, list[History]] = {}
    for history in histories:
        by_key.setdefault(history.key, []).append(history)
    return [_section(each, models) for each in by_key.values()]
