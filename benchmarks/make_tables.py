"""Makes the tasks of the shipped tables anew, on this machine's processor.

python benchmarks/make_tables.py FOLDER [TASK...]

It resumes after an interruption. The result is another benchmark than the shipped one, since the
searches and the times are this machine's. Compare agents on it with `metaschedule compare
table:FOLDER/NAME.json.xz`.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import metaschedule as ms
from metaschedule.cli.progress import progress
from metaschedule.common.errors import one_of

# Each task's workload, its rules, the size that is asked for, and whether it is to be hard.
TASKS = {
    "batch-matmul-legacy": ("batch_matmul(b=6, m=36, n=48, k=40)", "legacy", 11000, True),
    "conv1d-legacy": (
        "conv1d(w=96, ci=24, co=36, padding=1, channels_first=True)",
        "legacy",
        10000,
        True,
    ),
    "conv2d-legacy": (
        "conv2d(h=12, w=12, ci=24, co=48, kernel=3, padding=1)",
        "legacy",
        4000,
        True,
    ),
    "dense": ("dense(m=40, n=112, k=176, activation=relu)", "default", 7000, False),
    "depthwise": (
        "depthwise_conv2d(h=30, w=30, c=48, kernel=3, padding=1)",
        "default",
        5000,
        False,
    ),
    "depthwise-legacy": (
        "depthwise_conv2d(h=24, w=24, c=48, kernel=3, padding=1)",
        "legacy",
        4000,
        True,
    ),
    "feed-forward-legacy": (
        "feed_forward(m=24, d=48, hidden=144, activation=relu)",
        "legacy",
        4000,
        True,
    ),
    "layer-norm": ("layer_norm(m=120, n=448)", "default", 6000, False),
    "matmul": ("matmul(m=100, n=136, k=120)", "default", 4000, False),
    "matmul-legacy": ("matmul(m=60, n=240, k=72)", "legacy", 6000, True),
    "matvec": ("matmul(m=1, n=448, k=320, transpose_b=True)", "default", 6000, False),
    "softmax": ("softmax(m=112, n=360)", "default", 8000, False),
    "unpadded-conv1d-legacy": ("conv1d(w=64, ci=48, co=48)", "legacy", 12000, False),
    "vecmat-legacy": ("einsum('bk,bkn->bn', (12, 60), (12, 60, 144))", "legacy", 8000, True),
}


def main(folder: Path, tasks: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    names = [one_of("task", each, TASKS) for each in tasks or TASKS]
    one_core = replace(ms.target("cpu"), cores=1)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        workload, rules, size, hard = TASKS[name]
        if not (path := folder / f"{name}.json.xz").exists():
            with progress("schedule") as show:
                ms.make_table(workload, path, size, rules, one_core, hard, on_progress=show)
        print(ms.Table.load(path))


if __name__ == "__main__":
    typer.run(main)
