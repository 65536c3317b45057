"""Gymnasium specs that say `nondeterministic` exactly when the reward comes from measurements.

Gymnasium fixes that flag when an id is registered, but here it depends on the `reward` argument.
"""

from __future__ import annotations

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

_DEFAULT_REWARDS: dict[str, str] = {}  # by id


class _RegisteredSpec(EnvSpec):
    """`make_vec` gives a vector environment a copy of this, with the user's arguments put in."""

    @property
    def nondeterministic(self) -> bool:
        return str(self.kwargs.get("reward", _DEFAULT_REWARDS[self.id])).strip().lower() != "model"

    @nondeterministic.setter
    def nondeterministic(self, value: bool) -> None:
        """The dataclass assigns each of its fields, but this one follows from the arguments."""


def register(
    name: str, entry_point: str, default_reward: str, vector_entry_point: str | None = None
) -> None:
    """Registers an id with Gymnasium."""
    _DEFAULT_REWARDS[name] = default_reward
    gym.registry[name] = _RegisteredSpec(name, entry_point, vector_entry_point=vector_entry_point)
