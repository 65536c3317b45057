"""`MetaSchedule-v0`: an environment in which an episode schedules one tensor program."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, one_of, true_or_false
from metaschedule.cost_model.measuring.measure import measurer
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import OK, REJECTED
from metaschedule.cost_model.usage import charge
from metaschedule.envs import render
from metaschedule.envs.base import BaseEnv, require_reset
from metaschedule.envs.drawing import Draws, WorkloadFunction
from metaschedule.envs.episode import Episode, Prepared, predictions, prepared
from metaschedule.envs.observers import ObserverSource, as_observer, space_with_mask, with_mask
from metaschedule.envs.reward import (
    MODES,
    Ending,
    Outcome,
    RewardFunction,
    Scorer,
    own_reward,
    reward_of,
)
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.draft import Decision
from metaschedule.envs.space.presets import Rules, as_rule_set
from metaschedule.workloads.compiling import Schedule
from metaschedule.workloads.names import Workloads, dataset

# The dense reward's running total is a multiple of this, so that summing the steps rounds nothing.
REWARD_GRAIN = 2.0**-40
OUTCOME_KEYS = (
    "predicted_seconds",
    "measured_seconds",
    "disturbed",
    "status",
)  # of the last `info`
# With `mask_in_observation`, these stand for the keys that an `info` would otherwise lack.
BLANK_INFO: dict[str, Any] = {"action": -1, "masked": False} | dict(
    zip(OUTCOME_KEYS, (0.0, 0.0, False, "running"), strict=True)
)


class _Unmeasured(np.float64):
    """A NaN that equals another of its kind. Gymnasium's `check_env` takes the same first step
    twice and compares the two `info`, and under the open rules that step ends the episode."""

    __hash__ = np.float64.__hash__

    def __eq__(self, other: object) -> Any:
        return isinstance(other, _Unmeasured) and other is not self


class MetaScheduleEnv(BaseEnv):
    """Schedules a tensor program, one decision at each step.

    Actions: `Discrete(32)`. Action `n` takes `decision.choices[n]`. `info["action_mask"]` and
    `action_masks()` mark the legal actions. Any other is mapped to a legal one, and sets
    `info["masked"]`.

    Observations: by default a `Dict` of flat boxes in [0, 1]. They describe the `computation`, the
    `target`, the `schedule` so far, the pending `decision`, and its `choices`, with a row for each
    action.

    Reward: 0 until the last step, then `max(0.01, 1 + log2(limit / seconds) / 12)`, where `limit`
    is the workload's roofline time. A schedule that fails gets 0.

    Episode end: terminated when the schedule is complete; never truncated. The last `info` adds
    `predicted_seconds`, `measured_seconds` (NaN if not measured), `disturbed` (whether other work
    on the machine has made that time too long) and `status`.

    Args:
        workload: A `Workload`, its string, a list of them, or a dataset's name. Each episode draws
            one of them. It may also be a function that takes a `numpy.random.Generator`, and
            returns each episode's `Workload` or its string.
        target: `"cpu"`, `"cuda"`, or a frozen target such as `"cuda:sm_90"`.
        reward: `"model"` predicts each time, and `"measure"` compiles, checks and times each
            schedule. `"hybrid"` measures about a tenth of them, and refits the model to those.
        rules: `"default"`, `"relaxed"`, `"legacy"`, `"open"`, a list of rules or a `RuleSet`.
        cost_model: `"pretrained"`, `"cold"`, a path, or a model object.
        database: A file that receives the measurements, and whose records train the model. By
            default nothing is read or stored.
        render_mode: `"ansi"` or `"rgb_array"`, which both show the loop nest and the decision.
        hints: With `False`, the rules' weights are hidden, and the `prior` column is 1 for every
            legal action.
        order: `"random"` draws each episode's workload, and `"cycle"` takes them in turn. A reset
            with a seed starts the cycle again.
        observation: `"flat"`, `"graph"`, `"text"`, a `GraphObservation`, or a pair of a Gymnasium
            space and a function that takes this environment and returns a member of that space.
        mask_in_observation: Whether the observation also has the key `action_mask`. One that is
            not a `Dict` then goes under the key `observation`. Every `info` then has the same keys,
            as recorders need.
        reward_function: Takes a finished episode's `Outcome`, and returns its reward, in place of
            the formula above.
        dense: Whether each step pays the change in the predicted reward of `partial`. The last
            step pays what makes the episode's sum its usual reward.

    Raises:
        InputError: An argument is invalid, or the reward needs measurements that this machine
            cannot make.
    """

    def __init__(
        self,
        workload: Workloads | WorkloadFunction = "matmul(m=512, n=512, k=512)",
        target: Target | str = "cpu",
        reward: str = "hybrid",
        rules: Rules = "default",
        cost_model: ModelSource = "pretrained",
        database: str | os.PathLike[str] | None = None,
        render_mode: str | None = None,
        hints: bool = True,
        order: str = "random",
        observation: ObserverSource = "flat",
        mask_in_observation: bool = False,
        reward_function: RewardFunction | None = None,
        dense: bool = False,
    ) -> None:
        self.workloads = [] if callable(workload) else dataset(workload)
        self.target = as_target(target)
        self.rules = as_rule_set(rules, self.target, hints)
        if callable(reward):
            raise InputError(
                "reward says where times come from; give a function as reward_function"
            )
        super().__init__(one_of("reward", reward, MODES), ACTIONS, render_mode)
        if reward_function is not None and not callable(reward_function):
            raise InputError(f"reward_function must be a function, got {reward_function!r}")
        self.reward_function, self.dense = reward_function, true_or_false("dense", dense)
        measured_on = None if self.reward_mode == "model" else self.target
        function = workload if callable(workload) else None
        self.observer = as_observer(observation, None if function else self.workloads, self.rules)
        self.draws = Draws(function, order, measured_on, self.observer.admit)
        for each in self.workloads:
            self.draws.usable(each)
        self.mask_in_observation = true_or_false("mask_in_observation", mask_in_observation)
        space = self.observer.space
        self.observation_space = space_with_mask(space) if mask_in_observation else space
        model = as_cost_model(cost_model, self.target)
        self.scorer = Scorer(
            self.reward_mode,
            model,
            None if database is None else Database(database),
            self.workloads,
        )
        self.episode = Episode()
        self.paid = 0.0  # by this episode's steps before its last
        self._outcome: Outcome | Callable[[], Outcome] | None = None  # made when it is first read

    def _running(self, call: str) -> Episode:
        return require_reset(self.episode if self.episode.has_begun else None, call)

    def reseed(self, seed: int | None) -> None:
        """Does what `reset` does with its `seed`, and leaves the episode as it is."""
        super().reset(seed=seed)
        if seed is not None:
            self.draws.turn = 0

    def draw(self) -> Workload:
        """Returns the workload for a new episode, and leaves the present one as it is."""
        return self.draws.next(self.workloads, self.np_random)

    def begin(self, workload: Workload) -> None:
        """Readies an episode on `workload`, which the next `advance` of `episode` starts."""
        self.episode.begin(prepared(workload, self.target, self.rules))
        self.paid = 0.0

    def observe(self) -> Any:
        """Returns the present observation, as `reset` or the last `step` has returned it."""
        found = self.observer.observe(self)
        return with_mask(found, self.episode.mask()) if self.mask_in_observation else found

    def flat_observation(self) -> dict[str, Array]:
        """Returns the default observation, for an observation of your own to build on."""
        return self._running("observing").observe()

    def _reward_of(self, outcome: Outcome) -> float:
        if self.reward_function:
            return own_reward(self.reward_function, outcome)
        return reward_of(self.episode.prepared.roofline_seconds, outcome.seconds)

    def _completed(self, info: dict[str, Any]) -> dict[str, Any]:
        if self.mask_in_observation:
            return BLANK_INFO | {"workload": self.episode.space.workload.name} | info
        return info

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts an episode.

        Args:
            seed: Seeds the draw of workloads, and the hybrid reward's choice of what to measure.
            options: `{"workload": ...}` picks any workload for this one episode.

        Returns:
            The first observation, and an `info` with `action_mask` and the `workload`'s name.

        Raises:
            InputError: An option is invalid, or the function that makes workloads has failed. The
                episode is then left as it was.
        """
        named = self.draws.named(options)
        self.reseed(seed)
        self.begin(workload := named or self.draw())
        self.episode.advance()
        info = {"action_mask": self.episode.mask(), "workload": workload.name}
        return self.observe(), self._completed(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Answers the pending decision with its choice number `action`.

        Returns:
            Gymnasium's five values. `info` has the next `action_mask`, the `action` that was taken,
            and whether the given one was `masked`.

        Raises:
            InputError: `action` is not an integer from 0 to 31.
            EpisodeError: No episode is running.
        """
        episode = self._running("step()")
        action = self._checked_action(action, episode.done)
        taken, reward = episode.step(action), 0.0
        info = {"action_mask": episode.mask(), "action": taken, "masked": taken != action}
        if done := episode.done:
            episode.predict(self.scorer.forest)
            (reward,), columns = pay_finished([self])
            info |= {key: value for key, (value,) in zip(OUTCOME_KEYS, columns, strict=True)}
            if self.reward_mode == "model" and len(episode.actions) == 1:
                info["measured_seconds"] = _Unmeasured(math.nan)
        elif self.dense and episode.has_changed:
            episode.predict(self.scorer.forest)
            (reward,) = pay_progress([self])
        return self.observe(), reward, done, False, self._completed(info)

    def action_masks(self) -> Array:
        """Returns which actions are legal, as the booleans that sb3-contrib expects."""
        return self.episode.mask().astype(bool)

    @property
    def decision(self) -> Decision | None:
        """The pending decision, with its `name`, `kind` and `choices`; None after the end."""
        return self._running("asking for the decision").decision

    @property
    def partial(self) -> Schedule:
        """A copy of the schedule so far, which shows every answer that has been given.

        Under a template's rules, the decisions still to come take their `Decision.neutral` answers.
        If the rules would reject that schedule, others are tried, so it builds and runs unless the
        answers so far leave next to no legal completion. Under the open rules for a GPU, it builds
        only if stopping now would not be rejected.
        """
        return self._running("asking for the partial schedule").schedule.copy()

    @property
    def workload(self) -> Workload:
        """The workload of this episode."""
        if self.workloads and not self.episode.has_begun:
            return self.workloads[0]
        return self._running("asking for the workload").space.workload

    @property
    def outcome(self) -> Outcome | None:
        """The last finished episode, with its `candidate` and times. `reset` does not clear it."""
        return None if self._outcome is None else self._made_outcome()

    def _made_outcome(self) -> Outcome:
        assert self._outcome
        self._outcome = self._outcome() if callable(self._outcome) else self._outcome
        return self._outcome

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_outcome": self.outcome}

    @property
    def schedule(self) -> Schedule | None:
        """The schedule of the last episode to finish."""
        return self.outcome.schedule if self.outcome else None

    @property
    def best(self) -> Outcome | None:
        """The current workload's fastest episode. Measured episodes rank before predicted ones."""
        return self.scorer.best(self.workload)

    @property
    def measurements(self) -> int:
        """How many candidates have been sent to the hardware."""
        return self.scorer.measurements

    @property
    def cost_model(self) -> CostModel:
        """The model that predicts the times."""
        return self.scorer.model

    def fork(self) -> MetaScheduleEnv:
        """Returns an environment at the same point of this episode, which steps independently.

        It shares the cost model, the database, `best` and `measurements` with this one.
        """
        twin = copy.copy(self)
        twin.action_space = copy.deepcopy(self.action_space)
        twin._np_random = copy.deepcopy(self._np_random)
        twin.episode, twin.draws = copy.copy(self.episode), copy.copy(self.draws)
        return twin

    def _text(self) -> str:
        return render.as_text(self._running("render()"), self.outcome)

    def _picture(self) -> Array:
        return render.as_picture(self._running("render()"), self.outcome)

    def close(self) -> None:
        """Ends the measuring worker, unless another environment or search is using it."""
        if self.measurements:
            measurer().release(self)


def _endings(envs: Sequence[MetaScheduleEnv], predicted: Sequence[float]) -> list[Ending]:
    return [
        Ending(env.episode.space, env.episode.candidate, env.np_random, seconds)
        for env, seconds in zip(envs, predicted, strict=True)
    ]


def _outcome_of(ready: Prepared, description: tuple[bytes, bytes], seconds: float) -> Outcome:
    assert ready.compiled
    return Outcome(ready.compiled.candidate(*description), OK, seconds)


def _pay_predicted(envs: Sequence[MetaScheduleEnv], predicted: Sequence[float]) -> list[float]:
    """For episodes that compiled code has scored. Making each one's outcome would take longer than
    the rest of a vector environment's work in Python, so that waits until it is read."""
    scorer, rewards = envs[0].scorer, []
    charge(len(envs))
    for env, seconds in zip(envs, predicted, strict=True):
        ready = env.episode.prepared
        env._outcome = partial(_outcome_of, ready, env.episode.description(), seconds)
        scorer.keep_if_best(ready.space, seconds, env._made_outcome)
        if env.reward_function:
            rewards.append(own_reward(env.reward_function, env._made_outcome()) - env.paid)
        else:
            rewards.append(reward_of(ready.roofline_seconds, seconds) - env.paid)
    return rewards


def pay_finished(envs: Sequence[MetaScheduleEnv]) -> tuple[list[float], list[Sequence[Any]]]:
    """Scores the episodes that have just ended, in environments that share a scorer. Returns the
    rewards of their last steps, and their values of each of the `OUTCOME_KEYS`."""
    predicted, count = predictions([env.episode for env in envs]), len(envs)
    if math.inf not in predicted:
        columns: list[Sequence[Any]] = [
            predicted,
            [math.nan] * count,
            [False] * count,
            [OK] * count,
        ]
        return _pay_predicted(envs, predicted), columns
    scorer, rewards = envs[0].scorer, []
    outcomes = scorer.score(_endings(envs, predicted))
    for env, outcome in zip(envs, outcomes, strict=True):
        if scorer.measurements:
            measurer().hold(env)
        env._outcome = outcome
        rewards.append(env._reward_of(outcome) - env.paid)
    return rewards, [[getattr(each, key) for each in outcomes] for key in OUTCOME_KEYS]


def pay_progress(envs: Sequence[MetaScheduleEnv]) -> list[float]:
    """Returns the dense reward of the step that each of these running episodes has just taken."""
    endings, rewards = _endings(envs, predictions([env.episode for env in envs])), []
    for env, (outcome, _) in zip(envs, envs[0].scorer.predict(endings), strict=True):
        if outcome.seconds == math.inf:  # no postprocessor has judged an incremental schedule yet
            outcome = outcome._replace(status=REJECTED)
        total = env._reward_of(outcome)
        total -= math.remainder(total, REWARD_GRAIN)
        rewards.append(total - env.paid)
        env.paid = total
    return rewards
