"""Measures again the trials whose times were disturbed, if the machine has become calm."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import Measurable, Measurement, Plain, Record


def retake(
    marked: Sequence[Record],
    measure: Callable[[list[Measurable]], Sequence[Measurement]],
    database: Database | None,
    batch: int = 1,
) -> list[Record]:
    """Corrects disturbed records of one workload in place, in their order, `batch` at a time.

    It stops as soon as the machine proves to be still busy. Returns the records that are now clean.
    """
    for start in range(0, len(marked), batch):
        group = marked[start : start + batch]
        results = measure([Plain(each.schedule, each.target, each.decisions) for each in group])
        for record, result in zip(group, results, strict=True):
            if record.correct(result) and database:
                database.save_corrected(record)
        if any(each.disturbed for each in results):
            break
    return [record for record in marked if record.is_clean]
