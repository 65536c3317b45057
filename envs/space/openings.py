"""The first candidates of a search whose rules offer several algorithms: one for each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from metaschedule.envs.space.analysis import ALGORITHM
from metaschedule.envs.space.candidate import Candidate, pick
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.space.space import Space


class Opening(NamedTuple):
    answers: frozenset[tuple[str, Choice]]  # to one stage's decisions about algorithms
    candidate: Candidate


def _favourite(space: Space, fixed: Mapping[str, Choice], rng: np.random.Generator) -> Candidate:
    """Takes the heaviest of each decision's choices, unless its answer is `fixed`."""

    def choose(decision: Decision) -> Any:
        if fixed.get(decision.name) in decision.choices:
            return fixed[decision.name]
        if not decision.weights:
            return pick(decision.choices, None, rng)
        return decision.choices[int(np.argmax(decision.weights))]

    return space.build(choose)


def openings(space: Space, rng: np.random.Generator) -> list[Opening]:
    """The rules' favourite candidate, and the favourite with each other algorithm of each stage."""
    found: dict[frozenset[tuple[str, Choice]], Candidate] = {}
    waiting: list[dict[str, Choice]] = [] if space.compiled else [{}]
    for fixed in waiting:
        candidate, stages = _favourite(space, fixed, rng), dict[str | None, list[Decision]]()
        for decision in (each for each in candidate.asked if each.kind == ALGORITHM):
            stages.setdefault(decision.stage, []).append(decision)
        for asked in stages.values():
            answers = [(each.name, candidate.decisions[each.name]) for each in asked]
            if frozenset(answers) not in found:
                found[frozenset(answers)] = candidate
                for n, decision in enumerate(asked):
                    others = [] if decision.name in fixed else decision.choices
                    others = [each for each in others if each != answers[n][1]]
                    waiting += [dict([*answers[:n], (decision.name, each)]) for each in others]
    by_key = {each.key: Opening(answers, each) for answers, each in found.items()}
    return [each for each in by_key.values() if each.candidate.rejection is None]
