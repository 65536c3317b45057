"""The mutator of the open space, which edits a candidate's list of moves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from metaschedule.envs.space.candidate import Candidate, pick
from metaschedule.envs.space.draft import Choice
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.moves import Move
from metaschedule.envs.space.open.position import is_whole, topic_of
from metaschedule.envs.space.open.rule import moves_in, usual_factors


def completed(game: Game, start: Move, rng: np.random.Generator, besides: Move = ()) -> Move:
    """A random legal move that starts so. If it can, its next part differs from `besides`."""
    move, position = start, game.position
    while not is_whole(move):
        choices = position.choices(move)
        if isinstance(choices, range):
            usual = usual_factors(position, move, choices)
            choices = [each for each in usual if isinstance(each, int)] or choices
        others = [each for each in choices[:1024] if (*move, each) != besides[: len(start) + 1]]
        if not choices:
            return ()
        move += (pick(others or choices, None, rng),)
    return move


def _play_if_possible(game: Game, move: Move) -> None:
    """If an edit has split one of its loops, or undone a split, the move follows that loop."""
    if game.play(move):
        return
    for n in range(2, len(move)):
        if topic_of(move[:n]) in ("loop", "to"):
            for loop in (f"{move[n]}_1", f"{move[n]}_0", move[n].rpartition("_")[0]):
                if game.play((*move[:n], loop, *move[n + 1 :])):
                    return


@dataclass(frozen=True)
class MutateMoves:
    """Changes, deletes or inserts moves of the open space. Later moves stay if they are legal.

    Args:
        change: The weight of changing a move's argument.
        delete: The weight of deleting a move.
        insert: The weight of inserting from one to three random moves.
    """

    change: float = 0.3
    delete: float = 0.25
    insert: float = 0.45

    def __call__(self, candidate: Candidate, rng: np.random.Generator) -> dict[str, Choice] | None:
        moves = moves_in(candidate.decisions)
        game = Game(candidate.schedule.workload, candidate.target)
        weights = [self.change, self.delete, self.insert] if moves else [0, 0, 1]
        edit = pick(["change", "delete", "insert"], weights, rng)
        at = int(rng.integers(len(moves) + (edit == "insert")))
        if edit == "insert" and rng.random() < 0.5:
            at = len(moves)
        for move in moves[:at]:
            game.play(move)
        if edit == "change" and game.position.allows(old := moves[at]):
            kept = max(len(old) - int(rng.geometric(0.6)), 1)
            game.play(completed(game, old[:kept], rng, old))
        for _ in range(min(rng.geometric(0.6), 3) if edit == "insert" else 0):
            if move := completed(game, (), rng):
                game.play(move)
        for move in moves[at + (edit != "insert") :]:
            _play_if_possible(game, move)
        return game.decisions
