"""A cost model's predictions for a sample of trials, made now: a database holds none."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import Error, InputError
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.cost_model.records.record import MAX_SECONDS, Record
from metaschedule.report.summary import Section

SAMPLE, SAMPLED_TASKS = 1000, 100  # the most trials and tasks that are scored on a target
_TITLES = {"pretrained": "the shipped model", "cold": "the cold model (the analytic estimate)"}


class Point(NamedTuple):
    task: int
    measured: float
    predicted: float


@dataclass
class Scores:
    points: list[Point] = field(default_factory=list)
    eligible: int = 0  # trials with clean times that the model has not learned from
    learned: int = 0  # trials with clean times that it has learned from
    unscored: int = 0  # sampled trials that do not replay, or get no prediction
    refusal: str = ""  # why the model cannot serve this target

    @property
    def error(self) -> float:
        """The factor by which the median prediction misses, either way."""
        return math.exp(np.median([abs(math.log(p / m)) for _, m, p in self.points]))

    @property
    def bias(self) -> float:
        """The median of predicted over measured."""
        return math.exp(np.median([math.log(p / m) for _, m, p in self.points]))

    @property
    def pairwise_accuracy(self) -> float | None:
        """The share of pairs within a task that are ranked rightly. A predicted tie counts half."""
        tasks, measured, predicted = np.array(self.points).T
        pairs = (tasks[:, None] == tasks) & (measured[:, None] < measured)
        signs = np.sign(predicted - predicted[:, None])[pairs]
        return float(signs.mean() + 1) / 2 if len(signs) else None


def _training_schedules(model: object) -> set[tuple[Workload, str]]:
    """Returns the workload and the trace of every record that the model was trained on."""
    if not isinstance(model, CostModel):
        return set()
    records = list(model.records)
    if model.prior:
        records += model.prior.training_records()
    return {(record.workload, record.trace) for record in records}


def _sample(tasks: Sequence[list[tuple[int, Record]]]) -> list[tuple[int, Record]]:
    """Samples trials evenly across the tasks, with a fixed seed."""
    rng = np.random.default_rng(0)
    chosen = [tasks[n] for n in rng.permutation(len(tasks))[:SAMPLED_TASKS]]
    shuffled = [[each[n] for n in rng.permutation(len(each))[:SAMPLE]] for each in chosen]
    return [each for turn in itertools.zip_longest(*shuffled) for each in turn if each][:SAMPLE]


class Predictor:
    """Scores a cost model on a database's trials, and never updates it."""

    def __init__(self, given: ModelSource) -> None:
        word = given.strip().lower() if isinstance(given, str) else None
        self.is_shipped = word == "pretrained"
        if word in _TITLES:
            self.title = _TITLES[word]
        elif isinstance(given, str | os.PathLike):
            self.title, given = f"the model {Path(given).name}", CostModel.load(given)
        elif callable(getattr(given, "predict", None)):
            self.title = f"the given {type(given).__name__}"
        else:
            raise InputError(
                f'cost_model must be "pretrained", "cold", a path or a model: {given!r}'
            )
        self._given, self._learned = given, _training_schedules(given)

    def scores(self, section: Section) -> Scores:
        try:
            model: Any = as_cost_model(self._given, section.target)
        except InputError as error:
            return Scores(refusal=str(error))
        scores, fresh = Scores(), []
        for task in section.tasks:
            clean = [record for record in task.records if record.is_clean]
            new = [(task.number, r) for r in clean if (r.workload, r.trace) not in self._learned]
            scores.eligible += len(new)
            scores.learned += len(clean) - len(new)
            fresh.append(new)
        for number, record in _sample([each for each in fresh if each]):
            try:
                (seconds,) = model.predict([replace(record)])  # a copy, so no schedule is kept
            except Error:
                seconds = math.inf
            if 1 / MAX_SECONDS <= seconds <= MAX_SECONDS:
                scores.points.append(Point(number, record.seconds, float(seconds)))
            else:
                scores.unscored += 1
        return scores
