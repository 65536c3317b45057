"""What the shipped policy for the open space is worth on workloads that it has never seen.

    python benchmarks/open_policy.py

Its first schedule, which takes no query and no trial, is timed beside the winner of a search under
the default rules. `metaschedule compare --rules open` gives its searches against the other agents'.
"""

from __future__ import annotations

import statistics
from pathlib import Path

import typer
from open_space import side_by_side

import metaschedule as ms
from metaschedule.agents import GraphPolicy


def main(
    dataset: str = "test",
    policy: Path | None = None,
    trials: int = 64,
    database: Path = Path("winners.db"),
) -> None:
    player, speeds = GraphPolicy.load(policy) if policy else GraphPolicy.pretrained(), []
    print("| workload | winner, µs | steps | the first schedule's speed |")
    print("| --- | ---: | ---: | ---: |")
    for workload in ms.dataset(dataset):
        first = player.play(ms.Space(workload, rules="open"))
        winner = ms.tune(workload, trials, database=database).schedule
        own, best = side_by_side([first.schedule, winner])
        speeds.append(best / own)
        figures = f"{best * 1e6:,.1f} | {len(first.decisions)} | {speeds[-1]:.3f}"
        print(f"| {workload} | {figures} |", flush=True)
    mean, median = statistics.geometric_mean(speeds), statistics.median(speeds)
    print(f"geometric mean {mean:.3f}, median {median:.3f}, least {min(speeds):.3f}")


if __name__ == "__main__":
    typer.run(main)
