"""The runs that a comparison keeps in its folder, to resume from."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

from metaschedule.common.documents import integer, items, members, number, string
from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind, PathLike
from metaschedule.comparing.entrants import FINISHED, NO_KERNEL, OVERSPENT, RAISED, Run
from metaschedule.cost_model.records.record import MAX_SECONDS, checked_seconds

RUNS = Kind("list of runs", 1)
MAX_RUNS, MAX_TRIALS = 100_000, 1_000_000
_MARKS = ("search_disturbed", "seconds_disturbed")  # which older files lack


def _run(data: Any) -> Run:
    data = dict.fromkeys(_MARKS, False) | data if isinstance(data, dict) else data
    run = Run(*members("a run", data, *[each.name for each in fields(Run)]))
    for key in _MARKS:
        if not isinstance(mark := data[key], bool):
            raise InputError(f"a run's `{key}` must be true or false, got {reprlib.repr(mark)}")
    for key in ("agent", "detail", "digest"):
        string(f"a run's `{key}`", data[key])
    for key in ("seed", "queries"):
        integer(f"a run's `{key}`", data[key], 0, 2**63)
    number("a run's `wall_seconds`", run.wall_seconds, 0, MAX_SECONDS)
    if run.status not in (FINISHED, RAISED, OVERSPENT, NO_KERNEL):
        raise InputError(f"a run has the unknown status {reprlib.repr(run.status)}")
    count = len(items("a run's `trials`", run.trials, MAX_TRIALS, int(run.status == FINISHED)))
    for each in (*run.trials, run.seconds):
        if each is not None:
            checked_seconds("a run's time", each)
    for each in items("a run's `predicted`", run.predicted, count, count):
        if not isinstance(each, float | None):  # a user's model may give any
            checked_seconds("a run's prediction", each)
    if run.status == FINISHED:
        string("a finished run's `trace`", run.trace)
    elif (run.trace, run.seconds) != (None, None):
        raise InputError("a run that failed has a winner")
    if run.trace == "" or (run.trace and not any(run.trials)):
        raise InputError("a finished run has no winner")
    return run


def load_runs(path: PathLike) -> dict[tuple[str, str, int], Run]:
    """By agent, digest and seed."""
    with RUNS.read(path) as data:
        kept = list(map(_run, items("`runs`", data["runs"], MAX_RUNS)))
        runs = {(run.agent, run.digest, run.seed): run for run in kept}
        if len(runs) < len(kept):
            raise InputError("it has two runs of one agent with one seed")
        return runs


def save_runs(path: PathLike, runs: Iterable[Run]) -> None:
    RUNS.write(path, {"runs": [asdict(run) for run in runs]})
