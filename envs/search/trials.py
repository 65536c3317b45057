"""The loop that measures: agents' candidates go to the machines, and records come back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from metaschedule.common.errors import InputError
from metaschedule.cost_model.measuring.compilers import planning
from metaschedule.cost_model.measuring.machines import Machines
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.search.search import Agent, Search
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import NOT_RELAXED


class Trial(NamedTuple):
    search: Search
    candidate: Candidate


class Proposer:
    """Draws candidates from an agent for one search, and checks them."""

    def __init__(self, search: Search, agent: Agent) -> None:
        self.search = search
        self.spent = False  # the agent has no more candidates
        self._agent = agent
        self._candidates: Iterator[object] = iter(())
        self._promised = 0  # `search.trials` when the agent was last started

    @property
    def is_ready(self) -> bool:
        ahead = getattr(self._agent.propose, "runs_ahead", False)
        return not self.spent and (ahead or not self.search.in_flight)

    def take_if_due(self) -> Trial | None:
        """Returns the next trial, if the search has one left and the agent may be resumed."""
        return self.take() if self.search.trials_left and self.is_ready else None

    def take(self) -> Trial | None:
        """Returns the next trial. If the budget has grown, an agent that used it all restarts."""
        search = self.search
        workload, target = search.space.workload, search.space.target
        for candidate in self._candidates:
            if not isinstance(candidate, Candidate) or candidate.workload != workload:
                raise InputError(f"an agent must yield candidates of its space, got {candidate!r}")
            if candidate.target != target:
                raise InputError(f"a candidate is for {candidate.target}, and not for {target}")
            is_allowed = search.space.rules.is_relaxed or candidate.rejection is not None
            if not is_allowed and candidate.is_relaxed:
                raise InputError(f"an agent has yielded a candidate in which {NOT_RELAXED}")
            return Trial(search, candidate)
        if self._promised <= search.begun < search.trials:
            self._candidates, self._promised = iter(self._agent.propose(search)), search.trials
            return self.take()
        self.spent = True
        return None


def measure_all(
    take: Callable[[], Trial | None], machines: Machines, on_record: Callable[[Record], object]
) -> None:
    """Measures the trials that `take` gives, until it has none and none is in flight."""
    in_flight: dict[int, Trial] = {}
    for number in itertools.count():
        trial = take() if len(in_flight) < machines.room else None
        if trial:
            with planning(trial.search.planned):
                machines.send(number, trial.candidate, trial.search.best_seconds)
            trial.search.await_result(trial.candidate)
            in_flight[number] = trial
        elif not in_flight:
            return
        for ended, measurement in machines.receive(wait=not trial):
            search, candidate = in_flight.pop(ended)
            record = candidate.record(measurement, search.space.rules.name)
            search.in_flight -= 1
            search.add(record)
            on_record(record)
