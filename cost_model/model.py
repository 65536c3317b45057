"""The cost model: an analytic estimate, which XGBoost learns to correct from measurements."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeAlias

import numpy as np
from msgspec import UNSET, Meta, UnsetType

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.cpu.rates import with_rates_if_here
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.documents import entry, plain
from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind, PathLike
from metaschedule.cost_model.features.rows import (
    CPU,
    Layout,
    Scorable,
    describe_all,
    layout_of,
    require_alike,
)
from metaschedule.cost_model.forest import Forest
from metaschedule.cost_model.prior import Prior, StoredPrior
from metaschedule.cost_model.records.archive import Archive
from metaschedule.cost_model.records.record import Record
from metaschedule.cost_model.records.stored import target_from_json
from metaschedule.cost_model.usage import querying

MODEL = Kind("cost model", 1)
SHIPPED = Path(__file__).with_name("pretrained-cpu.json")
SHIPPED_GPU = SHIPPED.with_name("pretrained-gpu.json")
GROWTH = 1.1  # a refit waits for this many times the records of the last, so refits get ever rarer
MIN_NEW_RECORDS = 4
MAX_RECORDS = 4096  # past this, the model keeps the newest half and a random half of the others
ROUNDS = 60
PARAMETERS = {  # cautious, so that a few noisy records do not spoil the estimate
    "objective": "reg:pseudohubererror", "huber_slope": 0.3, "lambda": 10, "max_depth": 5,
    "eta": 0.2, "min_child_weight": 0.5, "colsample_bynode": 0.25, "subsample": 0.85, "max_bin": 32,
}  # fmt: skip
COLD_UNCERTAINTY, LEAST_UNCERTAINTY = 0.3, 0.01


class _StoredModel(Archive):
    """The first of its targets is the model's own. Loading replays each record, so they are few."""

    records: Annotated[list[Any], Meta(max_length=16 * MAX_RECORDS)]
    prior: StoredPrior | UnsetType = UNSET


def _outdated(layout: Layout) -> NoReturn:
    raise InputError("it was not fitted again when the features changed")


@cache
def _shipped(layout: Layout) -> Prior:
    with MODEL.read(SHIPPED if layout == CPU else SHIPPED_GPU, _StoredModel) as stored:
        return Prior.from_stored(stored.prior or _outdated(layout), _outdated)


class CostModel:
    """Predicts the running time of schedules, as the product of three factors.

    The first is an analytic estimate, which needs no data. The second, the prior, corrects it
    with trees that were fitted to many workloads; `pretrained` and `fit` give models that have
    one. The third is learned from the records that `update` is given.

    Args:
        target: The hardware for which a bare `Schedule` is predicted. A model serves either CPUs
            or GPUs, as its target is.
        prior: Another model's `prior`. Without one the model is cold.

    Attributes:
        records: The trials that the third factor is fitted to.
        refits: How many times it has been fitted.

    Raises:
        InputError: The target is unknown, or the prior is for the other kind of hardware.
    """

    def __init__(self, target: Target | str = "cpu", prior: Prior | None = None) -> None:
        self.target = as_target(target)
        if prior and prior.layout != layout_of(self.target):
            raise InputError(
                f"a model fitted to {prior.layout.kind} records cannot predict for {self.target}"
            )
        self.prior = prior
        self.records: list[Record] = []
        self.refits = 0
        self._examples: list[tuple[Array, float]] = []  # a record's row, and the error to learn
        self._seen = self._fitted = 0  # how many records it was given: in all, and by the last fit
        self._correction: Forest | None = None

    @staticmethod
    def pretrained(target: Target | str = "cpu") -> CostModel:
        """A fresh copy of the shipped model for `target`, a CPU or a GPU."""
        target = as_target(target)
        return CostModel(target, _shipped(layout_of(target)))

    @staticmethod
    def fit(records: Sequence[Record], target: Target | str | None = None) -> CostModel:
        """Fits a model like the shipped one, which then serves any workload.

        Args:
            records: Trials of any workloads. Those that failed or were disturbed are left out.
            target: The model's target. By default it is this CPU, or the first record's GPU.

        Returns:
            A model whose prior is fitted to the records.

        Raises:
            InputError: Fewer than 8 records have clean times, or they mix CPUs and GPUs.
        """
        prior = Prior.fit(records)
        if target is None:
            target = "cpu" if prior.layout == CPU else next(r.target for r in records if r.ok)
        return CostModel(target, prior)

    def require_serves(self, target: Target) -> None:
        """Raises `InputError` if `target` is a GPU and the model is for CPUs, or the reverse."""
        require_alike(self.target, target)

    def _uncorrected(self, given: Sequence[Scorable]) -> tuple[Array, Array]:
        """Returns the rows of features, and the seconds by the estimate and the prior alone."""
        rows, seconds = describe_all(given, self.target)
        if self.prior:
            seconds *= np.exp(self.prior.errors(rows))
        return rows, seconds

    def _corrected(self, candidates: Iterable[Scorable]) -> tuple[Array, Array]:
        given = list(candidates)
        with querying(len(given)):
            rows, seconds = self._uncorrected(given)
        if self._correction:
            seconds *= np.exp(self._correction(rows))
        return rows, seconds

    def predict(self, candidates: Iterable[Scorable]) -> Array:
        """Predicts running times, in one batch.

        Args:
            candidates: Candidates of a search space, or schedules for the model's target.

        Returns:
            The seconds of each; infinity if it was rejected, or if its GPU could not launch it.

        Raises:
            InputError: A candidate is for the other kind of hardware.
        """
        return self._corrected(candidates)[1]

    def predict_with_uncertainty(self, candidates: Iterable[Scorable]) -> tuple[Array, Array]:
        """Predicts as `predict` does, and estimates each prediction's error.

        Returns:
            The seconds, and the expected error of their logarithm: 0.1 is about 10%. That leaves
                out any error which all of a workload's schedules share. A cold model gives 0.3.
        """
        rows, seconds = self._corrected(candidates)
        if not self.prior:
            return seconds, np.full(len(rows), COLD_UNCERTAINTY)
        return seconds, np.maximum(self.prior.uncertainty(rows), LEAST_UNCERTAINTY)

    def update(self, records: Iterable[Record]) -> None:
        """Learns from the records that have clean times, and refits if enough of them are new."""
        timed = [
            each if each.target == self.target else _with_rates(each)
            for each in records
            if each.is_clean
        ]
        basic = layout_of(self.target).basic
        for record, row, seconds in zip(timed, *self._uncorrected(timed), strict=True):
            self._examples.append((row[:basic].copy(), math.log(record.seconds / seconds)))
            self.records.append(replace(record))  # without its schedule, which is large
        self._seen += len(timed)
        if len(self.records) > MAX_RECORDS:
            newest = len(self.records) - MAX_RECORDS // 2
            older = np.random.default_rng(self._seen).permutation(newest)[: MAX_RECORDS // 4]
            kept = [*sorted(older), *range(newest, len(self.records))]
            self.records = [self.records[n] for n in kept]
            self._examples = [self._examples[n] for n in kept]
        if self._seen >= max(self._fitted * GROWTH, self._fitted + MIN_NEW_RECORDS):
            self.refit()

    def refit(self) -> None:
        """Fits the third factor to all of `records` now. Each workload's fastest weigh most."""
        self._fitted = self._seen
        if not self.records:
            return
        best: dict[Workload, float] = {}
        for record in self.records:
            best[record.workload] = min(record.seconds, best.get(record.workload, math.inf))
        weights = np.array([0.5 + best[r.workload] / r.seconds for r in self.records])
        rows, errors = map(np.array, zip(*self._examples, strict=True))
        self._correction = Forest.train(
            rows, errors, weights / weights.mean(), ROUNDS, **PARAMETERS
        )
        self.refits += 1

    def save(self, path: PathLike) -> None:
        """Writes the model as JSON, with its records, so that the file outlives a feature change.

        Args:
            path: The file to write or replace. It is compressed if its name ends in `.xz`.

        Raises:
            InputError: The file cannot be written.
        """
        prior = {"prior": self.prior.to_stored()} if self.prior else {}
        MODEL.write(path, prior | plain(Archive.of(self.records, self.target)))

    @staticmethod
    def load(path: PathLike) -> CostModel:
        """Reads a model that `save` wrote. If the features have changed since, it is fitted again.

        Raises:
            InputError: The file is missing, damaged, of another kind or from a newer release.
        """
        with MODEL.read(path, _StoredModel) as stored:
            records = stored.take_records()
            target = with_rates_if_here(target_from_json(entry("its target", stored.targets, 0)))
            prior = None
            if stored.prior is not UNSET:
                prior = Prior.from_stored(stored.prior, _shipped)
            model = CostModel(target, prior)
            model.update(records)
        if model._fitted < model._seen:
            model.refit()
        return model


def _with_rates(record: Record) -> Record:
    target = with_rates_if_here(record.target)
    return record if target is record.target else replace(record, target=target)


ModelSource: TypeAlias = CostModel | PathLike


def as_cost_model(given: ModelSource, target: Target) -> CostModel:
    """Resolves `"pretrained"`, `"cold"` or a path. An object with `predict` is used as it is."""
    word = given.strip().lower() if isinstance(given, str) else None
    if word == "pretrained":
        return CostModel.pretrained(target)
    if word == "cold":
        return CostModel(target)
    if isinstance(given, str | os.PathLike):
        given = CostModel.load(given)
    if isinstance(given, CostModel):
        given.require_serves(target)
    if not callable(getattr(given, "predict", None)):
        raise InputError(f'cost_model must be "pretrained", "cold", a path or a model: {given!r}')
    return given


def model_digest(model: CostModel) -> str:
    """A digest of what decides a model's predictions. Of a user's model it covers the class."""
    parts: list[object] = [type(model).__qualname__]
    if isinstance(model, CostModel):
        version = layout_of(model.target).version
        parts += [version, model.prior and model.prior.errors.leaves.tobytes()]
        parts += [(record.trace, record.seconds) for record in model.records]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def teach(model: CostModel, records: Sequence[Record]) -> None:
    """Gives a model the undisturbed records, if it has an `update` method."""
    if hasattr(model, "update") and (trusted := [each for each in records if not each.disturbed]):
        model.update(trusted)
