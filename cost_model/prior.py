"""What a cost model knows before a search begins: trees fitted once, to many workloads' records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from msgspec import UNSET, Meta, UnsetType, field

from metaschedule.codegen.cpu.rates import with_rates_if_here
from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.documents import Document, convert, dumps, prefixed
from metaschedule.common.errors import InputError
from metaschedule.common.files import SIZE, Packed
from metaschedule.cost_model.features import rows as features
from metaschedule.cost_model.forest import Forest, StoredForest
from metaschedule.cost_model.records.archive import Archive
from metaschedule.cost_model.records.record import Record

ROUNDS, UNCERTAINTY_ROUNDS, RECORDS_PER_ROUND = 800, 60, 10
PARAMETERS = {
    "max_depth": 8, "lambda": 10, "min_child_weight": 2, "colsample_bynode": 0.3,
    "subsample": 0.8, "max_bin": 128,
}  # fmt: skip
HUBER = 0.07  # the error of the logarithm at which the loss turns from quadratic to linear
RUN_LENGTH = 16  # consecutive records of a workload, which were timed at about the same moment
DRIFT_SHARE = 0.95  # how much of a run's mean error the loss puts down to the machine
HELD_OUT = 4  # one workload in this many is held out, to learn the uncertainty from
FEWEST_RECORDS = 2 * HELD_OUT
CALIBRATION_ROUNDS, RECORDS_PER_CALIBRATION_ROUND, CALIBRATION_ETA = 120, 25, 0.14
_Version = Annotated[int, Meta(ge=0, le=2**31)]


def _group_means(values: Array, groups: Array, weights: Array) -> Array:
    sums, totals = np.bincount(groups, values * weights), np.bincount(groups, weights)
    return np.asarray(sums[groups] / totals[groups])


def _runs(groups: Array) -> Array:
    """Numbers the runs: each has `RUN_LENGTH` consecutive records of one group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    runs = np.empty(len(groups), int)
    runs[order] = np.cumsum(ranks % RUN_LENGTH == 0) - 1
    return runs


def _boosted(
    rows: Array, errors: Array, groups: Array, weights: Array, rounds: int, **given: float
) -> Forest:
    """Machine speed drifts, so the Huber loss subtracts most of the mean error of each run."""
    runs = _runs(groups)

    def damping(misses: Array) -> Array:
        return np.asarray(weights / np.sqrt(1 + (misses / HUBER) ** 2))

    def objective(guesses: Array, _: object) -> tuple[Array, Array]:
        misses = guesses - errors
        typical = damping(misses - _group_means(misses, runs, weights))
        misses -= DRIFT_SHARE * _group_means(misses, runs, typical)
        pull = damping(misses)
        return misses * pull, pull

    return Forest.train(rows, errors, weights, rounds, objective, **PARAMETERS | given)


def _fit_errors(rows: Array, errors: Array, groups: Array, weights: Array) -> Forest:
    rounds = min(ROUNDS, max(len(rows) // RECORDS_PER_ROUND, 100))
    eta = 0.05 * (ROUNDS / rounds) ** 0.5  # fewer trees must each go further
    return _boosted(rows, errors, groups, weights, rounds, eta=eta)


def _fit_uncertainty(rows: Array, errors: Array, groups: Array, weights: Array) -> Forest:
    """Learns how large the errors are on workloads that a second fit has not seen."""
    held = (groups if groups.max() >= HELD_OUT else np.arange(len(rows))) % HELD_OUT == 1
    rest = _fit_errors(rows[~held], errors[~held], groups[~held], weights[~held])
    misses, even = rest(rows[held]) - errors[held], np.ones(held.sum())
    sizes = np.abs(misses - _group_means(misses, groups[held], even))
    return Forest.train(
        rows[held], sizes, even, UNCERTAINTY_ROUNDS, max_depth=4, eta=0.08, min_child_weight=30
    )


def _training_set(
    records: Sequence[Record], on_progress: Callable[[int, int], object]
) -> tuple[Array, Array, Array, Array]:
    """Returns the features, log errors of the analytic estimate, groups and weights.

    A group is one workload on one target. Its fastest records weigh most.
    """
    rows, estimates, numbers = [], [], dict[object, int]()
    for record in records:
        target = with_rates_if_here(record.target)
        seconds, row = features.extract(replace(record).schedule, target)  # caches none
        rows.append(np.array(row, np.float32))
        estimates.append(seconds)
        on_progress(len(rows), len(records))
    groups = np.array([numbers.setdefault((r.workload, r.target), len(numbers)) for r in records])
    times, best = np.array([r.seconds for r in records]), np.full(len(numbers), np.inf)
    np.minimum.at(best, groups, times)
    weights = 1.5 + (best[groups] / times) ** 2
    return np.array(rows), np.log(times / estimates), groups, weights / weights.mean()


class StoredPrior(Document, kw_only=True):
    """A stored `Prior`. Either `features` or `gpu_features` gives its features' version."""

    features: _Version | UnsetType = UNSET
    gpu_features: _Version | UnsetType = UNSET
    errors: StoredForest
    uncertainty: StoredForest = field(name="spread")
    records: Packed | None  # the JSON of an `Archive`
    calibration: Packed | UnsetType = UNSET  # another, of the records behind its last trees


def _packed_records(records: Sequence[Record]) -> Packed:
    with prefixed("a model cannot hold these records:"):
        return Packed.of(np.frombuffer(SIZE.checked(dumps(Archive.of(records))).encode(), np.uint8))


def _unpacked_records(packed: Packed | None) -> list[Record]:
    if not packed:
        return []
    return convert(SIZE.parsed(str(packed.unpack("uint8").data, "utf-8")), Archive).take_records()


@dataclass(frozen=True, eq=False)
class Prior:
    errors: Forest  # the logarithm of the true time over the analytic estimate
    uncertainty: Forest  # the expected size of that prediction's error, on a new workload
    records: Packed | None  # to fit again to when the features change; None in a shipped prior
    layout: features.Layout = features.CPU
    calibration: Packed | None = None  # the records that `calibrated` was given

    @staticmethod
    def fit(
        records: Sequence[Record],
        on_progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> Prior:
        """Fits to the records with clean times. Raises `InputError` if they are few or mixed."""
        records = [record for record in records if record.is_clean]
        if len(records) < FEWEST_RECORDS:
            raise InputError(
                f"a fit needs {FEWEST_RECORDS} timed records; there are {len(records)}"
                " whose times no other work disturbed"
            )
        layout, *others = {features.layout_of(record.target) for record in records}
        if others:
            raise InputError("the records are of both CPUs and GPUs; fit a model to each kind")
        kept, data = _packed_records(records), _training_set(records, on_progress)
        return Prior(_fit_errors(*data), _fit_uncertainty(*data), kept, layout)

    def calibrated(self, records: Sequence[Record]) -> Prior:
        """Adds trees for its errors on records with clean times. Few records give few trees."""
        if not records:
            return self
        kept = _packed_records([*_unpacked_records(self.calibration), *records])
        rows, errors, groups, weights = _training_set(records, lambda done, total: None)
        rounds = min(-(-len(rows) // RECORDS_PER_CALIBRATION_ROUND), CALIBRATION_ROUNDS)
        more = _boosted(
            rows, errors - self.errors(rows), groups, weights, rounds,
            eta=CALIBRATION_ETA, max_depth=self.errors.depth,
        )  # fmt: skip
        return replace(self, errors=self.errors + more, calibration=kept)

    def training_records(self) -> list[Record]:
        """The records that it was fitted to. The shipped priors do not keep theirs."""
        return _unpacked_records(self.records)

    def to_stored(self) -> StoredPrior:
        return StoredPrior(
            **{self.layout.key: self.layout.version},
            errors=self.errors.to_stored(),
            uncertainty=self.uncertainty.to_stored(),
            records=self.records,
            calibration=self.calibration or UNSET,
        )

    @staticmethod
    def from_stored(stored: StoredPrior, shipped: Callable[[features.Layout], Prior]) -> Prior:
        """Restores a prior. Trees over older features are fitted again, from their records.

        If such trees have no records, as in a copy of a shipped prior, `shipped` replaces them.
        Either way, a calibration is then repeated.
        """
        if (stored.features is UNSET) == (stored.gpu_features is UNSET):
            raise InputError("`prior` must have either `features` or `gpu_features`")
        layout = features.GPU if stored.features is UNSET else features.CPU
        if (version := getattr(stored, layout.key)) > layout.version:
            raise InputError(f"its features, version {version}, are from a newer release")
        calibration = None if stored.calibration is UNSET else stored.calibration
        for packed in filter(None, (stored.records, calibration)):
            packed.unpack("uint8")  # finds any damage now
        if version < layout.version:
            base = (
                Prior.fit(_unpacked_records(stored.records)) if stored.records else shipped(layout)
            )
            return base.calibrated(_unpacked_records(calibration))
        errors = Forest.from_stored(stored.errors, layout.width)
        uncertainty = Forest.from_stored(stored.uncertainty, layout.width)
        return Prior(errors, uncertainty, stored.records, layout, calibration)

    def __deepcopy__(self, memo: object) -> Prior:
        return self
