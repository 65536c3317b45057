"""Monte Carlo tree search over the decisions, with the cost model's time at the leaves.

Selection is PUCT, with the rules' weights as the prior. A tree lasts one round, since the model
changes between rounds, and starts from the best that is known.
"""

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
    visits: int = 0  # those whose time is not yet known included, so that a batch spreads out
    results: int = 0
    total: float = 0.0  # of the speeds below it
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
    exploration: float = 0.4
    optimism: float = 0.8  # how far a node is valued by its best speed, rather than its mean
    leaves: int = 4  # scored together
    remembered: int = 16  # trials that each tree starts from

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
            # The weights are softened, and shaken, so that equal choices take turns.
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

    def explore(self, search: Search, this: Round) -> None:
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

        for candidate, seconds in search.fastest(self.remembered) + this.best(self.remembered):
            back_up(visit(candidate), seconds)
        while this.left:
            batch = [visit(self._descend(search, root)) for _ in range(min(self.leaves, this.left))]
            for candidate, seconds in zip(batch, this.score(batch), strict=True):
                back_up(candidate, seconds)
