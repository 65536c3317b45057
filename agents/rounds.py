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
MAX_QUERIES_PER_TRIAL = 64


class Round:
    """The untried candidates that the cost model scores for one batch of trials.

    With fewer queries than trials a round is `blind`: it takes candidates without scoring them.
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
        """The room for more candidates. Repeats cost no query, but too many end the round."""
        return max(min(self.size - len(self._scored), 2 * self.size - self._offered), 0)

    def score(self, candidates: Iterable[Candidate]) -> list[float]:
        """Returns each candidate's seconds: measured if it has been tried, and else predicted.

        A rejected candidate gets infinity, as does one for which the round has no room.
        """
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

    def sample_ranked(self, ranked: Sequence[Scored], count: int) -> list[Candidate]:
        """Draws `count` candidates with replacement, the better ranked ones more often."""
        draws = self.search.rng.random(count * bool(ranked)) ** 2
        return [ranked[int(len(ranked) * draw)][0] for draw in draws]

    def diverse_best(self, count: int) -> list[Candidate]:
        """Picks the best by the model, with a penalty for resembling those already picked."""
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
    """The base of the agents that explore on the cost model, measure its favourites, and repeat.

    Attributes:
        batch: The trials in a round. It is lowered so that a search has at least four rounds.
        random_share: The share of a round that is sampled at random, whatever the model predicts.
        final_share: The share of all trials in the final phase, whose rounds are half the size
            and have no random candidates.
        queries_per_trial: How many candidates the model scores for each one that is measured.
        least_queries: The queries that a whole search aims for, so that a short one scores more
            candidates for each trial.
    """

    batch: int = 16
    random_share: float = 0.06
    final_share: float = 0.25
    queries_per_trial: int = 12
    least_queries: int = 2048

    @abstractmethod
    def explore(self, search: Search, round_: Round) -> None:
        """Scores candidates with `round_.score`, until the round has no room `left`."""

    def batches(self, search: Search) -> Iterator[list[Candidate]]:
        """Yields each round's candidates, which must be measured or in flight before the next."""
        wanted = min(self.least_queries / search.trials, MAX_QUERIES_PER_TRIAL)
        per_trial = max(self.queries_per_trial, wanted)
        runners_up: list[Scored] = []
        if first := search.openings()[: search.trials_left]:
            search.planned = first
            yield first
        while search.trials_left:
            final = search.trials_left <= self.final_share * search.trials
            count = max(min(self.batch // (1 + final), search.trials_left, search.trials // 4), 1)
            queries = int(count * min(per_trial, search.queries_left / search.trials_left))
            round_ = Round(search, count, queries, final)
            untried = (candidate for candidate, _ in runners_up if search.is_new(candidate))
            round_.score(itertools.islice(untried, queries // 16))
            if hints := search.hints[: queries // 8]:
                round_.score(search.space.replay(each.decisions, search.rng) for each in hints)
            self.explore(search, round_)
            runners_up = round_.best(count + queries // 16)
            at_random = 0 if final else int(count * self.random_share + search.rng.random())
            chosen = round_.diverse_best(count - at_random)
            chosen += search.fresh_samples(besides=chosen, count=count - len(chosen))
            if not chosen:
                return
            search.planned = chosen
            yield chosen

    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        """Yields the candidates to measure, round after round."""
        return itertools.chain.from_iterable(self.batches(search))
