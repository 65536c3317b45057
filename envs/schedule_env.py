"""`MetaSchedule-v0`: an environment in which an episode schedules one tensor program."""

from __future__ import annotations

import copy
import os
from typing import Any

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import one_of
from metaschedule.cost_model.measuring.measure import measurer, require_measurable
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database
from metaschedule.envs import render
from metaschedule.envs.base import BaseEnv, require_reset
from metaschedule.envs.episode import Episode
from metaschedule.envs.observation import ACTIONS, observation_space
from metaschedule.envs.reward import MODES, Ending, Outcome, Scorer, reward_of
from metaschedule.envs.search.budget import Observation
from metaschedule.envs.space.draft import Decision
from metaschedule.envs.space.presets import Rules, as_rule_set
from metaschedule.envs.space.space import Space
from metaschedule.workloads.compiling import Schedule
from metaschedule.workloads.names import Workloads, as_workload, dataset


class MetaScheduleEnv(BaseEnv):
    """Schedules a tensor program, one decision at each step.

    Actions: `Discrete(32)`. Action `n` takes `decision.choices[n]`. `info["action_mask"]` and
    `action_masks()` mark the legal actions. Any other is mapped to a legal one, and sets
    `info["masked"]`.

    Observations: a `Dict` of flat boxes in [0, 1]. They describe the `computation`, the `target`,
    the `schedule` so far, the pending `decision`, and its `choices`, with a row for each action.

    Reward: 0 until the last step, then `max(0.01, 1 + log2(limit / seconds) / 12)`, where `limit`
    is the workload's roofline time. A schedule that fails gets 0.

    Episode end: terminated when the schedule is complete; never truncated. The last `info` adds
    `predicted_seconds`, `measured_seconds` (NaN if not measured), `disturbed` (whether other work
    on the machine has made that time too long) and `status`.

    Args:
        workload: A `Workload`, its string, a list of them, or a dataset's name. Each episode draws
            one of them.
        target: `"cpu"`, `"cuda"`, or a frozen target such as `"cuda:sm_90"`.
        reward: `"model"` predicts each time, and `"measure"` compiles, checks and times each
            schedule. `"hybrid"` measures about a tenth of them, and refits the model to those.
        rules: `"default"`, `"legacy"`, a list of rules or a `RuleSet`.
        cost_model: `"pretrained"`, `"cold"`, a path, or a model object.
        database: A file that receives the measurements, and whose records train the model. By
            default nothing is read or stored.
        render_mode: `"ansi"` or `"rgb_array"`, which both show the loop nest and the decision.
        hints: With `False`, the rules' weights are hidden, and the `prior` column is 1 for every
            legal action.

    Raises:
        InputError: An argument is invalid, or the reward needs measurements that this machine
            cannot make.
    """

    def __init__(
        self,
        workload: Workloads = "matmul(m=512, n=512, k=512)",
        target: Target | str = "cpu",
        reward: str = "hybrid",
        rules: Rules = "default",
        cost_model: ModelSource = "pretrained",
        database: str | os.PathLike[str] | None = None,
        render_mode: str | None = None,
        hints: bool = True,
    ) -> None:
        self.workloads = dataset(workload)
        self.target = as_target(target)
        self.rules = as_rule_set(rules, self.target, hints)
        super().__init__(one_of("reward", reward, MODES), ACTIONS, render_mode)
        for each in self.workloads:
            self._require_usable(each)
        model = as_cost_model(cost_model, self.target)
        self.scorer = Scorer(
            self.reward_mode,
            model,
            None if database is None else Database(database),
            self.workloads,
        )
        self.observation_space = observation_space()
        self.episode = Episode()
        self._outcome: Outcome | None = None

    def _require_usable(self, workload: Workload) -> None:
        if self.reward_mode != "model":
            require_measurable(workload, self.target)

    def _running(self, call: str) -> Episode:
        return require_reset(self.episode if self.episode.has_begun else None, call)

    def begin(self, workload: Workload | None = None) -> str:
        """Readies an episode on `workload`, or on a random one, and returns that one's name."""
        workload = workload or self.workloads[int(self.np_random.random() * len(self.workloads))]
        self.episode.begin(Space(workload, self.target, self.rules))
        return workload.name

    def ending(self) -> Ending:
        """Returns the finished episode in the form that `Scorer.score` takes."""
        return Ending(self.episode.space, self.episode.candidate, self.np_random)

    def conclude(self, outcome: Outcome) -> tuple[float, dict[str, Any]]:
        """Keeps a scored episode, and returns its reward and what the last `info` adds."""
        if self.scorer.measurements:
            measurer().hold(self)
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
        """Starts an episode.

        Args:
            seed: Seeds the draw of workloads, and the hybrid reward's choice of what to measure.
            options: `{"workload": ...}` picks any workload for this one episode.

        Returns:
            The first observation, and an `info` with `action_mask` and the `workload`'s name.
        """
        super().reset(seed=seed)
        for option in options or ():
            one_of("option", option, ["workload"])
        workload = as_workload(*options.values()) if options else None
        if workload:
            self._require_usable(workload)
        name = self.begin(workload)
        self.episode.advance()
        return self.episode.observe(), {"action_mask": self.episode.mask(), "workload": name}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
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
            reward, last = self.conclude(*self.scorer.score([self.ending()]))
            info |= last
        return episode.observe(), reward, done, False, info

    def action_masks(self) -> Array:
        """Returns which actions are legal, as the booleans that sb3-contrib expects."""
        return self.episode.mask().astype(bool)

    @property
    def decision(self) -> Decision | None:
        """The pending decision, with its `name`, `kind` and `choices`; None after the end."""
        return self._running("asking for the decision").decision

    @property
    def workload(self) -> Workload:
        """The workload of this episode."""
        return self.episode.space.workload if self.episode.has_begun else self.workloads[0]

    @property
    def outcome(self) -> Outcome | None:
        """The last finished episode, with its `candidate` and times. `reset` does not clear it."""
        return self._outcome

    @property
    def schedule(self) -> Schedule | None:
        """The schedule of the last episode to finish."""
        return self._outcome.schedule if self._outcome else None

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
        twin.episode = copy.copy(self.episode)
        return twin

    def _text(self) -> str:
        return render.as_text(self._running("render()"), self._outcome)

    def _picture(self) -> Array:
        return render.as_picture(self._running("render()"), self._outcome)

    def close(self) -> None:
        """Ends the measuring worker, unless another environment or search is using it."""
        if self.measurements:
            measurer().release(self)
