"""Checks a kernel against the NumPy reference, tightly enough that one dropped term fails.

It runs on random inputs, and then on the `probes` of reductions whose terms those would hide.
Outputs start as what they must not be, scratch as NaN, and every buffer lies between guard bands.
With constants, what is checked and timed is the bound call, and the packed block is such a buffer.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from metaschedule.codegen.cpu.entries import BOUND, PACK, WHOLE
from metaschedule.codegen.cpu.kernel import CpuKernel, TimedBinding
from metaschedule.codegen.cpu.runtime import aligned_bytes
from metaschedule.codegen.language import reference
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.resources import require_memory
from metaschedule.cost_model.measuring import cold
from metaschedule.cost_model.measuring.checks.expectation import (
    expectation,
    mismatches,
    relaxed_tolerances,
)
from metaschedule.cost_model.measuring.checks.probes import Probe, for_relaxed_kernels, probes
from metaschedule.cost_model.measuring.checks.relaxed import unchecked_outputs

GUARD_BYTES = 4096
MISALIGNMENT = 16  # from a page, as in a large NumPy array, so kernels are timed as they are used
POISON = 0xFF  # NaN in every float type
STRAY_WRITE = "it wrote outside a buffer"
FEWEST_PROBES, PROBING_SECONDS = 3, 5.0  # a very slow kernel gets no more once that time is up
QUIET_SECONDS = 0.01
Alive = Callable[[], None] | None  # called between long runs, so that each has its own timeout
Run = Callable[[Sequence[Array]], Sequence[Array]]


def checking_bytes(workload: Workload) -> int:
    """The memory that one worker needs to check and time the workload's kernels."""
    return 2 * workload.reference_bytes + 4 * workload.nbytes


def require_checkable(workload: Workload) -> None:
    """Refuses, before anything is allocated, a workload that could not be checked and timed."""
    require_memory(workload.name, checking_bytes(workload))


class Bench(Protocol):
    """Where a workload's kernels are checked and timed: this processor, or a device."""

    workload: Workload
    run_seconds: float

    def fault(self, kernel: Any, alive: Alive = None, slow: float = math.inf) -> str | None: ...
    def calls(
        self, kernels: Sequence[Any]
    ) -> AbstractContextManager[Sequence[Callable[[], object]]]: ...


class _Guarded:
    """A buffer between two guard bands."""

    def __init__(self, nbytes: int, misalignment: int = 0) -> None:
        self.raw = aligned_bytes(misalignment + nbytes + 2 * GUARD_BYTES)[misalignment:]
        self.raw[:] = POISON
        self.bytes = self.raw[GUARD_BYTES : GUARD_BYTES + nbytes]

    def holding(self, tensor: Tensor) -> Array:
        return self.bytes.view(tensor.dtype).reshape(tensor.shape)

    def restore_guards(self) -> bool:
        """Restores the guard bands, and returns whether a kernel had written to them."""
        bands = self.raw[:GUARD_BYTES], self.raw[-GUARD_BYTES:]
        broken = any(band.min() != POISON for band in bands)
        for band in bands:
            band[:] = POISON
        return broken


def _poison_for(expected: Array) -> Array:
    """What an output starts as, so that an element that is never written is wrong."""
    if expected.dtype.kind != "f":
        return np.asarray(~expected)
    (zero, nan), is_nan = np.array([0, np.nan], expected.dtype), np.isnan(expected)
    return np.asarray(np.where(is_nan, zero, nan) if is_nan.any() else nan)


class Standard(NamedTuple):
    """What a kernel is held to: each output's tolerances on the random inputs, and the probes."""

    tolerances: list[Any]
    probes: list[Probe]
    unchecked: list[Array] | None = None  # for each output, the elements that may hold anything


class Checker:
    """A workload's test inputs and expected outputs, worked out once for all its kernels."""

    def __init__(self, workload: Workload, seed: int = 0) -> None:
        require_checkable(workload)
        self.workload = workload
        self.run_seconds = math.nan  # the first, cold run of the last kernel that was checked
        tensors = workload.inputs + workload.outputs
        self._buffers = [_Guarded(tensor.nbytes, MISALIGNMENT) for tensor in tensors]
        arrays = list(map(_Guarded.holding, self._buffers, tensors))
        self.inputs, self.outputs = arrays[: len(workload.inputs)], arrays[len(workload.inputs) :]
        pairs = list(zip(workload.inputs, self.inputs, strict=True))
        self.constants = [array for tensor, array in pairs if tensor.constant]
        self.variables = [array for tensor, array in pairs if not tensor.constant]
        inputs, self.expected, self._tolerances = expectation(workload, seed)
        for array, values in zip(self.inputs, inputs, strict=True):
            array[...] = values
        self._poisons = list(map(_poison_for, self.expected))
        self.probes = probes(workload, self.inputs)
        varied = {tensor for probe in self.probes for tensor in probe.backgrounds}
        self._probed = {tensor: _Guarded(tensor.nbytes, MISALIGNMENT) for tensor in varied}

    @cached_property
    def _relaxed(self) -> Standard:
        workload = self.workload
        values = reference.run(
            workload.stages, dict(zip(workload.inputs, self.inputs, strict=True))
        )
        return Standard(
            relaxed_tolerances(workload, values),
            for_relaxed_kernels(workload, self.inputs, self.probes),
            unchecked_outputs(workload, values),
        )

    def standard(self, relaxed: bool) -> Standard:
        """That of `relaxed` kernels, which is worked out on first use, or that of all others."""
        return self._relaxed if relaxed else Standard(self._tolerances, self.probes)

    def poison_outputs(self) -> None:
        for output, poison in zip(self.outputs, self._poisons, strict=True):
            output[...] = poison

    def _runner(self, kernel: CpuKernel, buffers: list[_Guarded]) -> Run:
        """Returns a function that runs `kernel`, whose scratch memory is added to `buffers`."""
        entry = BOUND if self.constants else WHOLE
        sizes = [kernel.packed_bytes, kernel.scratch_of(PACK)] if self.constants else []
        scratch, *packing = own = [_Guarded(size) for size in (kernel.scratch_of(entry), *sizes)]
        buffers += own

        def run(inputs: Sequence[Array]) -> Sequence[Array]:
            if packing:
                pairs = list(zip(self.workload.inputs, inputs, strict=True))
                block, constants = packing[0].bytes, [e for tensor, e in pairs if tensor.constant]
                kernel.run_unchecked([*constants, block], packing[1].bytes, PACK)
                inputs = [block, *[each for tensor, each in pairs if not tensor.constant]]
            start = time.perf_counter()
            kernel.run_unchecked([*inputs, *self.outputs], scratch.bytes, entry)
            if math.isnan(self.run_seconds):
                self.run_seconds = time.perf_counter() - start
            return self.outputs

        return run

    def rehearsal(self, kernel: CpuKernel) -> Callable[[], object]:
        """Returns one run of `kernel` on the random inputs, whose results are not looked at."""
        return partial(self._runner(kernel, []), self.inputs)

    def fault(self, kernel: CpuKernel, alive: Alive = None, slow: float = math.inf) -> str | None:
        """Runs `kernel` on the random inputs and the probes. Says what is wrong, if anything.

        If a run takes more seconds than `slow`, the kernel gets only the first probes.
        """
        buffers = [*self._buffers, *self._probed.values()]
        self.run_seconds = math.nan
        relaxed = kernel.schedule.trace.is_relaxed
        fault = self.fault_of(self._runner(kernel, buffers), alive, slow, relaxed)
        return STRAY_WRITE if sum(buffer.restore_guards() for buffer in buffers) else fault

    def fault_of(
        self, run: Run, alive: Alive = None, slow: float = math.inf, relaxed: bool = False
    ) -> str | None:
        """As `fault`, for a function from inputs to outputs, which start as `self.outputs` are."""
        self.poison_outputs()
        probed = self._probe_inputs(self.standard(relaxed).probes)
        start = said = time.perf_counter()
        if fault := self.mismatch(run(self.inputs), relaxed):
            return fault
        allowed = 0 if self.run_seconds > max(slow, QUIET_SECONDS) else PROBING_SECONDS
        for number, (probe, inputs) in enumerate(probed):
            now = time.perf_counter()
            if number >= FEWEST_PROBES and now > start + allowed:
                break
            if alive and now > said + QUIET_SECONDS:
                alive()
                said = now
            for output, sample in zip(self.outputs, probe.samples, strict=True):
                output.put(sample.places, _poison_for(sample.values))
            for tensor, got, sample in zip(
                self.workload.outputs, run(inputs), probe.samples, strict=True
            ):
                if fault := self._difference(tensor, got.take(sample.places), *sample):
                    return f"{fault} where chosen terms decide {self.workload.names[probe.stage]}"
        return None

    def _probe_inputs(self, chosen: Sequence[Probe]) -> Iterator[tuple[Probe, list[Array]]]:
        """Yields each probe with its inputs, rewriting a background only when it changes."""
        random = dict(zip(self.workload.inputs, self.inputs, strict=True))
        arrays = {tensor: buffer.holding(tensor) for tensor, buffer in self._probed.items()}
        filled: dict[Tensor, Any] = {}
        for probe in chosen:
            for tensor, background in probe.backgrounds.items():
                if filled.get(tensor) != background:
                    arrays[tensor][...] = filled[tensor] = background
            for tensor, (places, values) in probe.spikes.items():
                arrays[tensor].put(places, values)
            yield probe, [(arrays if e in probe.backgrounds else random)[e] for e in random]
            for tensor, (places, _) in probe.spikes.items():
                arrays[tensor].put(places, filled[tensor])

    @contextmanager
    def calls(self, kernels: Sequence[CpuKernel]) -> Iterator[list[Callable[[], object]]]:
        """Gives a call of each kernel, for timing. All the calls share their arrays."""
        bindings = [TimedBinding(kernel, self.constants) for kernel in kernels]
        yield cold.calls_of(bindings, self.variables, tuple(self.outputs))

    def _difference(
        self, tensor: Tensor, got: Array, places: Array | None, want: Array, tolerance: Any
    ) -> str | None:
        """Describes the first wrong element. `places` locates `got`, if it is only a sample."""
        if not (wrong := mismatches(got, want, tolerance)).any():
            return None
        first = wrong.argmax()
        at = np.unravel_index(first if places is None else places[first], tensor.shape)
        return (
            f"{self.workload.names[tensor]}{[int(n) for n in at]} is {got.flat[first]}, "
            f"not {want.flat[first]}; {wrong.sum()} of {wrong.size} elements are wrong"
        )

    def mismatch(self, outputs: Sequence[Array], relaxed: bool = False) -> str | None:
        """Says where `outputs`, computed from `inputs`, are not what they should be."""
        tolerances, _, unchecked = self.standard(relaxed)
        if unchecked:
            outputs = list(map(np.where, unchecked, self.expected, outputs))
        results = zip(self.workload.outputs, outputs, self.expected, tolerances, strict=True)
        for tensor, got, want, tolerance in results:
            if fault := self._difference(tensor, got, None, want, tolerance):
                return fault
        return None
