"""Applies typed calls to a schedule, as far as the open space has moves for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen.schedule.schedule import repeat
from metaschedule.codegen.schedule.stage import GLOBAL
from metaschedule.codegen.schedule.trace import Step
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, ScheduleError
from metaschedule.common.formatting import counted, visible
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.imitation import Translation
from metaschedule.envs.space.open.moves import Move
from metaschedule.envs.tools.primitives import Invocation, Variables
from metaschedule.envs.tools.syntax import Call
from metaschedule.workloads.compiling import Schedule

MAX_VARIABLES = 1000


class Refused(InputError):
    """A call cannot be applied. Its `stage` and `primitive` are known if it got that far."""

    def __init__(self, cause: str, stage: str | None, primitive: str | None) -> None:
        super().__init__(cause)
        self.stage, self.primitive = stage, primitive


def loop_names(schedule: Schedule) -> dict[str, list[str]]:
    return {stage: schedule[stage].loops for stage in schedule.stages}


class Progress(NamedTuple):
    """A point in an episode. It is never changed, so a refusal or an undo only has to keep it.

    Attributes:
        schedule: What the moves have made, with the names that the `Schedule` API would give.
        variables: The stage or loop that each of the model's variables stands for.
    """

    schedule: Schedule
    target: Target
    moves: tuple[Move, ...]
    variables: Variables

    def game(self) -> Game:
        """A game that goes on from here. It lacks the `decisions` of the earlier moves."""
        game = Game(self.schedule.workload, self.target)
        game.schedule, game.moves = self.schedule.copy(), list(self.moves)
        return game

    def _follow(self, step: Step) -> Progress:
        game, after = self.game(), self.schedule.copy()
        repeat(after, step)
        Translation(game, self.schedule, after, after).follow(step)
        if not (played := game.moves[len(self.moves) :]):
            return self
        found = game.schedule
        if loop_names(found) != loop_names(after):
            found = self._renamed(step, played)
        return self._replace(schedule=found, moves=tuple(game.moves))

    def _renamed(self, step: Step, played: Sequence[Move]) -> Schedule:
        """What the moves have made, but with the step's names: `i_2`, say, or `C.local`."""
        if step.primitive == "split":  # the moves may have cut its factors down to the extents
            step = step._replace(keywords=(("factors", [move[-1] for move in played][::-1]),))
        repeat(schedule := self.schedule.copy(), step)
        for name, stage in schedule.graph.stages.items():
            if self.target.backend == "cpu" and stage.scope != GLOBAL:
                schedule[name].set_scope(GLOBAL)
        return schedule

    def _after(self, invocation: Invocation) -> Progress:
        names, targets = invocation.run(), invocation.call.targets
        if targets and len(targets) != len(names):
            returned = f" ({', '.join(names)})" if names else ""
            raise InputError(
                f"it returns {counted(len(names), 'name')}{returned}, "
                f"but has {counted(len(targets), 'variable')}"
            )
        variables = {**self.variables, **dict(zip(targets, names, strict=False))}
        if len(variables) > MAX_VARIABLES:
            raise InputError(f"an episode has at most {MAX_VARIABLES} variables")
        found = self._replace(variables=variables)
        for step in invocation.schedule.trace.steps[len(self.schedule.trace) :]:
            found = found._follow(step)
        return found

    def after(self, calls: Sequence[Call]) -> tuple[Progress, list[Call]]:
        """Returns the point that the calls lead to, and those of them that had no effect.

        Raises:
            Refused: One of the calls cannot be applied.
        """
        now, idle = self, list[Call]()
        for number, call in enumerate(calls, 1):
            invocation, before = Invocation(call, now.schedule.copy(), now.variables), now
            try:
                now = now._after(invocation)
            except (InputError, ScheduleError) as error:
                place = f"call {number} of {len(calls)}, " * (len(calls) > 1)
                cause = f"{place}`{visible(call.text, 160)}`: {visible(error.args[0], 500)}"
                raise Refused(cause, invocation.stage, invocation.primitive) from None
            if call.primitive and now.moves == before.moves:
                idle.append(call)
        return now, idle
