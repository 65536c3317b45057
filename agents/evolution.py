"""Evolutionary search under the cost model, ending in a local descent."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from metaschedule.agents.rounds import InRounds, Round, Scored
from metaschedule.envs.search.search import Search


@dataclass(frozen=True)
class Evolution(InRounds):
    population: int = 64  # candidates scored in a generation; a round has at least three
    elite: int = 8  # measured candidates that breed
    survivors: int = 16  # scored candidates that breed

    def explore(self, search: Search, this: Round) -> None:
        def breed(parents: list[Scored], count: int) -> None:
            this.score([search.space.mutate(p, search.rng) for p in this.favour(parents, count)])

        size = max(min(self.population, this.size // 3), 2)
        elite = search.fastest(3 if this.final else self.elite)
        if this.final:
            breed(elite, this.size // 2)
        else:
            this.score(itertools.islice(search.fresh_samples(), max(size, this.size // 4)))
        while this.left:
            count = min(size, this.left)
            from_elite = count // 2 * bool(elite)
            breed(elite, from_elite)
            breed(this.best(self.survivors), count - from_elite)
