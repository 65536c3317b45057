"""Compares the allocators of `tune_tasks` at equal budgets. Each task's winners are timed in turns.

python benchmarks/tasks.py
python benchmarks/tasks.py --model resnet18.onnx --trials 1000 --seeds 1
"""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from pathlib import Path

import typer

import metaschedule as ms
from metaschedule.agents.allocation import ALLOCATORS
from metaschedule.cli.options import dimensions
from metaschedule.cost_model.measuring.measure import measurer

SECONDS_EACH = 0.3
NETWORK = [  # a small convolutional stem, and two transformer blocks
    ("conv_bn_relu(h=112, w=112, ci=3, co=32, kernel=3, stride=2, padding=1)", 1),
    ("conv_bn_relu(h=28, w=28, ci=96, co=96, kernel=3, padding=1)", 4),
    ("conv_bn_relu(h=14, w=14, ci=192, co=192, kernel=3, padding=1)", 3),
    ("conv2d(h=28, w=28, ci=96, co=192, kernel=1, stride=2)", 1),
    ("depthwise_conv2d(h=56, w=56, c=32, kernel=3, padding=1)", 1),
    ("dense(m=196, n=192, k=192)", 8),
    ("dense(m=196, n=768, k=192)", 2),
    ("dense(m=196, n=192, k=768)", 2),
    ("attention_scores(b=1, length=196, heads=3, d=64)", 2),
    ("softmax(m=588, n=196)", 2),
    ("dense(m=1, n=1000, k=192)", 1),
    ("softmax(m=1, n=1000)", 1),
]


def main(model: Path | None = None, dim: str = "", trials: int = 360, seeds: int = 2) -> None:
    tasks = ms.tasks_from_onnx(model, dims=dimensions([dim] if dim else [])) if model else NETWORK
    runs = {}
    for seed, name in itertools.product(range(seeds), ALLOCATORS):
        runs[name, seed] = ms.tune_tasks(tasks, trials, seed=seed, allocator=name)
    totals: Counter[tuple[str, int]] = Counter()
    heads = [f"{name}, {what}" for name in ALLOCATORS for what in ("trials", "µs")]
    print(f"| task | count | {' | '.join(heads)} |\n| --- |{' ---: |' * (len(heads) + 1)}")
    for n, task in enumerate(next(iter(runs.values())).tasks):
        winners = [run.results[n].schedule for run in runs.values()]
        timed = measurer().compare(winners, ms.target("cpu"), SECONDS_EACH)
        seconds = {key: each.seconds for key, each in zip(runs, timed, strict=True)}
        totals.update({key: task.count * each for key, each in seconds.items()})
        cells = []
        for name in ALLOCATORS:
            spent = statistics.mean(len(runs[name, s].results[n].history) for s in range(seeds))
            mean = statistics.mean(seconds[name, s] for s in range(seeds))
            cells += [f"{spent:.0f}", f"{mean * 1e6:,.1f}"]
        print(f"| {task.workload} | {task.count} | {' | '.join(cells)} |", flush=True)
    print()
    for name in ALLOCATORS:
        times = ", ".join(f"{totals[name, seed] * 1e6:,.0f}" for seed in range(seeds))
        print(f"{name}: {times} µs in all, by seed, after {trials} trials")


if __name__ == "__main__":
    typer.run(main)
