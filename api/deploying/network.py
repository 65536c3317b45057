"""Runs a whole model, a kernel for each step."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from time import perf_counter
from typing import TypeAlias

import numpy as np

from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.codegen.cpu.model.plan import Bound, Call, Constant, Plan
from metaschedule.codegen.cpu.model.running import LoadedModel
from metaschedule.codegen.cpu.runtime import aligned_empty
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.arrays import viewed
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.common.formatting import visible
from metaschedule.workloads.onnx.model_tasks import ModelTasks, Port, Step

KernelOf: TypeAlias = Callable[[Workload], Kernel]


def kernels_of_steps(tasks: ModelTasks, kernel_of: KernelOf) -> tuple[ModelTasks, list[Kernel]]:
    """Returns the model as it will run, and the kernel of each of its steps.

    If a chain has no kernel, the model is split without chains, which suits a database that holds a
    task for each contraction.
    """
    if not isinstance(tasks, ModelTasks):
        raise InputError(f"tasks must be what tasks_from_onnx returns, got {type(tasks).__name__}")
    if not callable(kernel_of):
        raise InputError(
            "kernel_of must be a function of a workload, such as "
            f"lambda workload: best_kernel(workload, database); got {type(kernel_of).__name__}"
        )
    if tasks.uncovered:
        node, op, reason, *_ = tasks.uncovered[0]
        raise InputError(f"{tasks.name} cannot run whole: {node!r} ({op}) is in no task: {reason}")
    kernel_of = cache(kernel_of)
    try:
        return tasks, _kernels(tasks, kernel_of)
    except InputError as error:
        if not tasks.unchained:
            raise
        split, failure = tasks.unchained(), error
    workloads = {task.workload for task in split}
    for task in tasks:
        if task.workload in workloads:  # needed either way, so its error is the one to report
            kernel_of(task.workload)
    with suppress(InputError):
        return split, _kernels(split, kernel_of)
    raise failure


def _kernels(tasks: ModelTasks, kernel_of: KernelOf) -> list[Kernel]:
    """The kernel of each step. Native code trusts their shapes, so each must be of its task."""
    kernels = {task: kernel_of(task.workload) for task in tasks}
    for task, kernel in kernels.items():
        if not isinstance(kernel, Kernel) or _signature(kernel.workload) != _signature(
            task.workload
        ):
            raise InputError(f"the task {visible(task.workload)} needs its kernel, not {kernel!r}")
    return [kernels[step.task] for step in tasks.steps]


def _signature(workload: Workload) -> object:
    parts = workload.inputs, workload.outputs
    return [[(each.shape, each.dtype, each.constant) for each in part] for part in parts]


def _weights(port: Port, tensor: Tensor) -> Array:
    assert port.weights
    return port.to_kernel(port.weights(), tensor)


def constants_of(step: Step) -> tuple[Constant, ...]:
    pairs = zip(step.inputs, step.task.workload.inputs, strict=True)
    return tuple(Constant(p, partial(_weights, p, tensor)) for p, tensor in pairs if p.weights)


def _as_array(name: str, given: object) -> Array:
    what = f"the input {name!r}"
    if hasattr(given, "__dlpack__"):
        return viewed(what, given)
    try:
        return np.asarray(given)
    except ValueError as error:
        raise InputError(f"{what} is no array: {error}") from None


def _variables(step: Step) -> tuple[str, ...]:
    return tuple(port.name for port in step.inputs if not port.weights)


def calls_of(steps: Sequence[Step], kernels: Sequence[Kernel]) -> list[Call] | None:
    """The steps as native code runs them, or None if a kernel is not for a CPU."""
    calls = [
        Call(Bound(kernel, constants_of(step)), _variables(step), step.output.name)
        for step, kernel in zip(steps, kernels, strict=True)
        if isinstance(kernel, CpuKernel)
    ]
    return calls if len(calls) == len(steps) else None


class _StepsFromPython:
    """Stands in for a `LoadedModel` where a kernel is for a GPU, which only Python can launch."""

    def __init__(self, steps: Sequence[Step], kernels: Sequence[Kernel], names: list[str]) -> None:
        self._steps, self._names = steps, names
        self._bindings = [
            kernel.bind(*[each.read() for each in constants_of(step)])
            for step, kernel in zip(steps, kernels, strict=True)
        ]
        self._last_readers = {name: step for step in steps for name in _variables(step)}

    def profile(self, arguments: Sequence[Array]) -> list[float]:
        values, seconds = dict(zip(self._names, arguments, strict=True)), list[float]()
        for step, binding in zip(self._steps, self._bindings, strict=True):
            pairs = zip(_variables(step), binding.workload.variables, strict=True)
            inputs = [values[name].view(each.dtype).reshape(each.shape) for name, each in pairs]
            start = perf_counter()
            values[step.output.name] = binding(*inputs, out=values.get(step.output.name))
            seconds.append(perf_counter() - start)
            for name in {e for e in _variables(step) if self._last_readers[e] is step}:
                del values[name]
        return seconds

    run = profile


class Network:
    """A whole ONNX model as a callable. With CPU kernels, a pass is one native call.

    Weights are packed once. Intermediate values and the kernels' scratch share one arena, in which
    a step reuses the memory of values that are no longer needed. A call releases the GIL. Calls
    from several threads run one at a time, and a forked child may call too.

    Args:
        tasks: What `tasks_from_onnx` returns.
        kernel_of: Returns the kernel for a task's workload, as `best_kernel` or `build` does.

    Attributes:
        tasks: The tasks that it runs. They are the given ones, unless `kernel_of` has kernels only
            for the tasks of `tasks_from_onnx(chains=False)`.

    Raises:
        InputError: The model has a node that no task covers, or a kernel does not suit its task.
    """

    def __init__(self, tasks: ModelTasks, kernel_of: KernelOf) -> None:
        tasks, kernels = kernels_of_steps(tasks, kernel_of)
        self.tasks, self._lock = tasks, threading.Lock()
        self._inputs = {port.name: (port.shape, np.dtype(port.dtype)) for port in tasks.inputs}
        wanted = {port.name for port in tasks.outputs.values()}
        self._results = {
            step.output.name: step.task.workload.outputs[0]
            for step in tasks.steps
            if step.output.name in wanted
        }
        names, calls = [*self._inputs, *self._results], calls_of(tasks.steps, kernels)
        self._steps = (
            _StepsFromPython(tasks.steps, kernels, names)
            if calls is None
            else LoadedModel(Plan(calls, names), tasks.name)
        )
        _networks.add(self)

    def _arguments(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The checked inputs, and new arrays for the outputs that steps compute."""
        if not isinstance(inputs, Mapping) or inputs.keys() != self._inputs.keys():
            raise InputError(f"the model takes a dictionary with the inputs {list(self._inputs)}")
        arrays = {}
        for name, (shape, dtype) in self._inputs.items():
            given = _as_array(name, inputs[name])
            if (given.shape, given.dtype) != (shape, dtype):
                raise InputError(
                    f"the input {name!r} must be {dtype} of shape {shape}, "
                    f"got {given.dtype} of shape {given.shape}"
                )
            arrays[name] = (
                given if given.flags.c_contiguous and given.flags.aligned else given.copy()
            )
        return arrays | {name: aligned_empty(t.shape, t.dtype) for name, t in self._results.items()}

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Runs the model.

        Args:
            inputs: An array or a DLPack tensor for each of the model's inputs, by name.

        Returns:
            A new array for each of its outputs, by name.

        Raises:
            InputError: An input is missing or unknown, or has the wrong shape or type; or the index
                of a gather is out of range.
        """
        arrays = self._arguments(inputs)
        with self._lock:
            self._steps.run([*arrays.values()])
        outputs, unshared = {}, set(self._results)
        for name, port in self.tasks.outputs.items():
            if port.name in unshared:
                unshared.remove(port.name)
                outputs[name] = arrays[port.name].view(port.dtype).reshape(port.shape)
            else:  # a constant, an input, or the same memory as another output
                outputs[name] = port.to_model(port.weights() if port.weights else arrays[port.name])
        return outputs

    def profile(self, inputs: Mapping[str, Array]) -> list[float]:
        """Runs the model once, and times each step as it runs among the others.

        Args:
            inputs: As for a call.

        Returns:
            The seconds of each step in `self.tasks.steps`.

        Raises:
            InputError: As for a call.
        """
        arrays = self._arguments(inputs)
        with self._lock:
            return self._steps.profile([*arrays.values()])


def _unlock_all() -> None:
    """Runs in the child of a fork, where the threads that were in a call are gone."""
    for network in _networks:
        network._lock = threading.Lock()


_networks: weakref.WeakSet[Network] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_all)
