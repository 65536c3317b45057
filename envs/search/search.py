"""The protocol of a search agent, and the state of the search that it is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import Error, InputError, whole_number
from metaschedule.cost_model.model import CostModel, teach
from metaschedule.cost_model.records.history import usable
from metaschedule.cost_model.records.record import Measurable, Record
from metaschedule.cost_model.usage import querying
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice
from metaschedule.envs.space.openings import openings
from metaschedule.envs.space.presets import DEFAULT, RELAXED
from metaschedule.envs.space.space import Space
from metaschedule.workloads.compiling import Schedule

PATIENCE = 200  # samples in a row that were all tried before, after which a space counts as spent
Propose = TypeVar("Propose", bound=Callable[..., Any])


class BudgetError(Error, RuntimeError):
    """An agent asked the model about more candidates than `queries` allows."""


class Agent(Protocol):
    """A search algorithm. Any object with this method is an agent."""

    def propose(self, search: Search) -> Iterable[Candidate]:
        """Yields the candidates to measure, one for each trial.

        When it is resumed, the last candidate's record is at the end of `search.history`. It is not
        resumed once the trials are spent. If it returns sooner, the search ends.
        """


def runs_ahead(propose: Propose) -> Propose:
    """Marks a `propose` method that does not need each result before it proposes again.

    On a cluster, such an agent is resumed while its earlier candidates are still being measured,
    which keeps all the nodes busy.

    Args:
        propose: The method, usually by decoration.

    Returns:
        The same method.
    """
    vars(propose)["runs_ahead"] = True
    return propose


def checked_queries(queries: object) -> int | None:
    return None if queries is None else whole_number("queries", queries, least=0)


class Search:
    """What an agent works with: one workload's search space, its budgets and its trials so far.

    Args:
        space: The search space.
        model: The cost model, which learns from the trials.
        trials: The budget of measurements.
        queries: The budget of candidates that the model may score, or None for no limit.
        seed: Seeds `rng`.
        earlier: Trials of an earlier run, which count towards `trials`. Relaxed ones are left out,
            unless the space's rules are relaxed.
        training_records: The trials that the model has yet to learn from. Searches that share a
            model share this list.

    Attributes:
        space: The search space.
        rng: The generator that the agent should draw from, so that a seed repeats.
        trials: The budget of measurements.
        history: The finished trials, in order.
        in_flight: How many trials have begun and are not yet in `history`.
        best: The fastest working trial, or None.
        queries: How many candidates the model has scored.
        hints: The best trials of similar workloads, the most promising first.
        planned: The candidates that the agent will yield next, if it cares to list them here. They
            are then compiled together, on several cores.
    """

    def __init__(
        self,
        space: Space,
        model: CostModel,
        trials: int,
        queries: int | None,
        seed: int | Sequence[int],
        earlier: Iterable[Record] = (),
        training_records: list[Record] | None = None,
    ) -> None:
        self.space = space
        self.rng = np.random.default_rng(seed)
        self.trials = trials
        self.history: list[Record] = []
        self.in_flight = 0
        self.best: Record | None = None
        self.queries = 0
        self.max_queries = math.inf if queries is None else queries
        self.overspent = False  # it has asked for more queries than it had
        self.tried: dict[frozenset[tuple[str, Choice]], float] = {}  # seconds, by `Candidate.key`
        self.hints: list[Record] = []
        self.planned: Sequence[Candidate] = ()
        self._model = model
        self._training_records = [] if training_records is None else training_records
        self._candidates: dict[Record, Candidate | None] = {}
        for record in usable(earlier, space.rules.is_relaxed):
            self.add(record)

    @property
    def best_seconds(self) -> float:
        """The time of `best`, or infinity while no trial has worked."""
        return self.best.seconds if self.best else math.inf

    @property
    def begun(self) -> int:
        """How many trials are finished or in flight."""
        return len(self.history) + self.in_flight

    @property
    def trials_left(self) -> int:
        """How many more trials may begin."""
        return max(self.trials - self.begun, 0)

    @property
    def queries_left(self) -> float:
        """How many more candidates the model may score; infinite if there is no limit."""
        return self.max_queries - self.queries

    def predict(self, candidates: Sequence[Measurable | Schedule]) -> Array:
        """Predicts times with the cost model, after updating it with the latest trials.

        Args:
            candidates: Candidates or schedules. Each costs one query.

        Returns:
            The predicted seconds of each.

        Raises:
            BudgetError: Fewer queries are left than there are candidates.
        """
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
        """Updates the cost model with the clean trials that it has not yet seen."""
        if self._training_records:
            teach(self._model, self._training_records.copy())
            self._training_records.clear()

    def await_result(self, candidate: Candidate) -> None:
        """Notes that a candidate is in flight. It counts as tried from now on."""
        self.in_flight += 1
        self.tried.setdefault(candidate.key, math.inf)

    def add(self, record: Record) -> None:
        """Appends a finished trial to `history`."""
        self.history.append(record)
        if not record.disturbed:
            self._training_records.append(record)
        self._note_time(record)

    def reconsider(self, records: Sequence[Record]) -> None:
        """Updates `best` after these trials' disturbed times were replaced by clean ones."""
        if records:
            self._training_records.extend(records)
            self.best = None
            for record in self.history:
                self._note_time(record)

    def _is_ours(self, record: Record) -> bool:
        """Whether its decisions mean the same here. The relaxed rules only add to the default."""
        names = {record.rules, self.space.rules.name}
        return len(names) == 1 or names == {DEFAULT.name, RELAXED.name}

    def _note_time(self, record: Record) -> None:
        if record.seconds < self.best_seconds:
            self.best = record
        if self._is_ours(record):
            self.tried[frozenset(record.decisions.items())] = record.seconds

    def is_new(self, candidate: Candidate) -> bool:
        """Returns whether no trial has had this candidate's decisions."""
        return candidate.key not in self.tried

    def openings(self) -> list[Candidate]:
        """Returns the rules' favourite candidate for each algorithm that no trial has used yet.

        A cost model that has never seen an algorithm may misjudge all its candidates, so an agent
        that trusts the model should measure these first. Only relaxed rules offer algorithms.
        """
        found = openings(self.space, self.rng) if self.space.rules.is_relaxed else []
        return [each for answers, each in found if not any(answers <= key for key in self.tried)]

    def fresh_samples(
        self, besides: Iterable[Candidate] = (), weighted: bool = True, count: int | None = None
    ) -> Iterator[Candidate]:
        """Yields distinct random candidates that have not been tried, while any can be found.

        Args:
            besides: Further candidates to leave out.
            weighted: Whether to sample by the rules' weights. Where those give only known
                candidates, sampling turns uniform.
            count: The most to yield. They are then drawn in batches, which is faster.
        """
        misses, given = 0, {candidate.key for candidate in besides}
        left = math.inf if count is None else whole_number("count", count, least=0)
        while left and misses < PATIENCE:
            by_weights = PATIENCE // 20 - misses  # draws that are sure to come before uniform ones
            size = 1 if count is None else max(int(min(left, by_weights)), 1)
            for candidate in self.space.samples(self.rng, size, weighted and by_weights > 0):
                if self.is_new(candidate) and candidate.key not in given:
                    given.add(candidate.key)
                    misses, left = 0, left - 1
                    yield candidate
                else:
                    misses += PATIENCE // 8 if candidate.rejection else 1

    def fastest(self, count: int) -> list[tuple[Candidate, float]]:
        """Returns the `count` fastest trials that these rules can replay, with their seconds."""
        found: list[tuple[Candidate, float]] = []
        ours = [r for r in self.history if r.ok and self._is_ours(r)]
        for record in sorted(ours, key=lambda each: each.seconds):
            if len(found) == count:
                break
            if record not in self._candidates:
                try:
                    self._candidates[record] = self.space.replay(record.decisions)
                except InputError:
                    self._candidates[record] = None
            if candidate := self._candidates[record]:
                self.tried.setdefault(candidate.key, record.seconds)  # other rules' keys may differ
                found.append((candidate, record.seconds))
        return found
