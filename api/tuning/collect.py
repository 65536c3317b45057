"""`collect`: measures random and searched schedules of many workloads, to train a cost model on."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from metaschedule.agents import Evolution, Search
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, whole_number
from metaschedule.common.files import PathLike
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.cost_model.measuring.retakes import retake
from metaschedule.cost_model.model import ModelSource
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.tuning.run import TuningRun, open_run
from metaschedule.workloads.names import Workloads, dataset

BATCH = 32
SEARCH = Evolution(BATCH, random_share=0, final_share=0, queries_per_trial=5, least_queries=0)


def random_batch(search: Search, count: int) -> list[Candidate]:
    """Untried candidates, of which a third are sampled uniformly."""
    batch = list(search.fresh_samples(weighted=False, count=count // 3))
    return batch + list(search.fresh_samples(besides=batch, count=count - len(batch)))


def stored_batch(run: TuningRun, measurer: BatchMeasurer, batch: list[Candidate]) -> list[Record]:
    """Measures a batch, and adds its records to the run's history and database."""
    results = zip(batch, measurer.measure(batch), strict=True)
    records = [Record.of(*each, run.rules.name) for each in results]
    kept = [replace(each) for each in records]  # without their large schedules
    run.history.extend(kept)
    if run.database:
        run.database.add(*kept)
    return records


def _batches(search: Search) -> Iterator[list[Candidate]]:
    """Yields random batches, and then searched ones."""
    while (count := min(BATCH, search.trials_left - search.trials // 2)) > 0:
        if not (batch := random_batch(search, count)):
            return
        search.planned = batch
        yield batch
    yield from SEARCH.batches(search)


def collect(
    workloads: Workloads,
    database: PathLike,
    trials: int = 128,
    target: Target | str = "cpu",
    rules: Rules = "default",
    cost_model: ModelSource = "cold",
    seed: int = 0,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
    workers: int | None = None,
) -> int:
    """Measures schedules of many workloads, as training data for a cost model.

    Half of each workload's trials are random, and an evolutionary search proposes the rest. Each
    batch is stored as it ends, so a later run resumes. At the end, the disturbed times of this and
    earlier runs are measured again if the machine is calm.

    Args:
        workloads: A dataset's name, a workload, or a list of workloads.
        database: The SQLite file that receives the records.
        trials: How many records each workload should have, those already stored included.
        target: As for `tune`.
        rules: As for `tune`.
        cost_model: The model that guides the search. Each workload starts from its own copy.
        seed: Seeds the sampling and the search.
        on_progress: Is called with the number of finished trials and the total.
        workers: How many processes compile and check. By default, one for each core, up to four.

    Returns:
        The number of new records.

    Raises:
        InputError: An argument is invalid, or the database cannot be used.
        MeasurementError: Nothing can be measured.
    """
    members = dataset(workloads)
    trials, seed = whole_number("trials", trials), whole_number("seed", seed, least=0)
    workers = None if workers is None else whole_number("workers", workers)
    with open_run(members, target, rules, cost_model, database) as run:
        if not (store := run.database):
            raise InputError("database must be a path, got None")
        on_progress(0, total := trials * len(members))
        with closing(BatchMeasurer(workers=workers)) as measurer, run.keeping_trials():
            for n, workload in enumerate(members):
                space = Space(workload, run.target, run.rules)
                earlier = store.records(workload, run.target)
                model, seeds = copy.deepcopy(run.model), [seed, n, len(earlier)]
                search = Search(space, model, trials, None, seeds, earlier)
                for batch in _batches(search):
                    for record in stored_batch(run, measurer, batch):
                        search.add(record)
                    on_progress(n * trials + len(search.history), total)
                on_progress((n + 1) * trials, total)
            for workload in dict.fromkeys(each.workload for each in run.history if each.disturbed):
                marked = [each for each in store.records(workload, run.target) if each.disturbed]
                if not retake(marked, measurer.measure, store, BATCH):
                    break
    return len(run.history) - len(run.earlier)
