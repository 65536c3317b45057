"""What the command line reads and prints when it is given a model's file."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from metaschedule.common.errors import InputError
from metaschedule.tuning.results import TasksResult, TuneResult
from metaschedule.workloads.arguments import parse_integer
from metaschedule.workloads.onnx.model_tasks import ModelTasks
from metaschedule.workloads.syntax import GROUPED, unquoted
from metaschedule.workloads.tasks import Task

_DIMENSION = re.compile(rf"[,;\s]*([^=,\s][^=]*?)\s*=\s*({GROUPED}(?![^,;\s])|[^=,;\s]+)")


def is_file(text: str) -> bool:
    """Whether it is meant as a path, and not as a workload. It need not exist."""
    if re.search(r"\.[^\W\d]\w*$", text.strip()) or "/" in text.partition("(")[0]:
        return True
    return os.path.exists(text) and not re.search("[(:]", text)


def dimensions(options: Sequence[str] | None) -> dict[str, int]:
    """From the like of `["batch=1", "rows = 2, columns=3"]`."""
    dims: dict[str, int] = {}
    for option in options or ():
        text = unquoted(option.strip())
        pairs = list(_DIMENSION.finditer(text))
        if not pairs or "".join(each[0] for each in pairs).strip(", ") != text.strip(", "):
            raise InputError(f"--dim takes the like of batch=1 or batch=1,rows=8; got {option!r}")
        for name, typed in (each.groups() for each in pairs):
            name = unquoted(name)
            size = parse_integer(f"--dim {name}", typed)
            if dims.setdefault(name, size) != size:
                raise InputError(f"--dim gives {name} two sizes, {dims[name]} and {size}")
    return dims


def listing(model: ModelTasks) -> dict[str, Any]:
    """For JSON, as are the next two."""
    return {
        "workload": model.name,
        "coverage": model.coverage,
        "uncovered": [each._asdict() for each in model.uncovered],
        "tasks": [_task(task) for task in model],
    }


def _task(task: Task) -> dict[str, Any]:
    return {"workload": task.workload.name, "count": task.count, "flops": task.workload.flops}


def summary(result: TuneResult) -> dict[str, Any]:
    return {
        "workload": result.workload.name,
        "target": result.best.target.key,
        "seconds": result.seconds,
        "gflops": result.gflops,
        "disturbed": result.disturbed,
        "disturbed_trials": result.disturbed_trials,
        "fastest_trial_seconds": result.fastest_trial_seconds,
        "trials": len(result.history),
        "new_trials": result.new_trials,
        "failures": result.failures,
        "trace": json.loads(result.best.trace),
    }


def model_summary(model: ModelTasks, result: TasksResult) -> dict[str, Any]:
    def entry(task: Task, each: TuneResult | None) -> dict[str, Any]:
        trials = sum(record.workload == task.workload for record in result.history)
        found = summary(each) if each else {"seconds": None, "error": result.failed[task]}
        return _task(task) | {"trials": trials} | found

    return listing(model) | {
        "target": result.target.key,
        "seconds": result.seconds if result.seconds < math.inf else None,
        "disturbed": result.disturbed,
        "disturbed_trials": sum(record.disturbed for record in result.history),
        "trials": len(result.history),
        "new_trials": result.new_trials,
        "failures": Counter(record.status for record in result.history if not record.ok),
        "tasks": list(map(entry, result.tasks, result.results)),
    }
