"""The settings and the runs that a comparison keeps in its folder, to resume from."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind, PathLike
from metaschedule.comparing.entrants import FINISHED, Run
from metaschedule.comparing.leaderboard import FILES, Budget, Settings

SETTINGS = Kind("comparison's settings", 1)
RUNS = Kind("list of runs", 1)
RunKey = tuple[str, str, int]  # an agent's label, its digest, and a seed


class _StoredSettings(Settings):
    agents: dict[str, Budget]


class _StoredRuns(Struct):
    runs: Annotated[list[Run], Meta(max_length=100_000)]


def save_settings(path: Path, settings: Settings, budgets: dict[str, Budget]) -> None:
    """Raises if the folder has runs with other settings. It may gain agents, seeds or workloads."""
    if path.exists():
        with SETTINGS.read(path, _StoredSettings) as earlier:
            known = earlier["agents"]
        other = [key for key, value in settings.items() if earlier.get(key) != value]
        other += [
            f"the {key} of {label}"
            for label, budget in budgets.items()
            for key, value in budget.items()
            if label in known and known[label].get(key) != value
        ]
        if other:
            raise InputError(f"the runs in {path.parent} differ in {other[0]}; use another folder")
        budgets = known | budgets
    elif in_the_way := [name for name in FILES if path.with_name(name).exists()]:
        raise InputError(f"{path.with_name(in_the_way[0])} is no comparison's; use another folder")
    SETTINGS.write(path, {**settings, "agents": budgets})


def _require_consistent(run: Run) -> None:
    if len(run.predicted) != len(run.trials):
        raise InputError("a run's `predicted` and `trials` differ in length")
    if run.status == FINISHED and not (run.trace and any(run.trials)):
        raise InputError("a finished run has no winner")
    if run.status != FINISHED and (run.trace, run.seconds) != (None, None):
        raise InputError("a run that failed has a winner")


def load_runs(path: PathLike) -> dict[RunKey, Run]:
    with RUNS.read(path, _StoredRuns) as stored:
        for run in stored.runs:
            _require_consistent(run)
        runs = {(run.agent, run.digest, run.seed): run for run in stored.runs}
        if len(runs) < len(stored.runs):
            raise InputError("it has two runs of one agent with one seed")
        return runs


def save_runs(path: PathLike, runs: Iterable[Run]) -> None:
    RUNS.write(path, _StoredRuns(list(runs)))
