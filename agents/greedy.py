"""The baseline that does what the rules' weights say, and learns nothing."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from metaschedule.agents.random_search import in_batches
from metaschedule.envs.search.search import PATIENCE, Search, runs_ahead
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice, Decision


def _shares(decision: Decision) -> list[float]:
    """Each choice's weight over the heaviest one's."""
    top = max(decision.weights or [0])
    return [each / top for each in decision.weights or ()] if top else [1] * len(decision.choices)


def _heaviest(search: Search, fixed: Mapping[str, Choice]) -> Candidate:
    def choose(decision: Decision) -> Any:
        if decision.name in fixed:
            return fixed[decision.name]
        return decision.choices[_shares(decision).index(1)]

    return search.space.build(choose)


def _by_departures(search: Search) -> Iterator[Candidate]:
    """Yields each schedule once: by how many choices are not the heaviest, and then by weight.

    A schedule's children depart from it only after its own last departure, so none has two parents.
    """
    # Departures, minus the weight, a tie-breaker, the parent's answers, and the one that changes.
    waiting: list[tuple[int, float, float, list[tuple[str, Choice]], int, Any]]
    waiting, rejected = [(0, -1.0, 0.0, [], -1, None)], 0
    while waiting and rejected < PATIENCE:
        departures, weight, _, answers, last, choice = heapq.heappop(waiting)
        fixed = dict(answers[:last]) | {answers[last][0]: choice} if answers else {}
        candidate = _heaviest(search, fixed)
        rejected = rejected + 1 if candidate.rejection else 0
        if not rejected:
            yield candidate
        own = [(each.name, candidate.decisions[each.name]) for each in candidate.asked]
        for n, decision in enumerate(candidate.asked[last + 1 :], last + 1):
            for other, share in zip(decision.choices, _shares(decision), strict=True):
                if other != own[n][1]:
                    rank = departures + 1, weight * share, search.rng.random()
                    heapq.heappush(waiting, (*rank, own, n, other))


class Greedy:
    """The baseline that takes the rules' heaviest choice at each decision, and then its neighbours.

    The neighbours depart from the heaviest choice at one decision, the heavier ones first, and then
    at two. It reads no time and makes no query, so it shows what the rules' weights alone are
    worth. Among equal weights, as with `hints=False`, the first choice counts as the heaviest.
    """

    @runs_ahead
    def propose(self, search: Search) -> Iterator[Candidate]:
        """Yields those candidates, but for the rejected and the tried ones."""
        near = filter(search.is_new, _by_departures(search))
        return itertools.chain(in_batches(search, near), search.fresh_samples())
