"""Scores finished episodes, by the model, by measurement, or by both."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.cost_model.database import Database
from metaschedule.cost_model.measure import measurer
from metaschedule.cost_model.model import CostModel, teach
from metaschedule.cost_model.records import OK, REJECTED, Measurement, Record
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space

MODES = ("model", "measure", "hybrid")
# The hybrid mode measures an episode whose prediction beats all but PROMISING of its workload's
# last RECENT, and any other with the probability CURIOSITY.
PROMISING, RECENT, CURIOSITY = 0.05, 200, 0.02
FIRST = 8  # episodes of each workload, which are all measured
REMEMBERED = 4096  # measured schedules of each workload, which are not measured again


def reward_of(limit: float, seconds: float) -> float:
    """1 at the roofline, less by 1/12 for each doubling of the time, and 0 for a failure."""
    return max(0.01, 1 + math.log2(limit / seconds) / 12) if math.isfinite(seconds) else 0.0


class Outcome(NamedTuple):
    """A finished episode. `seconds` is the measured time, or else the predicted."""

    candidate: Candidate
    status: str
    predicted_seconds: float
    measured_seconds: float = math.nan

    @property
    def measured(self) -> bool:
        return not math.isnan(self.measured_seconds)

    @property
    def seconds(self) -> float:
        if self.status != OK:
            return math.inf
        return self.measured_seconds if self.measured else self.predicted_seconds

    @property
    def schedule(self) -> Schedule:
        return self.candidate.schedule

    @property
    def decisions(self) -> dict[str, int | str]:
        return self.candidate.decisions


class _Standing:
    """What is known of one workload."""

    def __init__(self) -> None:
        self.best: Outcome | None = None
        self.recent: deque[float] = deque(maxlen=RECENT)
        self.measured: dict[str, Measurement] = {}


class Scorer:
    def __init__(self, mode: str, model: CostModel, database: Database | None) -> None:
        self.mode = mode
        self.model = model
        self.database = database
        self.measurements = 0
        self._standings: dict[Workload, _Standing] = {}

    def best(self, workload: Workload) -> Outcome | None:
        return self._standings[workload].best if workload in self._standings else None

    def _standing(self, space: Space) -> _Standing:
        if space.workload not in self._standings:
            self._standings[space.workload] = _Standing()
            if self.database and self.mode != "model":
                teach(self.model, self.database.records(space.workload, space.target))
        return self._standings[space.workload]

    def _measure(self, space: Space, candidate: Candidate) -> Measurement:
        measurement = measurer().measure(candidate)
        record = Record.of(candidate, measurement, space.rules.name)
        self.measurements += 1
        if self.database:
            self.database.add(record)
        teach(self.model, [record])
        return measurement

    def _maybe_measure(
        self, space: Space, candidate: Candidate, predicted: float, rng: np.random.Generator
    ) -> Measurement | None:
        standing, key = self._standing(space), candidate.schedule.trace.to_json()
        better = sum(each <= predicted for each in standing.recent)
        wanted = len(standing.recent) < FIRST or better <= PROMISING * len(standing.recent)
        standing.recent.append(predicted)
        if key not in standing.measured and (rng.random() < CURIOSITY or wanted):
            if len(standing.measured) >= REMEMBERED:
                del standing.measured[next(iter(standing.measured))]
            standing.measured[key] = self._measure(space, candidate)
        return standing.measured.get(key)

    def score(self, space: Space, candidate: Candidate, rng: np.random.Generator) -> Outcome:
        if candidate.rejection is not None:
            return Outcome(candidate, REJECTED, math.inf)
        standing = self._standing(space)
        outcome = Outcome(candidate, OK, float(self.model.predict([candidate])[0]))
        measurement = None
        if self.mode == "measure":
            measurement = self._measure(space, candidate)
        elif self.mode == "hybrid":
            measurement = self._maybe_measure(space, candidate, outcome.predicted_seconds, rng)
        if measurement:
            seconds = measurement.seconds if measurement.ok else math.nan
            outcome = outcome._replace(status=measurement.status, measured_seconds=seconds)
        best = standing.best
        if outcome.status == OK and (
            best is None
            or (not outcome.measured, outcome.seconds) < (not best.measured, best.seconds)
        ):
            standing.best = outcome
        return outcome
