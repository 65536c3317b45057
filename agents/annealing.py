"""Simulated annealing on the cost model: several chains, which cool anew in each round."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from metaschedule.agents.rounds import InRounds, Round
from metaschedule.envs.search.search import Search


@dataclass(frozen=True)
class Annealing(InRounds):
    chains: int = 8  # at most: each should get `steps`
    steps: int = 16
    hot: float = 0.15  # a step that is slower by this, in the logarithm, is taken 37% of the time
    cold: float = 0.01

    def explore(self, search: Search, this: Round) -> None:
        """Half the chains start from the fastest trials, and the rest from the best samples."""
        count = max(min(self.chains, this.size // self.steps), 1)
        this.score(itertools.islice(search.fresh_samples(), max(this.size // 6, 1)))
        chains = search.fastest(count // 2)
        chains += this.best(count - len(chains))
        whole = this.left
        while this.left and chains:
            temperature = self.cold * (self.hot / self.cold) ** (this.left / whole)
            moves = [search.space.mutate(candidate, search.rng) for candidate, _ in chains]
            for n, (move, seconds) in enumerate(zip(moves, this.score(moves), strict=True)):
                if seconds <= chains[n][1] * math.exp(temperature * search.rng.exponential()):
                    chains[n] = move, seconds
