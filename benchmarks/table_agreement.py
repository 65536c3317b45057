"""How well the tables rank the built-in agents as live runs on the full spaces do.

python benchmarks/table_agreement.py FOLDER --seeds 1

Each table's workload is searched under its unreduced rules, on one core of this machine, with the
real cost model and the budgets of `compare`. At the end the table's optimum is timed beside the
best kernel of any live run. A later run resumes from the folder.
"""

from __future__ import annotations

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy.stats import kendalltau, spearmanr

import metaschedule as ms
from metaschedule.agents import AGENTS
from metaschedule.cost_model.measuring.machines import Local
from metaschedule.envs.tables.space import candidate_at


def log_speeds(runs: list[Any]) -> list[float]:
    """Each agent's mean logarithm of the speed of its winners."""
    return [
        -statistics.fmean(
            np.log([run.seconds for run in runs if run.agent == each and run.seconds])
        )
        for each in AGENTS
    ]


def optimum_against(table: ms.Table, runs: list[Any], target: ms.Target) -> float:
    """The speed of the table's optimum, over that of the fastest live winner."""
    optimum = candidate_at(table, int(table.leaf_nodes[table.seconds.argmin()]), True).schedule
    best = min((run for run in runs if run.seconds), key=lambda run: run.seconds)
    rival = ms.Schedule.from_json(table.workload, best.trace)
    ours, theirs = Local(target).compare([optimum, rival], 0.1)
    return theirs.seconds / ours.seconds


def main(folder: Path, seeds: int = 1, table_seeds: int = 100) -> None:
    target, tables = replace(ms.target("cpu"), cores=1), ms.table_tasks()
    looked_up = ms.compare(list(AGENTS), "table", seeds=table_seeds, folder=folder / "table")
    live, disturbed = {}, 0
    for rules in sorted({table.rules for table in tables}):
        own = [table for table in tables if table.rules == rules]
        board = ms.compare(
            list(AGENTS), [table.workload for table in own], seeds=seeds, folder=folder / rules,
            target=target, rules=rules,
        )  # fmt: skip
        live |= {table: board.runs[table.workload] for table in own}
        disturbed += board.disturbed
    ours = np.array([log_speeds(looked_up.runs[table]) for table in tables])
    theirs = np.array([log_speeds(live[table]) for table in tables])

    print("| agent | speed on the tables | live |\n| --- | ---: | ---: |")
    speeds = [np.exp(each.mean(0) - each.mean(0).max()) for each in (ours, theirs)]
    for n in np.argsort(-speeds[0]):
        print(f"| {list(AGENTS)[n]} | {speeds[0][n]:.3f} | {speeds[1][n]:.3f} |")
    print("\n| tasks | Spearman | Kendall |\n| --- | ---: | ---: |")
    hard = np.array([table.hard for table in tables])
    for name, rows in {"all": hard | ~hard, "hard": hard, "easy": ~hard}.items():
        pair = ours[rows].mean(0), theirs[rows].mean(0)
        print(f"| {name} | {spearmanr(*pair)[0]:.2f} | {kendalltau(*pair)[0]:.2f} |")
    print("\n| task | Spearman | the optimum's speed / the best live |\n| --- | ---: | ---: |")
    for table, *pair in zip(tables, ours, theirs, strict=True):
        ratio = optimum_against(table, live[table], target)
        print(f"| {table.name} | {spearmanr(*pair)[0]:.2f} | {ratio:.2f} |")
    print(f"\nOther work on the machine disturbed {disturbed} of the live runs.")


if __name__ == "__main__":
    typer.run(main)
