"""Scores finished episodes, by the model, by measurement, or by both."""

from __future__ import annotations

import hashlib
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.cost_model.measuring.measure import measurer
from metaschedule.cost_model.model import CostModel, teach
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import OK, REJECTED, Measurement, Record
from metaschedule.cost_model.usage import querying
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space

MODES = ("model", "measure", "hybrid")
DOUBLINGS = 12  # of the time, which take the reward from 1 to 0
# The hybrid mode measures its FIRST episodes. Each later one, of any workload, earns SHARE of a
# measurement, and at most MOST_SAVED are saved up.
FIRST, SHARE, MOST_SAVED = 8, 0.1, 4
# They go to episodes that, given the benefit of the model's doubt, beat all but PROMISING of their
# workload's last RECENT; the fewer those are, the more must be saved first. Any other episode is
# wanted with a probability that grows with the doubt: CURIOSITY where it is USUAL_DOUBT.
PROMISING, RECENT, CURIOSITY, USUAL_DOUBT = 0.08, 200, 0.02, 0.15
REMEMBERED = 4096  # schedules of each workload whose clean times are kept
MOST_DOUBTFUL = 16  # schedules of each workload whose disturbed times wait to be taken again


def reward_of(limit: float, seconds: float) -> float:
    """1 at the roofline, less by 1/12 for each doubling of the time, and 0 for a failure."""
    return max(0.01, 1 + math.log2(limit / seconds) / DOUBLINGS) if math.isfinite(seconds) else 0.0


class Outcome(NamedTuple):
    """A finished episode. `seconds` is the measured time, or else the predicted.

    `disturbed` says that other work on the machine has made `measured_seconds` too long. The hybrid
    mode then goes `by_prediction`, so that a load does not punish the episodes that it measures.
    """

    candidate: Candidate
    status: str
    predicted_seconds: float
    measured_seconds: float = math.nan
    disturbed: bool = False
    by_prediction: bool = False

    @property
    def measured(self) -> bool:
        return not math.isnan(self.measured_seconds)

    @property
    def seconds(self) -> float:
        if self.status != OK:
            return math.inf
        if self.by_prediction:
            return min(self.predicted_seconds, self.measured_seconds)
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
    """What is known of one workload. Schedules go by a digest of their traces."""

    def __init__(self) -> None:
        self.best: Outcome | None = None
        self.recent: deque[float] = deque(maxlen=RECENT)
        self.measured: dict[bytes, Measurement] = {}  # none is disturbed
        self.doubtful: dict[bytes, tuple[Outcome, Record]] = {}  # those that are

    def consider(self, outcome: Outcome) -> None:
        """For `best`: a clean time comes before a disturbed one, and that before a prediction."""
        if outcome.status == OK:
            both = [self.best or outcome, outcome]
            self.best = min(both, key=lambda e: (not e.measured, e.disturbed, e.seconds))

    def remember(self, key: bytes, outcome: Outcome, record: Record) -> None:
        if not record.disturbed:
            self.doubtful.pop(key, None)
            self.measured[key] = Measurement(record.status, record.seconds)
            if len(self.measured) > REMEMBERED:
                del self.measured[next(iter(self.measured))]
        elif key not in self.measured:
            self.doubtful[key] = outcome, record
            if len(self.doubtful) > MOST_DOUBTFUL:
                del self.doubtful[self.likeliest()[-1]]

    def likeliest(self) -> list[bytes]:
        """The schedules with disturbed times, the fastest first."""
        return sorted(self.doubtful, key=lambda key: self.doubtful[key][0].seconds)


def _digest(candidate: Candidate) -> bytes:
    return hashlib.sha256(candidate.schedule.trace.to_json().encode()).digest()


class Scorer:
    def __init__(self, mode: str, model: CostModel, database: Database | None) -> None:
        if database and mode != "model":
            database.require_writable()
        self.mode = mode
        self.model = model
        self.database = database
        self.measurements = 0
        self._saved = 0.0  # the measurements that the hybrid mode may still make
        self._standings: dict[Workload, _Standing] = {}

    def best(self, workload: Workload) -> Outcome | None:
        return self._standings[workload].best if workload in self._standings else None

    def _standing(self, space: Space) -> _Standing:
        if space.workload not in self._standings:
            if self.database and self.mode != "model":
                teach(self.model, self.database.resume([space.workload], space.target))
            self._standings[space.workload] = _Standing()
        return self._standings[space.workload]

    def _timed(self, outcome: Outcome, measurement: Measurement) -> Outcome:
        return outcome._replace(
            status=measurement.status,
            measured_seconds=measurement.seconds if measurement.ok else math.nan,
            disturbed=measurement.disturbed,
            by_prediction=measurement.disturbed and self.mode == "hybrid",
        )

    def _measure(self, space: Space, outcome: Outcome, key: bytes) -> tuple[Outcome, bool]:
        """Returns the outcome with its time, and whether this measurement was disturbed."""
        standing, measurement = self._standing(space), measurer().measure(outcome.candidate)
        self._saved -= self.measurements >= FIRST
        self.measurements += 1
        if key in standing.doubtful and measurement.ok:
            record = standing.doubtful[key][1]
            if record.correct(measurement) and self.database:
                self.database.save_corrected(record)
        else:
            record = Record.of(outcome.candidate, measurement, space.rules.name)
            if self.database:
                self.database.add(record)
        teach(self.model, [record])
        known = standing.measured.get(key) if measurement.disturbed else None
        outcome = self._timed(outcome, known or measurement)
        standing.remember(key, outcome, record)
        standing.consider(outcome)
        return outcome, measurement.disturbed

    def _is_wanted(self, ending: Ending, predicted: float, doubt: float, key: bytes) -> bool:
        """Whether the hybrid mode measures this episode."""
        standing, hope = self._standing(ending.space), predicted * math.exp(-doubt)
        promising = sum(e <= hope for e in standing.recent) <= PROMISING * len(standing.recent)
        standing.recent.append(hope)
        curious = ending.rng.random() < CURIOSITY * min(doubt / USUAL_DOUBT, 2)
        self._saved = min(self._saved + SHARE, MOST_SAVED)
        spare = self._saved - 1
        wanted = (promising and spare >= 1 / len(standing.recent)) or (
            (curious or key in standing.doubtful) and spare >= 0
        )
        return key not in standing.measured and (self.measurements < FIRST or wanted)

    def _predict(self, candidates: list[Candidate]) -> list[tuple[float, float]]:
        """Seconds and doubt. A user's model need not have any doubt."""
        if self.mode == "hybrid" and hasattr(self.model, "predict_with_uncertainty"):
            pairs = zip(*self.model.predict_with_uncertainty(candidates), strict=True)
            return [(float(seconds), float(doubt)) for seconds, doubt in pairs]
        return [(float(seconds), USUAL_DOUBT) for seconds in self.model.predict(candidates)]

    def _settle(self, ending: Ending, predicted: float, doubt: float) -> Outcome:
        standing, outcome = self._standing(ending.space), Outcome(ending.candidate, OK, predicted)
        key = b"" if self.mode == "model" else _digest(ending.candidate)
        if self.mode == "measure" or (
            self.mode == "hybrid" and self._is_wanted(ending, predicted, doubt, key)
        ):
            outcome, is_busy = self._measure(ending.space, outcome, key)
            if standing.doubtful and not is_busy:  # the best may be among them
                first = standing.likeliest()[0]
                self._measure(ending.space, standing.doubtful[first][0], first)
        elif key in standing.measured:
            outcome = self._timed(outcome, standing.measured[key])
        standing.consider(outcome)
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
