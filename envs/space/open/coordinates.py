"""The open space as black-box optimisers see it, with five coordinates for each move."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.envs.space.draft import Choice
from metaschedule.envs.space.open.limits import limits_of
from metaschedule.envs.space.open.moves import OFFERED, STOP

ROLES = ("primitive", "stage", "loop", "place", "value")
_PLACES = ("to", "host", "tensor")  # any other argument but the loop is a value
_NAME = re.compile(r"(\d+)\.([a-z]+)(\.\d+)?")


def move_axes(workload: Workload, target: Target) -> dict[str, Sequence[Choice]]:
    """Only the primitives are known ahead. The other choices share their coordinate evenly."""
    primitives = (STOP, *OFFERED[target.backend])
    return {
        f"{number}.{role}": primitives if role == "primitive" else ()
        for number in range(limits_of(workload).moves)
        for role in ROLES
    }


def move_axis(decision: str) -> str | None:
    """The coordinate for a decision, if its name is that of a part of a move."""
    if not (match := _NAME.fullmatch(decision)):
        return None
    number, topic = match[1], match[2]
    return f"{number}.{topic if topic in ROLES else 'place' if topic in _PLACES else 'value'}"


def with_stop(decisions: Mapping[str, Choice]) -> dict[str, Choice]:
    """Adds a stop after the last move, so that replacing that move's `"stop"` adds only one."""
    count = sum(name.endswith(".primitive") for name in decisions)
    return {f"{count}.primitive": STOP, **decisions} if count else dict(decisions)
