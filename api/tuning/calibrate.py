"""`calibrate`: adapts a cost model to this machine, from a few minutes of measurements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from numbers import Real
from time import perf_counter

import numpy as np

from metaschedule.agents import Search
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, whole_number
from metaschedule.common.files import PathLike
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.cost_model.measuring.measure import MeasurementError
from metaschedule.cost_model.model import CostModel, ModelSource
from metaschedule.cost_model.prior import FEWEST_RECORDS, Prior
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.tuning.collect import random_batch, stored_batch
from metaschedule.tuning.run import open_run
from metaschedule.workloads.names import dataset

RANDOM, FAVOURITES, RANKED = 16, 8, 128  # for each workload; the favourites are the best ranked
MOST_FLOPS = 3e8  # of a workload, so that compiling and not running sets the pace
MEASURING_SHARE = 0.93  # of the time; the rest is for the fit
MAX_SECONDS = 3600  # with more records than that gives, `collect` and `fit` do better


def _batch(search: Search) -> list[Candidate]:
    """Random schedules show how the machine differs, and the model's favourites where it errs."""
    batch = random_batch(search, RANDOM)
    others = list(search.fresh_samples(besides=batch, count=RANKED))
    return batch + [others[n] for n in np.argsort(search.predict(others))[:FAVOURITES]]


def calibrate(
    seconds: float = 120,
    target: Target | str = "cpu",
    rules: Rules = "default",
    cost_model: ModelSource = "pretrained",
    database: PathLike | None = None,
    seed: int = 0,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> CostModel:
    """Measures schedules of the training split on this machine, and adapts a cost model to them.

    If Ctrl-C or an `Error` ends it, the exception's `history` has the trials so far.

    Args:
        seconds: About how long it takes, up to an hour. One workload is measured in any case.
        target: As for `tune`.
        rules: The rules whose schedules are measured, and for which the model gains most.
        cost_model: `"pretrained"`, `"cold"`, a path or a `CostModel`, which is not changed.
        database: An SQLite file that receives the records. Those that it has are used too.
        seed: Seeds the choice of workloads and schedules.
        on_progress: Is called with the seconds so far and the total.

    Returns:
        A new model, whose prior has more trees.

    Raises:
        InputError: An argument is invalid, or the database cannot be used.
        MeasurementError: Nothing can be measured, or the machine was too busy throughout.
    """
    start, seed = perf_counter(), whole_number("seed", seed, least=0)
    if isinstance(seconds, bool) or not (isinstance(seconds, Real) and 0 < seconds <= MAX_SECONDS):
        raise InputError(f"seconds must be above 0 and at most {MAX_SECONDS:,}, got {seconds!r}")
    members = [each for each in dataset("train") if each.flops <= MOST_FLOPS]
    with open_run(members, target, rules, cost_model, database) as run:
        if not isinstance(run.model, CostModel):
            raise InputError(f"only a CostModel can be calibrated, got {run.model!r}")
        if run.database:
            run.database.require_writable()
        rng = np.random.default_rng([seed, len(run.earlier)])
        guide, total = CostModel(run.target, run.model.prior), math.ceil(seconds)
        with closing(BatchMeasurer()) as measurer, run.keeping_trials():
            for n in itertools.cycle(rng.permutation(len(members))):
                on_progress(int(perf_counter() - start), total)
                space = Space(members[n], run.target, run.rules)
                own = [replace(each) for each in run.history if each.workload == space.workload]
                trials, seeds = len(own) + RANDOM + FAVOURITES, rng.integers(2**31, size=2).tolist()
                stored_batch(run, measurer, _batch(Search(space, guide, trials, None, seeds, own)))
                if perf_counter() - start >= MEASURING_SHARE * seconds:
                    break
            records = [each for each in run.history if each.is_clean]
            if len(records) < FEWEST_RECORDS:
                raise MeasurementError(
                    f"only {len(records)} of {len(run.history)} trials have clean times; "
                    "calibrate when no other work is running"
                )
            prior = run.model.prior.calibrated(records) if run.model.prior else Prior.fit(records)
    model = CostModel(run.target, prior)
    model.update([each for each in run.model.records if each.target.key == run.target.key])
    on_progress(total, total)
    return model
