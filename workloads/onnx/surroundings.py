"""Tells the tasks of a large model what it is like to run inside it.

Between two runs of a step, the model reads all its other weights. If they outgrow a core's cache,
the step finds its own weights cold, and the best kernel for that is another than for a loop over
one layer. A model whose weights are fewer keeps its tasks as they are.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.lowering.streaming import LEAST_BYTES
from metaschedule.codegen.schedule import padding
from metaschedule.workloads.compiling import Schedule
from metaschedule.workloads.onnx.model_tasks import ModelTasks, Step
from metaschedule.workloads.tasks import Task

# A model takes the nearest of these few, so that models of about one size share their trials.
WORKING_SETS = (0, 2**22, 2**24, 2**26, 2**28)
LARGE_OUTPUT = 2**20  # bytes, beyond which few cores' caches hold it


def _weights_read(workload: Workload) -> int:
    """Of a table that is gathered from, only the rows count."""
    others = sum(each.nbytes for each in workload.variables + workload.outputs)
    return min(max(workload.touched_bytes - others, 0), sum(e.nbytes for e in workload.constants))


def _working_set(steps: list[Step]) -> int:
    distinct = {
        (step.task, *[port for port in step.inputs if port.weights]): step.task for step in steps
    }
    total = sum(_weights_read(task.workload) for task in distinct.values())
    return min(WORKING_SETS, key=lambda n: abs(math.log((n or 2**20) / max(total, 1))))


def _multiplies_padding(workload: Workload) -> bool:
    graph = Schedule(workload.in_model(finite_constants=True)).graph
    return any(padding.inside_border(graph, name) for name in graph.stages)


def _has_finite_weights(step: Step) -> bool:
    return all(np.isfinite(port.weights()).all() for port in step.inputs if port.weights)


def with_surroundings(model: ModelTasks) -> ModelTasks:
    """The same steps, with a `working_set` and `finite_constants` where those would help."""
    if not (working_set := _working_set(model.steps)):
        return model
    tasks = {}
    for task in model:
        workload, steps = task.workload, (step for step in model.steps if step.task == task)
        is_cold = (
            _weights_read(workload) >= LEAST_BYTES or workload.outputs[0].nbytes > LARGE_OUTPUT
        )
        is_finite = _multiplies_padding(workload) and all(map(_has_finite_weights, steps))
        tasks[task] = Task(workload.in_model(working_set * is_cold, is_finite), task.count)
    return replace(model, steps=[replace(step, task=tasks[step.task]) for step in model.steps])
