"""Coordinate descent on measured times, in which the cost model orders the moves."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from metaschedule.agents.rounds import Scored
from metaschedule.envs.search.search import Search
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.space.open.coordinates import with_stop


def _line(search: Search, decision: Decision, now: Choice) -> list[tuple[str, Choice]]:
    """A decision's other choices, those next to the present one first."""
    at = decision.choices.index(now)
    others = [(abs(n - at) + search.rng.random(), e) for n, e in enumerate(decision.choices)]
    return [(decision.name, e) for _, e in sorted(others, key=lambda pair: pair[0]) if e != now]


def _moves(search: Search, point: Candidate, first: int) -> Iterator[Candidate]:
    """The untried changes of one decision. The decisions take turns, from number `first` on."""
    lines = [_line(search, each, point.decisions[each.name]) for each in point.asked]
    first %= len(lines) or 1
    turns = itertools.zip_longest(*lines[first:], *lines[:first])
    for name, choice in filter(None, itertools.chain.from_iterable(turns)):
        move = search.space.replay(with_stop(point.decisions) | {name: choice}, search.rng)
        if move.rejection is None and search.is_new(move):
            yield move


@dataclass(frozen=True)
class Descent:
    """Coordinate descent: it changes one decision at a time, and keeps a change that is faster.

    The decisions take turns, and each tries the choices next to its present one first. As far as
    the queries allow, the cost model scores the coming moves, and its favourite is measured. With
    `queries=0` this is plain coordinate descent. It starts from the model's favourite among random
    samples, and does so again when it is stuck.

    Attributes:
        queries_per_trial: The most moves that the model scores for each one that is measured.
        patience: After this many trials in a row with no gain, it is stuck.
    """

    queries_per_trial: int = 32
    patience: int = 64

    def _screened(self, search: Search, coming: Iterator[Candidate]) -> Iterator[Candidate]:
        """Each time, scores some more of the candidates, and yields the best of those scored."""
        pool: list[Scored] = []
        while True:
            share = search.queries_left / max(search.trials_left, 1)
            count = int(min(self.queries_per_trial, share))
            if new := list(itertools.islice(coming, max(count, not pool))):
                seconds = search.predict(new).tolist() if count else [0.0]
                pool = sorted([*pool, *zip(new, seconds, strict=True)], key=lambda each: each[1])
            if not pool:
                return
            if search.is_new(best := pool.pop(0)[0]):
                yield best

    def _descend(self, search: Search, point: Candidate, seconds: float) -> Iterator[Candidate]:
        while True:
            moves = self._screened(search, _moves(search, point, search.begun))
            for move in itertools.islice(moves, self.patience):
                yield move
                if search.tried[move.key] < seconds:
                    point, seconds = move, search.tried[move.key]
                    break
            else:
                return

    def propose(self, search: Search) -> Iterator[Candidate]:
        """Yields one move at a time. A resumed search goes on from its fastest trial."""
        for point, seconds in search.fastest(1):
            yield from self._descend(search, point, seconds)
        while start := next(self._screened(search, search.fresh_samples()), None):
            yield start
            yield from self._descend(search, start, search.tried[start.key])
