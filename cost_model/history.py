"""The trials of one workload on one kind of machine, and which of them is the best."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.records import MAX_SECONDS, Record


def surest_seconds(record: Record) -> float:
    """A finalist's second timing is longer, and was not picked for being low."""
    return max(record.retimed or record.seconds, 1 / MAX_SECONDS)


@dataclass(frozen=True, eq=False)
class History:
    workload: Workload
    target: Target
    key: str  # of the target, with the machine that took the times
    records: list[Record] = field(repr=False)  # oldest first
    beaten: Container[int | None] = field(repr=False)  # the ids that a search has passed over

    @cached_property
    def best(self) -> Record | None:
        """The last search's winner. A trial that no search has judged must beat both its times.

        Second times from different runs are compared only where neither run had the other's winner.
        """
        left = [record for record in self.records if record.ok and record.id not in self.beaten]
        finalists = [record for record in left if record.retimed]
        bar = min((min(r.seconds, surest_seconds(r)) for r in finalists), default=math.inf)
        later = [record for record in left if not record.retimed and record.seconds < bar]
        return min(later or finalists, key=surest_seconds, default=None)
