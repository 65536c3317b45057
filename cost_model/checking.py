"""Checks a kernel against the NumPy reference, tightly enough that one dropped term fails.

Inputs are signed, never zero, and on a grid so coarse that sums of their products are exact in
any order. Where a stage is inexact all the same (it divides, or takes an `exp`), the reference is
evaluated again with that stage's rounding error added, and the spread sets the tolerance. So an
ill-conditioned workload is not failed, and a well-conditioned one is not let off.

Outputs and scratch start as NaN, and every buffer lies between guard bands.
"""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from metaschedule.codegen.cpu.runtime import aligned_bytes
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language import reference
from metaschedule.codegen.language.dtypes import FLOATS, Array, accumulator_type
from metaschedule.codegen.language.expr import TRANSCENDENTAL, walk
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload, require_memory

GUARD_BYTES = 4096
MISALIGNMENT = 16  # from a page, as in a large NumPy array, so kernels are timed as they are used
POISON = 0xFF  # NaN in every float type
_ROUNDINGS = {"float16": 2, "float32": 8, "float64": 16}  # allowed for the last few operations


def require_checkable(workload: Workload) -> None:
    """Refuses, before anything is allocated, a workload that could not be checked and timed."""
    require_memory(workload.name, 2 * workload.reference_bytes + 2 * workload.nbytes)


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


def _terms(tensor: Tensor) -> int:
    return math.prod(axis.extent for axis in tensor.reduce_axes)


def _random_input(tensor: Tensor, terms: int, rng: np.random.Generator) -> Array:
    if tensor.dtype not in FLOATS:
        return rng.integers(0 if tensor.dtype == "uint8" else -100, 100, tensor.shape)
    finest = 4 if tensor.dtype == "float16" else 8
    levels = 2 ** min(max((23 - terms.bit_length()) // 2, 1), finest)
    least = levels // 2 if terms > 4096 else 0  # in a long sum, no one term may be negligible
    steps = rng.integers(least - levels, levels - least, tensor.shape, np.int16)
    return np.asarray(
        np.where(steps >= 0, steps + least + 1, steps - least) * np.float32(2 / levels)
    )


def _rms(values: Array) -> float:
    finite = np.abs(values[np.isfinite(values)])
    top = float(finite.max(initial=0))
    return top * math.sqrt(np.mean(np.square(finite / top), dtype=np.float64)) if top else 0.0


class Checker:
    """A workload's test inputs and expected outputs, worked out once for all its kernels."""

    def __init__(self, workload: Workload, seed: int = 0) -> None:
        require_checkable(workload)
        self.workload = workload
        self.run_seconds = math.nan  # of the last kernel checked, cold
        self._rng = np.random.default_rng(seed)
        self._buffers = [
            _Guarded(tensor.nbytes, MISALIGNMENT) for tensor in workload.inputs + workload.outputs
        ]
        arrays = [
            b.holding(t)
            for b, t in zip(self._buffers, workload.inputs + workload.outputs, strict=True)
        ]
        self.inputs, self.outputs = arrays[: len(workload.inputs)], arrays[len(workload.inputs) :]
        terms = max(map(_terms, workload.stages))
        for tensor, array in zip(workload.inputs, self.inputs, strict=True):
            array[...] = _random_input(tensor, terms, self._rng)
        self._inexact: dict[Tensor, float] = {}
        self.expected = self._reference(self._note_rounding)
        if any(np.isnan(each).any() for each in self.expected):  # NaN would match any mistake
            for array in self.inputs:
                np.abs(array, out=array)
            self.expected = self._reference(self._note_rounding)
        rough = self._reference(self._add_rounding) if self._inexact else self.expected
        self._tolerances = list(map(self._tolerance, self.expected, rough))

    def _reference(self, rounding: reference.Rounding) -> list[Array]:
        inputs = dict(zip(self.workload.inputs, self.inputs, strict=True))
        values = reference.run(self.workload.stages, inputs, rounding)
        return [values[tensor] for tensor in self.workload.outputs]

    def _note_rounding(self, tensor: Tensor, value: Array) -> Array:
        """Notes the relative error with which a right kernel may compute this stage."""
        assert tensor.body is not None
        if tensor.dtype in FLOATS:
            wide = accumulator_type(tensor.dtype)
            error = 0.0
            for node in walk(tensor.body):
                error += 2 * float(np.finfo(node.dtype).eps) if node.op in TRANSCENDENTAL else 0
            sums = tensor.reduce_axes and tensor.body.value[0] == "add"
            if sums and not np.array_equal(value, value.astype(np.float32)):
                error += math.sqrt(_terms(tensor)) * float(np.finfo(wide).eps) / 2
            if error:
                self._inexact[tensor] = error + float(np.finfo(tensor.dtype).eps) / 2
        return value

    def _add_rounding(self, tensor: Tensor, value: Array) -> Array:
        if tensor not in self._inexact:
            return value
        size = np.abs(value) + (_rms(value) if tensor.reduce_axes else 0)
        signs = self._rng.integers(0, 2, value.shape, np.int8) * 2 - 1
        return np.where(np.isfinite(value), value + signs * size * self._inexact[tensor], value)

    @staticmethod
    def _tolerance(expected: Array, rough: Array) -> Any:
        if expected.dtype.kind != "f":
            return 0
        with np.errstate(all="ignore"):
            exact = expected.astype(accumulator_type(expected.dtype.name))
            spread = np.nan_to_num(np.abs(rough - exact), posinf=0)
            limits = np.finfo(expected.dtype)
            rounding = _ROUNDINGS[expected.dtype.name] * float(limits.eps)
            size = np.nan_to_num(np.abs(exact), posinf=0) + _rms(exact)
            return rounding * size + 4 * (spread + _rms(spread)) + float(limits.smallest_subnormal)

    def fault(self, kernel: Kernel) -> str | None:
        """Runs `kernel` once. Says what it got wrong, if anything."""
        scratch = _Guarded(kernel.scratch_bytes)
        for output, expected in zip(self.outputs, self.expected, strict=True):
            output[...] = np.nan if output.dtype.kind == "f" else ~expected
        start = time.perf_counter()
        kernel.run_unchecked([*self.inputs, *self.outputs], scratch.bytes)
        self.run_seconds = time.perf_counter() - start
        if sum(buffer.mend_guards() for buffer in (scratch, *self._buffers)):
            return "it wrote outside a buffer"
        results = zip(
            self.workload.outputs, self.outputs, self.expected, self._tolerances, strict=True
        )
        for tensor, got, want, tolerance in results:
            wrong = np.asarray(got != want)
            if got.dtype.kind == "f" and wrong.any():
                with np.errstate(all="ignore"):
                    wrong &= ~(np.abs(got - want) <= tolerance) & ~(np.isnan(got) & np.isnan(want))
            if wrong.any():
                at = tuple(int(n) for n in np.unravel_index(wrong.argmax(), wrong.shape))
                return (
                    f"{self.workload.names[tensor]}{list(at)} is {got[at]}, not {want[at]}; "
                    f"{wrong.sum()} of {wrong.size} elements are wrong"
                )
        return None
