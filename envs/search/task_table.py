"""The table of a model's tasks: each one's trials, time and share of the total."""

from __future__ import annotations

import math
from collections.abc import Sequence

from metaschedule.cost_model.records.record import Record
from metaschedule.workloads.tasks import Task


def total_seconds(tasks: Sequence[Task], times: Sequence[float]) -> float:
    """Adds up the finite times, each as often as its task runs."""
    return sum(task.count * s for task, s in zip(tasks, times, strict=True) if s < math.inf)


def task_table(tasks: Sequence[Task], times: Sequence[float], history: Sequence[Record]) -> str:
    total = total_seconds(tasks, times)
    lines = [f"count  trials  failed  {'µs each':>10}  GFLOP/s   share  task"]
    for task, seconds in zip(tasks, times, strict=True):
        own = [record.ok for record in history if record.workload == task.workload]
        speed = f"{'no kernel':>10}{'':17}"
        if seconds < math.inf:
            rate, share = task.workload.flops / seconds / 1e9, task.count * seconds / total
            speed = f"{seconds * 1e6:10,.2f}  {rate:7,.1f}  {share:6.1%}"
        lines.append(
            f"{task.count:5}  {len(own):6}  {own.count(False):6}  {speed}  {task.workload}"
        )
    return "\n".join(lines)
