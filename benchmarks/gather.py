"""Measures the schedules that a cost model most needs to see, for as long as it is told to.

    python benchmarks/gather.py records.db --rules legacy --seconds 300 --model model.json

Half of the workloads come from the training split, and half are new, as in a policy's training.
Each gets one batch: some random schedules, and the favourites of a hard search on the model alone.
A search finds the model's errors, so each round of fitting and gathering removes more of them.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import typer

import metaschedule as ms
from metaschedule.agents import PPO, Evolution, GraphPolicy, Guidance, Search
from metaschedule.agents.curriculum import new_workload
from metaschedule.agents.rounds import Round
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.cost_model.model import as_cost_model
from metaschedule.tuning.collect import random_batch

RANDOM, FAVOURITES = 12, 12
QUERIES = {"default": 2000, "relaxed": 120, "legacy": 600, "open": 200}  # about half a second each
MOST_FLOPS = {"default": 1e9, "relaxed": 1e9, "legacy": 3e8, "open": 1e8}
MOST_SECONDS = 0.03  # predicted; a slower random schedule is not worth the wait


def workloads(rules: str, rng: np.random.Generator) -> Iterator[ms.Workload]:
    known = [each for each in ms.dataset("train") if each.flops <= MOST_FLOPS[rules]]
    for n in itertools.cycle(rng.permutation(len(known))):
        for each in known[n], new_workload(known, rng, MOST_FLOPS[rules]):
            yield each.with_constants(*each.inputs[1:]) if rules == "relaxed" else each


def batch_of(search: Search, queries: int) -> list[ms.Candidate]:
    batch, round_ = random_batch(search, RANDOM), Round(search, FAVOURITES, queries, final=False)
    batch = list(itertools.compress(batch, search.predict(batch) < MOST_SECONDS))
    agent = Evolution()
    if search.space.rules.is_open and search.rng.random() < 0.5:  # which no short search reaches
        agent, batch = PPO(sampled_share=0.05), batch[: RANDOM // 3]
        played = GraphPolicy.pretrained().play_many(search.space, [Guidance(1.5)] * 4, search.rng)
        played += [search.space.mutate(each, search.rng) for each in played]
        batch += itertools.compress(played, search.predict(played) < MOST_SECONDS)
    agent.explore(search, round_)
    return list({each.key: each for each in batch + round_.diverse_best(FAVOURITES)}.values())


def gather(
    database: Path,
    rules: str = "default",
    seconds: float = 300,
    model: str = "pretrained",
    target: str = "cpu",
    effort: float = typer.Option(1, help="Multiplies the queries of each search."),
) -> None:
    store, end = ms.Database(database), time.monotonic() + seconds
    rng, judge = np.random.default_rng(), as_cost_model(model, ms.target(target))
    with closing(BatchMeasurer()) as measurer:
        for workload in workloads(rules, rng):
            if time.monotonic() > end:
                break
            space = ms.Space(workload, target, rules)
            if rules == "relaxed" and space.compiled:  # no other algorithm applies to it
                continue
            search = Search(space, judge, RANDOM + FAVOURITES, None, rng.integers(2**31))
            batch = batch_of(search, int(effort * QUERIES[rules]))
            results = zip(batch, measurer.measure(batch), strict=True)
            store.add(*(ms.Record.of(*each, rules) for each in results))


if __name__ == "__main__":
    typer.run(gather)
