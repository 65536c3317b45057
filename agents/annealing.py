"""Simulated annealing on the cost model: several chains, which cool anew in each round."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.agents.rounds import InRounds, Round
from metaschedule.envs.search.search import Search


@dataclass(frozen=True)
class Annealing(InRounds):
    """Simulated annealing on the cost model. It also takes the settings of `InRounds`.

    Attributes:
        chains: The most Markov chains that run in a round.
        steps: The steps that each chain should get. A small round has fewer chains.
        hot: The temperature at the start of each round. A move that raises the logarithm of the
            time by the temperature is accepted 37% of the time.
        cold: The temperature at the end of each round.
    """

    chains: int = 8
    steps: int = 16
    hot: float = 0.15
    cold: float = 0.01

    def explore(self, search: Search, round_: Round) -> None:
        """Runs half the chains from the fastest trials, and the rest from the best samples."""
        count = max(min(self.chains, round_.size // self.steps), 1)
        round_.score(search.fresh_samples(count=max(round_.size // 6, 1)))
        chains = search.fastest(count // 2)
        chains += round_.best(count - len(chains))
        whole = round_.left
        while round_.left and chains:
            temperature = self.cold * (self.hot / self.cold) ** (round_.left / whole)
            moves = [search.space.mutate(candidate, search.rng) for candidate, _ in chains]
            for n, (move, seconds) in enumerate(zip(moves, round_.score(moves), strict=True)):
                if seconds <= chains[n][1] * math.exp(temperature * search.rng.exponential()):
                    chains[n] = move, seconds
