"""Search algorithms, one to a file, behind the one interface of `search.Agent`."""

from __future__ import annotations

from collections.abc import Callable

from metaschedule.agents.evolution import Evolution
from metaschedule.agents.ppo import PPO
from metaschedule.agents.random_search import RandomSearch
from metaschedule.agents.search import Agent, Search
from metaschedule.codegen.errors import InputError, one_of

__all__ = ["AGENTS", "PPO", "Agent", "Evolution", "RandomSearch", "Search", "as_agent"]

AGENTS: dict[str, Callable[[], Agent]] = {
    "random": RandomSearch,
    "evolution": Evolution,
    "ppo": PPO,
}


def as_agent(given: Agent | str) -> Agent:
    if isinstance(given, str):
        return AGENTS[one_of("agent", given, AGENTS)]()
    if isinstance(given, type) or not callable(getattr(given, "propose", None)):
        raise InputError(f"an agent is a name, or an object with propose(search); got {given!r}")
    return given
