"""Maps the points of a unit cube to a space's candidates, for black-box optimisers.

Each decision has a coordinate of its own, by its name. All the choices that the decision can have
lie evenly along the coordinate, and a point takes the nearest one that is legal. So a coordinate
means the same choice whatever the earlier answers were, and every legal choice has an interval.

Rules are programs, so their decisions are known only by running them. A decision that those probes
have missed is answered from the low digits of the earlier coordinates, which nothing else reads.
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

Build: TypeAlias = Callable[[Callable[[Decision], Any]], Candidate]  # as `Space.build`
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


def probed(build: Build) -> dict[str, Sequence[Choice]]:
    """Finds a space's decisions, with all their choices, by episodes that favour rare answers."""
    found: dict[str, Sequence[Choice]] = {}
    taken: Counter[tuple[str, Choice]] = Counter()
    rng, quiet = random.Random(0), 0

    def choose(decision: Decision) -> Any:
        nonlocal quiet
        name, known = decision.name, found.get(decision.name, ())
        found[name] = _merged(known, decision.choices)
        answer = min(decision.choices, key=lambda each: taken[name, each] + 2 * rng.random())
        if len(found[name]) > len(known) or not taken[name, answer]:
            quiet = 0
        taken[name, answer] += 1
        return answer

    for _ in range(MOST_PROBES):
        quiet += 1
        if not build(choose).asked or quiet == QUIET_PROBES:
            break
    return found


class UnitCube:
    """`axes` has the known choices of each decision, in the order of the coordinates."""

    def __init__(self, axes: Mapping[str, Sequence[Choice]]) -> None:
        self.axes = axes
        self.dimensions = max(len(axes), 1)  # optimisers refuse a cube with none

    def _intervals(self, decision: Decision) -> tuple[list[Choice], list[float]]:
        """The legal choices in their order along the axis, and the ends of their intervals."""
        axis, legal = (
            _merged(self.axes.get(decision.name, ()), decision.choices),
            {*decision.choices},
        )
        places = [n for n, each in enumerate(axis) if each in legal]
        inner = [(low + high + 1) / 2 / len(axis) for low, high in itertools.pairwise(places)]
        return [axis[n] for n in places], [0.0, *inner, 1.0]

    def chooser(self, coordinate: Callable[[str], float]) -> Callable[[Decision], Choice]:
        """Answers one episode's decisions, with the coordinate that each name has."""
        unread: deque[float] = deque()  # where each coordinate lay within its choice's interval

        def choose(decision: Decision) -> Choice:
            if decision.name in self.axes:
                value = coordinate(decision.name)
            else:
                value = unread.popleft() if unread else 0.5
            choices, ends = self._intervals(decision)
            n = bisect.bisect(ends, value, 1, len(choices)) - 1
            unread.append((value - ends[n]) / (ends[n + 1] - ends[n]))
            return choices[n]

        return choose

    def coordinates_of(self, candidate: Candidate) -> dict[str, float]:
        """The middle of each answer's interval, for the decisions that have a coordinate."""
        found = {}
        for decision in candidate.asked:
            if decision.name in self.axes:
                choices, ends = self._intervals(decision)
                n = choices.index(candidate.decisions[decision.name])
                found[decision.name] = (ends[n] + ends[n + 1]) / 2
        return found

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
