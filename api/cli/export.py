"""`metaschedule export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from metaschedule.cli.options import ReadDatabase
from metaschedule.common.errors import InputError
from metaschedule.common.formatting import counted, duration, visible
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.history import surest_seconds
from metaschedule.deploying.best import kernel_of
from metaschedule.deploying.export import c_name, histories_to_export


def export(
    database: ReadDatabase,
    output: Annotated[Path, typer.Option(help="The folder for the files.")] = Path("kernels"),
    workload: Annotated[
        str | None, typer.Option(help="Export one workload: its string, name or C name.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The C name, for a single workload.")] = None,
    target: Annotated[
        str, typer.Option(help="cpu, a frozen target, or a part of a stored target's key.")
    ] = "cpu",
) -> None:
    """Write the best kernel of each workload as an object file, NAME.o, and a header, NAME.h."""
    histories = histories_to_export(Database(database, create=False), target, workload)
    if name is not None and len(histories) > 1:
        raise InputError(f"--name needs --workload, since there are {len(histories)} workloads")
    missing = []
    for history in histories:
        title = visible(history.workload, 200)
        try:
            kernel = kernel_of(history)
        except InputError as error:
            missing.append(f"\n  {title} {error}")
            continue
        assert history.best
        function = c_name(history.workload) if name is None else name
        kernel.export(output, name=function)
        time = duration(surest_seconds(history.best)) + " (disturbed)" * history.best.disturbed
        print(f"{output / function}.{{o,h}}  {time}  {title}")
    if missing:
        share = f"{len(missing):,} of {counted(len(histories), 'workload')}"
        raise InputError(f"{share} could not be exported:{''.join(missing)}")
