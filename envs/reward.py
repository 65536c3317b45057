"""Scores finished episodes, by the model, by measurement, or by both."""

from __future__ import annotations

import hashlib
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple, TypeAlias

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.cost_model.forest import Forest
from metaschedule.cost_model.measuring.measure import measurer
from metaschedule.cost_model.model import CostModel, teach
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import OK, REJECTED, Measurement
from metaschedule.cost_model.usage import querying
from metaschedule.envs.measured_times import MeasuredTimes, schedule_key
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space
from metaschedule.workloads.compiling import Schedule

MODES = ("model", "measure", "hybrid")
DOUBLINGS = 12  # the reward falls from 1 to 0 over this many doublings of the time
# The hybrid mode measures its first WARM_UP episodes. Each later episode earns MEASURED_SHARE of a
# measurement as credit, up to MAX_CREDIT.
WARM_UP, MEASURED_SHARE, MAX_CREDIT = 8, 0.1, 4
# The credit goes to episodes whose optimistic prediction is in the best PROMISING_SHARE of their
# workload's last RECENT; the fewer those are, the more credit is needed. Any other episode is
# measured with a probability that grows with the uncertainty: EXPLORATION at USUAL_UNCERTAINTY.
PROMISING_SHARE, RECENT, EXPLORATION, USUAL_UNCERTAINTY = 0.08, 200, 0.02, 0.15
REMEMBERED = 4096  # measured schedules that are kept for each workload
PASSING_WORKLOADS = 1024  # whose best episodes are kept, besides the scorer's own and measured ones
MAX_RETAKES = 16  # schedules of each workload that wait for their disturbed times to be retaken


def reward_of(limit: float, seconds: float) -> float:
    """Returns 1 at the roofline time `limit`, 1/12 less for each doubling, and 0 for a failure."""
    return max(0.01, 1 + math.log2(limit / seconds) / DOUBLINGS) if math.isfinite(seconds) else 0.0


class Outcome(NamedTuple):
    """A finished episode and its times.

    Attributes:
        candidate: The schedule, with the decisions that made it.
        status: `"ok"`, or the kind of failure.
        predicted_seconds: The cost model's prediction.
        measured_seconds: The measured time, or NaN if there is none.
        disturbed: Whether other work on the machine has made `measured_seconds` too long.
        by_prediction: Whether `seconds` may use the prediction in place of a disturbed time. The
            hybrid mode does, so that a busy machine does not punish the episodes that it measures.
    """

    candidate: Candidate
    status: str
    predicted_seconds: float
    measured_seconds: float = math.nan
    disturbed: bool = False
    by_prediction: bool = False

    @property
    def measured(self) -> bool:
        """Whether the schedule has a measured time."""
        return not math.isnan(self.measured_seconds)

    @property
    def seconds(self) -> float:
        """The time behind the reward: measured, or else predicted. Infinite for a failure."""
        if self.status != OK:
            return math.inf
        if self.by_prediction:
            return min(self.predicted_seconds, self.measured_seconds)
        return self.measured_seconds if self.measured else self.predicted_seconds

    @property
    def reward(self) -> float:
        """The built-in reward for `seconds`."""
        return reward_of(self.candidate.target.roofline_seconds(self.workload), self.seconds)

    @property
    def workload(self) -> Workload:
        """The episode's workload."""
        return self.candidate.workload

    @property
    def schedule(self) -> Schedule:
        """The episode's schedule."""
        return self.candidate.schedule

    @property
    def decisions(self) -> dict[str, int | str]:
        """The answer to each decision, by its name."""
        return self.candidate.decisions


RewardFunction: TypeAlias = Callable[[Outcome], float]


def own_reward(function: RewardFunction, outcome: Outcome) -> float:
    found = function(outcome)
    if not isinstance(found, Real | np.bool_) or not math.isfinite(found):
        raise InputError(
            f"reward_function must return a finite number, got {found!r} for an outcome with the "
            f"status {outcome.status!r} and {outcome.seconds:g} seconds"
        )
    return float(found)


class Ending(NamedTuple):
    """An episode that waits for its reward."""

    space: Space
    candidate: Candidate
    rng: np.random.Generator
    predicted: float = math.inf  # finite if the scorer's `forest` has been walked for it already


class _WorkloadState:
    """What the scorer knows of one workload."""

    def __init__(self, times: MeasuredTimes) -> None:
        self.best: Outcome | None = None
        self.best_rank = True, True, math.inf
        self.recent: deque[float] = deque(maxlen=RECENT)  # optimistic predictions
        self.times = times
        self.retakes: dict[bytes, Outcome] = {}  # schedules that have only a disturbed time

    def update_best(self, outcome: Outcome) -> None:
        """A clean time ranks before a disturbed one, and that before a prediction."""
        rank = not outcome.measured, outcome.disturbed, outcome.seconds
        if outcome.status == OK and (self.best is None or rank < self.best_rank):
            self.best, self.best_rank = outcome, rank

    def update_retakes(self, key: bytes, outcome: Outcome) -> None:
        if not outcome.disturbed:
            self.retakes.pop(key, None)
            return
        self.retakes[key] = outcome
        if len(self.retakes) > MAX_RETAKES:
            del self.retakes[self.fastest_retakes()[-1]]

    def fastest_retakes(self) -> list[bytes]:
        return sorted(self.retakes, key=lambda key: self.retakes[key].seconds)


def _key_of(candidate: Candidate) -> bytes:
    """A compiled space's candidate has an `identity`, for which no schedule need be built."""
    identity = getattr(candidate, "identity", None)
    return hashlib.sha256(identity).digest() if identity else schedule_key(candidate)


class Scorer:
    """Gives finished episodes their times, and keeps the best episode of each workload.

    With no workloads of its `own`, they come from a function and never end. So even a measured one
    is forgotten in time.
    """

    def __init__(
        self, mode: str, model: CostModel, database: Database | None, own: Sequence[Workload] = ()
    ) -> None:
        if database and mode != "model":
            database.require_writable()
        self.mode = mode
        self.model = model
        self.database = database
        self.measurements = 0
        self._credit = 0.0  # the measurements that the hybrid mode may still make
        self._states: dict[str, _WorkloadState] = {}  # by `Workload.key`, as are the next two
        self._own = frozenset(each.key for each in own)
        self._passing: OrderedDict[str, None] = OrderedDict()  # least recently played first

    def best(self, workload: Workload) -> Outcome | None:
        return self._states[workload.key].best if workload.key in self._states else None

    @property
    def forest(self) -> Forest | None:
        """The trees that correct the analytic estimate, if a prediction needs nothing else."""
        model = self.model
        if self.mode != "model" or type(model) is not CostModel or "predict" in vars(model):
            return None
        return model.prior.errors if model.prior and not model.refits else None

    def _state(self, space: Space) -> _WorkloadState:
        key, resumes = space.workload.key, self.mode != "model" and self.database
        if not (state := self._states.get(key)):
            if resumes:
                teach(
                    self.model,
                    resumes.resume([space.workload], space.target, space.rules.is_relaxed),
                )
            times = MeasuredTimes(space.rules.name, self.database, REMEMBERED)
            state = self._states[key] = _WorkloadState(times)
        if key not in self._own and not (resumes and self._own):
            self._pass(key)
        return state

    def _pass(self, key: str) -> None:
        """Forgets the workload that was played longest ago, if too many have come by."""
        self._passing[key] = None
        self._passing.move_to_end(key)
        if len(self._passing) > PASSING_WORKLOADS:
            oldest, _ = self._passing.popitem(last=False)
            best = self._states[oldest].best
            if not (self._own and best and best.measured):
                del self._states[oldest]

    def _timed(self, outcome: Outcome, measurement: Measurement) -> Outcome:
        return outcome._replace(
            status=measurement.status,
            measured_seconds=measurement.seconds if measurement.ok else math.nan,
            disturbed=measurement.disturbed,
            by_prediction=measurement.disturbed and self.mode == "hybrid",
        )

    def _measure(self, state: _WorkloadState, outcome: Outcome, key: bytes) -> tuple[Outcome, bool]:
        """Returns the outcome with its time, and whether this measurement was disturbed."""
        measurement = measurer().measure(outcome.candidate)
        self._credit -= self.measurements >= WARM_UP
        self.measurements += 1
        teach(self.model, [state.times.add(key, outcome.candidate, measurement)])
        outcome = self._timed(outcome, state.times.clean(key) or measurement)
        state.update_retakes(key, outcome)
        state.update_best(outcome)
        return outcome, measurement.disturbed

    def _should_measure(
        self, ending: Ending, predicted: float, uncertainty: float, key: bytes
    ) -> bool:
        """Decides whether the hybrid mode measures this episode."""
        state, optimistic = self._state(ending.space), predicted * math.exp(-uncertainty)
        rank = sum(each <= optimistic for each in state.recent)
        promising = rank <= PROMISING_SHARE * len(state.recent)
        state.recent.append(optimistic)
        explores = ending.rng.random() < EXPLORATION * min(uncertainty / USUAL_UNCERTAINTY, 2)
        self._credit = min(self._credit + MEASURED_SHARE, MAX_CREDIT)
        spare = self._credit - 1
        wanted = (promising and spare >= 1 / len(state.recent)) or (
            (explores or key in state.retakes) and spare >= 0
        )
        return not state.times.clean(key) and (self.measurements < WARM_UP or wanted)

    def _ask_model(self, candidates: list[Candidate]) -> list[tuple[float, float]]:
        if self.mode == "hybrid" and hasattr(self.model, "predict_with_uncertainty"):
            pairs = zip(*self.model.predict_with_uncertainty(candidates), strict=True)
            return [(float(seconds), float(uncertainty)) for seconds, uncertainty in pairs]
        return [(float(seconds), USUAL_UNCERTAINTY) for seconds in self.model.predict(candidates)]

    def predict(self, endings: Sequence[Ending]) -> list[tuple[Outcome, float]]:
        """Returns each one's predicted outcome, and the uncertainty of that, from one batch."""
        legal = [each for each in endings if each.candidate.rejection is None]
        for each in legal if self.database else ():
            self._state(each.space)  # first trains the model on the workload's stored records
        unknown = [each.candidate for each in legal if each.predicted == math.inf]
        with querying(len(legal)):
            guesses = iter(self._ask_model(unknown) if unknown else ())
        found = []
        for _, candidate, _, seconds in endings:
            status, uncertainty = OK if candidate.rejection is None else REJECTED, USUAL_UNCERTAINTY
            if status == OK and seconds == math.inf:
                seconds, uncertainty = next(guesses)
            found.append((Outcome(candidate, status, seconds), uncertainty))
        return found

    def _settled(self, ending: Ending, outcome: Outcome, uncertainty: float) -> Outcome:
        """Measures a predicted outcome if the mode calls for that, and keeps the best."""
        state, predicted = self._state(ending.space), outcome.predicted_seconds
        key = b"" if self.mode == "model" else _key_of(ending.candidate)
        if self.mode == "measure" or (
            self.mode == "hybrid" and self._should_measure(ending, predicted, uncertainty, key)
        ):
            outcome, is_busy = self._measure(state, outcome, key)
            if state.retakes and not is_busy:  # the true best may be among the retakes
                first = state.fastest_retakes()[0]
                self._measure(state, state.retakes[first], first)
        elif known := state.times.clean(key):
            outcome = self._timed(outcome, known)
        state.update_best(outcome)
        return outcome

    def keep_if_best(self, space: Space, predicted: float, outcome: Callable[[], Outcome]) -> None:
        """As `score`, for an episode that the `forest` has predicted. Few need their outcome."""
        state = self._state(space)
        if (True, False, predicted) < state.best_rank:
            state.update_best(outcome())

    def score(self, endings: Sequence[Ending]) -> list[Outcome]:
        """Returns the outcome of each episode. The cost model predicts them as one batch."""
        return [
            self._settled(each, outcome, uncertainty) if outcome.status == OK else outcome
            for each, (outcome, uncertainty) in zip(endings, self.predict(endings), strict=True)
        ]
