"""Puts the moves of a demonstration into an order that is easy to learn.

A policy sees only the schedule so far. `imitate` follows the default rules, which split and reorder
a stage's loops for a register tile that shows only in the last moves. Here the tile comes first:
the vector loop is split off and vectorized, and then each row is split off and unrolled. The other
splits follow, and then the loops are sorted, always from the innermost outwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.moves import Move, moved
from metaschedule.envs.space.open.position import play

ON_LOOPS = ("split", "reorder", "fuse", "parallel", "unroll", "vectorize")


def stage_of_loops(move: Move) -> str | None:
    """The stage whose loops a move changes, if it changes nothing else."""
    return move[1] if move[0] in ON_LOOPS else None


def _sorting(stage: str, now: Sequence[str], wanted: Sequence[str]) -> Iterator[Move]:
    for place in reversed(range(len(wanted))):
        if now[place] != wanted[place]:
            yield "reorder", stage, wanted[place], now[place]
            now = moved(now, now.index(wanted[place]), place)


def _tile_first(game: Game, stage: str, moves: Sequence[Move]) -> Iterator[Move]:
    """Yields moves that do what these do to a stage. Each must be played before the next."""
    shaping = list(takewhile(lambda move: move[0] in ("split", "reorder"), moves))
    shaped, rest = game.schedule.copy(), list(moves[len(shaping) :])
    for move in shaping:
        play(shaped, move)
    splits, wanted = [move for move in shaping if move[0] == "split"], shaped[stage].loops
    spatial = [each.name for each in shaped.graph.stages[stage].loops if not each.reduces]
    tile = [move for move in rest if move[0] in ("vectorize", "unroll") and move[2] in spatial]
    for move in sorted(tile, key=lambda move: (move[0] == "unroll", -wanted.index(move[2]))):
        for split in [each for each in splits if move[2].startswith(f"{each[2]}_")]:
            if move[2] not in game.schedule[stage].loops:
                splits.remove(split)
                yield split
        rest.remove(move)
        yield move
    yield from splits
    if sorted(now := game.schedule[stage].loops) == sorted(wanted):
        yield from _sorting(stage, now, wanted)
    yield from rest


def outline(game: Game) -> list[object]:
    """Each stage's loops and place, which do not depend on the order of the moves."""
    return [(each.loops, each.attachment) for each in game.schedule.graph.stages.values()]


def in_teaching_order(given: Game) -> Game:
    """Returns a game with the same schedule, or `given` if its moves cannot be rearranged."""
    game = Game(given.schedule.workload, given.target)
    for stage, run in groupby(given.moves, stage_of_loops):
        moves = list(run)
        if not all(map(game.play, _tile_first(game, stage, moves) if stage else moves)):
            return given
    return game if outline(game) == outline(given) else given
