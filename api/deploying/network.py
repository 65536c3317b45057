"""Runs a whole model, a kernel for each step."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from metaschedule.codegen.cpu.runtime import aligned_bytes
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.workloads.onnx.model_tasks import ModelTasks


class Network:
    """A whole ONNX model as a callable that runs one kernel after another.

    Weights are packed once, and steps reuse the buffers of values that are no longer needed. Calls
    from several threads run one at a time.

    Args:
        tasks: What `tasks_from_onnx` returns.
        kernel_of: Returns the kernel for a task's workload, as `best_kernel` or `build` does.

    Raises:
        InputError: The model has a node that no task covers.
    """

    def __init__(self, tasks: ModelTasks, kernel_of: Callable[[Workload], Kernel]) -> None:
        if tasks.uncovered:
            node, op, reason, *_ = tasks.uncovered[0]
            raise InputError(
                f"{tasks.name} cannot run whole: {node!r} ({op}) is in no task: {reason}"
            )
        self._tasks, self._lock = tasks, threading.Lock()
        self._fed = {port.name: np.zeros(port.shape, port.dtype) for port in tasks.inputs}
        numbers = {name: each for name, each in self._fed.items() if each.dtype != object}
        self._memory = {name: each.reshape(-1).view(np.uint8) for name, each in numbers.items()}
        self._calls: list[Callable[[], object]] = []
        kernels = {task: kernel_of(task.workload) for task in tasks}
        kept = {*self._fed, *(port.name for port in tasks.outputs.values())}
        last_reader = {port.name: step for step in tasks.steps for port in step.inputs}
        free: defaultdict[int, list[Array]] = defaultdict(list)
        for step in tasks.steps:
            workload, (result,) = step.task.workload, step.task.workload.outputs
            spare = free[result.nbytes]
            self._memory[step.output.name] = (
                spare.pop() if spare else aligned_bytes(result.nbytes, 64)
            )
            pairs = list(zip(step.inputs, workload.inputs, strict=True))
            weights = [port.to_kernel(port.weights(), t) for port, t in pairs if port.weights]
            inputs = [self._array(port.name, t) for port, t in pairs if not port.weights]
            call = kernels[step.task].bind(*weights)
            self._calls.append(partial(call, *inputs, out=self._array(step.output.name, result)))
            for name in dict.fromkeys(port.name for port in step.inputs if not port.weights):
                if last_reader[name] is step and name not in kept:
                    free[self._memory[name].size].append(self._memory[name])

    def _array(self, name: str, tensor: Tensor) -> Array:
        return self._memory[name].view(tensor.dtype).reshape(tensor.shape)

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Runs the model.

        Args:
            inputs: An array for each of the model's inputs, by name.

        Returns:
            An array for each of its outputs, by name.

        Raises:
            InputError: An input is missing or unknown, or has the wrong shape or type.
        """
        if not isinstance(inputs, Mapping) or inputs.keys() != self._fed.keys():
            raise InputError(f"the model takes a dictionary with the inputs {list(self._fed)}")
        with self._lock:
            for name, own in self._fed.items():
                given = np.asarray(inputs[name])
                if (given.shape, given.dtype) != (own.shape, own.dtype):
                    raise InputError(
                        f"the input {name!r} must be {own.dtype} of shape {own.shape}, "
                        f"got {given.dtype} of shape {given.shape}"
                    )
                own[...] = given
            for call in self._calls:
                call()
            return {
                name: port.to_model(
                    port.weights() if port.weights else self._memory[port.name].view(port.dtype)
                )
                for name, port in self._tasks.outputs.items()
            }
