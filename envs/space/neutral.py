"""Completes a half-answered schedule with neutral answers, which use none of the rules' weights.

`cpu.compiled.play.neutral` is the same choice in compiled code.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from metaschedule.common.errors import InputError
from metaschedule.envs.space.candidate import Candidate, pick
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.envs.space.space import Space

ATTEMPTS = 32  # at a completion that is not rejected


def neutral_of(decision: Decision) -> Choice:
    """See `Decision.neutral`."""
    choices, named = list(decision.choices), decision.neutral
    if named is not None and named not in choices:
        raise InputError(f"the neutral answer {named!r} is no choice of {decision!r}")
    places = [each for each in choices if each in ("root", "none")]
    numbers = [each for each in choices if not isinstance(each, str)]
    found: Choice = places[0] if places else min(numbers, default=choices[0])
    return found if named is None else named


def completed(space: Space, answers: Mapping[str, Choice]) -> tuple[Candidate, bool]:
    """Returns a candidate with these answers, and whether all its others are neutral and legal.

    Neutral answers can break a limit, such as a GPU's on shared memory. Then ever more of them are
    drawn uniformly, from a fixed seed. If that finds nothing, the rejected candidate is returned.
    """

    def choose(drawn_share: float, decision: Decision) -> Choice:
        if decision.name in answers:
            return answers[decision.name]
        if drawn_share and rng.random() < drawn_share:
            drawn: Choice = pick(decision.choices, None, rng)
            return drawn
        return neutral_of(decision)

    plain = space.build(partial(choose, 0))
    if plain.rejection is not None and len(plain.asked) > len(answers):
        rng = np.random.default_rng(0)
        for n in range(ATTEMPTS):
            if (other := space.build(partial(choose, (n + 2) / 8))).rejection is None:
                return other, False
    return plain, plain.rejection is None
