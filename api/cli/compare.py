"""`metaschedule compare`."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from metaschedule.agents import AGENTS
from metaschedule.cli.options import (
    Folder,
    Hints,
    Model,
    RuleSetName,
    TargetName,
    allow_local_modules,
    count_option,
)
from metaschedule.cli.progress import progress
from metaschedule.comparing import compare as comparison
from metaschedule.comparing.on_tables import names_tables

DEFAULT_AGENTS = [name for name in AGENTS if name != "optuna"]  # which is an extra


def compare(
    dataset: Annotated[
        str,
        typer.Argument(
            help="train, validation, test, suite, or one workload. Or table for the shipped "
            "tables, or table:NAME, table:hard or table:PATH."
        ),
    ] = "test",
    agent: Annotated[
        list[str] | None,
        typer.Option(
            help="A name, a policy's path, module:name or file.py:name, with @MODEL for a cost "
            "model of its own. Repeat it. By default, the built-in agents; optuna only on tables."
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
    reward: Annotated[
        str, typer.Option(help="measure, or model to predict every time and compile nothing.")
    ] = "measure",
    noise: Annotated[bool, typer.Option(help="On tables, show agents recorded timings.")] = False,
) -> None:
    """Compare agents at equal budgets, and print the leaderboard."""
    allow_local_modules(*agent or ())
    extras = ["optuna"] if names_tables(dataset) and find_spec("optuna") else []
    with progress("run") as show:
        board = comparison.compare(
            agent or DEFAULT_AGENTS + extras, dataset, trials, queries, seeds, output, target,
            rules, cost_model, show, hints, reward, noise,
        )  # fmt: skip
    print(board)
