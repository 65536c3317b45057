"""The workloads of a policy's training: a dataset's, mixed with ever new ones."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.envs.space.candidate import pick
from metaschedule.workloads.generator import generate
from metaschedule.workloads.generator.held_out import has_held_out_shape
from metaschedule.workloads.names import as_workload

POOL = 48  # workloads that are in play together
EPISODES = 96  # that one of them gets on average, before another replaces it
STAGES = (1, 1, 1, 2, 2, 3, 3, 4, 6)  # few, as in most of a real network's tasks
MOST_FLOPS = 4e9
CONSTANT_SHARE = 0.2  # of the new workloads, whose inputs are constant but for the first
RESIZED_SHARE = 0.5  # of the new workloads; the others come from `generate`
LEAST_RESIZED = 6  # a smaller number in a workload's name is a kernel's size, a stride or the like
ROUNDINGS = (1, 1, 4, 8, 16, 16, 32, 64)  # a new size is a multiple of one of these
SKINNY_SHARE, MOST_SKINNY = 0.1, 12


def _resized(workload: Workload, rng: np.random.Generator) -> Workload | None:
    """The same operator with other sizes, if its name is a string that allows them. Sizes that are
    equal stay so, since an operator may require that."""
    sizes: dict[str, int] = {}

    def new_size(match: re.Match[str]) -> str:
        if (size := int(match[0])) >= LEAST_RESIZED:
            size = math.ceil(size * 2 ** rng.uniform(-2, 2))
            if size >= (step := pick(ROUNDINGS, None, rng)):
                size = step * round(size / step)
            if rng.random() < SKINNY_SHARE:
                size = int(rng.integers(MOST_SKINNY)) + 1
        return str(sizes.setdefault(match[0], size))

    with suppress(InputError):
        other = as_workload(re.sub(r"\b\d+\b", new_size, workload.name))
        return None if has_held_out_shape(other) else other
    return None


def new_workload(
    known: Sequence[Workload], rng: np.random.Generator, max_flops: float = MOST_FLOPS
) -> Workload:
    """A known operator with new sizes, or a generated graph. It has no held-out shape."""
    made = _resized(pick(known, None, rng), rng) if rng.random() < RESIZED_SHARE else None
    if not made or made.flops > max_flops:
        made = generate(rng, pick(STAGES, None, rng), max_flops=max_flops)
    return made.with_constants(*made.inputs[1:]) if rng.random() < CONSTANT_SHARE else made


class Curriculum:
    """An environment's `workload`. Each one comes back many times before it is replaced, because a
    reward tells little until it can be compared with others of the same workload.

    Args:
        known: The dataset.
        generated: The share of the workloads that are new ones.
    """

    def __init__(self, known: Sequence[Workload], generated: float) -> None:
        if isinstance(generated, bool) or not (isinstance(generated, Real) and 0 <= generated <= 1):
            raise InputError(f"generated must be a share from 0 to 1, got {generated!r}")
        self.known: Sequence[Workload] = known
        self.generated: float = float(generated)
        self._pool: dict[int, Workload] = {}

    def draw(self, rng: np.random.Generator) -> Workload:
        is_new = rng.random() < self.generated
        return new_workload(self.known, rng) if is_new else pick(self.known, None, rng)

    def __call__(self, rng: np.random.Generator) -> Workload:
        place = int(rng.random() * POOL)
        if place not in self._pool or rng.random() < 1 / EPISODES:
            self._pool[place] = self.draw(rng)
        return self._pool[place]
