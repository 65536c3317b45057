"""One pass through a search space, paused at each decision, in steps of bounded width."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Decision
from metaschedule.envs.space.space import Space

ACTIONS = 32
NOTHING_TO_DECIDE = Decision("finish", "finish", ("finish",))


@lru_cache(maxsize=1024)
def _runs(whole: range) -> tuple[range, ...]:
    size = -(-len(whole) // ACTIONS)
    return tuple(whole[start : start + size] for start in range(0, len(whole), size))


def weights_of(runs: Iterable[range], weights: Sequence[float] | None) -> list[float]:
    return [sum([weights[n] for n in run]) if weights else len(run) for run in runs]


class Episode:
    """`options` are what each legal action stands for: a run of the pending decision's choices.

    A run is one choice, unless the decision has more than `ACTIONS`. Then it takes several steps,
    each of which narrows the run.
    """

    def __init__(self, space: Space, actions: Iterable[int] = ()) -> None:
        self.space = space
        self.draft = space.new_draft()
        self.actions: list[int] = []
        self.answers: dict[str, Any] = {}
        self.done = False
        self.candidate: Candidate | None = None
        self.asked = NOTHING_TO_DECIDE
        self.options: tuple[range, ...] = (range(1),)
        self._questions = space.decide(self.draft)
        self._answer(None)
        for action in actions:
            self.step(action)

    def _answer(self, answer: Any) -> None:
        try:
            self.asked = self._questions.send(answer)
        except StopIteration as stop:
            self.candidate = stop.value
        else:
            self.options = _runs(range(len(self.asked.choices)))

    @property
    def decision(self) -> Decision | None:
        """What the next action answers: action `n` picks `choices[n]`."""
        if self.done:
            return None
        asked = self.asked
        if len(self.options) == len(asked.choices):
            return asked
        runs = [tuple(asked.choices[n] for n in run) for run in self.options]
        choices = runs if len(runs[0]) > 1 else [run[0] for run in runs]
        return asked._replace(choices=choices, weights=self.weights(), effect=None)

    def weights(self) -> list[float]:
        return weights_of(self.options, self.asked.weights)

    def legal(self, action: int) -> int:
        """Masked actions go round the legal ones in turn, from a start that varies by decision."""
        if action < len(self.options):
            return action
        return (action + zlib.crc32(self.asked.name.encode())) % len(self.options)

    def action_for(self, choice: object) -> int | None:
        """The action that leads to this answer of the pending decision, if one does."""
        choices = self.asked.choices
        at = choices.index(choice) if choice in choices else -1
        return next((action for action, run in enumerate(self.options) if at in run), None)

    def step(self, action: int) -> None:
        run = self.options[action]
        self.actions.append(action)
        if len(run) > 1:
            self.options = _runs(run)
        elif self.candidate is None:
            self.answers[self.asked.name] = self.asked.choices[run[0]]
            self._answer(self.answers[self.asked.name])
        if self.candidate is not None:
            self.done, self.options = True, ()

    def __reduce__(self) -> tuple[type[Episode], tuple[Space, list[int]]]:
        """A paused generator cannot be copied, so a copy replays the actions."""
        return Episode, (self.space, self.actions)
