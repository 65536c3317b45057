"""`export_model`: a whole model for a C program."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from metaschedule.codegen.cpu.export.interface import Argument, problem_with_name
from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.codegen.cpu.model.export import export
from metaschedule.codegen.cpu.model.plan import Bound, Call, Constant, Plan
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.tensor import compute, placeholder
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import InputError, fresh_name
from metaschedule.common.files import PathLike
from metaschedule.deploying.export import identifier
from metaschedule.deploying.network import KernelOf, calls_of, kernels_of_steps
from metaschedule.workloads.compiling import Schedule
from metaschedule.workloads.onnx.model_tasks import ModelTasks, Port

C_TYPES = {
    "bool", "float16", "float32", "float64",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}  # fmt: skip


def _argument(name: str, port: Port, written: bool) -> Argument:
    if port.dtype not in C_TYPES:
        raise InputError(f"cannot export the model: C has no type for {name!r}, a {port.dtype}")
    return Argument(name, port.dtype, port.shape, written)


def _bytes_of(port: Port) -> Array:
    assert port.weights
    return np.ascontiguousarray(port.weights(), port.dtype).reshape(-1).view(np.uint8)


def _copy(port: Port, nbytes: int, name: str, target: CpuTarget) -> Call:
    """A step that gives an output memory of its own."""
    source = placeholder(nbytes, "uint8", "source", constant=bool(port.weights))
    schedule = Schedule(Workload([source], compute(nbytes, lambda i: source[i], "copy")))
    schedule["copy"].vectorize("i")
    kernel = CpuKernel(schedule, target)
    if port.weights:
        return Call(Bound(kernel, (Constant(port, partial(_bytes_of, port)),)), (), name)
    return Call(Bound(kernel, ()), (port.name,), name)


def default_name(tasks: ModelTasks) -> str:
    name = identifier(tasks.name, "model")
    return f"model_{name}_c" if problem_with_name(name) else name


def export_model(
    tasks: ModelTasks, kernel_of: KernelOf, folder: PathLike, name: str | None = None
) -> list[Path]:
    """Writes a whole model as an object file, a header and a file of weights, for a C program.

    Args:
        tasks: What `tasks_from_onnx` returns.
        kernel_of: Returns the kernel for a task's workload, as `best_kernel` or `build` does. All
            must be for one CPU target, which this machine need not be able to run.
        folder: Where to write `<name>.o`, `<name>.h` and `<name>.weights`.
        name: What the names of the C functions start with. By default it is the model's name.

    Returns:
        The paths of those three files.

    Raises:
        InputError: The model has a node that no task covers, the kernels are not for one CPU, the
            name does not suit C, or the files cannot be written.
    """
    tasks, kernels = kernels_of_steps(tasks, kernel_of)
    calls = calls_of(tasks.steps, kernels)
    target, *others = {kernel.target for kernel in kernels} or [host()]
    if calls is None or others or not isinstance(target, CpuTarget):
        targets = "; ".join(sorted(each.key for each in (target, *others)))
        raise InputError(f"a model is exported for one CPU, and its kernels are for: {targets}")
    arguments = [_argument(port.name, port, written=False) for port in tasks.inputs]
    names, computed = [port.name for port in tasks.inputs], {call.output for call in calls}
    for title, port in tasks.outputs.items():
        arguments.append(output := _argument(title, port, written=True))
        if port.name in computed and port.name not in names:
            names.append(port.name)
            continue
        names.append(fresh_name(title, {*names, *computed}))
        if output.nbytes:  # of a constant, an input, or the same memory as another output
            calls.append(_copy(port, output.nbytes, names[-1], target))
    name = default_name(tasks) if name is None else name
    return export(Plan(calls, names), tasks.name, arguments, target, folder, name)
