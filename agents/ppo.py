"""Search with a policy that PPO has trained. It needs no torch; `training.py` makes the policy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from metaschedule.agents.policy import Policy
from metaschedule.agents.rounds import InRounds, Round
from metaschedule.agents.search import Search
from metaschedule.envs.space.candidate import Candidate


@dataclass(frozen=True)
class PPO(InRounds):
    """The first trial is the policy's likeliest schedule, and costs no query. Then each round
    scores its samples, and variations in which it answers a few decisions of a good one anew."""

    policy: Policy = field(default_factory=Policy.pretrained, repr=False)
    random_share: float = 0.0
    temperature: float = 1.5
    sampled_share: float = 0.4  # of a round's queries
    parents: int = 4  # of each sort: measured, and scored
    redrawn: float = 0.15  # the chance that a variation answers each further decision anew

    def _variation(self, search: Search, parent: Candidate) -> Candidate:
        if not parent.asked:
            return parent
        changed = parent.asked[int(search.rng.random() * len(parent.asked))].name
        keep = {
            name: answer
            for name, answer in parent.decisions.items()
            if name != changed and search.rng.random() >= self.redrawn
        }
        avoid = {changed: parent.decisions[changed]}
        return self.policy.play(search.space, search.rng, self.temperature, keep, avoid)

    def explore(self, search: Search, this: Round) -> None:
        samples = this.size if this.blind else int(self.sampled_share * this.size)
        this.score(
            self.policy.play(search.space, search.rng, self.temperature) for _ in range(samples)
        )
        measured = search.fastest(self.parents)
        while this.left:
            count = min(this.left, 8)
            parents = this.favour(measured, count // 2)
            parents += this.favour(this.best(self.parents) or measured, count - len(parents))
            this.score(self._variation(search, parent) for parent in parents)

    def propose(self, search: Search) -> Iterator[Candidate]:
        first = self.policy.play(search.space)
        if first.rejection is None and search.is_new(first):
            yield first
        yield from super().propose(search)
