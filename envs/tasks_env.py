"""`MetaScheduleTasks-v0`: an environment that shares a budget of trials among tasks."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import gymnasium as gym
import numpy as np

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, one_of
from metaschedule.common.formatting import counted, printable
from metaschedule.cost_model import usage
from metaschedule.cost_model.measuring.machines import Local, measure_each
from metaschedule.cost_model.measuring.measure import require_measurable
from metaschedule.cost_model.measuring.retakes import retake
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.base import BaseEnv, require_reset
from metaschedule.envs.frame import table_picture
from metaschedule.envs.measured_times import MeasuredTimes
from metaschedule.envs.search.budget import COLUMNS, Budget, Observation, checked_trials, task_table
from metaschedule.envs.search.search import Agent, checked_queries
from metaschedule.envs.search.trials import measure_all
from metaschedule.envs.space.presets import Rules, as_rule_set
from metaschedule.envs.task_machines import Journal, PredictingMachine, RememberingMachine
from metaschedule.workloads.onnx import tasks_from_onnx
from metaschedule.workloads.tasks import Tasks, as_tasks, name_of

TRANSFORMER_BLOCK = (
    ("dense(m=64, n=128, k=128)", 4),
    ("dense(m=64, n=512, k=128)", 1),
    ("dense(m=64, n=128, k=512)", 1),
    ("softmax(m=256, n=64)", 1),
)
REMEMBERED = 2**15  # measured schedules


def _retake_bests(budget: Budget, machine: Local) -> None:
    """Measures each task's best trial again if its time is disturbed and the machine is calm."""
    for search in budget.searches:
        while search.best and search.best.disturbed:
            if not (corrected := retake([search.best], partial(measure_each, machine), None)):
                return
            search.reconsider(corrected)


class TasksEnv(BaseEnv):
    """Shares one budget of trials among a model's tasks, a round of trials at each step.

    Actions: `Discrete(len(tasks))`, the task that gets the next round. `info["action_mask"]` and
    `action_masks()` mark the tasks that have more to try. Any other action is mapped to one of
    those, and sets `info["masked"]`.

    Observations: a `Dict` of flat boxes in [0, 1]. `budget` is the share of the trials that is
    left, and `tasks` has a row for each task.

    Reward: the fall in the model's total time, as a share of the total after `reset`. `info` has
    the total as `predicted_seconds` or `measured_seconds`, and `disturbed` says whether other work
    on the machine has made it too long.

    Episode end: terminated when the trials or all the search spaces are spent; never truncated.

    Args:
        agent: Proposes each task's candidates. `gym.make` also takes an agent's name, and
            `"evolution"` is its default.
        tasks: What `tune_tasks` takes, or the path of an ONNX file. The default is a small
            transformer block.
        dims: The values of an ONNX file's symbolic dimensions.
        trials: The budget of an episode, for all the tasks together.
        reward: With `"model"` every time is a frozen cost model's prediction. With `"measure"`
            every trial is compiled, checked and timed.
        target: `"cpu"`, `"cuda"`, or a frozen target such as `"cuda:sm_90"`.
        rules: `"default"`, `"relaxed"`, `"legacy"`, `"open"`, a list of rules or a `RuleSet`.
        cost_model: `"pretrained"`, `"cold"`, a path, or a model object.
        queries: The most candidates that the agent may have scored in an episode. By default
            there is no limit with `"measure"`, and it gets none with `"model"`.
        database: With `"measure"`, a file that receives the measurements. It is never read.
        render_mode: `"ansi"` or `"rgb_array"`, which both show the table of tasks.
        hints: With `False`, the rules' weights are hidden from the agent.

    Raises:
        InputError: An argument is invalid, or there are fewer trials than tasks.
    """

    def __init__(
        self,
        agent: Agent,
        tasks: Tasks | str | os.PathLike[str] = TRANSFORMER_BLOCK,
        dims: Mapping[str, int] | None = None,
        trials: int = 256,
        reward: str = "model",
        target: Target | str = "cpu",
        rules: Rules = "default",
        cost_model: ModelSource = "pretrained",
        queries: int | None = None,
        database: str | os.PathLike[str] | None = None,
        render_mode: str | None = None,
        hints: bool = True,
    ) -> None:
        if isinstance(tasks, str | os.PathLike):
            tasks = tasks_from_onnx(tasks, dims=dims)
        elif dims:
            raise InputError("dims are for an ONNX file, and these tasks have their shapes")
        self.tasks = as_tasks(tasks)
        self.trials = checked_trials(trials, self.tasks)
        mode = one_of("reward", reward, ("model", "measure"))
        super().__init__(mode, len(self.tasks), render_mode)
        self.target = as_target(target)
        self.rules = as_rule_set(rules, self.target, hints)
        self._agent, self._model = agent, as_cost_model(cost_model, self.target)
        self._queries = checked_queries(queries)
        self._machine: Local = PredictingMachine(self.target, self._model)
        if self.reward_mode == "measure":
            self._machine = self._measuring(database, name_of(tasks, self.tasks))
        elif database is not None:
            raise InputError('a database keeps only measured times; give reward="measure"')
        else:
            self._queries = self._queries or 0
        sizes = {"budget": 1, "tasks": len(self.tasks) * len(COLUMNS)}
        boxes: Any = {name: gym.spaces.Box(0, 1, (n,), np.float32) for name, n in sizes.items()}
        self.observation_space = cast(Any, gym.spaces.Dict(boxes))
        self._budget: Budget | None = None
        self._journal: Journal | None = None
        self._first_seconds, self._ended = 0.0, False

    def _measuring(self, path: str | os.PathLike[str] | None, name: str) -> Local:
        for task in self.tasks:
            require_measurable(task.workload, self.target)
        database = None if path is None else Database(path)
        if database:
            database.require_writable()
            database.save_tasks(name, self.tasks)
        return RememberingMachine(self.target, MeasuredTimes(self.rules.name, database, REMEMBERED))

    @property
    def _time_source(self) -> str:
        return "predicted" if self.reward_mode == "model" else "measured"

    def _begin(self, seed: int) -> Budget:
        if self.reward_mode == "model":  # a model with no `update` stays frozen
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
        measure_all(budget.take, journal, lambda _: None)
        return {
            "action_mask": self.action_masks().astype(np.int8),
            f"{self._time_source}_seconds": budget.seconds,
            "disturbed": any(each.best and each.best.disturbed for each in budget.searches),
            "trials": budget.trials - budget.left,
            "tasks_without_kernel": int(np.isinf(budget.best_seconds).sum()),
        }

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Starts an episode, and spends trials until each task has a first working kernel."""
        super().reset(seed=seed)
        if options:
            raise InputError(f"this environment takes no options, got {options!r}")
        journal = Journal(self._machine, int(self.np_random.integers(2**63)), self._agent)
        with suppress(Exception):  # an agent that cannot be copied can still play
            journal.agent = copy.deepcopy(self._agent)
        self._journal, self._ended = None, True  # in case the first trials are interrupted
        info = self._run(budget := self._begin(journal.seed), journal)
        self._journal = journal
        self._first_seconds, self._ended = budget.seconds, False
        return budget.observe(), info

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Spends a round of trials on the task at the position `action`.

        Raises:
            InputError: `action` is not a task's position.
            EpisodeError: No episode is running.
        """
        budget = require_reset(self._budget, "step()")
        action = self._checked_action(action, self._ended)
        assert self._journal
        disturbed_seconds = budget.seconds
        _retake_bests(budget, self._journal)
        self._first_seconds -= disturbed_seconds - budget.seconds  # a retake earns no reward
        before, taken = budget.seconds, budget.grant(action)
        self._journal.actions.append(taken)
        info = self._run(budget, self._journal)
        info |= {"action": taken, "masked": taken != action}
        self._ended = not budget.open.any()
        reward = (before - budget.seconds) / (self._first_seconds or 1)
        return budget.observe(), reward, self._ended, False, info

    def action_masks(self) -> Array:
        """Returns which tasks are open, as booleans. If none is, the first is marked."""
        mask = self._budget.open if self._budget else np.zeros(len(self.tasks), bool)
        mask[0] |= not mask.any()
        return mask

    @property
    def best(self) -> list[Record | None]:
        """Each task's fastest trial in this episode. With `"model"`, its time is predicted."""
        budget = require_reset(self._budget, "asking for the best")
        return [search.best for search in budget.searches]

    def _table_and_total(self) -> tuple[str, str]:
        budget = require_reset(self._budget, "render()")
        history = [record for search in budget.searches for record in search.history]
        table = task_table(self.tasks, budget.best_seconds.tolist(), history)
        total = f"{budget.seconds * 1e6:,.1f} µs in all, {self._time_source}"
        return table, f"{total}; {budget.left} trials are left"

    @printable
    def _text(self) -> str:
        return "\n\n".join(self._table_and_total())

    def _picture(self) -> Array:
        table, total = self._table_and_total()
        return table_picture(total, f"{counted(len(self.tasks), 'task')} on {self.target}", table)

    def close(self) -> None:
        """Ends the measuring worker, unless another environment or search is using it."""
        self._machine.close()
