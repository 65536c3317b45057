"""The journal of an episode of `MetaScheduleTasks-v0`, from which a copy catches up."""

from __future__ import annotations

from metaschedule.agents import Agent
from metaschedule.cost_model.measuring.machines import Local
from metaschedule.cost_model.records.record import Measurable, Measurement
from metaschedule.envs.schedule_env import EpisodeError


class Journal(Local):
    """Passes trials on to `machine` and notes their results. Once rewound, it answers the same
    trials from its notes, so nothing is measured or stored twice.

    `seed` and `agent` are as they were when the episode began, and `actions` are those taken.
    """

    def __init__(self, machine: Local, seed: int, agent: Agent) -> None:
        super().__init__(machine.target)
        self.machine, self.seed, self.agent = machine, seed, agent
        self.actions: list[int] = []
        self._trials: list[tuple[object, Measurement]] = []
        self._position = 0

    def rewound(self) -> Journal:
        """A separate journal with the same notes, at the start of the episode."""
        twin = Journal(self.machine, self.seed, self.agent)
        twin.actions, twin._trials = self.actions.copy(), self._trials.copy()
        return twin

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        trial = candidate.schedule.workload, candidate.decisions
        if self._position == len(self._trials):
            self._trials.append((trial, self.machine.measure(candidate, rival)))
        noted, measurement = self._trials[self._position]
        if noted != trial:
            raise EpisodeError(
                "cannot copy the environment: a copy plays the episode again, and the agent then "
                "proposed other candidates; it must draw its random numbers from search.rng, or "
                "from a generator that it holds"
            )
        self._position += 1
        return measurement
