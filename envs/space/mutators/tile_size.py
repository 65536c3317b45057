"""The mutator for tile sizes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import TILE_KINDS, Choice
from metaschedule.envs.space.mutators.choice import open_decision, other_choice


@dataclass(frozen=True)
class MutateTileSize:
    """Changes one tile size, and has another level of the same loop make up for it.

    The outermost level is not a decision: it takes whatever is left.
    """

    def __call__(self, candidate: Candidate, rng: np.random.Generator) -> dict[str, Choice] | None:
        decision = open_decision(candidate, TILE_KINDS, rng)
        if decision is None:
            return None
        old, new = candidate.decisions[decision.name], other_choice(candidate, decision, rng)
        changes = {decision.name: new}
        levels = [
            e.name for e in candidate.asked if e.group == decision.group and e is not decision
        ]
        partner = int(rng.random() * (len(levels) + 1))
        if decision.group and partner < len(levels):
            size = int(candidate.decisions[levels[partner]])
            changes[levels[partner]] = max(round(size * int(old) / int(new)), 1)
        return changes
