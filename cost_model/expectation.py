"""The results to expect of a workload's kernels on its test inputs, and how close they must be.

Where a sum is inexact, or a function is approximated, the reference is run again with that rounding
error added, and the spread sets the tolerance. So an ill-conditioned workload is not failed, and a
well-conditioned one is not let off.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language import reference
from metaschedule.codegen.language.dtypes import FLOATS, Array, accumulator_type
from metaschedule.codegen.language.expr import Expr, parts, walk
from metaschedule.codegen.language.workload import Workload
from metaschedule.cost_model.inputs import Attempt, telling_inputs, terms_of

_ROUNDINGS = {"float16": 2, "float32": 8, "float64": 16}  # allowed for the last few operations
_FUNCTION_ERRORS = {"float16": 1, "float32": 5, "float64": 4}  # ours and NumPy's together, in eps
_EXACT = ("operand", "const", "select", "max", "min", "abs", "neg")
LOOSEST = 1e-2  # a scan that amplifies its roundings beyond this is tried on smaller inputs


class Expectation(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    tolerances: list[Any]


def _rms(values: Array) -> float:
    finite = np.abs(values[np.isfinite(values)])
    top = float(finite.max(initial=0))
    return top * math.sqrt(np.mean(np.square(finite / top), dtype=np.float64)) if top else 0.0


def _drift(node: Expr, dtype: str) -> float:
    """Roundings mostly cancel, but those of a long run of terms of one sign lean one way."""
    count = terms_of(node)
    return max(math.sqrt(count), count / 128) * float(np.finfo(accumulator_type(dtype)).eps)


def _reducer_error(node: Expr, value: Array, partial: Array) -> Any:
    """A user's has none in a field that only picks among its terms, as argmax's do. In one that
    adds, partial results may cancel, so their size counts too."""
    whole, field = (node.args[0], node.value) if node.op == "field" else (node, 0)
    ops = {each.op for each in walk(parts(whole.value[0].combine)[field]) if each.dtype in FLOATS}
    if ops.issubset(_EXACT):
        return None
    size = np.abs(value) + partial * bool(ops & {"add", "sub"})
    return size * (_drift(whole, node.dtype) + float(np.finfo(node.dtype).eps) / 2)


def _error(node: Expr, value: Array, partial: Array | None = None) -> Any:
    """How far a right kernel's reduction, or its function, may be from `value`."""
    if node.dtype not in FLOATS:
        return None
    eps = float(np.finfo(node.dtype).eps)
    if partial is not None:
        return _reducer_error(node, value, partial)
    if node.op != "reduce":
        return np.abs(value) * (_FUNCTION_ERRORS[node.dtype] * eps)
    if np.array_equal(value, value.astype(np.float32)):
        return None
    return (np.abs(value) + _rms(value)) * ((_drift(node, node.dtype) + eps) / 2)


def _tolerance(expected: Array, roughs: Sequence[Array]) -> Any:
    is_float = expected.dtype.kind == "f"
    exact = expected.astype(accumulator_type(expected.dtype.name) if is_float else np.float64)
    spread: Any = 0
    for rough in roughs:
        spread = np.maximum(spread, np.nan_to_num(np.abs(rough - exact), posinf=0))
    if not is_float:
        return spread
    limits = np.finfo(expected.dtype)
    rounding = _ROUNDINGS[expected.dtype.name] * float(limits.eps)
    size = np.nan_to_num(np.abs(exact), posinf=0) + _rms(exact)
    return (
        rounding * size + 3 * (spread + _rms(np.asarray(spread))) + float(limits.smallest_subnormal)
    )


def expectation(workload: Workload, seed: int = 0) -> Expectation:
    inexact = False

    def outputs(inputs: list[Array], sign: int = 0, pattern: int | None = None) -> list[Array]:
        """With every rounding error added with `sign`, flipped at random under a `pattern`."""
        rng = np.random.default_rng(pattern or 0)

        def rounding(node: Expr, value: Array, /, *sizes: Array) -> Array:
            nonlocal inexact
            error = _error(node, value, *sizes)
            inexact |= error is not None
            if error is None or not sign:
                return value
            flips = 1 if pattern is None else rng.integers(0, 2, value.shape, np.int8) * 2 - 1
            return np.where(np.isfinite(value), value + sign * flips * error, value)

        given = dict(zip(workload.inputs, inputs, strict=True))
        values = reference.run(workload.stages, given, rounding)
        return [values[tensor] for tensor in workload.outputs]

    def tolerances(inputs: list[Array], expected: list[Array]) -> list[Any]:
        ways = [(sign, pattern) for pattern in (None, 1) for sign in (1, -1)] if inexact else []
        roughs = [outputs(inputs, *way) for way in ways]
        with np.errstate(all="ignore"):
            return [_tolerance(each, [r[n] for r in roughs]) for n, each in enumerate(expected)]

    def attempt(inputs: list[Array]) -> Attempt:
        results = outputs(inputs)
        lost = sum(int(np.count_nonzero(~np.isfinite(each))) for each in results)
        if workload.cells and not lost:
            pairs = zip(tolerances(inputs, results), results, strict=True)
            lost = sum(int(np.count_nonzero(e > LOOSEST * _rms(r.astype(float)))) for e, r in pairs)
        return Attempt(inputs, results, lost)

    inputs, expected, _ = telling_inputs(workload, np.random.default_rng(seed), attempt)
    return Expectation(inputs, expected, tolerances(inputs, expected))
