"""`make_table`: checks its arguments, and looks after the table's file and its work folder."""

from __future__ import annotations

import shutil
from contextlib import closing
from pathlib import Path

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.documents import string
from metaschedule.common.errors import InputError, true_or_false, whole_number
from metaschedule.common.files import PathLike, output_folder
from metaschedule.cost_model.measuring.measure import require_measurable
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.envs.tables.stored import TABLE
from metaschedule.envs.tables.table import Table
from metaschedule.tabulating.making import SETTINGS, Maker, OnProgress

MOST_SCHEDULES = 250_000  # their observations and traces are all in memory at once


def make_table(
    workload: Workload | str,
    path: PathLike,
    size: int = 4000,
    rules: Rules = "default",
    target: Target | str = "cpu",
    hard: bool = False,
    trials: int = 160,
    passes: int = 3,
    name: str | None = None,
    on_progress: OnProgress = lambda done, total, step: None,
) -> Table:
    """Makes a table for `MetaScheduleTable-v0` on this machine's processor.

    It searches the full space, reduces it around the best schedule, and then compiles, checks and
    times every schedule that is left. The work is kept in the folder `path` + `".work"` until the
    table is written, so the same call goes on after an interruption.

    Args:
        workload: A `Workload`, or its string.
        path: The table's file, which must not exist. It is compressed if its name ends in `.xz`.
        size: About how many schedules to keep. A smaller space is kept whole.
        rules: `"default"`, `"relaxed"`, `"legacy"`, a list of rules or a `RuleSet`.
        target: A CPU target that this machine can run.
        hard: Whether to keep the choices that slow the best schedule most, and not typical ones,
            and then to drop near misses until the table is hard. `Table.hard` says if that worked.
        trials: The budget of the search of the full space.
        passes: How many times every kernel is timed. The fastest are timed many more times.
        name: The table's name. By default it is the file's, up to the first dot.
        on_progress: Is called with the work that is done, the total, and the name of the step.

    Returns:
        The table, as it was written.

    Raises:
        InputError: An argument is invalid, the file exists, or the work folder was begun on another
            kind of machine, with other arguments or with another compiler.
        MeasurementError: Nothing can be measured, or other work keeps disturbing the timings.
    """
    space, hard = Space(workload, target, rules), true_or_false("hard", hard)
    size, trials = whole_number("size", size, least=2), whole_number("trials", trials)
    passes, file = whole_number("passes", passes), Path(path).expanduser()
    name = string("name", file.name.partition(".")[0] if name is None else name)
    if size > MOST_SCHEDULES:
        raise InputError(f"size must be at most {MOST_SCHEDULES:,}, got {size:,}")
    if space.target.backend != "cpu":
        raise InputError(f"tables are made for CPUs, and {space.target} is none")
    if space.rules.incremental:
        raise InputError("the open space has no fixed decisions to reduce; use a template's rules")
    if not space.build(lambda decision: decision.choices[0]).asked:
        raise InputError(f"the {space.rules.name} rules ask nothing about {space.workload}")
    require_measurable(space.workload, space.target)
    TABLE.require_writable(file)
    if file.exists():
        raise InputError(f"the table {file} exists already; delete it, or give another path")
    work = file.with_name(f"{file.name}.work")
    held = {each.name for each in work.glob("*")} - {".lock"} if work.is_dir() else set()
    if f"{SETTINGS}.json" not in held and any(not each.startswith(".writing-") for each in held):
        raise InputError(f"{work} is in the way, and is no table's work folder")
    with output_folder(work) as folder:
        with closing(Maker(space, folder, size, hard, trials, passes, on_progress)) as maker:
            TABLE.write(file, maker.table(name))
        table = Table.load(file)
    shutil.rmtree(work, ignore_errors=True)
    return table
