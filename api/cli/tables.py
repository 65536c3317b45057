"""`metaschedule tables` and `metaschedule tabulate`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from metaschedule.cli.options import count_option
from metaschedule.cli.progress import progress
from metaschedule.codegen.backends import as_target
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import InputError
from metaschedule.common.formatting import duration, visible
from metaschedule.envs.tables.names import as_tables
from metaschedule.envs.tables.table import HARD_TRIALS, Table
from metaschedule.tabulating.tabulate import make_table


def _print(found: Sequence[Table]) -> None:
    width = max(len("task"), *(len(each.name) for each in found))
    print(f"{'task':{width}}  schedules  kernels    optimum  uniform {HARD_TRIALS}  hard  workload")
    for each in found:
        print(visible(
            f"{each.name:{width}}  {each.size:9,}  {each.kernels:7,}  {duration(each.optimum):>9}  "
            f"{each.uniform_speed():10.2f}  {'yes' if each.hard else 'no':>4}  {each.workload}"
        ))  # fmt: skip


def tables(
    tasks: Annotated[
        list[str] | None, typer.Argument(help="Names or paths. By default, all the shipped tables.")
    ] = None,
) -> None:
    """List the tables of MetaScheduleTable-v0."""
    _print(as_tables(tasks or "all"))


def tabulate(
    workload: Annotated[str, typer.Argument(help="A workload's string.")],
    output: Annotated[Path, typer.Option(help="The table's file.")] = Path("table.json.xz"),
    size: Annotated[int, count_option("About how many schedules to keep.")] = 4000,
    rules: Annotated[str, typer.Option(help="default, relaxed or legacy.")] = "default",
    target: Annotated[str, typer.Option(help="cpu, cpu-256, cpu-128 or a frozen CPU.")] = "cpu",
    cores: Annotated[int, count_option("That a kernel may use; 0 for all the target's.")] = 0,
    hard: Annotated[
        bool, typer.Option(help="Keep the costliest choices, not typical ones.")
    ] = False,
    trials: Annotated[int, count_option("Measurements in the search of the full space.")] = 160,
    passes: Annotated[int, count_option("Timings of every kernel.")] = 3,
) -> None:
    """Time every schedule of a reduced space, to make a table. A later run resumes."""
    chosen = as_target(target)
    if cores and isinstance(chosen, CpuTarget):
        if not 0 < cores <= chosen.cores:
            raise InputError(f"--cores must be from 1 to {chosen.cores}, got {cores}")
        chosen = replace(chosen, cores=cores)
    with progress("schedule") as show:
        table = make_table(workload, output, size, rules, chosen, hard, trials, passes, None, show)
    _print([table])
