"""Search algorithms, one to a file, behind the one interface of `search.Agent`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from metaschedule.agents.annealing import Annealing
from metaschedule.agents.evolution import Evolution
from metaschedule.agents.mcts import MCTS
from metaschedule.agents.policy import Guidance, Policy
from metaschedule.agents.ppo import PPO
from metaschedule.agents.random_search import RandomSearch
from metaschedule.common.errors import InputError, one_of, whole_number
from metaschedule.envs.search.search import Agent, Search, runs_ahead

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

__all__ = [
    "AGENTS", "MCTS", "PPO", "Agent", "Annealing", "Evolution", "Guidance", "Policy",
    "RandomSearch", "Search", "as_agent", "make_vec_env", "runs_ahead",
]  # fmt: skip

AGENTS: dict[str, Callable[[], Agent]] = {
    "random": RandomSearch,
    "evolution": Evolution,
    "annealing": Annealing,
    "mcts": MCTS,
    "ppo": PPO,
}


def as_agent(given: Agent | str | os.PathLike[str]) -> Agent:
    """Resolves what `tune` takes as its `agent`.

    Args:
        given: A name in `AGENTS`, a policy file's path, or an object with `propose`.

    Returns:
        A new built-in agent, a `PPO` with that policy, or the object itself.

    Raises:
        InputError: `given` is none of those, or the policy file cannot be read.
    """
    if isinstance(given, os.PathLike) or (isinstance(given, str) and {".", os.sep} & set(given)):
        return PPO(policy=Policy.load(given))
    if isinstance(given, str):
        return AGENTS[one_of("agent", given, AGENTS)]()
    if isinstance(given, type) or not callable(getattr(given, "propose", None)):
        raise InputError(f"an agent is a name, or an object with propose(search); got {given!r}")
    return given


def make_vec_env(num_envs: int = 1, seed: int | None = None, **settings: Any) -> VecEnv:
    """Returns the native vector environment as a Stable-Baselines3 `VecEnv`.

    `PPO` and sb3-contrib's `MaskablePPO` take it with no wrapper. An episode's last `info` has its
    `terminal_observation`, and the `episode` statistics that a `Monitor` would add.

    Args:
        num_envs: The number of environments.
        seed: Seeds the first reset: the environments get `seed`, `seed + 1`, and so on.
        **settings: The arguments of `MetaSchedule-v0`, `max_episode_steps` and `threads`.

    Raises:
        InputError: An argument is invalid, or the `rl` extra is not installed.
    """
    try:
        from metaschedule.agents.vec_env import NativeVecEnv  # which imports torch
    except ModuleNotFoundError as error:
        raise InputError(
            f"make_vec_env needs {error.name}: pip install 'metaschedule-gym[rl]'"
        ) from None
    envs = NativeVecEnv(num_envs, [settings])
    if seed is not None:
        envs.seed(whole_number("seed", seed, least=0))
    return envs
