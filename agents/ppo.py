"""Search with a policy that PPO has trained. It needs no torch; `training.py` makes the policy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from metaschedule.agents.policy import Policy
from metaschedule.agents.rounds import InRounds, Round
from metaschedule.envs.search.search import Search, runs_ahead
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice


@dataclass(frozen=True)
class PPO(InRounds):
    """The first trial is the policy's likeliest schedule, and costs no query. Then each round
    scores its samples, and variations in which it answers a few decisions of a good one anew.

    A policy is as sure of itself on a strange workload as on a familiar one. So the temperature
    varies from play to play, and some samples come from the rules' weights alone.
    """

    policy: Policy = field(default_factory=Policy.pretrained, repr=False)
    random_share: float = 0.0
    temperature: float = 2.0  # the median; a play's is from half of it to twice
    sampled_share: float = 0.3  # of a round's queries
    unguided_share: float = 0.12  # of them too
    parents: int = 4  # of each sort: measured, and scored
    redrawn: float = 0.15  # the chance that a variation answers each further decision anew

    def _play(self, search: Search, **answers: Mapping[str, Choice]) -> Candidate:
        temperature = self.temperature * 2 ** search.rng.uniform(-1, 1)
        return self.policy.play(search.space, search.rng, temperature, **answers)

    def _variation(self, search: Search, parent: Candidate) -> Candidate:
        if not parent.asked:
            return parent
        changed = parent.asked[int(search.rng.random() * len(parent.asked))].name
        keep = {
            name: answer
            for name, answer in parent.decisions.items()
            if name != changed and search.rng.random() >= self.redrawn
        }
        return self._play(search, keep=keep, avoid={changed: parent.decisions[changed]})

    def explore(self, search: Search, this: Round) -> None:
        samples = this.size if this.blind else int(self.sampled_share * this.size)
        this.score(self._play(search) for _ in range(samples))
        this.score(
            search.space.sample(search.rng) for _ in range(int(self.unguided_share * this.size))
        )
        measured = search.fastest(self.parents)
        while this.left:
            count = min(this.left, 8)
            parents = this.favour(measured, count // 2)
            parents += this.favour(this.best(self.parents) or measured, count - len(parents))
            this.score(self._variation(search, parent) for parent in parents)

    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        first = self.policy.play(search.space)
        if first.rejection is None and search.is_new(first):
            yield first
        yield from super().propose(search)
