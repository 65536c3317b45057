"""`metaschedule report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from metaschedule.cli.options import ReadDatabase
from metaschedule.common.formatting import visible
from metaschedule.report import write_report


def report(
    database: ReadDatabase,
    output: Annotated[Path, typer.Option(help="A new file or old report.")] = Path("report.html"),
    cost_model: Annotated[
        str, typer.Option(help="Whose predictions to show: pretrained, cold, or a model's path.")
    ] = "pretrained",
) -> None:
    """Write one HTML page: progress, the roofline, predictions, loop nests and failures."""
    print(f"The report is {visible(write_report(database, output, cost_model))}")
