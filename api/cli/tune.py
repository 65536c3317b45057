"""`metaschedule tune`."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from metaschedule.agents import AGENTS
from metaschedule.agents.allocation import ALLOCATORS
from metaschedule.cli.options import (
    AsJson,
    Dims,
    Hints,
    Model,
    RuleSetName,
    TargetName,
    allow_local_modules,
    count_option,
    dimensions,
)
from metaschedule.cli.progress import progress
from metaschedule.cli.summaries import model_summary, summary
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import Error, InputError
from metaschedule.comparing.entrants import Entrant, imported
from metaschedule.cost_model.measuring.measure import NoKernelError
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.search.budget import task_table, total_seconds
from metaschedule.tuning import tune as tuning
from metaschedule.workloads.onnx import tasks_from_onnx
from metaschedule.workloads.onnx.model_tasks import ModelTasks


def is_file(text: str) -> bool:
    """Returns whether the argument is meant as a path, even a missing one, and not a workload."""
    if re.search(r"\.[^\W\d]\w*$", text.strip()) or "/" in text.partition("(")[0]:
        return True
    return os.path.exists(text) and not re.search("[(:]", text)


def default_database(model: ModelTasks) -> Path:
    return Path(f"{model.name}.tuning.db")


def tune(
    workload: Annotated[
        str, typer.Argument(help='As in "matmul(m=512, n=512, k=512)", C2D:0 or model.onnx.')
    ],
    trials: Annotated[
        int | None,
        count_option("How many to measure, with the database's: 256, or 2000 for a model."),
    ] = None,
    agent: Annotated[
        str,
        typer.Option(help=f"{', '.join(AGENTS)}, a policy's path, module:name or file.py:name."),
    ] = "evolution",
    target: TargetName = "cpu",
    rules: RuleSetName = "default",
    hints: Hints = True,
    cost_model: Model = "pretrained",
    queries: Annotated[int | None, count_option("The most candidates to predict.")] = None,
    seed: int = 0,
    database: Annotated[
        Path | None,
        typer.Option(help="Stores the trials, to resume from. NAME.onnx uses ./NAME.tuning.db."),
    ] = None,
    dim: Dims = None,
    allocator: Annotated[
        str, typer.Option(help=f"Shares out a model's trials: {' or '.join(ALLOCATORS)}.")
    ] = "gain",
    ray: Annotated[
        str | None, typer.Option(help="Measure on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Search for a fast schedule of a workload, or of each of an ONNX model's tasks."""
    allow_local_modules(agent)
    options = {
        "agent": Entrant(imported(agent)).maker()(), "target": target, "seed": seed, "rules": rules,
        "cost_model": cost_model, "queries": queries, "database": database, "ray": ray,
        "hints": hints,
    }  # fmt: skip
    if is_file(workload):
        options["allocator"] = allocator
        _tune_model(workload, dim, 2000 if trials is None else trials, options, as_json)
    elif dim:
        raise InputError(f"--dim is for a model's file, and there is no file {workload}")
    else:
        _tune_workload(workload, 256 if trials is None else trials, options, as_json)


class _Bests:
    """Follows a search's history, and keeps the fastest trial of each workload."""

    def __init__(self) -> None:
        self.history: Sequence[Record] | None = None
        self.records: dict[Workload, Record] = {}
        self._seen = 0

    def update(self, history: Sequence[Record]) -> None:
        for record in history[self._seen :]:
            if record.seconds < self.seconds(record.workload):
                self.records[record.workload] = record
        self.history, self._seen = history, len(history)

    def seconds(self, workload: Workload) -> float:
        return self.records[workload].seconds if workload in self.records else math.inf


def _tune_workload(workload: str, trials: int, options: dict[str, Any], as_json: bool) -> None:
    bests = _Bests()

    def report(history: Sequence[Record]) -> None:
        bests.update(history)
        notes = (f"best {best.seconds * 1e6:,.1f} µs" for best in bests.records.values())
        show(len(history), max(trials, len(history)), next(notes, ""))

    try:
        with progress("trial") as show:
            result = tuning.tune(workload, trials, on_trial=report, **options)
    except (KeyboardInterrupt, Error) as stop:
        if bests.history and bests.records and not as_json and not isinstance(stop, NoKernelError):
            bests.update(bests.history)
            (best,) = bests.records.values()
            speed = f"{best.seconds * 1e6:,.2f} µs, {best.workload.flops / best.seconds / 1e9:,.1f}"
            print(f"{best.schedule}\n\nbest of {len(bests.history)} trials so far: {speed} GFLOP/s")
        raise
    print(json.dumps(summary(result)) if as_json else result)


def _tune_model(
    path: str, dim: list[str] | None, trials: int, options: dict[str, Any], as_json: bool
) -> None:
    model, bests = tasks_from_onnx(path, dims=dimensions(dim)), _Bests()
    if not len(model):
        raise InputError(f"{path} has nothing that can be tuned\n{model}")
    database = options["database"] = options["database"] or default_database(model)

    def times(history: Sequence[Record]) -> list[float]:
        bests.update(history)
        return [bests.seconds(task.workload) for task in model]

    def report(history: Sequence[Record]) -> None:
        if bests.history is None:
            print(f"{model}\n\nThe trials go to {database}.", file=sys.stderr)
        total = total_seconds(model, seconds := times(history))
        note = f"{total * 1e6:,.1f} µs in all" if math.inf not in seconds else ""
        show(len(history), max(trials, len(history)), note)

    try:
        with progress("trial") as show:
            result = tuning.tune_tasks(model, trials, on_trial=report, **options)
    except (KeyboardInterrupt, Error):
        if bests.history and not as_json:
            print(task_table(model, times(bests.history), bests.history))
        raise
    as_object = model_summary(model, result) | {"database": str(database)}
    covered = f"left out  {len(model.uncovered)} of the model's nodes"
    print(json.dumps(as_object) if as_json else f"{result}\n{covered}\ndatabase  {database}")
    if result.failed:
        raise NoKernelError(f"{len(result.failed)} of the {len(model)} tasks have no kernel")
