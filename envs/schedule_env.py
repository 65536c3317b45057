"""`MetaSchedule-v0`."""

from __future__ import annotations

import copy
import os
from typing import Any

import gymnasium as gym
import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload, as_workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import Target, as_target
from metaschedule.common.errors import Error, InputError, one_of
from metaschedule.cost_model.measuring.measure import measurer, require_measurable
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database
from metaschedule.envs import render
from metaschedule.envs.episode import ACTIONS, Episode
from metaschedule.envs.observation import Observer, observation_space
from metaschedule.envs.reward import MODES, Ending, Outcome, Scorer, reward_of
from metaschedule.envs.space.draft import Decision
from metaschedule.envs.space.presets import Rules, as_rule_set
from metaschedule.envs.space.space import Space
from metaschedule.envs.specs import SpecFollowsReward
from metaschedule.workloads.names import Workloads, dataset

Observation = dict[str, Array]
# Row n has n legal actions. With none, action 0 is marked, so that sampling under the mask works.
MASKS: Array = (np.arange(ACTIONS) < np.arange(ACTIONS + 1).clip(1)[:, None]).astype(np.int8)
_MASK_ROWS: list[Array] = list(MASKS)


class EpisodeError(Error, RuntimeError, gym.error.ResetNeeded):
    """The environment was asked for something that needs an episode in another state."""


class MetaScheduleEnv(SpecFollowsReward, gym.Env[Observation, Any]):
    """Schedules a tensor program, one decision a step. docs/environment.md has the details.

    Actions: `Discrete(32)`. Action `n` takes `decision.choices[n]`; `info["action_mask"]` and
    `action_masks()` say which exist. Any other becomes a legal one, and sets `info["masked"]`.

    Observations: a `Dict` of flat boxes in [0, 1]: `computation`, `target`, `schedule` (so far),
    `decision` (pending), and `choices`, a row for each action.

    Reward: 0 until the last step, then `max(0.01, 1 + log2(limit / seconds) / 12)`, where `limit`
    is the workload's roofline time, or 0 for a failure.

    Episode end: terminated when the schedule is complete, and never truncated. The last `info`
    adds `predicted_seconds`, `measured_seconds` (NaN where not measured), `disturbed` (other work
    on the machine has made that time too long) and `status`.

    Args:
        workload: a `Workload`, its string, a list of them, or a dataset's name. Each episode draws
            one, unless `reset` is given `options={"workload": ...}`.
        target: `"cpu"`, `"cuda"`, or a frozen target such as `"cuda:sm_90"`.
        reward: `"model"` (predicted), `"measure"` (compiled, checked and timed), or `"hybrid"`
            (promising episodes and some others are measured, and refit the model).
        rules: `"default"`, `"legacy"`, a list of rules or a `RuleSet`.
        cost_model: `"pretrained"`, `"cold"`, a path, or a model object.
        database: a path for the measurements. By default nothing is read or kept.
        render_mode: `"ansi"` or `"rgb_array"`.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self,
        workload: Workloads = "matmul(m=512, n=512, k=512)",
        target: Target | str = "cpu",
        reward: str = "hybrid",
        rules: Rules = "default",
        cost_model: ModelSource = "pretrained",
        database: str | os.PathLike[str] | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.workloads = dataset(workload)
        self.target = as_target(target)
        self.rules = as_rule_set(rules, self.target)
        self.reward_mode = one_of("reward", reward, MODES)
        if render_mode is not None:
            self.render_mode = one_of("render mode", render_mode, self.metadata["render_modes"])
        for each in self.workloads:
            self._require_usable(each)
        model = as_cost_model(cost_model, self.target)
        self.scorer = Scorer(
            self.reward_mode, model, None if database is None else Database(database)
        )
        self.action_space = gym.spaces.Discrete(ACTIONS)
        self.observation_space = observation_space()
        self._observer: Observer | None = None
        self._outcome: Outcome | None = None

    def _require_usable(self, workload: Workload) -> None:
        if self.reward_mode != "model":
            require_measurable(workload, self.target)

    @property
    def has_begun(self) -> bool:
        return self._observer is not None

    def _current(self, action: str) -> Observer:
        if self._observer is None:
            raise EpisodeError(f"call reset() before {action}")
        return self._observer

    @property
    def observer(self) -> Observer:
        return self._current("looking at the episode")

    def begin(self, workload: Workload | None = None) -> Workload:
        """Starts an episode. The vector environment uses this too, with the next two."""
        workload = workload or self.workloads[int(self.np_random.random() * len(self.workloads))]
        self._observer = Observer(Episode(Space(workload, self.target, self.rules)))
        return workload

    def ending(self) -> Ending:
        episode = self.observer.episode
        assert episode.candidate
        return Ending(episode.space, episode.candidate, self.np_random)

    def conclude(self, outcome: Outcome) -> tuple[float, dict[str, Any]]:
        """The reward, and what the last `info` adds."""
        self._outcome = outcome
        return reward_of(self.target.roofline_seconds(self.workload), outcome.seconds), {
            "predicted_seconds": outcome.predicted_seconds,
            "measured_seconds": outcome.measured_seconds,
            "disturbed": outcome.disturbed,
            "status": outcome.status,
        }

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        for option in options or ():
            one_of("option", option, ["workload"])
        workload = as_workload(*options.values()) if options else None
        if workload:
            self._require_usable(workload)
        name = self.begin(workload).name
        return self.observer.observe(), {"action_mask": self._mask(), "workload": name}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        observer = self._current("step()")
        episode = observer.episode
        if episode.done:
            raise EpisodeError("the episode has ended; call reset() before another step()")
        if type(action) is np.int64:
            action = int(action)
        elif type(action) is not int and np.size(action) == 1:
            action = np.asarray(action).item()
        if type(action) is not int or not 0 <= action < ACTIONS:
            raise InputError(
                f"an action must be an integer from 0 to {ACTIONS - 1}, got {action!r}"
            )
        taken = episode.legal(action)
        observer.step(taken)
        info: dict[str, Any] = {
            "action_mask": self._mask(),
            "action": taken,
            "masked": taken != action,
        }
        reward = 0.0
        if episode.done:
            reward, last = self.conclude(*self.scorer.score([self.ending()]))
            info |= last
        return observer.observe(), reward, episode.done, False, info

    def _mask(self) -> Array:
        return _MASK_ROWS[len(self._observer.episode.options) if self._observer else 0].copy()

    def action_masks(self) -> Array:
        """Which actions are legal, as booleans, which is what sb3-contrib asks for."""
        return self._mask().astype(bool)

    @property
    def decision(self) -> Decision | None:
        """The pending decision, with its `name`, `kind` and `choices`; None once it is over."""
        return self._current("asking for the decision").episode.decision

    @property
    def workload(self) -> Workload:
        """The workload of this episode."""
        return self._observer.episode.space.workload if self._observer else self.workloads[0]

    @property
    def outcome(self) -> Outcome | None:
        """The last episode to finish, with its `candidate` and times. It outlasts `reset`."""
        return self._outcome

    @property
    def schedule(self) -> Schedule | None:
        """The schedule of the last episode to finish."""
        return self._outcome.schedule if self._outcome else None

    @property
    def best(self) -> Outcome | None:
        """The fastest episode of this workload: among the measured ones, if there are any."""
        return self.scorer.best(self.workload)

    @property
    def measurements(self) -> int:
        """How many candidates have been sent to the hardware."""
        return self.scorer.measurements

    @property
    def cost_model(self) -> CostModel:
        return self.scorer.model

    def fork(self) -> MetaScheduleEnv:
        """An environment at the same point of the same episode, which goes its own way.

        It shares the cost model, the database, `best` and `measurements` with this one.
        """
        twin = copy.copy(self)
        twin.action_space = copy.deepcopy(self.action_space)
        twin._np_random = copy.deepcopy(self._np_random)
        if self._observer:
            episode = self._observer.episode
            twin._observer = copy.copy(self._observer)
            twin._observer.history = self._observer.history.copy()
            twin._observer.episode = Episode(episode.space, episode.actions)
        return twin

    def render(self) -> Any:
        if self.render_mode is None:
            gym.logger.warn('render() needs a mode: gym.make(..., render_mode="ansi")')
            return None
        text = render.as_text(self._current("render()").episode, self._outcome)
        return text if self.render_mode == "ansi" else render.as_picture(text)

    def close(self) -> None:
        if self.measurements:
            measurer().close()
