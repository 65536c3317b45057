"""Search algorithms, one to a file, behind the one interface of `search.Agent`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from metaschedule.agents.actor import Actor, is_policy
from metaschedule.agents.annealing import Annealing
from metaschedule.agents.descent import Descent
from metaschedule.agents.evolution import Evolution
from metaschedule.agents.graph_policy.policy import GRAPH_POLICY, GraphPolicy
from metaschedule.agents.greedy import Greedy
from metaschedule.agents.mcts import MCTS
from metaschedule.agents.policy import Guidance, Policy
from metaschedule.agents.ppo import PPO
from metaschedule.agents.random_search import RandomSearch
from metaschedule.agents.tpe import Optuna
from metaschedule.common.errors import InputError, one_of, whole_number
from metaschedule.envs.search.search import Agent, Search, runs_ahead

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

__all__ = [
    "AGENTS", "MCTS", "PPO", "Actor", "Agent", "Annealing", "Descent", "Evolution",
    "GraphPolicy", "Greedy", "Guidance", "Optuna", "Policy", "RandomSearch", "Search", "as_agent",
    "make_vec_env", "runs_ahead",
]  # fmt: skip

AGENTS: dict[str, Callable[[], Agent]] = {
    "random": RandomSearch,
    "evolution": Evolution,
    "annealing": Annealing,
    "mcts": MCTS,
    "ppo": PPO,
    "greedy": Greedy,
    "descent": Descent,
    "optuna": Optuna,
}
_PICKLES = (".zip", ".pkl", ".pickle", ".pt", ".pth")
# What `as_agent` takes. The last is an object with `predict`, which has no type of its own.
AgentSource: TypeAlias = Agent | str | os.PathLike[str] | Policy | Callable[..., Any] | Any


def _policy_file(path: str | os.PathLike[str]) -> Policy | GraphPolicy:
    if os.fspath(path).strip().lower().endswith(_PICKLES):
        raise InputError(
            f"{path} is not opened: a file of Stable-Baselines3 or torch holds a pickle, which can "
            "run any code. If you trust it, load it in Python and give the model itself as the "
            "agent. The command line takes that as mine.py:model"
        )
    return GraphPolicy.load(path) if GRAPH_POLICY.is_kind_of(path) else Policy.load(path)


def as_agent(given: AgentSource) -> Agent:
    """Resolves what `tune` takes as its `agent`.

    Args:
        given: A name in `AGENTS`, an object with `propose`, a `Policy`, a `GraphPolicy` or the
            path of either's file, a trained Stable-Baselines3 model, or a function from an
            observation to an action.

    Returns:
        A new built-in agent, the object itself, a `PPO` with that policy, or an `Actor` with that
            model or function.

    Raises:
        InputError: `given` is none of those, the policy file cannot be read or is a pickle, or a
            model was made for another environment.
    """
    if isinstance(given, os.PathLike) or (isinstance(given, str) and {".", os.sep} & set(given)):
        return PPO(policy=_policy_file(given))
    if isinstance(given, str):
        return AGENTS[one_of("agent", given, AGENTS)]()
    if isinstance(given, Policy | GraphPolicy):
        return PPO(policy=given)
    if not isinstance(given, type) and callable(getattr(given, "propose", None)):
        return cast(Agent, given)
    if is_policy(given):
        return Actor(given)
    raise InputError(
        "an agent is a name, or an object with propose(search), or a model with predict, or a "
        f"function of an observation; got {given!r}"
    )


def make_vec_env(num_envs: int = 1, seed: int | None = None, **settings: Any) -> VecEnv:
    """Returns the native vector environment as a Stable-Baselines3 `VecEnv`.

    `PPO` and sb3-contrib's `MaskablePPO` take it with no wrapper. An episode's last `info` has its
    `terminal_observation`, and the `episode` statistics that a `Monitor` would add.

    Args:
        num_envs: The number of environments.
        seed: Seeds the first reset: the environments get `seed`, `seed + 1`, and so on.
        **settings: The arguments of `MetaSchedule-v0`, `max_episode_steps` and `threads`. With
            `task`, the environment is `MetaScheduleTable-v0`, and they are its arguments.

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
