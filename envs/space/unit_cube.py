"""Maps the points of a unit cube to a space's candidates, for black-box optimisers.

Each decision has a coordinate of its own, by its name. All the choices that the decision can have
lie evenly along the coordinate, and a point takes the nearest one that is legal. So a coordinate
means the same choice whatever the earlier answers were, and every legal choice has an interval.

Rules are programs, so their decisions are known only by running them. A decision that those probes
have missed is answered from the low digits of an earlier coordinate, which nothing else reads. The
open space is not probed: its coordinates are fixed, and the arguments of its primitives share them.
"""

from __future__ import annotations

import bisect
import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from metaschedule.common.errors import InputError
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.space.open.coordinates import move_axis
from metaschedule.envs.space.open.moves import STOP

Build: TypeAlias = Callable[[Callable[[Decision], Any]], Candidate]  # as `Space.build`
Axes: TypeAlias = Mapping[str, Sequence[Choice]]
MOST_PROBES = 1024
QUIET_PROBES = 128  # probing ends once this many episodes in a row have found nothing new


def _merged(known: Sequence[Choice], choices: Sequence[Choice]) -> Sequence[Choice]:
    """Adds the new choices to the known ones: integers by size, others after their predecessor."""
    if set(known).issuperset(choices):
        return known
    if all(isinstance(each, Integral) for each in (*known, *choices)):
        return sorted({*known, *choices})
    found, end = list(known), 0
    for each in choices:
        if each not in found:
            found.insert(end, each)
        end = found.index(each) + 1
    return found


def probed(build: Build, moves: Axes) -> dict[str, Sequence[Choice]]:
    """Finds a space's decisions, with all their choices, by episodes that favour rare answers.

    `moves` are the axes of the open rule, if the space has it.
    """
    found = dict(moves)
    taken: Counter[tuple[str, Choice]] = Counter()
    rng, quiet = random.Random(0), 0

    def choose(decision: Decision) -> Any:
        nonlocal quiet
        if moves and decision.kind == "primitive":
            return STOP
        name, known = decision.name, found.get(decision.name, ())
        found[name] = _merged(known, decision.choices)
        answer = min(decision.choices, key=lambda each: taken[name, each] + 2 * rng.random())
        if len(found[name]) > len(known) or not taken[name, answer]:
            quiet = 0
        taken[name, answer] += 1
        return answer

    for _ in range(MOST_PROBES):
        quiet += 1
        build(choose)
        if not taken or quiet == QUIET_PROBES:
            break
    return found


class UnitCube:
    """`axes` has the known choices of each decision, in the order of the coordinates."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.dimensions = max(len(axes), 1)  # optimisers refuse a cube with none

    def _axis(self, decision: Decision, read: deque[str]) -> str:
        """The coordinate that answers a decision. `read` has those that the episode has read so
        far, which take turns to answer the decisions that have none."""
        name = decision.name if decision.name in self.axes else move_axis(decision.name)
        if name is None or name not in self.axes:
            name = read.popleft() if read else next(iter(self.axes))
        read.append(name)
        return name

    def _intervals(self, decision: Decision) -> tuple[list[Choice], list[float]]:
        """The legal choices in their order along the axis, and the ends of their intervals."""
        axis = _merged(self.axes.get(decision.name, ()), decision.choices)
        legal = set(decision.choices)
        places = [n for n, each in enumerate(axis) if each in legal]
        inner = [(low + high + 1) / 2 / len(axis) for low, high in itertools.pairwise(places)]
        return [axis[n] for n in places], [0.0, *inner, 1.0]

    def chooser(self, coordinate: Callable[[str], float]) -> Callable[[Decision], Choice]:
        """Answers one episode's decisions. `coordinate` gives the point's value on an axis."""
        read: deque[str] = deque()
        rest: dict[str, float] = {}  # where each value lay within the interval of its last choice

        def choose(decision: Decision) -> Choice:
            axis, (choices, ends) = self._axis(decision, read), self._intervals(decision)
            value = rest[axis] if axis in rest else coordinate(axis)
            n = bisect.bisect(ends, value, 1, len(choices)) - 1
            rest[axis] = (value - ends[n]) / (ends[n + 1] - ends[n])
            return choices[n]

        return choose

    def coordinates_of(self, candidate: Candidate) -> dict[str, float]:
        """The inverse of `chooser`: the middle of a candidate's interval on each axis it reads."""
        read: deque[str] = deque()
        spans: dict[str, tuple[float, float]] = {}  # their starts and lengths
        for decision in candidate.asked:
            axis, (choices, ends) = self._axis(decision, read), self._intervals(decision)
            n = choices.index(candidate.decisions[decision.name])
            start, length = spans.get(axis, (0.0, 1.0))
            spans[axis] = start + length * ends[n], length * (ends[n + 1] - ends[n])
        return {axis: start + length / 2 for axis, (start, length) in spans.items()}

    def checked(self, x: Any) -> dict[str, float]:
        """A user's point, as the coordinate of each decision."""
        expected = f"x must be {self.dimensions} numbers from 0 to 1 (space.dimensions)"
        try:
            point = np.asarray(x)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{expected}: {error}") from None
        if point.dtype.kind not in "biuf":
            raise InputError(f"{expected}, got a {type(x).__name__} that is not all numbers")
        if point.shape != (self.dimensions,):
            got = len(point) if point.ndim == 1 else f"the shape {point.shape}"
            raise InputError(f"{expected}, got {got}")
        for n in np.flatnonzero(~((point >= 0) & (point <= 1)))[:1]:
            raise InputError(f"{expected}, but x[{n}] is {point[n]}")
        return dict(zip(self.axes, point.astype(float).tolist(), strict=False))
