"""Databases with times of a test's own choosing."""

import math

import metaschedule as ms

HOST = ms.target("cpu")


def doubling(name, size=24, tensor="Y"):
    x = ms.placeholder((size,), name="X")
    return ms.Workload([x], [ms.compute((size,), lambda i: x[i] * 2.0, name=tensor)], name)


def trial(workload, outcome, factor=2, target=HOST, detail=""):
    """`outcome` is a time or a failure. Schedules are told apart by the factor of their split."""
    schedule = ms.Schedule(workload)
    stage = schedule[schedule.stages[-1]]
    stage.split(stage.loops[0], factor=factor)
    status, seconds = (outcome, math.inf) if isinstance(outcome, str) else ("ok", outcome)
    return ms.Record(schedule.workload, target, schedule.trace.to_json(), status, seconds, detail)


def add(store, workload, outcomes, target=HOST, first=2):
    records = [trial(workload, each, n, target) for n, each in enumerate(outcomes, first)]
    store.add(*records)
    return records


def final(store, history, times):
    """As `tune` ends: `times` has the finalists' second timings."""
    for record, seconds in times.items():
        record.retimed = seconds
        store.save_retimed(record)
    store.save_winner(min(times, key=times.get, default=None), history)
