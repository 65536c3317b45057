"""One point of a search space."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.records.record import Measurement, Record
from metaschedule.envs.space.draft import Choice, Decision
from metaschedule.workloads.compiling import Schedule

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A schedule, with the decisions that made it.

    Attributes:
        schedule: The schedule.
        target: What it is for.
        decisions: The answer to each decision, by its name.
        rejection: Why it must not run, or None.
        asked: The decisions that had more than one choice, in order.
        impatient: Whether a measurement gives up early if the kernel is very slow.
    """

    schedule: Schedule
    target: Target
    decisions: dict[str, Choice] = field(default_factory=dict)
    rejection: str | None = None
    asked: Sequence[Decision] = field(default=(), repr=False)
    impatient: bool = field(default=False, repr=False)

    @property
    def workload(self) -> Workload:
        """What the schedule computes."""
        return self.schedule.workload

    @property
    def is_relaxed(self) -> bool:
        """Whether the schedule uses a relaxed primitive, such as `winograd`."""
        return self.schedule.trace.is_relaxed

    def record(self, measurement: Measurement, rules: str) -> Record:
        """Returns the record of its trial. `rules` names the rule set that made it."""
        return Record.of(self, measurement, rules)

    @cached_property
    def key(self) -> frozenset[tuple[str, Choice]]:
        """The same for two candidates of a space that made the same decisions."""
        return frozenset(self.decisions.items())

    def decides_as(self, other: Candidate) -> bool:
        """Whether another candidate has the same `decisions`."""
        return self.decisions == other.decisions

    def __reduce__(self) -> tuple[Any, ...]:
        return Candidate, tuple(getattr(self, each.name) for each in fields(Candidate))


def pick(choices: Sequence[T], weights: Sequence[float] | None, rng: np.random.Generator) -> T:
    totals = list(itertools.accumulate(weights or ()))
    if not totals or not totals[-1]:
        return choices[int(rng.random() * len(choices))]
    return choices[bisect.bisect(totals, rng.random() * totals[-1], hi=len(choices) - 1)]
