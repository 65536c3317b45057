"""An environment's memory of the schedules that it has measured."""

from __future__ import annotations

import hashlib
from dataclasses import replace

from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import Measurable, Measurement, Record


def schedule_key(candidate: Measurable) -> bytes:
    """Returns a digest that is equal for candidates with the same workload and trace."""
    schedule = candidate.schedule
    text = f"{schedule.workload.key} {candidate.rejection or schedule.trace.to_json()}"
    return hashlib.sha256(text.encode()).digest()


def _measurement(record: Record) -> Measurement:
    return Measurement(record.status, record.seconds, record.detail, record.disturbed)


class MeasuredTimes:
    """Keeps the results of the last `capacity` schedules, and writes each to the database.

    A later measurement corrects a disturbed time in place, and a disturbed time never replaces a
    clean one.
    """

    def __init__(self, rules: str, database: Database | None, capacity: int) -> None:
        self._rules, self._database, self._capacity = rules, database, capacity
        self._known: dict[bytes, Measurement | Record] = {}  # a whole record only if disturbed

    def get(self, key: bytes) -> Measurement | None:
        """Returns what is known of a schedule, even if its time is disturbed."""
        known = self._known.get(key)
        return _measurement(known) if isinstance(known, Record) else known

    def clean(self, key: bytes) -> Measurement | None:
        """Returns a schedule's result, unless it is unknown or disturbed."""
        known = self._known.get(key)
        return known if isinstance(known, Measurement) else None

    def add(self, key: bytes, candidate: Measurable, measurement: Measurement) -> Record:
        """Stores a measurement. Returns its new record, or the disturbed one that it corrects."""
        record = self._known.get(key)
        if isinstance(record, Record) and measurement.ok:
            if record.correct(measurement) and self._database:
                self._database.save_corrected(record)
        else:
            record = Record.of(candidate, measurement, self._rules)
            if self._database:
                self._database.add(record)
        if not record.disturbed:
            self._known[key] = _measurement(record)
        elif key not in self._known:
            self._known[key] = replace(record)  # a copy without the schedule, which is large
        if len(self._known) > self._capacity:
            del self._known[next(iter(self._known))]
        return record
