"""Monte Carlo tree search over the decisions, with the cost model's time at the leaves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from metaschedule.agents.rounds import InRounds, Round
from metaschedule.envs.search.search import Search
from metaschedule.envs.space.candidate import Candidate, pick
from metaschedule.envs.space.draft import Choice, Decision


@dataclass
class _Node:
    visits: int = 0  # includes visits that await their score, so that a batch spreads out
    results: int = 0
    total: float = 0.0  # the sum of the speeds found below this node
    top: float = 0.0
    children: dict[Choice, _Node] = field(default_factory=dict)

    def path(self, candidate: Candidate) -> Iterator[_Node]:
        node = self
        yield node
        for decision in candidate.asked:
            node = node.children.setdefault(candidate.decisions[decision.name], _Node())
            yield node


@dataclass(frozen=True)
class MCTS(InRounds):
    """Monte Carlo tree search over the decisions. It also takes the settings of `InRounds`.

    Selection is by PUCT, with the rules' weights as the prior. Each round grows a new tree, since
    the cost model changes between rounds.

    Attributes:
        exploration: PUCT's exploration constant.
        optimism: A node's value, from its mean speed at 0 to its best speed at 1.
        leaves: How many leaves are scored as one batch.
        remembered: How many of the fastest trials each new tree starts with.
    """

    exploration: float = 0.4
    optimism: float = 0.8
    leaves: int = 4
    remembered: int = 16

    def _descend(self, search: Search, root: _Node) -> Candidate:
        node: _Node | None = root

        def value(each: _Node) -> float:
            mean = each.total / each.results
            return (mean + self.optimism * (each.top - mean)) / root.top

        def choose(decision: Decision) -> Any:
            nonlocal node
            if node is None or not node.top:
                node = None
                return pick(decision.choices, decision.weights, search.rng)
            weights = decision.weights or [1] * len(decision.choices)
            # The weights are flattened and jittered, which breaks ties between equal choices.
            priors = [w**0.5 * (0.5 + search.rng.random()) + 1e-9 for w in weights]
            reach = self.exploration * math.sqrt(node.visits) / sum(priors)
            unknown = node.total / node.results / root.top
            children = [node.children.get(choice) or _Node() for choice in decision.choices]
            scores = [
                (value(child) if child.results else unknown) + reach * prior / (1 + child.visits)
                for child, prior in zip(children, priors, strict=True)
            ]
            best = scores.index(max(scores))
            node = children[best]
            return decision.choices[best]

        return search.space.build(choose)

    def explore(self, search: Search, round_: Round) -> None:
        """Grows one tree until the round is full."""
        root = _Node()

        def visit(candidate: Candidate) -> Candidate:
            for node in root.path(candidate):
                node.visits += 1
            return candidate

        def back_up(candidate: Candidate, seconds: float) -> None:
            speed = 1 / max(seconds, 1e-12)
            for node in root.path(candidate):
                node.results += 1
                node.total += speed
                node.top = max(node.top, speed)

        for candidate, seconds in search.fastest(self.remembered) + round_.best(self.remembered):
            back_up(visit(candidate), seconds)
        while round_.left:
            batch = [
                visit(self._descend(search, root)) for _ in range(min(self.leaves, round_.left))
            ]
            for candidate, seconds in zip(batch, round_.score(batch), strict=True):
                back_up(candidate, seconds)
