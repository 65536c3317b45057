"""A schedule as PTX, to run on a device or in the emulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from metaschedule.codegen.cuda import runtime
from metaschedule.codegen.cuda.driver import gpu, require_runnable
from metaschedule.codegen.cuda.emit import emit, to_ptx
from metaschedule.codegen.cuda.emulator import emulate
from metaschedule.codegen.cuda.lower import lower
from metaschedule.codegen.kernel import Binding, Kernel
from metaschedule.codegen.language import gathers
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.errors import InputError, one_of
from metaschedule.common.resources import require_memory

Outcome = tuple[list[Array], int]  # the outputs, and the status of the gathers


class CudaKernel(Kernel):
    """A kernel for a GPU. A call copies the inputs to the device, and the results back.

    Each call has device buffers of its own, so threads may share a kernel.
    """

    target: CudaTarget
    _machine = staticmethod(gpu)

    def __init__(self, schedule: Schedule, target: CudaTarget) -> None:
        super().__init__(schedule, target)
        self.code = emit(lower(schedule.nests, target))
        arguments = len(self.workload.inputs + self.workload.outputs)
        self.scratch_bytes = sum(buffer.nbytes for buffer in self.code.buffers[arguments:])

    @cached_property
    def ptx(self) -> str:
        return to_ptx(self.code.ir, self.target.ptx_arch)

    def source(self, kind: str = "llvm") -> str:
        kind = one_of("kind of source for a CUDA kernel", kind, ("llvm", "ptx", "asm"))
        return self.code.ir if kind == "llvm" else self.ptx

    def compile(self) -> None:
        _ = self.ptx

    @cached_property
    def module(self) -> runtime.Module:
        """The code on the device."""
        require_runnable(self.target)
        needed, here = max(each.shared_bytes for each in self.code.launches), gpu()
        if needed > here.shared_bytes:
            raise InputError(
                f"this kernel for {self.target} needs {needed:,} bytes of shared memory in a "
                f"block, and this machine's {here.device} has {here.shared_bytes:,}"
            )
        return runtime.Module(self.ptx, self.code.launches)

    def load(self) -> None:
        _ = self.module

    def _run(self, inputs: list[Array]) -> Outcome:
        with runtime.allocated([buffer.nbytes for buffer in self.code.buffers]) as addresses:
            runtime.upload(addresses, inputs)
            status = [] if self.code.status is None else [addresses[self.code.status]]
            runtime.upload(status, [np.zeros(1, np.int64)])
            self.module.launch(addresses)
            places = zip(addresses[len(inputs) :], self.workload.outputs, strict=False)
            results = [runtime.download(at, tensor.shape, tensor.dtype) for at, tensor in places]
            return results, sum(runtime.download(at, [], "int64").item() for at in status)

    def _through(
        self, run: Callable[[list[Array]], Outcome], inputs: Sequence[Any], out: Any
    ) -> Any:
        tensors = self.workload.outputs
        require_memory(self.workload.name, sum(tensor.nbytes for tensor in tensors))
        if out is None:
            out = [np.empty(tensor.shape, tensor.dtype) for tensor in tensors]
        outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
        arrays, views = self.workload.checked_inputs(inputs), self.workload.checked_outputs(outputs)
        results, status = run(arrays)
        if status:
            raise gathers.error_of(status, self.workload.names)
        for given, result in zip(views, results, strict=True):
            np.copyto(given, result.reshape(given.shape))
        return outputs[0] if len(outputs) == 1 else outputs

    def _bound(self, constants: list[Array]) -> Binding:
        return CudaBinding(self, constants)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        self.load()
        return self._through(self._run, inputs, out)

    def emulate(self, *inputs: Any, out: Any = None) -> Any:
        count = len(self.workload.outputs)
        return self._through(
            lambda arrays: emulate(self.ptx, self.code, arrays, count), inputs, out
        )


class CudaBinding(Binding):
    """Keeps copies of the constants, and passes them to each call. Nothing runs ahead of time."""

    def __init__(self, kernel: CudaKernel, constants: list[Array]) -> None:
        super().__init__(kernel)
        self._constants = [each.copy() for each in constants]

    def _all(self, inputs: Sequence[Any]) -> list[Array]:
        workload = self.workload
        constants, others = iter(self._constants), iter(workload.views(inputs, workload.variables))
        return [next(constants if tensor.constant else others) for tensor in workload.inputs]

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        return self.kernel(*self._all(inputs), out=out)

    def emulate(self, *inputs: Any, out: Any = None) -> Any:
        return self.kernel.emulate(*self._all(inputs), out=out)
