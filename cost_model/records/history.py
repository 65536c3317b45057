"""The trials of one workload on one kind of machine, and which of them is the best."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.records.record import MAX_SECONDS, Record

DISTURBED_MARGIN = 1.25  # by which a disturbed time must be shorter than a clean one to beat it
WORST_SLOWDOWN = 16  # that a load is taken to cause


def surest_seconds(record: Record) -> float:
    """A finalist's second timing is longer, and was not picked for being low."""
    return max(record.retimed or record.seconds, 1 / MAX_SECONDS)


def _ranked_seconds(record: Record) -> float:
    return surest_seconds(record) * (DISTURBED_MARGIN if record.disturbed else 1)


def best_of(left: Sequence[Record]) -> Record | None:
    """Of timed trials that no search has passed over: the last search's winner, unless a later
    trial beats both its times.

    Second times from different runs are compared only where neither run had the other's winner. A
    disturbed time is usually too long, so it wins only if it is clearly shorter even so.
    """
    finalists = [record for record in left if record.retimed]
    bar = min((min(r.seconds, surest_seconds(r)) for r in finalists), default=math.inf)
    later = [record for record in left if not record.retimed and _ranked_seconds(record) < bar]
    return min(later or finalists, key=_ranked_seconds, default=None)


def doubtful(records: Sequence[Record]) -> list[Record]:
    """Those of a workload's disturbed trials that could be its fastest, the likeliest first."""
    bar = WORST_SLOWDOWN * min((record.seconds for record in records), default=0)
    return sorted((r for r in records if r.disturbed and r.seconds <= bar), key=surest_seconds)


@dataclass(frozen=True, eq=False)
class History:
    workload: Workload
    target: Target
    key: str  # of the target, with the machine that took the times
    records: list[Record] = field(repr=False)  # oldest first
    beaten: Container[int | None] = field(repr=False)  # the ids that a search has passed over

    @cached_property
    def best(self) -> Record | None:
        """The trial that `tune` chose, or a later one that has beaten it."""
        return best_of([r for r in self.records if r.ok and r.id not in self.beaten])
