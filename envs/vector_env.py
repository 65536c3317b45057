"""Several episodes of `MetaSchedule-v0` in one process. Those that end together are one batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from metaschedule.codegen.errors import InputError, whole_number
from metaschedule.codegen.language.dtypes import Array
from metaschedule.envs import observation
from metaschedule.envs.episode import ACTIONS
from metaschedule.envs.schedule_env import MASKS, EpisodeError, MetaScheduleEnv, Observation


class MetaScheduleVectorEnv(VectorEnv[Observation, Array, Array]):
    """What `gym.make_vec("MetaSchedule-v0", n)` gives. It steps as a `SyncVectorEnv` would, but its
    environments share one cost model, `best` and count of `measurements`.

    Args:
        autoreset_mode: Gymnasium's `"NextStep"` or `"SameStep"`.
        settings: those of `MetaScheduleEnv`.
    """

    metadata = MetaScheduleEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        modes = (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)
        if autoreset_mode not in (*modes, *(mode.value for mode in modes)):
            raise InputError(f"autoreset_mode must be NextStep or SameStep, got {autoreset_mode!r}")
        self.num_envs = whole_number("num_envs", num_envs)
        self.metadata = self.metadata | {"autoreset_mode": AutoresetMode(autoreset_mode)}
        first = MetaScheduleEnv(**settings)
        self.envs = [first, *(first.fork() for _ in range(self.num_envs - 1))]
        self.render_mode = first.render_mode
        self.single_action_space = first.action_space
        self.single_observation_space = first.observation_space
        self.action_space = batch_space(first.action_space, self.num_envs)
        self.observation_space = batch_space(first.observation_space, self.num_envs)

    def _observe(self) -> Observation:
        return observation.batched([env.observer for env in self.envs])

    def _masks(self) -> Array:
        return MASKS[[len(env.observer.episode.options) for env in self.envs]]

    def action_masks(self) -> Array:
        """A row of booleans for each environment."""
        return self._masks().astype(bool)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Observation, dict[str, Any]]:
        """An integer seeds the environments with itself and those after it."""
        if seed is None or isinstance(seed, int):
            super().reset(seed=seed)
            seed = [None if seed is None else seed + n for n in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise InputError(f"expected {self.num_envs} seeds, got {len(seed)}")
        infos: dict[str, Any] = {}
        for n, env in enumerate(self.envs):
            self._add_info(infos, env.reset(seed=seed[n], options=options)[1], n)
        return self._observe(), infos

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, dict[str, Any]]:
        given, count = np.asarray(actions), self.num_envs
        if given.shape != (count,) or given.dtype.kind not in "iu" or (given // ACTIONS).any():
            raise InputError(f"expected {count} integers from 0 to {ACTIONS - 1}, got {actions!r}")
        if not all(env.has_begun for env in self.envs):
            raise EpisodeError("call reset() before step()")
        taken, stepped = np.zeros(count, int), np.ones(count, bool)
        rewards, done = np.zeros(count), np.zeros(count, bool)
        infos: dict[str, Any] = {}
        ended: list[int] = []
        for n, (env, action) in enumerate(zip(self.envs, given.tolist(), strict=True)):
            episode = env.observer.episode
            if episode.done:
                stepped[n] = False
                self._add_info(infos, {"workload": env.begin().name}, n)
                continue
            taken[n] = legal = episode.legal(action)
            env.observer.step(legal)
            if episode.done:
                ended.append(n)
        outcomes = self.envs[0].scorer.score([self.envs[n].ending() for n in ended])
        for n, outcome in zip(ended, outcomes, strict=True):
            env, done[n] = self.envs[n], True
            rewards[n], info = env.conclude(outcome)
            if self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP:
                stepped[n], action = False, int(taken[n])
                info |= {
                    "action_mask": MASKS[0],
                    "action": action,
                    "masked": action != int(given[n]),
                }
                last = {"final_obs": env.observer.observe(), "final_info": info}
                info = last | {"workload": env.begin().name}
            self._add_info(infos, info, n)
        infos |= {"action_mask": self._masks(), "_action_mask": np.ones(count, bool)}
        if stepped.any():
            infos |= {"action": taken * stepped, "_action": stepped}
            infos |= {"masked": (taken != given) & stepped, "_masked": stepped.copy()}
        return self._observe(), rewards, done, np.zeros(count, bool), infos

    def call(self, name: str, *args: Any, **keywords: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or reads an attribute."""
        found = (getattr(env, name) for env in self.envs)
        return tuple(each(*args, **keywords) if callable(each) else each for each in found)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self.envs[0].close()
