"""The cost model: an analytic estimate, which XGBoost learns to correct from measurements."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from metaschedule.codegen.errors import Error, InputError
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import Target, as_target
from metaschedule.cost_model.features import Features, extract
from metaschedule.cost_model.records import OK, Measurable, Record, target_from_json, target_to_json

KIND, FORMAT = "metaschedule cost model", 1
GROWTH = 1.1  # a refit waits for this many times the records of the last, so refits get ever rarer
MIN_NEW_RECORDS = 4
MAX_RECORDS = 4096  # beyond which a random half of the older ones is dropped
ROUNDS = 60
PARAMETERS = {  # cautious, so that a few noisy records do not spoil the estimate
    "objective": "reg:pseudohubererror", "huber_slope": 0.3, "lambda": 10, "max_depth": 5,
    "eta": 0.2, "min_child_weight": 0.5, "colsample_bynode": 0.25, "subsample": 0.85,
    "max_bin": 32, "seed": 0, "verbosity": 0,
    "nthread": 1,  # a fork after OpenMP has started would hang
}  # fmt: skip


class CostModel:
    """Predicts seconds. With no records it is the analytic estimate alone, which needs no data and
    is the same on every machine. Trees then learn the logarithm of that estimate's error."""

    def __init__(self, target: Target | str = "cpu") -> None:
        self.target = as_target(target)
        self.records: list[Record] = []
        self.refits = 0
        self._features: list[Features] = []
        self._seen = self._fitted = 0
        self._booster: Any = None

    def predict(self, candidates: Iterable[Measurable | Schedule]) -> Array:
        """Seconds for each, in one batch. A rejected candidate gets infinity."""
        given = list(candidates)
        seconds = np.full(len(given), np.inf)
        scored = {
            n: extract(each, self.target) if isinstance(each, Schedule)
            else extract(each.schedule, each.target)
            for n, each in enumerate(given)
            if isinstance(each, Schedule) or each.rejection is None
        }  # fmt: skip
        estimates = np.array([each.seconds for each in scored.values()])
        if self._booster is not None and scored:
            rows = np.array([each.row for each in scored.values()], np.float32)
            estimates *= np.exp(self._booster.inplace_predict(rows, validate_features=False))
        seconds[list(scored)] = estimates
        return seconds

    def update(self, records: Iterable[Record]) -> None:
        """Learns from the trials that succeeded, and refits if enough of them are new."""
        for record in records:
            if record.ok:
                self._features.append(extract(record.schedule, record.target))
                self.records.append(replace(record))  # without its schedule, which is large
                self._seen += 1
        if len(self.records) > MAX_RECORDS:
            newest = len(self.records) - MAX_RECORDS // 2
            older = np.random.default_rng(self._seen).permutation(newest)[: MAX_RECORDS // 4]
            kept = [*sorted(older), *range(newest, len(self.records))]
            self.records = [self.records[n] for n in kept]
            self._features = [self._features[n] for n in kept]
        if self._seen >= max(self._fitted * GROWTH, self._fitted + MIN_NEW_RECORDS):
            self.refit()

    def refit(self) -> None:
        """Trains anew on all the records. Each workload's fastest count most."""
        import xgboost  # half a second, which a search that never measures does not pay

        self._fitted = self._seen
        if not self.records:
            return
        best: dict[Workload, float] = {}
        for record in self.records:
            best[record.workload] = min(record.seconds, best.get(record.workload, math.inf))
        weights = np.array([0.5 + best[r.workload] / r.seconds for r in self.records])
        errors = np.log(
            [r.seconds / f.seconds for r, f in zip(self.records, self._features, strict=True)]
        )
        rows = np.array([each.row for each in self._features], np.float32)
        weights /= weights.mean()
        data = xgboost.DMatrix(rows, errors, weight=weights, nthread=1)
        start = {"base_score": float(np.median(errors))}
        self._booster = xgboost.train(PARAMETERS | start, data, ROUNDS)
        self.refits += 1

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the records as JSON. Loading refits, so the file outlives a change of features."""
        workloads = list(dict.fromkeys(record.workload for record in self.records))
        targets = list(dict.fromkeys([self.target, *(record.target for record in self.records)]))
        data = {
            "kind": KIND,
            "format": FORMAT,
            "targets": [target_to_json(each) for each in targets],
            "workloads": [[each.name, each.to_json()] for each in workloads],
            "records": [
                [workloads.index(r.workload), targets.index(r.target), r.trace, r.seconds]
                for r in self.records
            ],
        }
        try:
            with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
                Path(folder, "model").write_text(json.dumps(data))
                Path(folder, "model").replace(path)
        except OSError as error:
            raise InputError(f"cannot save the cost model to {path}: {error.strerror}") from None

    @staticmethod
    def load(path: str | os.PathLike[str]) -> CostModel:
        try:
            data = json.loads(Path(path).expanduser().read_bytes())
            if not isinstance(data, dict) or data.get("kind") != KIND:
                raise ValueError("it is a file of another kind")
            if data["format"] > FORMAT:
                raise ValueError(f"its format, {data['format']}, is from a newer release")
            targets = [target_from_json(each) for each in data["targets"]]
            workloads = [Workload.from_json(text, name) for name, text in data["workloads"]]
            if not all(0 < seconds < math.inf for *_, seconds in data["records"]):
                raise ValueError("a time is not a positive number")
            model = CostModel(targets[0])
            model.update(
                Record(workloads[w], targets[t], trace, OK, seconds)
                for w, t, trace, seconds in data["records"]
            )
        except (OSError, ValueError, LookupError, TypeError, RecursionError, Error) as error:
            raise InputError(f"cannot load the cost model {path}: {error}") from None
        if model._fitted < model._seen:
            model.refit()
        return model


ModelSource: TypeAlias = CostModel | str | os.PathLike[str]


def as_cost_model(given: ModelSource, target: Target) -> CostModel:
    """From `"cold"`, a path, or any object with `predict`, which is used as it is."""
    word = given.strip().lower() if isinstance(given, str) else None
    if word == "cold":
        return CostModel(target)
    if word == "pretrained":
        raise InputError('this release ships no pretrained cost model; use "cold" or a saved one')
    if isinstance(given, str | os.PathLike):
        return CostModel.load(given)
    if not callable(getattr(given, "predict", None)):
        raise InputError(f'cost_model must be "cold", a path or a model, got {given!r}')
    return given


def teach(model: CostModel, records: Sequence[Record]) -> None:
    """A user's model need not learn."""
    if hasattr(model, "update"):
        model.update(records)
