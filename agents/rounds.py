"""What the agents that use the model share: explore on the model, measure its best, and repeat."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from metaschedule.envs.search.search import Search, runs_ahead
from metaschedule.envs.space.candidate import Candidate

Scored: TypeAlias = tuple[Candidate, float]
MOST_PER_TRIAL = 64  # queries


class Round:
    """The untried candidates that the model scores for one batch of trials.

    With fewer queries than trials it is `blind`: it asks nothing, and takes them as they come.
    """

    def __init__(self, search: Search, count: int, queries: int, final: bool) -> None:
        self.search = search
        self.final = final
        self.blind = queries < count
        self.size = max(queries, count)
        self._scored: dict[object, Scored] = {}
        self._offered = 0

    @property
    def left(self) -> int:
        """How many more it takes. Repeats cost no query, but too many of them end it."""
        return max(min(self.size - len(self._scored), 2 * self.size - self._offered), 0)

    def score(self, candidates: Iterable[Candidate]) -> list[float]:
        """Seconds for each: measured if it has been tried, and infinite if it is rejected or
        there is no room."""
        keyed, tried = [(each.key, each) for each in candidates], self.search.tried
        new = {k: e for k, e in keyed if not (k in self._scored or k in tried or e.rejection)}
        if taken := list(new.values())[: self.left]:
            seconds = [1.0] * len(taken) if self.blind else self.search.predict(taken).tolist()
            self._scored.update(zip(new, zip(taken, seconds, strict=True), strict=False))
        self._offered += max(len(keyed), 1)
        return [
            self._scored[k][1] if k in self._scored else tried.get(k, math.inf) for k, _ in keyed
        ]

    def best(self, count: int) -> list[Scored]:
        ranked = sorted(self._scored.values(), key=lambda each: each[1])
        return [each for each in ranked[:count] if math.isfinite(each[1])]

    def favour(self, ranked: Sequence[Scored], count: int) -> list[Candidate]:
        """Draws from a list, the earlier ones more often."""
        draws = self.search.rng.random(count * bool(ranked)) ** 2
        return [ranked[int(len(ranked) * draw)][0] for draw in draws]

    def varied(self, count: int) -> list[Candidate]:
        """The best by the model, each marked down for every near twin that is already taken."""
        left = self.best(12 * count)
        keys, scores = [each.key for each, _ in left], [seconds for _, seconds in left]
        taken: list[Candidate] = []
        for _ in range(min(count, len(left))):
            best = scores.index(min(scores))
            taken.append(left[best][0])
            for n, key in enumerate(keys):
                scores[n] *= 1 + 0.12 / (1 + len(key - keys[best])) ** 2
            scores[best] = math.inf
        return taken


@dataclass(frozen=True)
class InRounds(ABC):
    batch: int = 16  # trials in a round; a search has at least four rounds
    random_share: float = 0.06  # of a round, which is measured whatever the model says
    final_share: float = 0.25  # of all trials, at the end: half-size rounds, with none at random
    queries_per_trial: int = 12
    least_queries: int = 2048  # over the search, so that a short one leans on the model more

    @abstractmethod
    def explore(self, search: Search, this: Round) -> None:
        """Has `this` score candidates, until it has no room `left`."""

    def batches(self, search: Search) -> Iterator[list[Candidate]]:
        """Each must be measured, or in flight, before the next is asked for."""
        each = max(self.queries_per_trial, min(self.least_queries / search.trials, MOST_PER_TRIAL))
        runners_up: list[Scored] = []
        while search.trials_left:
            final = search.trials_left <= self.final_share * search.trials
            count = max(min(self.batch // (1 + final), search.trials_left, search.trials // 4), 1)
            queries = int(count * min(each, search.queries_left / search.trials_left))
            this = Round(search, count, queries, final)
            untried = (candidate for candidate, _ in runners_up if search.is_new(candidate))
            this.score(itertools.islice(untried, queries // 16))
            if hints := search.hints[: queries // 8]:
                this.score(search.space.replay(each.decisions, search.rng) for each in hints)
            self.explore(search, this)
            runners_up = this.best(count + queries // 16)
            wild = 0 if final else int(count * self.random_share + search.rng.random())
            chosen = this.varied(count - wild)
            chosen += itertools.islice(search.fresh_samples(besides=chosen), count - len(chosen))
            if not chosen:
                return
            yield chosen

    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        return itertools.chain.from_iterable(self.batches(search))
