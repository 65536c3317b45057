"""Checks CUDA kernels on the device, as `host` does on this processor.

Each check gets fresh buffers, so that what one kernel spoils is not held against the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest

from metaschedule.codegen.cuda import driver, runtime
from metaschedule.codegen.cuda.kernel import CudaKernel
from metaschedule.codegen.language.dtypes import Array
from metaschedule.cost_model.measuring.checks.host import (
    GUARD_BYTES,
    POISON,
    STRAY_WRITE,
    Alive,
    Checker,
)
from metaschedule.cost_model.measuring.device_lock import device_lock
from metaschedule.cost_model.measuring.device_timing import DeviceCall


def _sizes(kernel: CudaKernel) -> list[int]:
    return [buffer.nbytes for buffer in kernel.code.buffers]


class DeviceChecker:
    """The GPU's `Bench`. Creating it raises unless the GPU can hold the workload and be timed."""

    run_seconds = 0.0  # a first launch also sets the kernel up, so it never stands for a timing

    def __init__(self, checker: Checker) -> None:
        self._checker, self.workload = checker, checker.workload
        sizes = [array.nbytes for array in checker.inputs + checker.outputs]
        with device_lock(alone=False), runtime.allocated(sizes, GUARD_BYTES):
            DeviceCall(lambda: None).burst(1)

    def fault(self, kernel: CudaKernel, alive: Alive = None, slow: float = math.inf) -> str | None:
        """Runs `kernel` on the random inputs and the probes. Says what is wrong, if anything."""
        checker, sizes = self._checker, _sizes(kernel)
        with device_lock(alone=False), runtime.allocated(sizes, GUARD_BYTES) as addresses:
            bands = []
            for address, size in zip(addresses, sizes, strict=True):
                driver.cuda().memset_d8(address - GUARD_BYTES, POISON, size + 2 * GUARD_BYTES)
                bands += [address - GUARD_BYTES, address + size]

            def run(inputs: Sequence[Array]) -> list[Array]:
                runtime.upload(addresses, [*inputs, *checker.outputs])
                kernel.module.launch(addresses)
                places = zip(addresses[len(inputs) :], self.workload.outputs, strict=False)
                return [runtime.download(at, tensor.shape, tensor.dtype) for at, tensor in places]

            fault = checker.fault_of(run, alive, relaxed=kernel.schedule.trace.is_relaxed)
            if any(runtime.download(at, [GUARD_BYTES], "uint8").min() != POISON for at in bands):
                return STRAY_WRITE
        return fault

    @contextmanager
    def calls(self, kernels: Sequence[CudaKernel]) -> Iterator[list[DeviceCall]]:
        """Gives a call of each kernel, for timing. They share buffers that stay on the device."""
        sizes = [max(each) for each in zip_longest(*map(_sizes, kernels), fillvalue=0)]
        with device_lock(alone=True), runtime.allocated(sizes) as addresses:
            runtime.upload(addresses, self._checker.inputs)
            yield [DeviceCall(partial(kernel.module.launch, addresses)) for kernel in kernels]
