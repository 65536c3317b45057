"""The entry point of `MetaScheduleTasks-v0`, which adds the built-in agents' names."""

from __future__ import annotations

from typing import Any

from metaschedule.agents import AgentSource, as_agent
from metaschedule.envs.tasks_env import TasksEnv


class MetaScheduleTasksEnv(TasksEnv):
    """What `gym.make("MetaScheduleTasks-v0")` returns.

    Args:
        agent: Proposes each task's candidates. It takes the values that `tune` takes.
        **settings: The other arguments of `TasksEnv`.
    """

    def __init__(self, agent: AgentSource = "evolution", **settings: Any) -> None:
        super().__init__(as_agent(agent), **settings)
