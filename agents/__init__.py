"""Search algorithms, one to a file, behind the one interface of `search.Agent`."""

from __future__ import annotations

import os
from collections.abc import Callable

from metaschedule.agents.annealing import Annealing
from metaschedule.agents.evolution import Evolution
from metaschedule.agents.mcts import MCTS
from metaschedule.agents.policy import Policy
from metaschedule.agents.ppo import PPO
from metaschedule.agents.random_search import RandomSearch
from metaschedule.common.errors import InputError, one_of
from metaschedule.envs.search.search import Agent, Search, runs_ahead

__all__ = [
    "AGENTS", "MCTS", "PPO", "Agent", "Annealing", "Evolution", "Policy", "RandomSearch", "Search",
    "as_agent", "runs_ahead",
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
