"""What the native vector environments share: their arguments, checks and access to attributes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError, one_of, whole_number
from metaschedule.envs.base import BaseEnv, EpisodeError, require_reset
from metaschedule.envs.drawing import checked_options
from metaschedule.envs.schedule_env import MetaScheduleEnv
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.table_env import TableEnv

Env = TypeVar("Env", MetaScheduleEnv, TableEnv)
_VECTOR_ARGUMENTS = (
    "num_envs", "vectorization_mode", "autoreset_mode", "max_episode_steps", "disable_env_checker",
    "threads",
)  # fmt: skip


class BaseVectorEnv(VectorEnv[Any, Array, Array], ABC, Generic[Env]):
    """Steps forks of one environment together."""

    metadata = BaseEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self, num_envs: int, autoreset_mode: AutoresetMode | str, max_episode_steps: int | None
    ) -> None:
        if not isinstance(autoreset_mode, AutoresetMode):
            names = [mode.value for mode in AutoresetMode]
            autoreset_mode = AutoresetMode(one_of("autoreset_mode", autoreset_mode, names))
        self.autoreset_mode = autoreset_mode
        self.metadata = self.metadata | {"autoreset_mode": autoreset_mode}
        self.num_envs = whole_number("num_envs", num_envs)
        self.max_episode_steps = (
            None
            if max_episode_steps in (None, -1)  # `gym.make` takes -1 for no limit
            else whole_number("max_episode_steps", max_episode_steps)
        )
        self._spec: EnvSpec | None = None

    def _take(self, envs: list[Env]) -> None:
        self.envs: list[Env] = envs
        first = envs[0]
        self.render_mode = first.render_mode
        self.single_action_space = first.action_space
        self.single_observation_space = first.observation_space
        self.action_space = batch_space(first.action_space, self.num_envs)
        self.observation_space = batch_space(first.observation_space, self.num_envs)

    @abstractmethod
    def _begun(self) -> Array:
        """Which environments have been reset."""

    @abstractmethod
    def _blank_info(self) -> dict[str, Any]:
        """The value, or the column, that stands for each key that an `info` may lack."""

    @abstractmethod
    def restart(
        self, starts: Mapping[int, tuple[int | None, Mapping[str, Any] | None]]
    ) -> tuple[Any, dict[str, Any]]:
        """As `reset`, given the seed and the options of each environment, by its number."""

    @property
    def spec(self) -> EnvSpec | None:
        """How to make this vector environment again. Each of `envs` has a spec of its own."""
        return self._spec

    @spec.setter
    def spec(self, given: EnvSpec | None) -> None:
        limit, measures = self.max_episode_steps, self.envs[0].reward_mode != "model"
        self._spec = given and replace(given, nondeterministic=measures)
        own = {k: v for k, v in given.kwargs.items() if k not in _VECTOR_ARGUMENTS} if given else {}
        self.set_attr("spec", given and replace(given, kwargs=own, max_episode_steps=limit))

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """The generator of each environment."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment."""
        return self.get_attr("np_random_seed")

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Starts an episode in each environment.

        Args:
            seed: A seed for each environment, or an integer `s` that stands for `s, s + 1, ...`.
            options: `"reset_mask"`, a boolean for each environment, resets only those that it
                marks. The other options go to each environment that is reset.

        Returns:
            The batched observations and `info`.

        Raises:
            InputError: The seeds or the mask do not match `num_envs`, an option is invalid, or the
                function that makes workloads has failed. No episode has then changed.
            EpisodeError: The first reset leaves out an environment.
        """
        seeds: Any = seed
        if seed is None or isinstance(seed, Integral):
            seeds = [None if seed is None else int(seed) + n for n in range(self.num_envs)]
        if np.shape(seeds) != (self.num_envs,):
            raise InputError(f"expected one seed or {self.num_envs} seeds, got {seed!r}")
        options = checked_options(options)
        mask = np.asarray(given := options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise InputError(
                f"reset_mask must be {self.num_envs} booleans, of which at least one is true; "
                f"got {given!r}"
            )
        if not (mask | self._begun()).all():
            raise EpisodeError("the first reset() must reset all the environments")
        return self.restart({n: (seeds[n], options) for n in np.flatnonzero(mask).tolist()})

    def _completed(self, info: dict[str, Any], present: Array) -> dict[str, Any]:
        """With `mask_in_observation`, gives every key to the environments that are `present`."""
        if not self.envs[0].mask_in_observation:
            return info
        for key, blank in self._blank_info().items():
            column = np.full(self.num_envs, blank, object if isinstance(blank, str) else None)
            column[~present] = None if column.dtype == object else 0
            if key in info:
                np.copyto(column, info[key], where=info[f"_{key}"])
            info |= {key: column, f"_{key}": present.copy()}
        return info

    def _stacked(self) -> Any:
        """Each environment's own observation, in one batch."""
        space, each = self.single_observation_space, [env.observe() for env in self.envs]
        batch: Any = create_empty_array(space, self.num_envs)
        try:
            return concatenate(space, each, batch)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"an observation does not fit its space, {space}: {error!r}") from None

    def _checked(self, actions: Array, over: Array) -> Array:
        """Each environment's action. Where the episode is over, it is ignored."""
        require_reset(np.count_nonzero(self._begun()) == self.num_envs or None, "step()")
        if self.autoreset_mode == AutoresetMode.DISABLED and over.any():
            raise EpisodeError(
                f"the episodes of the environments {np.flatnonzero(over).tolist()} have ended, and "
                'autoreset is disabled; call reset(options={"reset_mask": ended}) first'
            )
        given, count = np.asarray(actions), self.num_envs
        if given.shape in ((count,), (count, 1)) and given.dtype.kind in "iu":
            wanted = given.astype(np.int64).ravel()
            wanted[over] = 0
            if not np.count_nonzero(wanted.view(np.uint64) >= ACTIONS):  # or is negative
                return wanted
        raise InputError(f"expected {count} integers from 0 to {ACTIONS - 1}, got {actions!r}")

    def _columns(self, rows: list[int], **entries: Sequence[Any]) -> dict[str, Array]:
        """Entries of `info` for some of the environments, with masks, as Gymnasium has them."""
        if not rows:
            return {}
        info, at, present = {}, np.array(rows), np.zeros(self.num_envs, bool)
        present[at] = True
        for key, values in entries.items():
            kind = type(values[0])
            is_number = kind in (bool, int, float)
            column = np.zeros(self.num_envs, kind) if is_number else np.empty(self.num_envs, object)
            column[at] = values if is_number else np.fromiter(values, object, len(rows))
            info[key], info[f"_{key}"] = column, present.copy()
        return info

    def call(self, name: str, *args: Any, **keywords: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or reads an attribute."""
        found = (getattr(env, name) for env in self.envs)
        return tuple(each(*args, **keywords) if callable(each) else each for each in found)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns an attribute of each environment."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each environment. A list or a tuple has a value for each."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(
                f"set_attr takes one value, or a list or tuple of {self.num_envs}; "
                f"got {len(values)} values"
            )
        for env, value in zip(self.envs, values, strict=True):
            setattr(env, name, value)

    def render(self) -> tuple[Any, ...]:
        """Returns each environment's rendering."""
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        """Closes each environment."""
        self.call("close")
