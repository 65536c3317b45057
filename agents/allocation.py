"""Which of a model's tasks gets the next round of trials.

An allocator is a policy for `MetaScheduleTasks-v0`: it takes an observation, and returns a task's
position.
"""

from __future__ import annotations

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import one_of
from metaschedule.envs.search.budget import COLUMNS, TRIAL_BITS, Allocator, Observation

__all__ = [
    "ALLOCATORS", "COLUMNS", "Allocator", "as_allocator", "by_gain", "columns", "round_robin",
]  # fmt: skip

HEAD_START = 8  # added to a task's trials, so that its first few are not overvalued
LEAST_ROOM = 0.1  # every task may still gain this share, since the roofline is only nominal


def columns(observation: Observation) -> dict[str, Array]:
    """Splits an observation's table of tasks into named columns, with a value for each task."""
    return dict(zip(COLUMNS, observation["tasks"].reshape(-1, len(COLUMNS)).T, strict=True))


def by_gain(observation: Observation) -> int:
    """Picks the task whose next trial should save the most time. It is the default allocator.

    A search gains about as much from each doubling of its trials as from the last, until it runs
    out of room. So a trial is worth the task's time, times the share that a doubling should save,
    over the trials so far. The room is the gap to the best similar task, or half the gap to the
    roofline if that is more.

    Args:
        observation: An observation of `MetaScheduleTasks-v0`.

    Returns:
        The task's position.
    """
    task = columns(observation)
    room = np.maximum(1 - task["peers"], (1 - task["roofline"]) / 2).clip(LEAST_ROOM)
    saving = (np.minimum(task["gain"], room) + room / 2) / 2
    worth = task["share"] * saving / (2 ** (TRIAL_BITS * task["trials"]) + HEAD_START)
    return int(np.where(task["open"] > 0, worth, -1).argmax())


def round_robin(observation: Observation) -> int:
    """Returns the position of the open task with the fewest trials."""
    task = columns(observation)
    return int(np.where(task["open"] > 0, task["trials"], np.inf).argmin())


ALLOCATORS: dict[str, Allocator] = {"gain": by_gain, "round-robin": round_robin}


def as_allocator(given: Allocator | str) -> Allocator:
    """Returns the allocator of that name in `ALLOCATORS`, or a given function itself."""
    if callable(given):
        return given
    name = given.replace("_", "-") if isinstance(given, str) else given
    return ALLOCATORS[one_of("allocator", name, ALLOCATORS)]
