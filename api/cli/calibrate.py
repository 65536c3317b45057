"""`metaschedule calibrate`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from metaschedule.cli.options import Model, RuleSetName, TargetName
from metaschedule.cli.progress import progress
from metaschedule.common.errors import InputError
from metaschedule.cost_model.model import MODEL
from metaschedule.tuning import calibrate as calibration


def calibrate(
    seconds: Annotated[float, typer.Option(help="About how long it takes.")] = 120,
    output: Annotated[Path, typer.Option(help="The model file to write.")] = Path("here.json"),
    target: TargetName = "cpu",
    rules: RuleSetName = "default",
    cost_model: Model = "pretrained",
    database: Annotated[
        Path | None, typer.Option(help="Keeps the records, and adds its own.")
    ] = None,
    seed: int = 0,
) -> None:
    """Adapt a cost model to this machine."""
    MODEL.require_writable(output)
    if database and database.expanduser().resolve() == output.expanduser().resolve():
        raise InputError("the output and the database must be different files")
    with progress("s") as show:
        model = calibration.calibrate(seconds, target, rules, cost_model, database, seed, show)
    model.save(output)
    print(f"{output} is calibrated for {model.target.key}; give it as --cost-model")
