"""`compare`: runs agents on a dataset at equal budgets, and times their winners side by side."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from metaschedule.agents import Actor
from metaschedule.codegen.backends import as_target, machine_for
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, as_tuple, one_of, true_or_false, whole_number
from metaschedule.common.files import PathLike, output_folder
from metaschedule.comparing import entrants, saved_runs
from metaschedule.comparing.entrants import NO_KERNEL, Entrant, Run
from metaschedule.comparing.leaderboard import Budget, Leaderboard, Settings
from metaschedule.comparing.on_tables import (
    held_model,
    model_for,
    require_unset,
    table_settings,
    tables_in,
)
from metaschedule.comparing.predicting import Portable
from metaschedule.comparing.saved_runs import RunKey
from metaschedule.comparing.table_leaderboard import TableLeaderboard
from metaschedule.cost_model.measuring.machines import Local
from metaschedule.cost_model.measuring.measure import measurer, require_measurable
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.envs.space.presets import Rules, as_rule_set
from metaschedule.envs.space.space import Space
from metaschedule.envs.tables.names import Tables
from metaschedule.envs.tables.space import TableSpace
from metaschedule.workloads.compiling import Schedule
from metaschedule.workloads.names import Workloads, dataset

WINNER_SECONDS = 0.04  # how long each winner is timed, interleaved with the others
MOST_FAILED_REPEATS = 2  # after this many disturbed repeats in a row, the machine counts as busy
UNSAVED_SECONDS = 5.0  # of runs on a table, which a crash may lose


def _label(given: Any) -> str:
    agent = given.agent if isinstance(given, Entrant) else given
    agent = agent.policy if isinstance(agent, Actor) else agent
    if isinstance(agent, str | os.PathLike):
        return str(agent).strip()
    return str(getattr(agent, "__name__", type(agent).__name__))


def _model_name(source: ModelSource) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def _labelled(agents: Sequence[Any] | Mapping[str, Any]) -> dict[str, Entrant]:
    if not isinstance(agents, Mapping):
        listed = as_tuple(agents)
        agents = {_label(each): each for each in listed}
        if len(agents) < len(listed):
            raise InputError("two agents have the same name; give a dict of them by label")
    if not agents:
        raise InputError("there are no agents to compare")
    return {
        str(name): each if isinstance(each, Entrant)
        else Entrant.parse(each) if isinstance(each, str) else Entrant(each)
        for name, each in agents.items()
    }  # fmt: skip


def _time_winners(runs: Sequence[Run], workload: Workload, target: Target) -> None:
    """Times the runs' winners, interleaved. A disturbed timing replaces no earlier one."""
    traces = list(dict.fromkeys(run.trace for run in runs if run.trace))
    schedules = [Schedule.from_json(workload, trace) for trace in traces]
    times = dict(zip(traces, Local(target).compare(schedules, WINNER_SECONDS), strict=True))
    for run in runs:
        if not run.trace:
            continue
        taken = times[run.trace]
        if not taken.ok:
            run.status, run.detail, run.seconds_disturbed = NO_KERNEL, taken.detail, False
            run.trace = run.seconds = None
        elif not taken.disturbed or run.seconds is None:
            run.seconds, run.seconds_disturbed = taken.seconds, taken.disturbed


class _Contest:
    """The runs on one workload or table. Each is saved as it ends, unless it is one of a table's,
    which are so quick that they are saved together."""

    def __init__(self, space: Space, folder: Path, make: Callable[[Space, RunKey], Run]) -> None:
        self.space, self._make = space, make
        self.subject = space.table if isinstance(space, TableSpace) else space.workload
        name = space.table.digest if isinstance(space, TableSpace) else space.workload.key
        self._file = folder / f"{name}.json"
        self.runs = saved_runs.load_runs(self._file) if self._file.exists() else {}
        self._unsaved_since: float | None = None

    def run(self, key: RunKey) -> bool:
        """Makes a run, or makes it again. Returns whether its search was undisturbed."""
        run = self._make(self.space, key)
        if key not in self.runs or not run.search_disturbed:
            self.runs[key], self._unsaved_since = run, self._unsaved_since or time.monotonic()
            if run.times != "table" or time.monotonic() > self._unsaved_since + UNSAVED_SECONDS:
                self.save()
        return not run.search_disturbed

    def save(self) -> None:
        if self._unsaved_since:
            self._unsaved_since = None
            saved_runs.save_runs(self._file, self.runs.values())

    def time_winners(self) -> bool:
        """Times the winners unless all have clean times. Returns whether they all do now."""
        runs = list(self.runs.values())
        if any(run.trace and (run.seconds is None or run.seconds_disturbed) for run in runs):
            _time_winners(runs, self.space.workload, self.space.target)
            saved_runs.save_runs(self._file, runs)
        return not any(run.seconds_disturbed for run in runs)


def _repeat_disturbed(contests: Sequence[_Contest], wanted: Sequence[RunKey]) -> None:
    """Makes disturbed runs and timings again, until the machine proves to be still busy."""
    failures = 0  # in a row
    for contest in contests:
        for key in wanted:
            if contest.runs[key].search_disturbed and failures < MOST_FAILED_REPEATS:
                failures = 0 if contest.run(key) else failures + 1
        failures += not contest.time_winners()
        if failures >= MOST_FAILED_REPEATS:
            return


def compare(
    agents: Sequence[Any] | Mapping[str, Any],
    workloads: Workloads | Tables = "test",
    trials: int = 16,
    queries: int = 256,
    seeds: int = 3,
    folder: PathLike | None = None,
    target: Target | str = "cpu",
    rules: Rules = "default",
    cost_model: ModelSource = "pretrained",
    on_progress: Callable[[int, int], object] = lambda done, total: None,
    hints: bool = True,
    reward: str = "measure",
    noise: bool = False,
) -> Leaderboard:
    """Runs agents on the same workloads with equal budgets, and ranks the kernels that they find.

    Each run starts from a fresh copy of the cost model. A run that other work on the machine has
    disturbed is repeated at the end, or by a later call; until then the leaderboard marks it.

    Args:
        agents: A list, or a dict by label, of `Entrant`s, of agents' classes, or of whatever
            `tune` takes as an agent.
        workloads: A dataset's name, a workload, or a list of workloads. Or else tables, whose times
            are looked up: `"table"` for all the shipped ones, `"table:"` and a task's name or path,
            a `Table`, or a list of those. Each has its own target and rules.
        trials: How many schedules a run may measure.
        queries: How many predictions a run may ask of the cost model; `math.inf` for no limit.
        seeds: How many runs each agent gets on each workload.
        folder: Where to save each run as it ends, and at last the table, the curves, JSON and CSV.
            A later call with the same folder makes only the runs that are missing.
        target: The hardware to tune for.
        rules: The search space's rules, or a preset's name.
        cost_model: `"pretrained"`, `"cold"`, the path of a saved model, or a model.
        on_progress: Is called with the number of finished runs and the number of all runs.
        hints: With `False`, the rules' weights are hidden from all the agents.
        reward: `"measure"` times each trial. With `"model"` nothing is compiled or timed, and
            `cost_model` predicts every time. For a frozen target, such as `"x86-avx2"`, the result
            is then the same on every machine.
        noise: On tables, whether a trial shows the agent one of its recorded timings, and not its
            true time.

    Returns:
        The leaderboard. It prints as a Markdown table; `speed(agent, against)` compares two agents.
            That of tables also has `score` and `regret`.

    Raises:
        InputError: An argument is invalid, or the folder is in use or has runs with other settings.
        MeasurementError: Kernels cannot be measured. An agent's own error fails only its run.
    """
    field, tables, noise = _labelled(agents), tables_in(workloads), true_or_false("noise", noise)
    members = [] if tables else list(dict.fromkeys(dataset(cast(Workloads, workloads))))
    if tables:
        require_unset(target, rules, reward)
        target = tables[0].target
    elif noise:
        raise InputError("noise replays a table's recorded timings, so it needs tables")
    target, reward = as_target(target), one_of("reward", reward, ("measure", "model"))
    makers = {label: each.maker() for label, each in field.items()}
    budgets: dict[str, Budget] = {}
    models: dict[str, Any] = {}
    for label, each in field.items():
        source = cost_model if each.cost_model is None else each.cost_model
        most = queries if each.queries is None else each.queries
        models[label] = (held_model if tables else as_cost_model)(source, target)
        budgets[label] = {
            "trials": whole_number("trials", trials if each.trials is None else each.trials),
            "queries": None if most == math.inf else whole_number("queries", most, least=0),
            "model": _model_name(source),
        }
    seeds, rules = whole_number("seeds", seeds), as_rule_set(rules, target, hints)
    judges = []  # the model whose predictions stand in for measurements, if there is one
    if reward == "model":
        machine = f"none; the cost model {_model_name(cost_model)} predicted the times"
        judges.append(cast(CostModel, Portable(as_cost_model(cost_model, target), learns=False)))
        for label, each in field.items():  # the judge itself has nothing to learn
            models[label] = cast(CostModel, Portable(models[label], each.cost_model is not None))
    else:
        machine = machine_for(target).key
        for workload in members:
            require_measurable(workload, target)
    settings = Settings(
        reward=reward, target=target.key, machine=machine, rules=rules.name, hints=rules.hints
    )
    spaces = [Space(workload, target, rules) for workload in members]
    if tables:
        settings = table_settings(rules.hints, noise)
        spaces = [TableSpace(table, rules.hints) for table in tables]

    with ExitStack() as stack:
        place = stack.enter_context(TemporaryDirectory()) if folder is None else folder
        path = stack.enter_context(output_folder(place))
        saved_runs.save_settings(path / "settings.json", settings, budgets)
        runs_folder = stack.enter_context(output_folder(path / "runs"))
        measurer().hold(stack)
        stack.callback(measurer().release, stack)
        # Runs with an agent, a model or rules that have changed since are kept, but do not count.
        digests = dict.fromkeys(field, "")
        for label, each in field.items() if folder is not None else ():
            parts = each.agent, makers[label], models[label], rules, target
            digests[label] = stack.enter_context(saved_runs.entrant_digest(path, *parts, *judges))
        wanted = [(label, digests[label], seed) for seed in range(seeds) for label in field]

        def make(space: Space, key: RunKey) -> Run:
            label, digest, seed = key
            limits = budgets[label]["trials"], budgets[label]["queries"]
            maker, model, judge = makers[label], models[label], next(iter(judges), None)
            if isinstance(space, TableSpace):
                model = model_for(space, model)
            return entrants.run(label, maker, space, model, *limits, seed, digest, judge, noise)

        contests = []
        for n, space in enumerate(spaces):
            contests.append(contest := _Contest(space, runs_folder, make))
            stack.callback(contest.save)
            for done, key in enumerate(wanted):
                on_progress(n * len(wanted) + done, len(spaces) * len(wanted))
                if key not in contest.runs:
                    contest.run(key)
            contest.save()
            if any(run.trace and run.seconds is None for run in contest.runs.values()):
                contest.time_winners()
        _repeat_disturbed(contests, wanted)
        results = {each.subject: [each.runs[key] for key in wanted] for each in contests}
        on_progress(len(spaces) * len(wanted), len(spaces) * len(wanted))
        unguided = [label for label, each in field.items() if each.is_random]
        board = (TableLeaderboard if tables else Leaderboard)(settings, budgets, results, unguided)
        if folder is not None:
            board.write(path)
    return board
