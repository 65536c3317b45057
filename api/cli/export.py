"""`metaschedule export`."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer

from metaschedule.cli.options import Dims, Relaxed, dimensions
from metaschedule.cli.tune import default_database
from metaschedule.common.errors import InputError
from metaschedule.common.formatting import counted, duration, visible
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.history import surest_seconds
from metaschedule.deploying.best import best_kernel, kernel_of
from metaschedule.deploying.export import c_name, histories_to_export
from metaschedule.deploying.export_model import export_model
from metaschedule.deploying.network import kernels_of_steps
from metaschedule.workloads.onnx import tasks_from_onnx
from metaschedule.workloads.onnx.model_tasks import ModelTasks


def export(
    source: Annotated[
        Path, typer.Argument(help="A database of trials, which is only read; or a tuned NAME.onnx.")
    ],
    output: Annotated[Path, typer.Option(help="The folder for the files.")] = Path("kernels"),
    workload: Annotated[
        str | None, typer.Option(help="Export one workload: its string, name or C name.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The C name, for a model or a single workload.")
    ] = None,
    target: Annotated[
        str, typer.Option(help="cpu, a frozen target, or a part of a stored target's key.")
    ] = "cpu",
    database: Annotated[
        Path | None, typer.Option(help="A model's trials. NAME.onnx uses ./NAME.tuning.db.")
    ] = None,
    dim: Dims = None,
    relaxed: Relaxed = None,
) -> None:
    """Write a database's best kernels, or a whole model, for a C program.

    Each kernel becomes an object file, NAME.o, and a header, NAME.h. A model becomes one such pair,
    and NAME.weights.
    """
    if source.suffix.lower() == ".onnx" or (database and not Database.is_sqlite(source)):
        if workload is not None:
            raise InputError(
                "--workload picks one of a database's kernels; a model is exported whole"
            )
        model = tasks_from_onnx(source, dimensions(dim))
        _export_model(model, database, target, output, name, relaxed)
    elif database or dim:
        option = "--database" if database else "--dim"
        raise InputError(
            f"{option} is for a model; to export one, give its ONNX file, not {source}"
        )
    else:
        _export_kernels(source, target, workload, output, name, relaxed)


def _export_model(
    model: ModelTasks,
    database: Path | None,
    target: str,
    output: Path,
    name: str | None,
    relaxed: bool | None,
) -> None:
    database = database or default_database(model)
    best = cache(partial(best_kernel, database=database, target=target, relaxed=relaxed))
    model, kernels = kernels_of_steps(model, best)
    first, *_ = export_model(model, best, output, name)
    steps = counted(len(model.steps), "step")
    if count := sum(kernel.schedule.trace.is_relaxed for kernel in kernels):
        steps += f" ({count} relaxed)"
    print(f"{output / first.stem}.{{o,h,weights}}  {steps}  {visible(model.name, 200)}")


def _export_kernels(
    database: Path,
    target: str,
    workload: str | None,
    output: Path,
    name: str | None,
    relaxed: bool | None,
) -> None:
    histories = histories_to_export(Database(database, create=False), target, workload)
    if name is not None and len(histories) > 1:
        raise InputError(f"--name needs --workload, since there are {len(histories)} workloads")
    missing = []
    for history in (replace(each, relaxed=relaxed) for each in histories):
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
        time += " (relaxed)" * history.best.is_relaxed
        print(f"{output / function}.{{o,h}}  {time}  {title}")
    if missing:
        share = f"{len(missing):,} of {counted(len(histories), 'workload')}"
        raise InputError(f"{share} could not be exported:{''.join(missing)}")
