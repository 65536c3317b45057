"""How a decision's choices are shared among an environment's actions."""

from __future__ import annotations

from metaschedule.common.native.marks import compiled
from metaschedule.common.native.numbers import ceil_div

ACTIONS = 32


@compiled
def run_length(count: int) -> int:
    """How many of `count` choices each action stands for."""
    return ceil_div(count, ACTIONS)


def actions_for(index: int, count: int) -> list[int]:
    """The actions that pick one of `count` choices. Each narrows them down to one of its runs."""
    actions = []
    while count > 1:
        size = run_length(count)
        action, index = divmod(index, size)
        actions.append(action)
        count = min(size, count - action * size)
    return actions
