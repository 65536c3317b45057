"""The vector environment of `MetaSchedule-v0`, which runs several episodes in one process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError, one_of, whole_number
from metaschedule.envs import observation
from metaschedule.envs.base import EpisodeError, require_reset
from metaschedule.envs.episode import ACTIONS, Episode
from metaschedule.envs.schedule_env import MASKS, MetaScheduleEnv
from metaschedule.envs.search.budget import Observation

_VECTOR_ARGUMENTS = (
    "num_envs", "vectorization_mode", "autoreset_mode", "max_episode_steps", "disable_env_checker",
)  # fmt: skip


class MetaScheduleVectorEnv(VectorEnv[Observation, Array, Array]):
    """What `gym.make_vec("MetaSchedule-v0", n)` returns.

    It steps as a `SyncVectorEnv` would, but its environments share one cost model, `best` and
    `measurements`, and the episodes that end in the same step are scored as one batch.

    Args:
        num_envs: The number of environments.
        autoreset_mode: Gymnasium's `"NextStep"`, `"SameStep"` or `"Disabled"`.
        max_episode_steps: Truncates episodes after that many steps, as `TimeLimit` does.
        disable_env_checker: Has no effect, because no checker wraps these environments.
        **settings: The arguments of `MetaScheduleEnv`.

    Raises:
        InputError: An argument is invalid.
    """

    metadata = MetaScheduleEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        disable_env_checker: bool | None = None,
        **settings: Any,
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
        first = MetaScheduleEnv(**settings)
        self.envs = [first, *(first.fork() for _ in range(self.num_envs - 1))]
        self.render_mode = first.render_mode
        self.single_action_space = first.action_space
        self.single_observation_space = first.observation_space
        self.action_space = batch_space(first.action_space, self.num_envs)
        self.observation_space = batch_space(first.observation_space, self.num_envs)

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

    def _observe(self) -> Observation:
        return observation.batched([env.observer for env in self.envs])

    def _masks(self) -> Array:
        return MASKS[[len(env.observer.episode.options) for env in self.envs]]

    def action_masks(self) -> Array:
        """Returns which actions are legal, as a row of booleans for each environment."""
        return self._masks().astype(bool)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Observation, dict[str, Any]]:
        """Starts an episode in each environment.

        Args:
            seed: A seed for each environment, or an integer `s` that stands for `s, s + 1, ...`.
            options: `"reset_mask"`, a boolean for each environment, resets only those that it
                marks. The other options go to each environment that is reset.

        Returns:
            The batched observations and `info`.

        Raises:
            InputError: The seeds or the mask do not match `num_envs`.
            EpisodeError: The first reset leaves out an environment.
        """
        seeds: Any = seed
        if seed is None or isinstance(seed, Integral):
            seeds = [None if seed is None else int(seed) + n for n in range(self.num_envs)]
        if np.shape(seeds) != (self.num_envs,):
            raise InputError(f"expected one seed or {self.num_envs} seeds, got {seed!r}")
        options = dict(options or {})
        mask = np.asarray(given := options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise InputError(
                f"reset_mask must be {self.num_envs} booleans, of which at least one is true; "
                f"got {given!r}"
            )
        if not all(marked or env.has_begun for marked, env in zip(mask, self.envs, strict=True)):
            raise EpisodeError("the first reset() must reset all the environments")
        infos: dict[str, Any] = {}
        for n in np.flatnonzero(mask).tolist():
            own = int(seeds[n]) if isinstance(seeds[n], Integral) else seeds[n]
            self._add_info(infos, self.envs[n].reset(seed=own, options=options)[1], n)
        return self._observe(), infos

    def _is_over(self, episode: Episode) -> bool:
        return episode.done or len(episode.actions) == self.max_episode_steps

    def _checked(self, actions: Array) -> list[int | None]:
        """Each environment's action, or None where the episode is over, so that it is ignored."""
        over = [self._is_over(require_reset(env._observer, "step()").episode) for env in self.envs]
        if any(over) and self.autoreset_mode == AutoresetMode.DISABLED:
            raise EpisodeError(
                f"the episodes of the environments {np.flatnonzero(over).tolist()} have ended, and "
                'autoreset is disabled; call reset(options={"reset_mask": ended}) first'
            )
        given, count = np.asarray(actions), self.num_envs
        if given.shape in ((count,), (count, 1)) and given.dtype.kind in "iu":
            pairs = zip(over, given.ravel().tolist(), strict=True)
            wanted = [None if ignored else action for ignored, action in pairs]
            if all(action is None or 0 <= action < ACTIONS for action in wanted):
                return wanted
        raise InputError(f"expected {count} integers from 0 to {ACTIONS - 1}, got {actions!r}")

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, dict[str, Any]]:
        """Takes an action in each environment, and returns Gymnasium's five batched values.

        Raises:
            InputError: `actions` is not `num_envs` integers from 0 to 31.
            EpisodeError: An environment needs a reset, and autoreset will not give it one.
        """
        wanted, count = self._checked(actions), self.num_envs
        taken, rewards = np.zeros(count, int), np.zeros(count)
        stepped, masked, terminated, truncated = (np.zeros(count, bool) for _ in range(4))
        infos: dict[str, Any] = {}
        ended: dict[int, dict[str, Any]] = {}  # what the last `info` of each adds
        for n, (env, action) in enumerate(zip(self.envs, wanted, strict=True)):
            if action is None:
                self._add_info(infos, {"workload": env.begin().name}, n)
                continue
            episode = env.observer.episode
            taken[n] = legal = episode.legal(action)
            stepped[n], masked[n] = True, legal != action
            env.observer.step(legal)
            if self._is_over(episode):
                terminated[n], ended[n] = episode.done, {}
                truncated[n] = len(episode.actions) == self.max_episode_steps
        complete = [n for n in ended if terminated[n]]
        outcomes = self.envs[0].scorer.score([self.envs[n].ending() for n in complete])
        for n, outcome in zip(complete, outcomes, strict=True):
            rewards[n], ended[n] = self.envs[n].conclude(outcome)
        for n, info in ended.items():
            if self.autoreset_mode == AutoresetMode.SAME_STEP:
                env, stepped[n] = self.envs[n], False
                info |= {
                    "action_mask": MASKS[len(env.observer.episode.options)],
                    "action": int(taken[n]),
                    "masked": bool(masked[n]),
                }
                last = {"final_obs": env.observer.observe(), "final_info": info}
                info = last | {"workload": env.begin().name}
            self._add_info(infos, info, n)
        infos |= {"action_mask": self._masks(), "_action_mask": np.ones(count, bool)}
        if stepped.any():
            infos |= {"action": taken * stepped, "_action": stepped}
            infos |= {"masked": masked & stepped, "_masked": stepped.copy()}
        return self._observe(), rewards, terminated, truncated, infos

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
