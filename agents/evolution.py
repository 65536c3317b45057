"""Evolutionary search under the cost model, measured in small rounds, ending in a local descent."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from metaschedule.agents.search import Search
from metaschedule.envs.space.candidate import Candidate

Scored = tuple[Candidate, float]


@dataclass(frozen=True)
class Evolution:
    batch: int = 16  # trials in a round
    population: int = 64  # candidates scored in a generation
    generations: int = 2  # of mutation in a round, after one of fresh samples
    elite: int = 8  # measured candidates that breed
    survivors: int = 16  # scored candidates that breed
    random_share: float = 0.06  # of a round, which is measured whatever the model says
    descent_share: float = 0.25  # of all trials, at the end: neighbours of the very best

    def propose(self, search: Search) -> Iterator[Candidate]:
        fresh = search.fresh_samples()
        while True:
            before = len(search.history)
            descending = search.trials_left <= self.descent_share * search.trials
            count = min(self.batch // 2 if descending else self.batch, search.trials_left)
            count = max(min(count, search.trials // 4), 1)
            ranked = self._descend(search, count) if descending else []
            ranked = ranked or self._evolve(search, fresh, count)
            wild = 0 if descending else int(count * self.random_share + search.rng.random())
            yield from self._varied(ranked, count - wild)
            yield from itertools.islice(fresh, count - (len(search.history) - before))
            if len(search.history) == before:
                return

    def _allowance(self, search: Search, count: int, generations: int) -> int:
        """Candidates to score in one generation, with the queries spread over all the trials."""
        fair = search.queries_left * count / search.trials_left / generations
        return int(min(self.population * max(count / self.batch, 0.5), fair))

    def _score(self, search: Search, pool: dict[object, Scored], new: list[Candidate]) -> None:
        distinct = {each.key: each for each in new if each.key not in pool and search.is_new(each)}
        if distinct:
            seconds = search.predict(list(distinct.values())).tolist()
            pool.update(zip(distinct, zip(distinct.values(), seconds, strict=True), strict=True))

    def _children(self, search: Search, parents: list[Scored], count: int) -> list[Candidate]:
        """Better parents, which come first, have more."""
        picks = (int(len(parents) * search.rng.random() ** 2) for _ in range(count * bool(parents)))
        return [search.space.mutate(parents[n][0], search.rng) for n in picks]

    def _evolve(self, search: Search, fresh: Iterator[Candidate], count: int) -> list[Scored]:
        size = self._allowance(search, count, self.generations + 1)
        pool: dict[object, Scored] = {}
        elite = search.fastest(self.elite)
        if not size:
            children = self._children(search, elite, count // 2)
            return [
                (each, 1.0) for each in {c.key: c for c in children if search.is_new(c)}.values()
            ]
        self._score(search, pool, list(itertools.islice(fresh, size)))
        for _ in range(self.generations):
            best = sorted(pool.values(), key=lambda each: each[1])[: self.survivors]
            measured = size // 2 * bool(elite)
            children = self._children(search, elite, measured)
            self._score(search, pool, children + self._children(search, best, size - measured))
        return sorted(pool.values(), key=lambda each: each[1])

    def _descend(self, search: Search, count: int) -> list[Scored]:
        pool: dict[object, Scored] = {}
        size = self._allowance(search, count, 1)
        self._score(search, pool, self._children(search, search.fastest(3), size))
        return sorted(pool.values(), key=lambda each: each[1])

    @staticmethod
    def _varied(ranked: list[Scored], count: int) -> list[Candidate]:
        """The best by the model, each marked down for every near twin that is already taken."""
        left = [(each, seconds) for each, seconds in ranked[: 12 * count] if math.isfinite(seconds)]
        keys = [each.key for each, _ in left]
        scores = [seconds for _, seconds in left]
        taken: list[Candidate] = []
        for _ in range(min(count, len(left))):
            best = scores.index(min(scores))
            taken.append(left[best][0])
            for n, key in enumerate(keys):
                scores[n] *= 1 + 0.12 / (1 + len(key - keys[best])) ** 2
            scores[best] = math.inf
        return taken
