"""The vector environment of `MetaSchedule-v0`, which runs several episodes in one process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, whole_number
from metaschedule.envs.episode import Batch
from metaschedule.envs.observers import flat, with_mask
from metaschedule.envs.schedule_env import (
    BLANK_INFO,
    OUTCOME_KEYS,
    MetaScheduleEnv,
    pay_finished,
    pay_progress,
)
from metaschedule.envs.stepping import ASKING, ENDED
from metaschedule.envs.vector_base import BaseVectorEnv


class MetaScheduleVectorEnv(BaseVectorEnv[MetaScheduleEnv]):
    """What `gym.make_vec("MetaSchedule-v0", n)` returns.

    It steps as a `SyncVectorEnv` would, but its environments share one cost model, `best`,
    `measurements` and the turn of `order="cycle"`. The episodes that end in the same step are
    scored as one batch.

    Args:
        num_envs: The number of environments.
        autoreset_mode: Gymnasium's `"NextStep"`, `"SameStep"` or `"Disabled"`.
        max_episode_steps: Truncates episodes after that many steps, as `TimeLimit` does.
        disable_env_checker: Has no effect, because no checker wraps these environments.
        threads: How many threads step the episodes. The results are the same for any number.
        **settings: The arguments of `MetaScheduleEnv`.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        disable_env_checker: bool | None = None,
        threads: int = 1,
        **settings: Any,
    ) -> None:
        super().__init__(num_envs, autoreset_mode, max_episode_steps)
        first = MetaScheduleEnv(**settings)
        self._take([first, *(first.fork() for _ in range(self.num_envs - 1))])
        self.set_attr("draws", first.draws)
        self._batch = Batch([env.episode for env in self.envs], whole_number("threads", threads))

    def action_masks(self) -> Array:
        """Returns which actions are legal, as a row of booleans for each environment."""
        return self._batch.masks.astype(bool)

    def restart(
        self, starts: Mapping[int, tuple[int | None, Mapping[str, Any] | None]]
    ) -> tuple[Any, dict[str, Any]]:
        """As `reset`, given the seed and the options of each environment, by its number."""
        named = [self.envs[n].draws.named(options) for n, (_, options) in starts.items()]
        for n, (seed, _) in starts.items():
            self.envs[n].reseed(int(seed) if isinstance(seed, Integral) else seed)
        info = self._begin(list(starts), named)
        self._batch.advance()
        marked = info["_workload"].copy()
        info |= {"action_mask": self._batch.masks * marked[:, None], "_action_mask": marked}
        return self._observe(), self._completed(info, marked)

    @property
    def _is_flat(self) -> bool:
        return self.envs[0].observer.observe is flat

    def _observe(self) -> Any:
        first = self.envs[0]
        if self._is_flat or first.observer.observe_all:
            in_one_call = first.observer.observe_all
            found = in_one_call(self.envs) if in_one_call else self._batch.observe()
            return with_mask(found, self._batch.masks) if first.mask_in_observation else found
        return self._stacked()

    def _begun(self) -> Array:
        return np.asarray((self._batch.status == ASKING) | (self._batch.status == ENDED))

    def _blank_info(self) -> dict[str, Any]:
        names = np.array([env.episode.space.workload.name for env in self.envs], object)
        return BLANK_INFO | {"workload": names}

    def _over(self) -> tuple[Array, Array]:
        """Which episodes have ended, and which are at the limit of steps."""
        limit, batch = self.max_episode_steps, self._batch
        are_cut = batch.slots["steps"] == limit if limit else np.zeros(self.num_envs, bool)
        return batch.status == ENDED, are_cut

    def _begin(self, rows: list[int], named: Sequence[Workload | None] = ()) -> dict[str, Array]:
        """All the workloads are drawn first, so that a failure leaves every episode as it was."""
        envs = [self.envs[n] for n in rows]
        workloads = [given or env.draw() for env, given in zip_longest(envs, named)]
        for env, workload in zip(envs, workloads, strict=True):
            env.begin(workload)
        return self._columns(rows, workload=[each.name for each in workloads])

    def _of_actions(self, wanted: Array, stepped: Array) -> dict[str, Array]:
        if not np.count_nonzero(stepped):
            return {}
        taken = np.where(stepped, self._batch.slots["taken"], 0)
        info = {"action": taken, "masked": (taken != wanted) & stepped}
        return info | {"_action": stepped.copy(), "_masked": stepped.copy()}

    def _pay(self, terminated: Array, stepped: Array) -> tuple[Array, dict[str, Array]]:
        """Returns the rewards, and what the last `info` of the `terminated` episodes adds."""
        rewards = np.zeros(self.num_envs)
        if self.envs[0].dense:
            changed = (self._batch.slots["has_changed"] != 0) & stepped & ~terminated
            if rows := changed.nonzero()[0].tolist():
                rewards[rows] = pay_progress([self.envs[n] for n in rows])
        if not (rows := terminated.nonzero()[0].tolist()):
            return rewards, {}
        rewards[rows], columns = pay_finished([self.envs[n] for n in rows])
        return rewards, self._columns(rows, **dict(zip(OUTCOME_KEYS, columns, strict=True)))

    def _start_again(self, ended: Array, last: dict[str, Array], paid: Array) -> dict[str, Any]:
        """For the mode `"SameStep"`. `last` is the `info` of the episodes that have ended, and
        `paid` is what this step has added to each environment's `paid`."""
        rows, masks = np.flatnonzero(ended).tolist(), self._batch.masks * ended[:, None]
        last |= {"action_mask": masks, "_action_mask": ended.copy()}
        last = self._completed(last, ended)
        info = self._columns(rows, final_obs=[self.envs[n].observe() for n in rows])
        try:
            begun = self._begin(rows)
        except InputError:  # no workload could be drawn, so the step is taken back
            for env, reward in zip(self.envs, paid.tolist(), strict=True):
                env.episode.undo()
                env.paid -= reward
            raise
        self._batch.advance(observes=self._is_flat)
        return {**info, "final_info": last, "_final_info": ended, **begun}

    def step(self, actions: Array) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Takes an action in each environment, and returns Gymnasium's five batched values.

        Raises:
            InputError: `actions` is not `num_envs` integers from 0 to 31, or the function that
                makes workloads has failed. No episode has then changed.
            EpisodeError: An environment needs a reset, and autoreset will not give it one.
        """
        over = np.logical_or(*self._over())
        wanted, stepped = self._checked(actions, over), ~over
        restarts_now = self.autoreset_mode == AutoresetMode.SAME_STEP
        info: dict[str, Any] = self._begin(over.nonzero()[0].tolist())
        first, observes = self.envs[0], self._is_flat and not restarts_now
        self._batch.advance(wanted, first.scorer.forest, first.dense, observes)
        terminated, truncated = self._over()
        (rewards, last), ended = self._pay(terminated, stepped), terminated | truncated
        if restarts_now and ended.any():
            info |= self._of_actions(wanted, stepped & ~ended)
            last |= self._of_actions(wanted, ended)
            info |= self._start_again(ended, last, rewards * ~terminated)
        else:
            info |= last | self._of_actions(wanted, stepped)
        everyone = np.ones(self.num_envs, bool)
        info |= {"action_mask": self._batch.masks.copy(), "_action_mask": everyone}
        return self._observe(), rewards, terminated, truncated, self._completed(info, everyone)
