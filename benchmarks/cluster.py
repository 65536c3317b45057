"""How many nodes one search can keep busy: a node's milliseconds a trial, over the search's own.

    python benchmarks/cluster.py GMM:0 C2D:2 GMM:3
    python benchmarks/cluster.py C2D:2 --ray auto      also the rate that a cluster really reaches

This machine stands for a node. Start-up and the finalists are left out.
"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Any

import typer

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import measurer

WARM_UP = 16  # trials


def per_trial(case: str, trials: int, **options: Any) -> tuple[float, float]:
    """Milliseconds in all, and in this machine's worker."""
    marks = []

    def mark(_: object) -> None:
        marks.append((time.perf_counter(), measurer().phases.total()))

    with tempfile.TemporaryDirectory() as folder:
        ms.tune(case, WARM_UP + trials, database=Path(folder, "a.db"), on_trial=mark, **options)
    wall, worker = (b - a for a, b in zip(marks[WARM_UP], marks[-1], strict=True))
    count = len(marks) - 1 - WARM_UP
    return 1e3 * wall / count, 1e3 * worker / count


def main(cases: list[str], trials: int = 160, ray: str | None = None) -> None:
    searches = {
        "evolution": {},
        "evolution, 2 queries a trial": {"queries": 2 * (WARM_UP + trials)},
        "random": {"agent": "random"},
    }
    heads = ["the search, ms", "a node, ms", "nodes kept busy", *["the cluster, ms"] * bool(ray)]
    print(f"| case | agent | {' | '.join(heads)} |\n| --- | --- |{' ---: |' * len(heads)}")
    for case in cases:
        for label, options in searches.items():
            wall, node = per_trial(case, trials, **options)
            cells = [wall - node, node, node / (wall - node)]
            cells += per_trial(case, trials, ray=ray, **options)[:1] if ray else []
            print(f"| {case} | {label} | {' | '.join(f'{e:.1f}' for e in cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
