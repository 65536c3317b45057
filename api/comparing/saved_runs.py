"""What a comparison resumes from: its saved settings and runs, and each entrant's digest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from metaschedule.agents import Agent
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind, PathLike
from metaschedule.comparing.entrants import FINISHED, Run
from metaschedule.comparing.fingerprint import fingerprint
from metaschedule.comparing.leaderboard import FILES, Budget, Settings
from metaschedule.cost_model.features.rows import layout_of
from metaschedule.cost_model.model import CostModel
from metaschedule.envs.space.presets import RuleSet

SETTINGS = Kind("comparison's settings", 1)
RUNS = Kind("list of runs", 1)
DEFAULTS: dict[str, object] = {"reward": "measure", "hints": True}  # earlier releases lacked these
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
        other = [key for key, value in settings.items() if (DEFAULTS | earlier).get(key) != value]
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


# A run may change an agent, which may count its calls or fill a cache. That is not the user's edit,
# so the state in which a comparison leaves an agent maps to the digest that it began with.
_began_as: dict[tuple[Path, int | None, str], str] = {}


def _agent_settings(make: Callable[[], Agent]) -> list[object]:
    """The class and the attributes of the agents that `make` gives, which may come from a file.

    An attribute that differs between two of them, such as a start time, is left out.
    """
    try:
        one, other = make(), make()
    except (Exception, SystemExit):  # the runs will report it
        return []
    if one is other:
        return [one]
    if not hasattr(one, "__dict__"):
        return [one if fingerprint(one) == fingerprint(other) else type(one)]
    theirs = getattr(other, "__dict__", {})
    alike = [(k, v) for k, v in vars(one).items() if fingerprint(v) == fingerprint(theirs.get(k))]
    return [type(one), alike]


@contextmanager
def entrant_digest(
    folder: Path, given: Any, make: Callable[[], Agent], model: CostModel, rules: RuleSet,
    target: Target, *judge: CostModel,
) -> Iterator[str]:  # fmt: skip
    """The digest under which the runs in the block are saved in `folder`.

    It changes with the code or the data of the agent, of its cost model and of the rules. `given`
    is the agent as the user gave it, and `make` returns it for a run. A `judge` is the model
    whose predictions stand in for measurements, and then the target's measured rates count too.
    """

    def state() -> tuple[Path, int | None, str]:
        made = _agent_settings(make)
        version = layout_of(target).version
        rates = target.expected_rates if judge else ()
        digest = fingerprint(*made, given, model, *rules.rules, rules, version, *judge, *rates)
        return folder.resolve(), id(given) if made and made[0] is given else None, digest

    before = state()
    digest = _began_as.get(before, before[-1])
    try:
        yield digest
    finally:
        _began_as[state()] = digest
