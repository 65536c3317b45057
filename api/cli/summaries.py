"""The objects that the commands print with `--json`."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import Any

from metaschedule.tuning.results import TasksResult, TuneResult
from metaschedule.workloads.onnx.model_tasks import ModelTasks
from metaschedule.workloads.tasks import Task


def listing(model: ModelTasks) -> dict[str, Any]:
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
        "relaxed": result.relaxed,
        "could_relax": result.could_relax,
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
