"""The property. `attempt` holds one primitive to it, and `check` a finished schedule."""

import copy
import math
import re
from unittest import mock

import numpy as np

import metaschedule as ms
from metaschedule.codegen.backends import lowered
from metaschedule.codegen.cpu.entries import BOUND, PACK, WHOLE
from metaschedule.codegen.cpu.kernel import TimedBinding
from metaschedule.codegen.cuda.emulator import emulate
from metaschedule.codegen.lowering import streaming, summation
from metaschedule.codegen.schedule import legality
from metaschedule.cost_model.features import rows as features
from metaschedule.cost_model.measuring.checks.expectation import mismatches
from support.weights import parted

from .data import relaxed_samples, samples
from .fences import Fenced

_SHARED = "workload", "graph", "_bounds"  # members of a schedule that are not copied to compare
MASKED_LINES = 8  # a masked access may become a branch for each lane
POISONS = 0xFF, 0x5A  # NaN or -1, and then a large number in every type

# Why the manual lets `ms.build` refuse a schedule whose primitives all applied.
ANYWHERE = ("unrolls to \\d+ (statements|operations)",)
ON_A_CPU = ("uses .*, which needs a CUDA target",)
ON_A_GPU = (
    "is parallel; on a GPU|which needs a CPU target",
    "is a scan, so on a GPU|is computed on more than a step of",
    "only a stage at the top level has blocks",
    "blocks cannot wait for each other",
    "which is bound to it already",
    "fuses a reduction loop with a data-parallel one",
    "is double-buffered, so it must be|cannot be computed ahead of",
    "is read by another launch|which other threads cannot read",
    "has a store predicate on|is stored by threadIdx",
    "needs \\d+ of threadIdx|the limit on cuda",
    "tensorized|fragment|ldmatrix|to_gemm pads a contraction|do not run over a tile",
)


class Violation(AssertionError):
    def __init__(self, kind, detail=""):
        super().__init__(f"{kind}: {detail}")
        self.kind, self.detail = kind, detail


class TooLarge(Exception):
    pass


def _state(s):
    members = {name: copy.copy(each) for name, each in vars(s).items() if name not in _SHARED}
    return dict(s.graph.stages), s.graph.outputs, members


def attempt(s, primitive, printing=True):
    """Returns what `primitive()` does, or the `ScheduleError` with which it changed nothing.

    Printing the nest and the refusal costs more than most primitives, so it can be left out.
    """
    before, nest = _state(s), printing and str(s)
    try:
        result = primitive()
    except ms.ScheduleError as error:
        if _state(s) != before or (printing and str(s) != nest):
            raise Violation("a refusal changed the schedule", error.reason) from None
        if not (str(error) if printing else error.reason):
            raise Violation("a refusal gives no reason") from None
        return error
    legality.check(s.graph, *s.stages)  # a primitive checks only the stages that it may affect
    return result


def _compare(workload, got, sample):
    outputs = zip(workload.outputs, got, sample.outputs, strict=True)
    for n, (tensor, ours, theirs) in enumerate(outputs):
        wrong = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        if sample.tolerances:
            wrong &= mismatches(ours, theirs, sample.tolerances[n])
        if sample.unchecked:
            wrong &= ~sample.unchecked[n]
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise Violation(
                "wrong values",
                f"{workload.names[tensor]}{list(at)} is {ours[at]}, not {theirs[at]}; "
                f"{wrong.sum()} of {wrong.size} elements are wrong",
            )


def _unlike(expected):
    return np.where(np.isnan(expected), 0, np.nan) if expected.dtype.kind == "f" else ~expected


def _enter(kernel, entry, inputs, outputs, in_range, poison, at_end):
    """Returns what has become of `outputs`."""
    start = [*inputs, *outputs]
    buffers = [Fenced(n, each.nbytes, poison, at_end) for n, each in enumerate(start)]
    arrays = [buffer.holding(each) for buffer, each in zip(buffers, start, strict=True)]
    scratch = Fenced("scratch", kernel.scratch_of(entry), poison, at_end)
    if kernel.run_unchecked(arrays, scratch.bytes, entry) and in_range:
        raise Violation("a gather that is in range was refused")
    if not all(buffer.is_intact for buffer in (*buffers, scratch)):
        raise Violation("a write outside a buffer")
    if any(a.tobytes() != b.tobytes() for a, b in zip(arrays, inputs, strict=False)):
        raise Violation("a write to an input")
    return [array.copy() for array in arrays[len(inputs) :]]


def _run(kernel, sample, poison, at_end):
    guards = sample.in_range, poison, at_end
    workload, blanks = kernel.workload, [np.array(_unlike(e), e.dtype) for e in sample.outputs]
    _compare(workload, _enter(kernel, WHOLE, sample.inputs, blanks, *guards), sample)
    if workload.constants:
        constants, others = parted(workload, sample.inputs)
        block = np.full(kernel.packed_bytes, poison, np.uint8)
        inputs = [*_enter(kernel, PACK, constants, [block], *guards), *others]
        _compare(workload, _enter(kernel, BOUND, inputs, blanks, *guards), sample)
        bound = kernel.bind(*constants) if sample.in_range else TimedBinding(kernel, constants)
        bound(*others, out=blanks)
        _compare(workload, blanks, sample)


def _emulate(kernel, sample):
    """The emulator has its own poison and bounds."""
    constants, others = parted(kernel.workload, sample.inputs)
    try:
        if sample.in_range:
            outputs = kernel.bind(*constants).emulate(*others)
        else:
            flat, _ = emulate(kernel.ptx, kernel.code, sample.inputs, len(sample.outputs))
            outputs = tuple(
                e.reshape(like.shape) for e, like in zip(flat, sample.outputs, strict=True)
            )
    except ms.KernelFault as fault:
        raise Violation(f"the emulator found: {fault.kind}", str(fault)) from None
    _compare(kernel.workload, outputs if isinstance(outputs, tuple) else [outputs], sample)


def _round_trip(s):
    text = s.trace.to_json()
    again = ms.Schedule.from_json(s.workload, text)
    if str(again) != str(s) or again.trace.to_json() != text:
        raise Violation("the trace replays to another schedule", f"{s}\n{again}")


@mock.patch.object(streaming, "LEAST_BYTES", 0)  # the fuzzer's constants are small
def _lowered(s, target):
    """The fuzzer's sums are short, so for a quarter of its workloads the blocks are too."""
    if int(s.workload.key, 16) % 4:
        return lowered(s, target)
    with mock.patch.multiple(summation, MAX_ROUNDINGS=5, MAX_ROUNDINGS_OF_PARTIAL_SUMS=3):
        return lowered(s, target)


def check(s, target, max_lines=math.inf):
    """Returns whether the schedule was built and run, rather than refused as the manual allows.

    Raises `TooLarge`, before LLVM is troubled, for more than `max_lines` of IR.
    """
    on_gpu = target.startswith("cuda")
    first, second = (relaxed_samples if s.trace.is_relaxed else samples)(s.workload)
    try:
        kernel = _lowered(s, ms.target(target))
    except ms.ScheduleError as error:
        if not len(s.trace):
            raise Violation("a refusal to build with no primitive", error.reason) from None
        if re.search("|".join(ANYWHERE + (ON_A_GPU if on_gpu else ON_A_CPU)), error.reason):
            _round_trip(s)
            return False
        raise Violation("a refusal to build that the manual does not list", error.reason) from None
    ir = kernel.source("llvm")
    if ir.count("\n") + MASKED_LINES * ir.count("@llvm.masked") > max_lines:
        raise TooLarge
    kernel.compile()
    if on_gpu:
        _emulate(kernel, first)
    else:
        _run(kernel, first, POISONS[0], True)
        _run(kernel, second, POISONS[1], False)
    _round_trip(s)
    seconds, row = features.extract(s, kernel.target)
    if not (0 < seconds < math.inf and np.isfinite(row).all()):
        raise Violation("features that are not finite", f"{seconds} s, {row}")
    return True
