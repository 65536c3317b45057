"""The trials of one workload on one kind of machine, and which of them is the best."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.records.record import MAX_SECONDS, Record

DISTURBED_MARGIN = 1.25  # a disturbed time beats a clean one only if it is this many times shorter
WORST_SLOWDOWN = 16  # the largest factor by which other work is assumed to slow a kernel
RELAXED_RULES = "relaxed"  # the name of the rule set by which a user asks for relaxed kernels


def usable(records: Iterable[Record], relaxed: bool) -> list[Record]:
    """The trials that a run may resume from or choose. Only a `relaxed` one gets relaxed trials."""
    return [record for record in records if relaxed or not record.is_relaxed]


def surest_seconds(record: Record) -> float:
    """A trial's most reliable time: its second timing, which has no selection bias, if any."""
    return max(record.retimed or record.seconds, 1 / MAX_SECONDS)


def _ranked_seconds(record: Record) -> float:
    return surest_seconds(record) * (DISTURBED_MARGIN if record.disturbed else 1)


def best_of(unbeaten: Sequence[Record]) -> Record | None:
    """The last search's winner, unless a later trial beats both of that winner's times.

    `unbeaten` are the timed trials that no search has passed over. Second timings from different
    runs are compared only if neither run had the other's winner. A disturbed time is usually too
    long, so it wins only if it is clearly shorter even so.
    """
    finalists = [record for record in unbeaten if record.retimed]
    bar = min((min(r.seconds, surest_seconds(r)) for r in finalists), default=math.inf)
    later = [record for record in unbeaten if not record.retimed and _ranked_seconds(record) < bar]
    return min(later or finalists, key=_ranked_seconds, default=None)


def worth_retiming(records: Sequence[Record]) -> list[Record]:
    """The disturbed trials of a workload that could be its fastest, the likeliest first."""
    bar = WORST_SLOWDOWN * min((record.seconds for record in records), default=0)
    return sorted((r for r in records if r.disturbed and r.seconds <= bar), key=surest_seconds)


@dataclass(frozen=True, eq=False)
class History:
    workload: Workload
    target: Target
    key: str  # of the target, with the machine that took the times
    records: list[Record] = field(repr=False)  # oldest first
    beaten: Container[int | None] = field(repr=False)  # the ids that a search has passed over
    is_unrelaxed: bool = False  # a search under other rules has chosen a trial of relaxed rules
    # Whether `best` may be a relaxed trial. By default it may if no other rules have searched.
    relaxed: bool | None = None

    @property
    def usable(self) -> list[Record]:
        """The trials that `best` is chosen from."""
        asked = not self.is_unrelaxed and all(each.rules == RELAXED_RULES for each in self.records)
        return usable(self.records, asked if self.relaxed is None else self.relaxed)

    @cached_property
    def best(self) -> Record | None:
        """The trial that `tune` chose, or a later one that has beaten it."""
        return best_of([r for r in self.usable if r.ok and r.id not in self.beaten])
