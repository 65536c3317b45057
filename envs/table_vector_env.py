"""The vector environment of `MetaScheduleTable-v0`, whose step is a few operations on arrays."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from metaschedule.codegen.language.dtypes import Array
from metaschedule.cost_model.usage import count_kernels
from metaschedule.envs.observers import with_mask
from metaschedule.envs.table_env import BLANK_TABLE_INFO, TableEnv
from metaschedule.envs.tables.episodes import UNBEGUN
from metaschedule.envs.vector_base import BaseVectorEnv


def _marked(present: Array, **columns: Array) -> dict[str, Any]:
    """Entries of `info` with their masks. The columns are blank where they are not `present`."""
    return columns | {f"_{key}": present.copy() for key in columns}


class TableVectorEnv(BaseVectorEnv[TableEnv]):
    """What `gym.make_vec("MetaScheduleTable-v0", n)` returns.

    It steps as a `SyncVectorEnv` would, but its environments share the turn of `order="cycle"`.

    Args:
        num_envs: The number of environments.
        autoreset_mode: Gymnasium's `"NextStep"`, `"SameStep"` or `"Disabled"`.
        max_episode_steps: Truncates episodes after that many steps, as `TimeLimit` does.
        disable_env_checker: Has no effect, because no checker wraps these environments.
        **settings: The arguments of `TableEnv`.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        disable_env_checker: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(num_envs, autoreset_mode, max_episode_steps)
        envs, self._batch = TableEnv(**settings).forks(self.num_envs)
        self._take(envs)
        self._nodes, tables = self._batch.nodes, envs[0].tables
        self._names = {  # the last of each is for the environments that have not just begun
            "workload": np.array([*(each.workload.name for each in tables), None], object),
            "task": np.array([*(each.name for each in tables), None], object),
        }

    def action_masks(self) -> Array:
        """Returns which actions are legal, as a row of booleans for each environment."""
        return self._batch.masks.astype(bool)

    def _begun(self) -> Array:
        return np.asarray(self._batch.at != UNBEGUN)

    def _blank_info(self) -> dict[str, Any]:
        tasks = self._nodes.task[self._batch.at]
        return BLANK_TABLE_INFO | {key: names[tasks] for key, names in self._names.items()}

    def _observe(self, masks: Array) -> Any:
        if not self.envs[0].is_flat:
            return self._stacked()
        found = self._nodes.observe(self._batch.at)
        return with_mask(found, masks) if self.envs[0].mask_in_observation else found

    def _begin(self, marked: Array, named: list[int] | None = None) -> dict[str, Any]:
        """Starts episodes, on the tables that are `named` or else drawn. Returns their `info`."""
        if not len(rows := marked.nonzero()[0]):
            return {}
        tasks, envs = np.full(self.num_envs, -1), self.envs
        tasks[rows] = named or (
            [envs[n].draw() for n in rows.tolist()] if envs[0].tables[1:] else 0
        )
        self._batch.at[rows], self._batch.steps[rows] = self._nodes.roots[tasks[rows]], 0
        return _marked(marked, **{key: names[tasks] for key, names in self._names.items()})

    def restart(
        self, starts: Mapping[int, tuple[int | None, Mapping[str, Any] | None]]
    ) -> tuple[Any, dict[str, Any]]:
        """As `reset`, given the seed and the options of each environment, by its number."""
        named = {n: self.envs[n].named(starts[n][1]) for n in sorted(starts)}
        for n, (seed, _) in starts.items():
            self.envs[n].reseed(int(seed) if isinstance(seed, Integral) else seed)
        marked = np.isin(np.arange(self.num_envs), list(starts))
        info = self._begin(
            marked, [self.envs[n].draw() if e is None else e for n, e in named.items()]
        )
        masks = self._batch.masks
        info |= _marked(marked, action_mask=masks * marked[:, None])
        return self._observe(masks), self._completed(info, marked)

    def _over(self) -> tuple[Array, Array]:
        """Which episodes have ended, and which are at the limit of steps."""
        limit, batch = self.max_episode_steps, self._batch
        return batch.legal == 0, batch.steps == limit if limit else np.zeros(self.num_envs, bool)

    def _pay(self, terminated: Array) -> tuple[Array, dict[str, Any]]:
        """Returns the rewards, and what the last `info` of the `terminated` episodes adds."""
        if not (count := np.count_nonzero(terminated)):
            return np.zeros(self.num_envs), {}
        count_kernels(int(count))
        nodes, batch = self._nodes, self._batch
        results = nodes.results.take(batch.at, 0)
        if self.envs[0].noise:
            rows = terminated.nonzero()[0]
            draws = np.array([self.envs[n].np_random.random() for n in rows.tolist()])
            results[rows] = nodes.replayed(batch.at[rows], draws)
        rewards, predicted, measured, regret, cost = results.T.copy()
        batch.clocks += cost
        return rewards, _marked(
            terminated, predicted_seconds=predicted, measured_seconds=measured,
            disturbed=np.zeros(self.num_envs, bool), status=nodes.status[batch.at], regret=regret,
            clock=batch.clocks * terminated,
        )  # fmt: skip

    def step(self, actions: Array) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Takes an action in each environment, and returns Gymnasium's five batched values.

        Raises:
            InputError: `actions` is not `num_envs` integers from 0 to 31.
            EpisodeError: An environment needs a reset, and autoreset will not give it one.
        """
        over = np.logical_or(*self._over())
        wanted, stepped = self._checked(actions, over), ~over
        taken = self._batch.advance(wanted)

        def of_actions(present: Array) -> dict[str, Any]:
            if not np.count_nonzero(present):
                return {}
            return _marked(present, action=taken * present, masked=(taken != wanted) & present)

        info = self._begin(over)
        terminated, truncated = self._over()
        (rewards, last), ended = self._pay(terminated), terminated | truncated
        if self.autoreset_mode == AutoresetMode.SAME_STEP and np.count_nonzero(ended):
            masks, rows = self._batch.masks * ended[:, None], ended.nonzero()[0].tolist()
            last |= of_actions(ended) | _marked(ended, action_mask=masks)
            info |= {"final_info": self._completed(last, ended), "_final_info": ended}
            info |= self._columns(rows, final_obs=[self.envs[n].observe() for n in rows])
            info |= of_actions(stepped & ~ended) | self._begin(ended)
        else:
            info |= last | of_actions(stepped)
        everyone, masks = np.ones(self.num_envs, bool), self._batch.masks
        info |= {"action_mask": masks, "_action_mask": everyone}
        return self._observe(masks), rewards, terminated, truncated, self._completed(info, everyone)
