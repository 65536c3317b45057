"""How long a report of a large database takes, and how large it is.

python benchmarks/report_time.py [--records 100000] [--tasks 100]

The schedules are real samples. Their times are made up, which makes no difference to the cost.
"""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

import metaschedule as ms

DISTINCT = 16  # schedules of each task


def fill(path: Path, records: int, tasks: int) -> None:
    store, rng = ms.Database(path), np.random.default_rng(0)
    workloads = ms.dataset("train")[:tasks]
    store.save_tasks("model", [(each, 1 + n % 4) for n, each in enumerate(workloads)])
    samples = []
    for space in map(ms.Space, workloads):
        limit = ms.Measurement("ok", space.target.roofline_seconds(space.workload))
        samples.append([ms.Record.of(space.sample(rng), limit) for _ in range(DISTINCT)])
    turns = [samples[n % len(samples)][rng.integers(DISTINCT)] for n in range(records)]
    store.add(*(replace(each, seconds=each.seconds * (1 + rng.lognormal())) for each in turns))


def main(records: int = 100_000, tasks: int = 100) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder, "tuning.db"), records, tasks)
        start = time.perf_counter()
        command = [sys.executable, "-m", "metaschedule", "report", "tuning.db"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        seconds, size = time.perf_counter() - start, Path(folder, "report.html").stat().st_size
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    print(f"{seconds:.1f} s, {peak / 1e6:.0f} MB of memory, and a page of {size / 1e6:.1f} MB")


if __name__ == "__main__":
    typer.run(main)
