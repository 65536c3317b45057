"""What an agent is, and what it has to work with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import Error, InputError
from metaschedule.cost_model.model import CostModel, teach
from metaschedule.cost_model.records.record import Measurable, Record
from metaschedule.cost_model.usage import querying
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space
from metaschedule.workloads.compiling import Schedule

PATIENCE = 200  # samples in a row that were all tried before, after which a space counts as spent
Propose = TypeVar("Propose", bound=Callable[..., Any])


class BudgetError(Error, RuntimeError):
    """An agent asked the model about more candidates than `queries` allows."""


class Agent(Protocol):
    def propose(self, search: Search) -> Iterable[Candidate]:
        """Yields the candidates to measure. When it is resumed, the last is in `search.history`.

        It is left once the trials are spent. If it ends sooner, so does the search.
        """


def runs_ahead(propose: Propose) -> Propose:
    """Marks a `propose` that may be resumed while its candidates are still on a cluster's nodes."""
    vars(propose)["runs_ahead"] = True
    return propose


class Search:
    """One tuning run: its space, its budgets, and the trials so far.

    Searches that share a model share `training_records`, the trials that it has yet to learn from.
    """

    def __init__(
        self,
        space: Space,
        model: CostModel,
        trials: int,
        queries: int | None,
        seed: int | Sequence[int],
        training_records: list[Record] | None = None,
    ) -> None:
        self.space = space
        self.rng = np.random.default_rng(seed)
        self.trials = trials
        self.history: list[Record] = []
        self.in_flight = 0  # trials that have begun, and are not yet in `history`
        self.best: Record | None = None
        self.queries = 0
        self.max_queries = math.inf if queries is None else queries
        self.overspent = False  # it has asked for more queries than it had
        self.tried: dict[object, float] = {}  # seconds, by a candidate's `key`
        self.hints: list[Record] = []  # similar workloads' best trials, the likeliest first
        self._model = model
        self._training_records = [] if training_records is None else training_records
        self._candidates: dict[Record, Candidate | None] = {}

    @property
    def best_seconds(self) -> float:
        return self.best.seconds if self.best else math.inf

    @property
    def begun(self) -> int:
        return len(self.history) + self.in_flight

    @property
    def trials_left(self) -> int:
        return max(self.trials - self.begun, 0)

    @property
    def queries_left(self) -> float:
        return self.max_queries - self.queries

    def predict(self, candidates: Sequence[Measurable | Schedule]) -> Array:
        """The model's seconds, once it has learned from the latest trials. Each is a query."""
        with querying(len(candidates), self):
            self.teach_model()
            return np.asarray(self._model.predict(candidates))

    def spend(self, count: int) -> None:
        """Counts that many queries, or raises `BudgetError` if fewer are left."""
        if count > self.queries_left:
            self.overspent = True
            raise BudgetError(f"the agent asked for more than its {self.max_queries} queries")
        self.queries += count

    def teach_model(self) -> None:
        if self._training_records:
            teach(self._model, self._training_records.copy())
            self._training_records.clear()

    def await_result(self, candidate: Candidate) -> None:
        """It counts as tried from now on."""
        self.in_flight += 1
        self.tried.setdefault(candidate.key, math.inf)

    def add(self, record: Record) -> None:
        self.history.append(record)
        if not record.disturbed:
            self._training_records.append(record)
        self._note_time(record)

    def reconsider(self, records: Sequence[Record]) -> None:
        """Takes in trials of `history` whose disturbed times have been replaced by clean ones."""
        if records:
            self._training_records.extend(records)
            self.best = None
            for record in self.history:
                self._note_time(record)

    def _note_time(self, record: Record) -> None:
        if record.seconds < self.best_seconds:
            self.best = record
        if record.rules == self.space.rules.name:
            self.tried[frozenset(record.decisions.items())] = record.seconds

    def is_new(self, candidate: Candidate) -> bool:
        return candidate.key not in self.tried

    def fresh_samples(
        self, besides: Iterable[Candidate] = (), weighted: bool = True
    ) -> Iterator[Candidate]:
        """Distinct random candidates that have not been tried, for as long as any can be found.

        Where the rules' weights give only known ones, all choices are taken to be equal.
        """
        misses, given = 0, {candidate.key for candidate in besides}
        while misses < PATIENCE:
            candidate = self.space.sample(self.rng, weighted and misses < PATIENCE // 20)
            if self.is_new(candidate) and candidate.key not in given:
                given.add(candidate.key)
                misses = 0
                yield candidate
            else:
                misses += PATIENCE // 8 if candidate.rejection else 1

    def fastest(self, count: int) -> list[tuple[Candidate, float]]:
        """The best trials that this space's rules can still make, with their seconds."""
        found: list[tuple[Candidate, float]] = []
        ours = [r for r in self.history if r.ok and r.rules == self.space.rules.name]
        for record in sorted(ours, key=lambda each: each.seconds):
            if len(found) == count:
                break
            if record not in self._candidates:
                try:
                    self._candidates[record] = self.space.replay(record.decisions)
                except InputError:
                    self._candidates[record] = None
            if candidate := self._candidates[record]:
                found.append((candidate, record.seconds))
        return found
