"""Good tiles as a tree, so that a rule can ask for one size after another."""

from __future__ import annotations

from typing import NamedTuple


class Tiles(NamedTuple):
    """The choices that are left: each size of the next loop leads to a tree for the others."""

    merit: float  # of the best tile from here on
    branches: dict[int, Tiles]


def tree_of(tiles: dict[tuple[int, ...], float]) -> Tiles:
    """The tree of these tiles, each of which is given with its merit."""
    groups: dict[int, dict[tuple[int, ...], float]] = {}
    for sizes, merit in sorted(tiles.items()):
        if sizes:
            groups.setdefault(sizes[0], {})[sizes[1:]] = merit
    return Tiles(max(tiles.values()), {size: tree_of(rest) for size, rest in groups.items()})
