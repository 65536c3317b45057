"""Plays a known schedule through the tools, as a conversation that a model can be trained on."""

from __future__ import annotations

from typing import Any

from metaschedule.common.errors import InputError, whole_number
from metaschedule.envs.tools.schedule_tools import ScheduleTools
from metaschedule.workloads.compiling import Schedule, Scheduled


def _turn(tool: str, result: str, **arguments: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": tool, "content": result},
    ]


def demonstration(
    tools: ScheduleTools, schedule: Schedule | Scheduled, calls_per_turn: int = 100
) -> list[dict[str, Any]]:
    """Returns the conversation in which a model makes a given schedule, and measures it.

    The calls that it types are the lines of `schedule.trace.as_python()`.

    Args:
        tools: They are reset to the schedule's workload, and play the episode.
        schedule: A schedule, or anything that has one, such as the result of `tune`.
        calls_per_turn: The most calls that one `apply` is given.

    Returns:
        Messages in the form that chat templates and TRL's `SFTTrainer` take: the user's task, and
            then the assistant's tool calls, each followed by its result.

    Raises:
        InputError: An argument is invalid, or the open space cannot express the schedule.
    """
    given = getattr(schedule, "schedule", schedule)
    if not isinstance(tools, ScheduleTools) or not isinstance(given, Schedule):
        kinds = f"{type(tools).__name__} and {type(given).__name__}"
        raise InputError(f"demonstration takes ScheduleTools and a schedule, got {kinds}")
    size, lines = whole_number("calls_per_turn", calls_per_turn), [*map(str, given.trace)]
    messages: list[dict[str, Any]] = [{"role": "user", "content": tools.reset(given.workload)}]
    for start in range(0, len(lines), size):
        result = tools.apply(calls := "\n".join(lines[start : start + size]))
        if result.startswith("Refused"):
            raise InputError(f"cannot demonstrate the schedule. {result.splitlines()[0]}")
        messages += _turn("apply", result, calls=calls)
    return messages + _turn("measure", tools.measure())
