"""What stands in for the machine in `MetaScheduleTasks-v0`: the model, a memory or a journal."""

from __future__ import annotations

from metaschedule.codegen.target import Target
from metaschedule.cost_model import usage
from metaschedule.cost_model.measuring.machines import Local
from metaschedule.cost_model.measuring.measure import measurer
from metaschedule.cost_model.model import CostModel
from metaschedule.cost_model.records.record import (
    MAX_SECONDS,
    OK,
    PREDICTED,
    REJECTED,
    Measurable,
    Measurement,
)
from metaschedule.envs.base import EpisodeError
from metaschedule.envs.measured_times import MeasuredTimes, schedule_key
from metaschedule.envs.search.search import Agent


class PredictingMachine(Local):
    """Answers each trial with the cost model's prediction, and runs nothing."""

    def __init__(self, target: Target, model: CostModel) -> None:
        super().__init__(target)
        self.model = model

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        if candidate.rejection is not None:
            return Measurement(REJECTED, detail=candidate.rejection)
        with usage.querying(1):
            seconds = float(self.model.predict([candidate])[0])
        if 1 / MAX_SECONDS <= seconds <= MAX_SECONDS:
            return Measurement(OK, seconds, PREDICTED)
        return Measurement(REJECTED, detail=f"the cost model predicts {seconds:g} seconds")

    def close(self) -> None:
        pass


class RememberingMachine(Local):
    """Measures a schedule only until it has a clean time, so that a seed repeats."""

    def __init__(self, target: Target, times: MeasuredTimes) -> None:
        super().__init__(target)
        self.times = times

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        key = schedule_key(candidate)
        known = self.times.get(key)
        if known and not known.disturbed:
            return known
        measurer().hold(self)
        measurement = super().measure(candidate, rival)
        if measurement.ok or not known:
            self.times.add(key, candidate, measurement)
        return self.times.get(key) or measurement


class Journal(Local):
    """Logs an episode's trials, so that a copy of the environment can replay it.

    It passes each new trial on to `machine`. Once rewound, it answers the same trials from its log,
    so nothing is measured or stored twice. `seed` and `agent` are as they were when the episode
    began, and `actions` are those taken since.
    """

    def __init__(self, machine: Local, seed: int, agent: Agent) -> None:
        super().__init__(machine.target)
        self.machine, self.seed, self.agent = machine, seed, agent
        self.actions: list[int] = []
        self._trials: list[tuple[object, Measurement]] = []
        self._position = 0

    def rewound(self) -> Journal:
        """Returns a separate journal with the same log, at the start of the episode."""
        twin = Journal(self.machine, self.seed, self.agent)
        twin.actions, twin._trials = self.actions.copy(), self._trials.copy()
        return twin

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        trial = candidate.schedule.workload, candidate.decisions
        if self._position == len(self._trials):
            self._trials.append((trial, self.machine.measure(candidate, rival)))
        logged, measurement = self._trials[self._position]
        if logged != trial:
            raise EpisodeError(
                "cannot copy the environment: a copy plays the episode again, and the agent then "
                "proposed other candidates; it must draw its random numbers from search.rng, or "
                "from a generator that it holds"
            )
        self._position += 1
        return measurement
