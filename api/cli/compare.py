"""`metaschedule compare`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from metaschedule.agents import AGENTS
from metaschedule.cli.options import (
    Dataset,
    Folder,
    Hints,
    Model,
    RuleSetName,
    TargetName,
    count_option,
)
from metaschedule.cli.progress import progress
from metaschedule.comparing import compare as comparison


def compare(
    dataset: Dataset = "test",
    agent: Annotated[
        list[str] | None,
        typer.Option(
            help="A name, a policy's path, module:Class or file.py:Class, with @MODEL for a cost "
            "model of its own. Repeat it. By default, all the built-in agents."
        ),
    ] = None,
    trials: Annotated[int, count_option("Measurements in each run.")] = 16,
    queries: Annotated[int, count_option("Predictions in each run.")] = 256,
    seeds: Annotated[int, count_option("Runs of each agent on each workload.")] = 3,
    output: Folder = Path("comparison"),
    target: TargetName = "cpu",
    rules: RuleSetName = "default",
    hints: Hints = True,
    cost_model: Model = "pretrained",
) -> None:
    """Compare agents at equal budgets, and print the leaderboard."""
    sys.path.append(os.getcwd())  # for a user's module
    with progress("run") as show:
        board = comparison.compare(
            agent or list(AGENTS), dataset, trials, queries, seeds, output, target, rules,
            cost_model, show, hints,
        )  # fmt: skip
    print(board)
