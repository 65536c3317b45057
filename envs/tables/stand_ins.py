"""What stands in for the machine and for the cost model, when an agent searches a table."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.cost_model.features.rows import Scorable
from metaschedule.cost_model.measuring.machines import Local
from metaschedule.cost_model.records.record import OK, Measurable, Measurement, Record
from metaschedule.envs.tables.space import TableSpace
from metaschedule.envs.tables.table import Table

# The variances of the logarithm of a prediction's error: the part that all schedules share, the
# part that similar ones do, and a schedule's own. Each decision that differs scales the second.
SHARED, SIMILAR, OWN, PER_DECISION = 0.5**2, 0.3**2, 0.05**2, 0.75


class TableMachine(Local):
    """Answers each trial from the table: with a timing that `noise` picks, or the true time."""

    def __init__(self, space: TableSpace, noise: np.random.Generator | None = None) -> None:
        super().__init__(space.target)
        self.space, self.noise = space, noise
        self.clock = 0.0  # the seconds that these trials would have taken
        self.true_seconds: list[float] = []

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        table, leaf = self.space.table, self.space.leaf_of(candidate)
        self.clock += float(table.trial_seconds[leaf])
        self.true_seconds.append(seconds := float(table.seconds[leaf]))
        if failure := table.failure(leaf):
            return Measurement(failure.status, detail=failure.detail)
        return Measurement(OK, table.replayed(leaf, self.noise.random()) if self.noise else seconds)

    def close(self) -> None:
        pass


@lru_cache(maxsize=2)
def _answers(table: Table) -> Array:
    """A row for each leaf, with a number for its answer to each decision; 0 if it has none."""
    paths = [table.path(node)[0] for node in table.leaf_nodes.tolist()]
    numbers: dict[object, int] = {None: 0}
    names = dict.fromkeys(name for path in paths for name in path)
    return np.array([[numbers.setdefault(e.get(n), len(numbers)) for n in names] for e in paths])


class TableModel:
    """The predictions that a table holds, corrected by what the search's own trials show.

    It takes the place of `CostModel`, whose features and refitted trees would tie a result to a
    release and to a machine. The correction is a Gaussian process over the decisions, in which
    nothing is left to a library of linear algebra, whose order of summation varies.
    """

    def __init__(self, space: TableSpace, name: str) -> None:
        self.space, self._name = space, name
        self._tried: list[int] = []
        self._errors = self._weights = np.zeros(0)
        self._inverse = np.zeros((0, 0))  # of the covariances of the errors

    def __deepcopy__(self, memo: object) -> TableModel:
        twin = object.__new__(TableModel)
        vars(twin).update(vars(self))  # `update` changes none of these in place
        return twin

    def _covariances(self, leaves: list[int]) -> Array:
        answers = _answers(self.space.table)
        distances = (answers[leaves][:, None] != answers[self._tried]).sum(2)
        shares = np.cumprod([SIMILAR, *[PER_DECISION] * answers.shape[1]])
        return np.asarray(SHARED + shares[distances])

    def predict(self, candidates: Iterable[Scorable]) -> Array:
        leaves = [*map(self.space.leaf_of, candidates)]
        seconds: Array = self.space.table.predictions[self._name][leaves]
        if not self._tried:
            return seconds
        return np.asarray(seconds * np.exp((self._covariances(leaves) * self._weights).sum(1)))

    def update(self, records: Iterable[Record]) -> None:
        for record in records:
            leaf = self.space.leaf_of(record)
            predicted = self.space.table.predictions[self._name][leaf]
            if not record.ok or predicted == math.inf:
                continue
            # The inverse gains a row and a column, by the Schur complement.
            (shared,), error = self._covariances([leaf]), math.log(record.seconds / predicted)
            explained = (self._inverse * shared).sum(1)
            rest, edge = SHARED + SIMILAR + OWN - (explained * shared).sum(), [*-explained, 1]
            inverse = np.outer(edge, edge) / rest
            inverse[:-1, :-1] += self._inverse
            self._inverse, self._tried = inverse, [*self._tried, leaf]
            self._errors = np.append(self._errors, np.float32(error))  # without `log`'s last bits
        self._weights = (self._inverse * self._errors).sum(1)
