"""Adds mistakes to a demonstration, so that a policy learns to recover from its own."""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

import numpy as np

from metaschedule.agents.graph_policy.ordering import outline, stage_of_loops
from metaschedule.envs.space.candidate import pick
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.mutators import completed

PLACING = ("compute_at", "reverse_compute_at")
MISPLACED_SHARE = 0.3  # of the moves that attach a stage


class Demonstration(NamedTuple):
    """A game, and the numbers of those of its moves that are not to be learnt."""

    game: Game
    mistakes: Collection[int] = ()


def with_mistakes(given: Game, rng: np.random.Generator) -> Demonstration:
    """Makes the same schedule, but overlooks the loops of one stage until the end, and attaches
    some stages in a random place before the right one. It gives up if that changes the result."""
    runs = [list(run) for _, run in groupby(given.moves, stage_of_loops)]
    hosts = given.position.hosts
    free = [n for n, run in enumerate(runs[:-1]) if stage_of_loops(run[0]) not in (None, *hosts)]
    game, mistakes = Game(given.schedule.workload, given.target), set[int]()
    if free:
        runs.append(runs.pop(overlooked := pick(free, None, rng)))
    for n, run in enumerate(runs):
        if free and n == overlooked:
            mistakes.add(len(game.moves))
        for move in run:
            if move[0] in PLACING and rng.random() < MISPLACED_SHARE:
                wrong = completed(game, move[:2], rng)
                if wrong and wrong != move and game.play(wrong):
                    mistakes.add(len(game.moves) - 1)
            if not game.play(move):
                return Demonstration(given)
    is_same = outline(game) == outline(given)
    return Demonstration(game, mistakes) if is_same else Demonstration(given)
