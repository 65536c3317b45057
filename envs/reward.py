"""Scores finished episodes, by the model, by measurement, or by both."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.cost_model.database import Database
from metaschedule.cost_model.measure import measurer
from metaschedule.cost_model.model import CostModel, teach
from metaschedule.cost_model.records import OK, REJECTED, Measurement, Record
from metaschedule.cost_model.usage import querying
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space

MODES = ("model", "measure", "hybrid")
DOUBLINGS = 12  # of the time, which take the reward from 1 to 0
# The hybrid mode measures an episode that, given the benefit of the model's doubt, beats all but
# PROMISING of its workload's last RECENT. It measures any other with a probability that grows with
# that doubt: CURIOSITY where it is USUAL_DOUBT.
PROMISING, RECENT, CURIOSITY, USUAL_DOUBT = 0.05, 200, 0.02, 0.15
FIRST = 8  # episodes, which are all measured
REMEMBERED = 4096  # measured schedules of each workload, which are not measured again


def reward_of(limit: float, seconds: float) -> float:
    """1 at the roofline, less by 1/12 for each doubling of the time, and 0 for a failure."""
    return max(0.01, 1 + math.log2(limit / seconds) / DOUBLINGS) if math.isfinite(seconds) else 0.0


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


class Ending(NamedTuple):
    """An episode that waits for its reward."""

    space: Space
    candidate: Candidate
    rng: np.random.Generator


class _Standing:
    """What is known of one workload."""

    def __init__(self) -> None:
        self.best: Outcome | None = None
        self.recent: deque[float] = deque(maxlen=RECENT)
        self.measured: dict[str, Measurement] = {}


class Scorer:
    def __init__(self, mode: str, model: CostModel, database: Database | None) -> None:
        if database and mode != "model":
            database.require_writable()
        self.mode = mode
        self.model = model
        self.database = database
        self.measurements = 0
        self._standings: dict[Workload, _Standing] = {}

    def best(self, workload: Workload) -> Outcome | None:
        return self._standings[workload].best if workload in self._standings else None

    def _standing(self, space: Space) -> _Standing:
        if space.workload not in self._standings:
            if self.database and self.mode != "model":
                teach(self.model, self.database.records(space.workload, space.target))
            self._standings[space.workload] = _Standing()
        return self._standings[space.workload]

    def _measure(self, space: Space, candidate: Candidate) -> Measurement:
        measurement = measurer().measure(candidate)
        record = Record.of(candidate, measurement, space.rules.name)
        self.measurements += 1
        if self.database:
            self.database.add(record)
        teach(self.model, [record])
        return measurement

    def _maybe_measure(self, ending: Ending, predicted: float, doubt: float) -> Measurement | None:
        space, candidate, rng = ending
        standing, key = self._standing(space), candidate.schedule.trace.to_json()
        hope = predicted * math.exp(-doubt)
        better = sum(each <= hope for each in standing.recent)
        wanted = self.measurements < FIRST or better <= PROMISING * len(standing.recent)
        standing.recent.append(hope)
        curious = rng.random() < CURIOSITY * min(doubt / USUAL_DOUBT, 2)
        if key not in standing.measured and (curious or wanted):
            if len(standing.measured) >= REMEMBERED:
                del standing.measured[next(iter(standing.measured))]
            standing.measured[key] = self._measure(space, candidate)
        return standing.measured.get(key)

    def _predict(self, candidates: list[Candidate]) -> list[tuple[float, float]]:
        """Seconds and doubt. A user's model need not have any doubt."""
        if self.mode == "hybrid" and hasattr(self.model, "predict_with_uncertainty"):
            pairs = zip(*self.model.predict_with_uncertainty(candidates), strict=True)
            return [(float(seconds), float(doubt)) for seconds, doubt in pairs]
        return [(float(seconds), USUAL_DOUBT) for seconds in self.model.predict(candidates)]

    def _settle(self, ending: Ending, predicted: float, doubt: float) -> Outcome:
        standing, outcome = self._standing(ending.space), Outcome(ending.candidate, OK, predicted)
        measurement = None
        if self.mode == "measure":
            measurement = self._measure(ending.space, ending.candidate)
        elif self.mode == "hybrid":
            measurement = self._maybe_measure(ending, predicted, doubt)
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

    def score(self, endings: Sequence[Ending]) -> list[Outcome]:
        """The model is asked once for all."""
        legal = [each for each in endings if each.candidate.rejection is None]
        for each in legal:
            self._standing(each.space)  # the model may have records of it to learn first
        with querying(len(legal)):
            guesses = iter(self._predict([each.candidate for each in legal]) if legal else ())
        return [
            self._settle(each, *next(guesses))
            if each.candidate.rejection is None
            else Outcome(each.candidate, REJECTED, math.inf)
            for each in endings
        ]
