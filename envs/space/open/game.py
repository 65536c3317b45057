"""Plays whole moves in the open space, for code that writes schedules rather than answers."""

from __future__ import annotations

from collections.abc import Mapping

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.envs.space.draft import Choice
from metaschedule.envs.space.open.limits import limits_of
from metaschedule.envs.space.open.moves import STOP, Move
from metaschedule.envs.space.open.position import Position, play, position_of
from metaschedule.envs.space.open.rule import answers_for, moves_in
from metaschedule.workloads.compiling import Schedule


class Game:
    """A schedule, with the moves that have made it from the plain loop nest."""

    def __init__(self, workload: Workload, target: Target) -> None:
        self.schedule, self.target = Schedule(workload), target
        self.moves: list[Move] = []
        self._answers: dict[str, Choice] = {}

    @property
    def position(self) -> Position:
        return position_of(self.schedule.graph, self.target)

    @property
    def moves_left(self) -> int:
        return limits_of(self.schedule.workload).moves - len(self.moves)

    def play(self, move: Move) -> bool:
        """Plays a move if it is legal, and returns whether it was."""
        position = self.position
        if not self.moves_left or not position.allows(move):
            return False
        self._answers.update(answers_for(position, len(self.moves), move))
        self.moves.append(move)
        play(self.schedule, move)
        return True

    @property
    def decisions(self) -> dict[str, Choice]:
        """The answers with which the open rule plays these moves, and then stops."""
        return self._answers | ({f"{len(self.moves)}.primitive": STOP} if self.moves_left else {})


def game_of(workload: Workload, target: Target, decisions: Mapping[str, Choice]) -> Game | None:
    """The finished game that has these answers, or None if one is missing or illegal.

    It tries only the moves that are made, whereas asking each question tries all the others too.
    """
    if not all(type(each) in (int, str) for each in decisions.values()):
        return None
    try:
        moves = moves_in(decisions)
    except KeyError:  # a missing answer, or an unknown primitive
        return None
    game = Game(workload, target)
    is_legal = all(map(game.play, moves)) and game.decisions.items() <= decisions.items()
    return game if is_legal else None
