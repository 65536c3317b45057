"""Evolutionary search under the cost model, ending in a local descent."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.agents.rounds import InRounds, Round, Scored
from metaschedule.envs.search.search import Search


@dataclass(frozen=True)
class Evolution(InRounds):
    """Evolutionary search, the default agent. It also takes the settings of `InRounds`.

    Each round mutates the best measured and the best predicted candidates for a few generations.
    The final phase descends from the three fastest trials.

    Attributes:
        population: The most candidates scored in a generation. A round has at least three.
        elite: How many measured candidates are parents.
        survivors: How many predicted candidates are parents.
    """

    population: int = 64
    elite: int = 8
    survivors: int = 16

    def explore(self, search: Search, round_: Round) -> None:
        """Breeds generations until the round is full."""

        def breed(parents: list[Scored], count: int) -> None:
            round_.score(
                [search.space.mutate(p, search.rng) for p in round_.sample_ranked(parents, count)]
            )

        size = max(min(self.population, round_.size // 3), 2)
        elite = search.fastest(3 if round_.final else self.elite)
        if round_.final:
            breed(elite, round_.size // 2)
        else:
            round_.score(search.fresh_samples(count=max(size, round_.size // 4)))
        while round_.left:
            count = min(size, round_.left)
            from_elite = count // 2 * bool(elite)
            breed(elite, from_elite)
            breed(round_.best(self.survivors), count - from_elite)
