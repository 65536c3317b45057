"""What the environments share: their checks of a call, their spec and their render modes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import Error, one_of
from metaschedule.envs.search.budget import checked_action

State = TypeVar("State")


class EpisodeError(Error, RuntimeError, gym.error.ResetNeeded):
    """The environment was called before `reset()`, or after its episode had ended."""


def require_reset(state: State | None, call: str) -> State:
    """Returns an episode's state, which is None until the environment has been reset."""
    if state is None:
        raise EpisodeError(f"call reset() before {call}")
    return state


class BaseEnv(gym.Env[Any, Any], ABC):
    """An environment with discrete actions, whose reward is predicted or measured."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # noqa: RUF012
    _spec: EnvSpec | None = None

    def __init__(self, reward_mode: str, actions: int, render_mode: str | None) -> None:
        self.reward_mode = reward_mode
        self.action_space = gym.spaces.Discrete(actions)
        self._actions = actions
        if render_mode is not None:
            self.render_mode = one_of("render mode", render_mode, self.metadata["render_modes"])

    @property
    def spec(self) -> EnvSpec | None:
        """Gymnasium's spec, which is `nondeterministic` if the reward uses measurements."""
        return self._spec

    @spec.setter
    def spec(self, given: EnvSpec | None) -> None:
        self._spec = given and replace(given, nondeterministic=self.reward_mode != "model")

    def _checked_action(self, action: Any, has_ended: bool) -> int:
        if has_ended:
            raise EpisodeError("the episode has ended; call reset() before another step()")
        return checked_action(action, self._actions)

    @abstractmethod
    def _text(self) -> str: ...

    @abstractmethod
    def _picture(self) -> Array: ...

    def render(self) -> Any:
        """Returns the episode as a string for `"ansi"`, or as an image for `"rgb_array"`."""
        if self.render_mode is None:
            gym.logger.warn('render() needs a mode: gym.make(..., render_mode="ansi")')
            return None
        return self._text() if self.render_mode == "ansi" else self._picture()
