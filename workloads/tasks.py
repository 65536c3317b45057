"""A model as the search sees it: distinct workloads, and how often each runs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, whole_number
from metaschedule.workloads.names import as_workload


@dataclass(frozen=True)
class Task:
    """One distinct workload of a model, with the number of times that the model runs it.

    Attributes:
        workload: The computation to tune.
        count: Its calls in one pass of the model. It weights the task's time in the model's total.
    """

    workload: Workload
    count: int = 1


Tasks = Sequence[Task | Workload | str | tuple[Workload | str, int]]


def as_tasks(given: Iterable[Task | Workload | str | tuple[Workload | str, int]]) -> list[Task]:
    """Converts tasks, workloads and (workload, count) pairs to tasks, merging equal workloads."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"expected a list of tasks, got {type(given).__name__}")
    counts: dict[Workload, int] = {}
    for each in given:
        pair = (each.workload, each.count) if isinstance(each, Task) else each
        source, count = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (pair, 1)
        workload = as_workload(source)
        counts[workload] = counts.get(workload, 0) + whole_number("a task's count", count)
    if not counts:
        raise InputError("there are no tasks")
    return [Task(workload, count) for workload, count in counts.items()]


def name_of(given: object, tasks: Sequence[Task]) -> str:
    """Returns an imported model's name, or for a plain list a name made from its tasks."""
    digest = hashlib.sha256(repr([(t.workload.key, t.count) for t in tasks]).encode()).hexdigest()
    return str(getattr(given, "name", f"model-{digest[:8]}"))
