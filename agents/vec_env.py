"""The native vector environment, with the interface that Stable-Baselines3 expects."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError
from metaschedule.envs.table_vector_env import TableVectorEnv
from metaschedule.envs.vector_env import MetaScheduleVectorEnv


def joined(batches: Sequence[Any]) -> Any:
    """Joins batches of observations, which are arrays or dictionaries of them."""
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], dict):
        return {key: joined([each[key] for each in batches]) for key in batches[0]}
    return np.concatenate(batches)


def _split(info: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """Turns Gymnasium's batched `info` into one for each environment."""
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, column in info.items():
        if f"_{key}" in info and not isinstance(column, dict):
            values = column.tolist() if column.ndim == 1 else column
            for n in np.flatnonzero(info[f"_{key}"]).tolist():
                infos[n][key] = values[n]
    return infos


class NativeVecEnv(VecEnv):
    """Joins a native vector environment of `count` environments for each of `settings`."""

    def __init__(self, count: int, settings: Sequence[Mapping[str, Any]]) -> None:
        if any("autoreset_mode" in each for each in settings):
            raise InputError("autoreset_mode cannot be set: a VecEnv resets in the same step")
        kinds = [TableVectorEnv if "task" in each else MetaScheduleVectorEnv for each in settings]
        self.parts: list[Any] = [
            kind(count, AutoresetMode.SAME_STEP, **each)
            for kind, each in zip(kinds, settings, strict=True)
        ]
        self.envs = [env for part in self.parts for env in part.envs]
        super().__init__(len(self.envs), self.envs[0].observation_space, self.envs[0].action_space)
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._start = time.monotonic()

    def reset(self) -> Any:
        starts, count = zip(self._seeds, self._options, strict=True), self.parts[0].num_envs
        started = [part.restart(dict(enumerate(islice(starts, count)))) for part in self.parts]
        self._reset_seeds()
        self._reset_options()
        self._returns[:] = self._lengths[:] = 0
        self.reset_infos = [info for _, infos in started for info in _split(infos, count)]
        return joined([each for each, _ in started])

    def step_async(self, actions: Array) -> None:
        self._actions = np.array_split(actions, len(self.parts))

    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        results = [part.step(a) for part, a in zip(self.parts, self._actions, strict=True)]
        rewards, terminated, truncated = (
            np.concatenate([each[n] for each in results]) for n in (1, 2, 3)
        )
        count, done = self.parts[0].num_envs, terminated | truncated
        infos = [info for each in results for info in _split(each[4], count)]
        lasts = [info for each in results for info in _split(each[4].get("final_info", {}), count)]
        self._returns += rewards
        self._lengths += 1
        for n in np.flatnonzero(done).tolist():
            self.reset_infos[n], infos[n] = infos[n], lasts[n]
            infos[n]["terminal_observation"] = self.reset_infos[n].pop("final_obs")
            infos[n]["episode"] = {
                "r": float(self._returns[n]),
                "l": int(self._lengths[n]),
                "t": time.monotonic() - self._start,
            }
        for info, is_cut in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = is_cut
        self._returns[done] = self._lengths[done] = 0
        return joined([each[0] for each in results]), rewards, done, infos

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **named: Any) -> Any:
        if method_name == "action_masks" and indices is None:
            return [mask for part in self.parts for mask in part.action_masks()]
        return [each(*args, **named) for each in self.get_attr(method_name, indices)]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs[n], attr_name) for n in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        for n in self._get_indices(indices):
            setattr(self.envs[n], attr_name, value)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        """It reports each episode's statistics, as environments in a `Monitor` do."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> list[Any]:
        return [env.render() for env in self.envs]

    def close(self) -> None:
        for part in self.parts:
            part.close()
