"""Search with a trained policy. It needs no torch; `training.py` makes the policy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from metaschedule.agents.graph_policy.playing import can_play
from metaschedule.agents.graph_policy.policy import GraphPolicy
from metaschedule.agents.policy import Guidance, Policy
from metaschedule.agents.rounds import InRounds, Round
from metaschedule.envs.search.search import Search, runs_ahead
from metaschedule.envs.space.candidate import Candidate


@dataclass(frozen=True)
class PPO(InRounds):
    """Search guided by a trained policy. It also takes the settings of `InRounds`.

    The first trial is the policy's most likely schedule, and costs no query. Each round then scores
    samples from the policy, and variations in which it redraws a few decisions of a good candidate.
    A policy is overconfident on unfamiliar workloads, so the temperature varies between samples,
    and some samples come from the rules' weights alone.

    With a `GraphPolicy`, which has learnt by imitation, no sample comes from the weights, and a
    variation is one of the open space's mutations.

    Attributes:
        policy: The policy. By default it is the shipped one, for which the shipped `GraphPolicy`
            stands in under the open rules on a CPU.
        random_share: As in `InRounds`, but 0 by default.
        temperature: The median sampling temperature. Each sample's is from half of it to twice.
        graph_temperature: The same for a `GraphPolicy`, whose episodes are much longer.
        sampled_share: The share of a round's queries that go to samples from the policy.
        unguided_share: The share that go to samples from the rules' weights.
        parents: How many measured candidates are varied, and how many predicted ones.
        redrawn: A variation changes one decision, and redraws each other with this probability.
    """

    policy: Policy | GraphPolicy = field(default_factory=Policy.pretrained, repr=False)
    random_share: float = 0.0
    temperature: float = 2.0
    sampled_share: float = 0.3
    unguided_share: float = 0.12
    parents: int = 4
    redrawn: float = 0.15
    graph_temperature: float = 0.8

    def _policy(self, search: Search) -> Policy | GraphPolicy:
        is_shipped = isinstance(self.policy, Policy) and self.policy.is_shipped
        return GraphPolicy.pretrained() if is_shipped and can_play(search.space) else self.policy

    def _guidance(self, search: Search, parent: Candidate | None = None) -> Guidance:
        """For a variation of `parent`, or without one for a sample."""
        is_flat = isinstance(self._policy(search), Policy)
        median = self.temperature if is_flat else self.graph_temperature
        temperature = median * 2 ** search.rng.uniform(-1, 1)
        if not parent or not parent.asked:
            return Guidance(temperature)
        changed = parent.asked[int(search.rng.random() * len(parent.asked))].name
        keep = {
            name: answer
            for name, answer in parent.decisions.items()
            if name != changed and search.rng.random() >= self.redrawn
        }
        return Guidance(temperature, keep, {changed: parent.decisions[changed]})

    def _play(self, search: Search, parents: Sequence[Candidate | None]) -> list[Candidate]:
        guidance = [self._guidance(search, each) for each in parents]
        return self._policy(search).play_many(search.space, guidance, search.rng)

    def _vary(self, search: Search, parents: Sequence[Candidate]) -> list[Candidate]:
        if isinstance(self._policy(search), Policy):
            return self._play(search, parents)
        return [search.space.mutate(each, search.rng) for each in parents]

    def explore(self, search: Search, round_: Round) -> None:
        """Scores samples, and then variations until the round is full."""
        samples = round_.size if round_.blind else int(self.sampled_share * round_.size)
        round_.score(self._play(search, [None] * samples))
        if isinstance(self._policy(search), Policy):
            round_.score(search.space.samples(search.rng, int(self.unguided_share * round_.size)))
        measured = search.fastest(self.parents)
        while round_.left:
            count = min(round_.left, 8)
            parents = round_.sample_ranked(measured, count // 2)
            parents += round_.sample_ranked(
                round_.best(self.parents) or measured, count - len(parents)
            )
            round_.score(self._vary(search, parents))

    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        """Yields the policy's most likely schedule, and then each round's candidates."""
        first = self._policy(search).play(search.space)
        if first.rejection is None and search.is_new(first):
            yield first
        yield from super().propose(search)
