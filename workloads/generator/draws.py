"""The random choices of one generated workload."""

from __future__ import annotations

import random
from typing import TypeVar

T = TypeVar("T")
AWKWARD_SHARE = 0.2
SMALLEST = 3  # halving stops here, since a normalisation of fewer elements is degenerate


class Draws:
    """A repeatable stream of choices, whose sizes are halved `halvings` times.

    Every choice comes from `random.Random.random`, whose values Python keeps the same in all
    versions and on all machines.
    """

    def __init__(self, seed: int, halvings: int = 0) -> None:
        self._uniform = random.Random(seed).random
        self._halvings = halvings
        self._awkward = self.chance(AWKWARD_SHARE)

    def chance(self, probability: float) -> bool:
        return self._uniform() < probability

    def between(self, low: int, high: int) -> int:
        """An integer from `low` to `high`, both included."""
        return low + int(self._uniform() * (high - low + 1))

    def pick(self, *options: T) -> T:
        return options[self.between(0, len(options) - 1)]

    def size(self, *usual: int) -> int:
        """One of the `usual` extents, or in an awkward network an odd number near it."""
        extent = self.pick(*usual)
        if self._awkward:
            extent = self.between(extent // 2, extent * 5 // 4) | 1
        return max(extent >> self._halvings, min(extent, SMALLEST))
