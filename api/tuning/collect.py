"""`collect`: measures random and searched schedules of many workloads, to train a cost model on."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from metaschedule.agents import Evolution, Search
from metaschedule.codegen.backends import as_target
from metaschedule.codegen.target import Target
from metaschedule.common.errors import whole_number
from metaschedule.common.files import PathLike
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.cost_model.measuring.measure import require_measurable
from metaschedule.cost_model.measuring.retakes import retake
from metaschedule.cost_model.model import ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.tuning.tune import handing_over
from metaschedule.workloads.names import Workloads, dataset

BATCH = 32
SEARCH = Evolution(BATCH, random_share=0, final_share=0, queries_per_trial=5, least_queries=0)


def _batches(search: Search) -> Iterator[list[Candidate]]:
    """The first half of the trials is random: by the rules' weights, and with all choices equal."""
    while (count := min(BATCH, search.trials_left - search.trials // 2)) > 0:
        batch = list(itertools.islice(search.fresh_samples(weighted=False), count // 3))
        batch += itertools.islice(search.fresh_samples(besides=batch), count - len(batch))
        if not batch:
            return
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
    """Brings each workload's records in `database` up to `trials`, or to as many as its space has.

    Returns how many are new. Each batch is committed as it ends, so a run resumes. `workers`
    processes compile and check; by default one for each core, up to four. Disturbed times, of
    this run or an earlier one, are taken again if the machine is calm.
    """
    target, members = as_target(target), dataset(workloads)
    trials, seed = whole_number("trials", trials), whole_number("seed", seed, least=0)
    workers = None if workers is None else whole_number("workers", workers)
    spaces = [Space(each, target, rules) for each in members]
    for each in members:
        require_measurable(each, target)
    model, store, new = as_cost_model(cost_model, target), Database(database), 0
    history = store.resume(dict.fromkeys(members), target)
    on_progress(0, trials * len(spaces))
    with closing(BatchMeasurer(workers=workers)) as measurer, handing_over(history, store):
        for n, space in enumerate(spaces):
            earlier = store.records(space.workload, target)
            search = Search(space, copy.deepcopy(model), trials, None, [seed, n, len(earlier)])
            for record in earlier:
                search.add(record)
            for batch in _batches(search):
                results = zip(batch, measurer.measure(batch), strict=True)
                records = [Record.of(*each, space.rules.name) for each in results]
                kept = [replace(each) for each in records]  # without their large schedules
                history += kept
                store.add(*kept)
                for record in records:
                    search.add(record)
                new += len(records)
                on_progress(n * trials + len(search.history), trials * len(spaces))
            on_progress((n + 1) * trials, trials * len(spaces))
        for workload in dict.fromkeys(each.workload for each in history if each.disturbed):
            marked = [each for each in store.records(workload, target) if each.disturbed]
            if not retake(marked, measurer.measure, store, BATCH):
                break
    return new
