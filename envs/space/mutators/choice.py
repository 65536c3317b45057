"""The mutators that change one decision to another of its choices."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from metaschedule.envs.space.candidate import Candidate, pick
from metaschedule.envs.space.draft import LOCATION_KINDS, Choice, Decision


def open_decision(
    candidate: Candidate, kinds: Collection[str] | None, rng: np.random.Generator
) -> Decision | None:
    """A random decision of one of `kinds` that has another choice."""
    found = [each for each in candidate.asked if kinds is None or each.kind in kinds]
    return found[int(rng.random() * len(found))] if found else None


def other_choice(candidate: Candidate, decision: Decision, rng: np.random.Generator) -> Choice:
    """Draws a new answer. The rule's weights are evened out, so that every choice is in reach."""
    choices, weights = list(decision.choices), decision.weights or [1] * len(decision.choices)
    floor, now = 0.1 * max(weights), candidate.decisions[decision.name]
    evened = [each + floor for each in weights]
    while now in choices:
        del evened[choices.index(now)]
        choices.remove(now)
    answer: Choice = pick(choices, evened, rng)
    return answer


@dataclass(frozen=True)
class MutateChoice:
    """Changes one random decision to another of its choices.

    Args:
        kinds: The kinds of decision that it may change. `None` stands for all of them.
    """

    kinds: tuple[str, ...] | None = None

    def __call__(self, candidate: Candidate, rng: np.random.Generator) -> dict[str, Choice] | None:
        decision = open_decision(candidate, self.kinds, rng)
        return {decision.name: other_choice(candidate, decision, rng)} if decision else None


@dataclass(frozen=True)
class MutateComputeLocation(MutateChoice):
    """Moves a producer, a packed operand or a fused consumer to another of its legal places.

    Args:
        kinds: The kinds of decision that it may change.
    """

    kinds: tuple[str, ...] = LOCATION_KINDS


@dataclass(frozen=True)
class MutateParallel(MutateChoice):
    """Changes how many jobs a stage is cut into for a CPU's threads.

    Args:
        kinds: The kinds of decision that it may change.
    """

    kinds: tuple[str, ...] = ("parallel",)


@dataclass(frozen=True)
class MutateUnroll(MutateChoice):
    """Changes how far loops are unrolled.

    Args:
        kinds: The kinds of decision that it may change.
    """

    kinds: tuple[str, ...] = ("unroll",)
