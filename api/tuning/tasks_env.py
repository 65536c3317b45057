"""`MetaScheduleTasks-v0`. Its steps run agents, so it lies above them and not in `envs`."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import gymnasium as gym
import numpy as np

from metaschedule.agents import Agent, as_agent
from metaschedule.agents.allocation import COLUMNS, Observation
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target, as_target
from metaschedule.common.errors import InputError, one_of, whole_number
from metaschedule.common.printing import printable
from metaschedule.cost_model import usage
from metaschedule.cost_model.measuring.machines import Local, measure_each
from metaschedule.cost_model.measuring.retakes import retake
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import OK, REJECTED, Measurable, Measurement, Record
from metaschedule.envs import render
from metaschedule.envs.schedule_env import EpisodeError
from metaschedule.envs.space.presets import Rules, as_rule_set
from metaschedule.envs.specs import SpecFollowsReward
from metaschedule.tuning.budget import Budget, checked_trials
from metaschedule.tuning.task_journal import Journal
from metaschedule.tuning.trials import measure_all
from metaschedule.tuning.tune_tasks import Tasks, name_of, table
from metaschedule.workloads.onnx import tasks_from_onnx
from metaschedule.workloads.tasks import as_tasks

BLOCK = (  # a small transformer's
    ("dense(m=64, n=128, k=128)", 4),
    ("dense(m=64, n=512, k=128)", 1),
    ("dense(m=64, n=128, k=512)", 1),
    ("softmax(m=256, n=64)", 1),
)
REMEMBERED = 2**15  # measured schedules


class _Predicted(Local):
    """The model stands in for the machine."""

    def __init__(self, target: Target, model: CostModel) -> None:
        super().__init__(target)
        self.model = model

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        if candidate.rejection is not None:
            return Measurement(REJECTED, detail=candidate.rejection)
        with usage.querying(1):
            seconds = float(self.model.predict([candidate])[0])
        return Measurement(OK if seconds < math.inf else REJECTED, seconds)

    def close(self) -> None:
        pass


class _Remembered(Local):
    """A schedule keeps its clean time, so a seed repeats, and the database gets each one once."""

    def __init__(self, target: Target, rules: str, database: Database | None) -> None:
        super().__init__(target)
        self.rules, self.database = rules, database
        self.known: dict[tuple[Workload, str], Record] = {}

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        key = candidate.schedule.workload, candidate.rejection or candidate.schedule.trace.to_json()
        if key not in self.known:
            if len(self.known) >= REMEMBERED:
                del self.known[next(iter(self.known))]
            record = Record.of(candidate, super().measure(candidate, rival), self.rules)
            self.known[key] = record = replace(record)  # without its schedule, which is large
            if self.database:
                self.database.add(record)
        elif (record := self.known[key]).disturbed:
            again = super().measure(candidate, rival)
            if record.correct(again) and self.database:
                self.database.save_corrected(record)
        return Measurement(record.status, record.seconds, record.detail, record.disturbed)


def _retake_bests(budget: Budget, machine: Local) -> None:
    """Takes again the disturbed times that the total is made of, if the machine is calm."""
    for search in budget.searches:
        while search.best and search.best.disturbed:
            if not (corrected := retake([search.best], partial(measure_each, machine), None)):
                return
            search.reconsider(corrected)


class MetaScheduleTasksEnv(SpecFollowsReward, gym.Env[Observation, Any]):
    """Spends one budget of trials on a model's tasks. docs/tasks.md has the details.

    Actions: `Discrete(len(tasks))`: the task that gets the next round of trials.
    `info["action_mask"]` and `action_masks()` say which have more to try. Any other becomes one of
    those, and sets `info["masked"]`.

    Observations: a `Dict` of flat boxes in [0, 1]: `budget` (what is left), and `tasks`, a row for
    each action.

    Reward: the fall in the total time, as a share of that after `reset`, which finds each task a
    first kernel. `info` has the total as `predicted_seconds` or as `measured_seconds`, and
    `disturbed` if other work on the machine has made it too long.

    Episode end: terminated when the trials or all the spaces are spent, and never truncated.

    Args:
        tasks: as for `tune_tasks`, or an ONNX file's path, with its symbolic `dims`.
        reward: `"model"` (every time is a frozen model's prediction) or `"measure"`.
        queries: the most that the agent may ask the model in an episode. By default there is no
            limit, but with `"model"` it gets none, since each trial is a prediction already.
        database: with `"measure"`, a path that gets the measurements. It is never read.
        render_mode: `"ansi"` or `"rgb_array"`.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self,
        tasks: Tasks | str | os.PathLike[str] = BLOCK,
        dims: Mapping[str, int] | None = None,
        trials: int = 256,
        reward: str = "model",
        agent: Agent | str = "evolution",
        target: Target | str = "cpu",
        rules: Rules = "default",
        cost_model: ModelSource = "pretrained",
        queries: int | None = None,
        database: str | os.PathLike[str] | None = None,
        render_mode: str | None = None,
    ) -> None:
        if isinstance(tasks, str | os.PathLike):
            tasks = tasks_from_onnx(tasks, dims=dims)
        elif dims:
            raise InputError("dims are for an ONNX file, and these tasks have their shapes")
        self.tasks = as_tasks(tasks)
        self.trials = checked_trials(trials, self.tasks)
        self.reward_mode = one_of("reward", reward, ("model", "measure"))
        self.target = as_target(target)
        self.rules = as_rule_set(rules, self.target)
        if render_mode is not None:
            self.render_mode = one_of("render mode", render_mode, self.metadata["render_modes"])
        self._agent, self._model = as_agent(agent), as_cost_model(cost_model, self.target)
        self._queries = None if queries is None else whole_number("queries", queries, least=0)
        self._machine: Local = _Predicted(self.target, self._model)
        if self.reward_mode == "measure":
            self._machine = self._measuring(database, name_of(tasks, self.tasks))
        elif database is not None:
            raise InputError('a database keeps only measured times; give reward="measure"')
        else:
            self._queries = self._queries or 0
        self.action_space = gym.spaces.Discrete(len(self.tasks))
        sizes = {"budget": 1, "tasks": len(self.tasks) * len(COLUMNS)}
        self.observation_space = cast(
            Any,
            gym.spaces.Dict({k: gym.spaces.Box(0, 1, (n,), np.float32) for k, n in sizes.items()}),
        )
        self._budget: Budget | None = None
        self._journal: Journal | None = None
        self._first_seconds, self._ended = 0.0, False

    def _measuring(self, database: str | os.PathLike[str] | None, name: str) -> Local:
        machine = _Remembered(self.target, self.rules.name, None)
        for task in self.tasks:
            machine.require_measurable(task.workload)
        if database is not None:
            machine.database = Database(database)
            machine.database.require_writable()
            machine.database.save_tasks(name, [(task.workload, task.count) for task in self.tasks])
        return machine

    def _current(self, action: str) -> Budget:
        if self._budget is None:
            raise EpisodeError(f"call reset() before {action}")
        return self._budget

    @property
    def _how(self) -> str:
        return "predicted" if self.reward_mode == "model" else "measured"

    def _begin(self, seed: int) -> Budget:
        if self.reward_mode == "model":  # without `update`, it is never taught
            model = cast(CostModel, SimpleNamespace(predict=self._model.predict))
        else:
            model = copy.deepcopy(self._model)
        self._budget = Budget(
            self.tasks, self.target, self.rules, self._agent, model, self.trials, self._queries,
            seed,
        )  # fmt: skip
        return self._budget

    def __getstate__(self) -> dict[str, Any]:
        """A paused agent cannot be copied, so a copy plays the episode again from its journal."""
        return vars(self) | {"_budget": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._journal:
            self._journal = journal = self._journal.rewound()
            self._agent = copy.deepcopy(journal.agent)
            with usage.exempt():
                self._run(budget := self._begin(journal.seed), journal)
                for action in journal.actions:
                    _retake_bests(budget, journal)
                    budget.grant(action)
                    self._run(budget, journal)

    def _run(self, budget: Budget, journal: Journal) -> dict[str, Any]:
        """Runs the trials that are due, and returns what every `info` has."""
        measure_all(budget.take, journal, None, lambda _: None)
        return {
            "action_mask": self.action_masks().astype(np.int8),
            f"{self._how}_seconds": budget.seconds,
            "disturbed": any(each.best and each.best.disturbed for each in budget.searches),
            "trials": budget.trials - budget.left,
            "tasks_without_kernel": int(np.isinf(budget.best_seconds).sum()),
        }

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise InputError(f"this environment takes no options, got {options!r}")
        journal = Journal(self._machine, int(self.np_random.integers(2**63)), self._agent)
        with suppress(Exception):  # then the environment cannot be copied either, but it runs
            journal.agent = copy.deepcopy(self._agent)
        self._journal, self._ended = None, True  # if this is interrupted
        info = self._run(budget := self._begin(journal.seed), journal)
        self._journal = journal
        self._first_seconds, self._ended = budget.seconds, False
        return budget.observe(), info

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        budget = self._current("step()")
        if self._ended or not self._journal:
            raise EpisodeError("the episode has ended; call reset() before another step()")
        budget.require_action(action)
        marked_seconds = budget.seconds
        _retake_bests(budget, self._journal)
        self._first_seconds -= marked_seconds - budget.seconds  # which no action has gained
        before, taken = budget.seconds, budget.grant(action)
        self._journal.actions.append(taken)
        info = self._run(budget, self._journal)
        info |= {"action": taken, "masked": taken != np.asarray(action).item()}
        self._ended = not budget.open.any()
        reward = (before - budget.seconds) / (self._first_seconds or 1)
        return budget.observe(), reward, self._ended, False, info

    def action_masks(self) -> Array:
        """Booleans, for sb3-contrib. With no task open it marks the first, so sampling works."""
        mask = self._budget.open if self._budget else np.zeros(len(self.tasks), bool)
        mask[0] |= not mask.any()
        return mask

    @property
    def best(self) -> list[Record | None]:
        """Each task's fastest trial in this episode. With `"model"`, its time is predicted."""
        return [search.best for search in self._current("asking for the best").searches]

    def render(self) -> Any:
        if self.render_mode is None:
            gym.logger.warn('render() needs a mode: gym.make(..., render_mode="ansi")')
            return None
        text = self._text()
        return text if self.render_mode == "ansi" else render.as_picture(text.replace("µ", "u"))

    @printable
    def _text(self) -> str:
        budget = self._current("render()")
        history = [record for search in budget.searches for record in search.history]
        return (
            f"{table(self.tasks, budget.best_seconds.tolist(), history)}\n\n"
            f"{budget.seconds * 1e6:,.1f} µs in all, {self._how}; {budget.left} trials are left"
        )

    def close(self) -> None:
        self._machine.close()
