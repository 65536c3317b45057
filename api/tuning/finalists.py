"""Chooses a search's winner, by timing its fastest trials again."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Sequence

from metaschedule.cost_model.measuring.machines import Machines
from metaschedule.cost_model.measuring.measure import NoKernelError
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.history import best_of
from metaschedule.cost_model.records.record import Record

FINALISTS, FINALIST_MARGIN = 8, 1.25  # how many at most, and within what factor of the fastest


def failure_causes(history: Sequence[Record]) -> str:
    """Counts the failed trials by status, with the first message of each."""
    failed = [record for record in history if not record.ok]
    examples = {record.status: record.detail for record in reversed(failed)}
    counts = Counter(record.status for record in failed).most_common()
    return "; ".join(f"{count} {status} ({examples[status]})" for status, count in counts)


def _rivals(winner: Record, records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.is_relaxed or not winner.is_relaxed]


def winner_of(
    history: Sequence[Record],
    machines: Machines,
    database: Database | None = None,
    finalists: int = FINALISTS,
    seconds_each: float = 0.1,
    beaten: Container[int | None] = (),
) -> Record:
    """Returns the fastest trial, and stores the choice in `database`.

    The best of many noisy times is partly luck, so the finalists are timed again, interleaved and
    for longer. If that timing is disturbed, it decides nothing. `beaten` has the ids of the trials
    that an earlier search passed over; if only its winner is left, that is checked and returned.

    A relaxed winner beats only relaxed trials, so that runs under other rules keep their winner.
    """
    left = sorted((r for r in history if r.ok), key=lambda r: min(r.seconds, r.retimed or math.inf))
    standing = [record for record in left if record.id not in beaten]
    settled = best_of(standing)
    is_settled = settled and all(record.retimed for record in _rivals(settled, standing))
    if settled and is_settled and machines.check(settled.schedule).ok:
        return settled
    lost: list[Record] = []  # the finalists that have failed this time
    while left:
        close = [r for r in left[:finalists] if r.seconds <= FINALIST_MARGIN * left[0].seconds]
        times = machines.compare([record.schedule for record in close], seconds_each)
        passed = [(record, time) for record, time in zip(close, times, strict=True) if time.ok]
        is_clean = not any(time.disturbed for time in times)
        for record, time in passed:
            if record.correct(time) and database:
                database.save_corrected(record)
            if is_clean:
                record.retimed = time.seconds
                if database:
                    database.save_retimed(record)
        lost += [record for record, time in zip(close, times, strict=True) if not time.ok]
        left = [record for record in left if record not in lost]
        if not passed:
            continue
        winner, rivals = min(passed, key=lambda each: each[1].seconds)[0], history
        if not is_clean:
            winner = best_of([record for record in left if record in standing]) or winner
            rivals = [record for record in history if record not in left]
        if database:
            database.save_winner(winner, [*_rivals(winner, rivals), *lost])
        return winner
    if database:
        database.save_winner(None, history)
    causes = failure_causes(history) or "the kernels failed when they were timed again"
    raise NoKernelError(f"none of {len(history)} trials gave a working kernel: {causes}")
