"""Checks a kernel against the NumPy reference, tightly enough that one dropped term fails.

Outputs start as what they must not be, scratch as NaN, and every buffer lies between guard bands.
With constants, what is checked and timed is the bound call, and the packed block is such a buffer.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np

from metaschedule.codegen.cpu.entries import BOUND, PACK, WHOLE
from metaschedule.codegen.cpu.kernel import CpuKernel, TimedBinding
from metaschedule.codegen.cpu.runtime import aligned_bytes
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.resources import require_memory
from metaschedule.cost_model.expectation import expectation

GUARD_BYTES = 4096
MISALIGNMENT = 16  # from a page, as in a large NumPy array, so kernels are timed as they are used
POISON = 0xFF  # NaN in every float type
STRAY_WRITE = "it wrote outside a buffer"


def require_checkable(workload: Workload) -> None:
    """Refuses, before anything is allocated, a workload that could not be checked and timed."""
    require_memory(workload.name, 2 * workload.reference_bytes + 4 * workload.nbytes)


class Bench(Protocol):
    """Where a workload's kernels are checked and timed: this processor, or a device."""

    workload: Workload
    run_seconds: float

    def fault(self, kernel: Any) -> str | None: ...
    def calls(
        self, kernels: Sequence[Any]
    ) -> AbstractContextManager[Sequence[Callable[[], object]]]: ...


class _Guarded:
    def __init__(self, nbytes: int, misalignment: int = 0) -> None:
        self.raw = aligned_bytes(misalignment + nbytes + 2 * GUARD_BYTES)[misalignment:]
        self.raw[:] = POISON
        self.bytes = self.raw[GUARD_BYTES : GUARD_BYTES + nbytes]

    def holding(self, tensor: Tensor) -> Array:
        return self.bytes.view(tensor.dtype).reshape(tensor.shape)

    def mend_guards(self) -> bool:
        """Returns whether they had been written to."""
        bands = self.raw[:GUARD_BYTES], self.raw[-GUARD_BYTES:]
        broken = any(band.min() != POISON for band in bands)
        for band in bands:
            band[:] = POISON
        return broken


def _wrong(got: Array, want: Array, tolerance: Any) -> Array:
    wrong = np.asarray(got != want)
    if wrong.any():
        with np.errstate(all="ignore"):
            gap = np.maximum(got, want) - np.minimum(got, want)  # negative only if it has wrapped
            wrong &= ~((gap >= 0) & (gap <= tolerance)) & ~(np.isnan(got) & np.isnan(want))
    return wrong


class Checker:
    """A workload's test inputs and expected outputs, worked out once for all its kernels."""

    def __init__(self, workload: Workload, seed: int = 0) -> None:
        require_checkable(workload)
        self.workload = workload
        self.run_seconds = math.nan  # of the last kernel checked, cold
        self._buffers = [
            _Guarded(tensor.nbytes, MISALIGNMENT) for tensor in workload.inputs + workload.outputs
        ]
        arrays = [
            b.holding(t)
            for b, t in zip(self._buffers, workload.inputs + workload.outputs, strict=True)
        ]
        self.inputs, self.outputs = arrays[: len(workload.inputs)], arrays[len(workload.inputs) :]
        pairs = list(zip(workload.inputs, self.inputs, strict=True))
        self.constants = [array for tensor, array in pairs if tensor.constant]
        self.variables = [array for tensor, array in pairs if not tensor.constant]
        inputs, self.expected, self._tolerances = expectation(workload, seed)
        for array, values in zip(self.inputs, inputs, strict=True):
            array[...] = values

    def poison_outputs(self) -> None:
        for output, expected in zip(self.outputs, self.expected, strict=True):
            if output.dtype.kind == "f":
                output[...] = np.nan
                output[np.isnan(expected)] = 0
            else:
                np.invert(expected, out=output)

    def fault(self, kernel: CpuKernel) -> str | None:
        """Runs `kernel` once. Says what it got wrong, if anything."""
        entry, inputs, own = WHOLE, self.inputs, list[_Guarded]()
        if self.constants:
            block, scratch = own = [
                _Guarded(kernel.packed_bytes),
                _Guarded(kernel.scratch_of(PACK)),
            ]
            kernel.run_unchecked([*self.constants, block.bytes], scratch.bytes, PACK)
            entry, inputs = BOUND, [block.bytes, *self.variables]
        scratch = _Guarded(kernel.scratch_of(entry))
        self.poison_outputs()
        start = time.perf_counter()
        kernel.run_unchecked([*inputs, *self.outputs], scratch.bytes, entry)
        self.run_seconds = time.perf_counter() - start
        if sum(buffer.mend_guards() for buffer in (scratch, *own, *self._buffers)):
            return STRAY_WRITE
        return self.mismatch(self.outputs)

    @contextmanager
    def calls(self, kernels: Sequence[CpuKernel]) -> Iterator[list[Callable[[], object]]]:
        """To be timed. They share their arrays."""
        bindings = [TimedBinding(kernel, self.constants) for kernel in kernels]
        yield [partial(bound, *self.variables, out=tuple(self.outputs)) for bound in bindings]

    def mismatch(self, outputs: Sequence[Array]) -> str | None:
        """Says where `outputs`, computed from `inputs`, are not what they should be."""
        results = zip(self.workload.outputs, outputs, self.expected, self._tolerances, strict=True)
        for tensor, got, want, tolerance in results:
            if (wrong := _wrong(got, want, tolerance)).any():
                at = tuple(int(n) for n in np.unravel_index(wrong.argmax(), wrong.shape))
                return (
                    f"{self.workload.names[tensor]}{list(at)} is {got[at]}, not {want[at]}; "
                    f"{wrong.sum()} of {wrong.size} elements are wrong"
                )
        return None
