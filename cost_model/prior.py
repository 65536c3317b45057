"""What a cost model knows before a search begins: trees fitted once, to many workloads' records."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.documents import integer, members
from metaschedule.common.errors import InputError
from metaschedule.common.files import SIZE, packed, unpacked
from metaschedule.cost_model.features import rows as features
from metaschedule.cost_model.forest import Forest
from metaschedule.cost_model.records.archive import records_from_data, records_to_data
from metaschedule.cost_model.records.record import Record

ROUNDS, SPREAD_ROUNDS, RECORDS_PER_ROUND = 800, 60, 10
PARAMETERS = {
    "max_depth": 8, "lambda": 10, "min_child_weight": 2, "colsample_bynode": 0.15,
    "subsample": 0.8, "max_bin": 64,
}  # fmt: skip
HUBER = 0.07  # an error of the logarithm, beyond which it pulls no harder
RUN, SHARED = (
    16,
    0.9,
)  # records of a workload in a row, and the share of their common error that is let off
HELD_OUT = 4  # one workload in this many shows how large the errors are on new ones


def _group_means(values: Array, groups: Array, weights: Array) -> Array:
    sums, totals = np.bincount(groups, values * weights), np.bincount(groups, weights)
    return np.asarray(sums[groups] / totals[groups])


def _runs(groups: Array) -> Array:
    """A number for each `RUN` records of a group, which were timed at about the same moment."""
    order = np.argsort(groups, kind="stable")
    ranks = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    runs = np.empty(len(groups), int)
    runs[order] = np.cumsum(ranks % RUN == 0) - 1
    return runs


def fit_errors(rows: Array, errors: Array, groups: Array, weights: Array) -> Forest:
    """What matters is the order within a workload, and the machine's speed drifts meanwhile."""
    runs = _runs(groups)

    def damping(misses: Array) -> Array:
        return np.asarray(weights / np.sqrt(1 + (misses / HUBER) ** 2))

    def objective(guesses: Array, _: object) -> tuple[Array, Array]:
        misses = guesses - errors
        typical = damping(misses - _group_means(misses, runs, weights))
        misses -= SHARED * _group_means(misses, runs, typical)
        pull = damping(misses)
        return misses * pull, pull

    rounds = min(ROUNDS, max(len(rows) // RECORDS_PER_ROUND, 100))
    eta = 0.05 * (ROUNDS / rounds) ** 0.5  # fewer trees must each go further
    return Forest.train(rows, errors, weights, rounds, objective, eta=eta, **PARAMETERS)


def fit_spread(rows: Array, errors: Array, groups: Array, weights: Array) -> Forest:
    held = (groups if groups.max() >= HELD_OUT else np.arange(len(rows))) % HELD_OUT == 1
    rest = fit_errors(rows[~held], errors[~held], groups[~held], weights[~held])
    misses, even = rest(rows[held]) - errors[held], np.ones(held.sum())
    sizes = np.abs(misses - _group_means(misses, groups[held], even))
    return Forest.train(
        rows[held], sizes, even, SPREAD_ROUNDS, max_depth=4, eta=0.08, min_child_weight=30
    )


def training_set(
    records: Sequence[Record], on_progress: Callable[[int, int], object] = lambda done, total: None
) -> tuple[Array, Array, Array, Array]:
    """Rows of features; the logarithm of the estimate's error; a number for each workload and
    target; and weights, by which each workload's fastest count most."""
    rows, estimates, numbers = [], [], dict[object, int]()
    for record in records:
        seconds, row = features.extract(replace(record).schedule, record.target)  # none is kept
        rows.append(np.array(row, np.float32))
        estimates.append(seconds)
        on_progress(len(rows), len(records))
    groups = np.array([numbers.setdefault((r.workload, r.target), len(numbers)) for r in records])
    times, best = np.array([r.seconds for r in records]), np.full(len(numbers), np.inf)
    np.minimum.at(best, groups, times)
    weights = 1.5 + (best[groups] / times) ** 2
    return np.array(rows), np.log(times / estimates), groups, weights / weights.mean()


@dataclass(frozen=True, eq=False)
class Prior:
    errors: Forest  # the logarithm of the true time over the analytic estimate
    spread: Forest  # by how much that is expected to miss, on a new workload
    records: dict[str, Any] | None  # packed; None in the shipped one, which each release refits
    layout: features.Layout = features.CPU

    @staticmethod
    def fit(
        records: Sequence[Record],
        on_progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Prior:
        records = [record for record in records if record.is_clean]
        if len(records) < 2 * HELD_OUT:
            raise InputError(
                f"a fit needs {2 * HELD_OUT} timed records; there are {len(records)}"
                " whose times no other work disturbed"
            )
        layout, *others = {features.layout_of(record.target) for record in records}
        if others:
            raise InputError("the records are of both CPUs and GPUs; fit a model to each kind")
        try:
            text = SIZE.checked(
                json.dumps(records_to_data(records), separators=(",", ":"))
            ).encode()
        except InputError as error:
            raise InputError(f"a model cannot hold these records: {error}") from None
        data = training_set(records, on_progress)
        kept = packed(np.frombuffer(text, np.uint8))
        return Prior(fit_errors(*data), fit_spread(*data), kept, layout)

    def to_data(self) -> dict[str, Any]:
        return {
            self.layout.key: self.layout.version,
            "errors": self.errors.to_data(),
            "spread": self.spread.to_data(),
            "records": self.records,
        }

    @staticmethod
    def from_data(data: dict[str, Any]) -> Prior | None:
        """Trees over other features are never used: they are fitted anew, from their records.

        None if those are the shipped ones.
        """
        is_gpu = isinstance(data, dict) and features.GPU.key in data
        layout = features.GPU if is_gpu else features.CPU
        version, records, *trees = members(
            "`prior`", data, layout.key, "records", "errors", "spread"
        )
        if integer("the version of its features", version, 0, 2**31) > layout.version:
            raise InputError(f"its features, version {version}, are from a newer release")
        text = None if records is None else unpacked(records, "uint8")
        if version == layout.version:
            errors, spread = (Forest.from_data(each, layout.width) for each in trees)
            return Prior(errors, spread, records, layout)
        if text is None:
            return None
        return Prior.fit(records_from_data(SIZE.parsed(str(text.data, "utf-8"))))

    def __deepcopy__(self, memo: object) -> Prior:
        return self
