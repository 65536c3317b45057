"""Chooses among each task's finalists by timing them inside the running model.

A trial has cold weights, but it reads and writes the same arrays in every call. In the model, its
input lies in whichever core's cache the step before left it, and its output may lie in no cache.
So the model is built several times, each time with other finalists, and the passes take turns.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.cost_model.measuring import disturbance
from metaschedule.cost_model.measuring.measure import machine_lock
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.history import surest_seconds
from metaschedule.cost_model.records.record import Record
from metaschedule.deploying.network import Network
from metaschedule.tuning.results import TuneResult
from metaschedule.workloads.compiling import build
from metaschedule.workloads.onnx.model_tasks import ModelTasks

CONTENDERS = 5  # of each task
MARGIN = 0.99  # of the winner's time, which another finalist must beat
SECONDS, FEWEST_ROUNDS, PASSES = 2.0, 3, 3  # a round has that many timed passes of each model


def _contenders(result: TuneResult, finalists: Container[Record]) -> list[Record]:
    """The winner, and then the next fastest, as far as they are relaxed or not as it is."""
    others = [each for each in result.history if each in finalists and each is not result.best]
    alike = itertools.takewhile(
        lambda each: each.is_relaxed == result.best.is_relaxed, sorted(others, key=surest_seconds)
    )
    return [result.best, *alike][:CONTENDERS]


def _inputs(model: ModelTasks) -> dict[str, Array]:
    """Floats are random. Integers are 1, which suits a mask and most tables."""
    rng = np.random.default_rng(0)
    return {
        port.name: np.asarray(
            rng.standard_normal(port.shape) if "float" in port.dtype else np.ones(port.shape),
            port.dtype,
        )
        for port in model.inputs
    }


def _step_seconds(networks: Sequence[Network], inputs: Mapping[str, Array]) -> Array | None:
    """The time of each step of each network, or None if other work disturbed the timing."""
    rounds: list[list[list[list[float]]]] = []
    watch, end = disturbance.ThreadWatch(), time.perf_counter() + SECONDS
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < end:
        # The first pass finds another network's data in the caches.
        rounds.append([[each.profile(inputs) for _ in range(1 + PASSES)][1:] for each in networks])
    return np.median(rounds, (0, 2)) if watch.lost_share() <= disturbance.tolerance() else None


def _winners(model: ModelTasks, contenders: Mapping[Workload, list[Record]]) -> list[Record] | None:
    @cache
    def kernel(record: Record) -> Kernel:
        return build(record.schedule, record.target)

    lineups = [
        {workload: records[n % len(records)] for workload, records in contenders.items()}
        for n in range(max(map(len, contenders.values())))
    ]
    with machine_lock():
        try:
            networks = [
                Network(model, {w: kernel(record) for w, record in each.items()}.__getitem__)
                for each in lineups
            ]
            seconds = _step_seconds(networks, _inputs(model))
        except InputError:  # memory is short, or the made-up inputs put an index out of range
            return None
    if seconds is None:
        return None
    winners = []
    for workload, records in contenders.items():
        own = seconds[:, [step.task.workload == workload for step in model.steps]].sum(axis=1)
        times = [own[n :: len(records)].mean() for n in range(len(records))]
        winners.append(records[np.argmin([MARGIN * times[0], *times[1:]])])
    return winners


def chosen_in_model(
    model: ModelTasks, results: Sequence[TuneResult], finalists: Container[Record],
    database: Database | None,
) -> list[TuneResult]:  # fmt: skip
    """Returns each task's result with the finalist that is fastest in the model, and stores that.

    Only `finalists` run here, outside the worker, so they must have just passed its check. Where
    the model cannot be timed, the results stay as they are.
    """
    contenders = {each.workload: _contenders(each, finalists) for each in results}
    has_choice = any(len(records) > 1 for records in contenders.values())
    if not (has_choice and (winners := _winners(model, contenders))):
        return list(results)
    chosen = []
    for result, winner in zip(results, winners, strict=True):
        if winner is not result.best:
            if database:
                database.save_winner(winner, [result.best])
            result = replace(result, best=winner, seconds=surest_seconds(winner))
        chosen.append(result)
    return chosen


def suits(model: ModelTasks) -> bool:
    """Whether a model runs whole, and is so large that its steps find the caches cold."""
    return not model.uncovered and any(task.workload.working_set for task in model)
