"""Which moves are legal in a schedule. A move that is in doubt is tried on a copy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from metaschedule.codegen.schedule.stage import Graph
from metaschedule.codegen.target import Target
from metaschedule.common.errors import ScheduleError
from metaschedule.envs.space.open import limits
from metaschedule.envs.space.open.moves import (
    INDIFFERENT,
    OFFERED,
    PRIMITIVES,
    Move,
    Options,
    State,
)
from metaschedule.workloads.compiling import Schedule


def is_whole(move: Move) -> bool:
    """Whether a move has its primitive, its stage and all its arguments."""
    return len(move) > 1 and len(move) == 2 + len(PRIMITIVES[move[0]].arguments)


def topic_of(start: Move) -> str:
    """What the next part of a move is."""
    if len(start) < 2:
        return "stage" if start else "primitive"
    return PRIMITIVES[start[0]].arguments[len(start) - 2]


def play(schedule: Schedule, move: Move) -> None:
    PRIMITIVES[move[0]].apply(schedule, *move[1:])


class Position(State):
    """The legal moves of one schedule, which are worked out as they are asked for."""

    def __init__(self, graph: Graph, target: Target) -> None:
        schedule = Schedule(graph.workload)
        schedule.graph = graph
        super().__init__(schedule, target)
        self._choices: dict[Move, Options] = {}
        self._tried: dict[Move, str | None] = {}
        self._extents: dict[str, dict[str, int]] = {}

    def extents(self, stage: str) -> dict[str, int]:
        """The extents of a stage's loops, where it is now computed."""
        if stage not in self._extents:
            self._extents[stage] = self.schedule[stage].extents
        return self._extents[stage]

    def choices(self, start: Move = ()) -> Options:
        """The values for the next part of a move, with each of which it can be completed."""
        if (found := self._choices.get(start)) is None:
            found = self._options(start)
            if len(start) > 1 and (self._is_sure(start) or topic_of(start) in INDIFFERENT):
                found = found if self._can_complete(start) else ()
            else:
                found = [each for each in found if self._can_complete((*start, each))]
            self._choices[start] = found
        return found

    def _options(self, start: Move) -> Options:
        if not start:
            return OFFERED[self.target.backend]
        primitive = PRIMITIVES[start[0]]
        if len(start) == 1:
            return [name for name, e in self.graph.stages.items() if primitive.accepts(self, e)]
        return primitive.options(self, self.graph.stages[start[1]], *start[2:])

    def _is_sure(self, start: Move) -> bool:
        return self.is_simple and PRIMITIVES[start[0]].is_sure(self, self.graph.stages[start[1]])

    def _can_complete(self, start: Move) -> bool:
        if len(start) == 1:
            accepts, stages = PRIMITIVES[start[0]].accepts, self.graph.stages.values()
            return any(accepts(self, e) and self._can_complete((*start, e.name)) for e in stages)
        if is_whole(start):
            return self._is_sure(start) or not self.objection(start)
        options = self._options(start)
        if not options or self._is_sure(start):
            return bool(options)
        if topic_of(start) in INDIFFERENT:
            return self._can_complete((*start, options[-1]))
        return any(self._can_complete((*start, each)) for each in options)

    def objection(self, move: Move) -> str | None:
        """Tries a move. Returns why its primitive refuses it, or the limit that it would pass."""
        if move not in self._tried:
            trial, found = self.schedule.copy(), None
            try:
                play(trial, move)
            except ScheduleError as error:
                found = str(error.args[0])
            else:
                count = limits.statements(trial.graph, self.target)
                if count > max(self.limits.statements, self.statements):
                    found = (
                        f"the code would unroll to as many as {count} statements, and the limit "
                        f"is {self.limits.statements}"
                    )
            self._tried[move] = found
        return self._tried[move]

    def allows(self, move: Move) -> bool:
        """Whether each part of a move is among the `choices` that the parts before it leave."""
        is_offered = all(part in self._options(move[:n]) for n, part in enumerate(move))
        return is_offered and self._can_complete(move)

    def completions(self, start: Move) -> Iterator[tuple[Any, ...]]:
        """Every legal move that starts so. A range stands for all the values of a factor."""
        if is_whole(start):
            yield start
        elif isinstance(choices := self.choices(start), range):
            for each in self.completions((*start, choices[-1])):
                yield (*start, choices, *each[len(start) + 1 :])
        else:
            for choice in choices:
                yield from self.completions((*start, choice))


# A search's candidates, and a trained policy's episodes, mostly begin with the same moves.
position_of = lru_cache(maxsize=1024)(Position)
