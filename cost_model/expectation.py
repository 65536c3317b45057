"""Inputs on which to test a workload's kernels, the results to expect, and how close they must be.

Inputs are signed, never zero, and on a grid so coarse that sums of their products are exact in any
order. Where a sum is inexact all the same, or a function is approximated, the reference is run
again with that rounding error added, and the spread sets the tolerance. So an ill-conditioned
workload is not failed, and a well-conditioned one is not let off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language import reference
from metaschedule.codegen.language.dtypes import FLOATS, Array, accumulator_type
from metaschedule.codegen.language.expr import Expr, parts, walk
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload

_ROUNDINGS = {"float16": 2, "float32": 8, "float64": 16}  # allowed for the last few operations
_FUNCTION_ERRORS = {"float16": 1, "float32": 5, "float64": 4}  # ours and NumPy's together, in eps
_EXACT = ("operand", "const", "select", "max", "min", "abs", "neg")
LOOSEST = 1e-2  # a scan that amplifies its roundings beyond this is tried on smaller inputs
# NaN would match any mistake, so other ranges are tried for workloads with a `log` or a `sqrt`.
_RANGES: Sequence[Callable[[Array], Array]] = (
    np.asarray,
    np.abs,
    lambda x: np.abs(x) / 4,
    lambda x: np.abs(x) + 2,
    lambda x: x / 64,
)


class Expectation(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    tolerances: list[Any]


def _terms(node: Expr) -> int:
    return math.prod(axis.extent for axis in node.value[1]) if node.op == "reduce" else 1


def _random_inputs(workload: Workload, rng: np.random.Generator) -> list[Array]:
    nodes = [
        node for stage in workload.stages if stage.body is not None for node in walk(stage.body)
    ]
    terms = max(map(_terms, nodes))
    gathered: dict[Tensor, int] = {}  # the extent that an input of indices points into
    for load in (node for node in nodes if node.op == "load"):
        for index, extent in zip(load.args, load.value.shape, strict=True):
            gathered |= {node.value: extent for node in walk(index) if node.op == "load"}

    def draw(tensor: Tensor) -> Any:
        if tensor.dtype not in FLOATS:
            low, high = (-1, gathered[tensor]) if tensor in gathered else (-100, 100)
            high = 255 if tensor.dtype == "uint8" and tensor not in gathered else high
            limits = np.iinfo(tensor.dtype)
            return rng.integers(max(low, limits.min), min(high, limits.max) + 1, tensor.shape)
        finest = 4 if tensor.dtype == "float16" else 8
        levels = 2 ** min(max((23 - terms.bit_length()) // 2, 1), finest)
        least = levels // 2 if terms > 4096 else 0  # in a long sum, no one term may be negligible
        steps = rng.integers(least - levels, levels - least, tensor.shape, np.int16)
        return np.where(steps >= 0, steps + least + 1, steps - least) * np.float32(2 / levels)

    return [np.asarray(draw(tensor)).astype(tensor.dtype) for tensor in workload.inputs]


def _rms(values: Array) -> float:
    finite = np.abs(values[np.isfinite(values)])
    top = float(finite.max(initial=0))
    return top * math.sqrt(np.mean(np.square(finite / top), dtype=np.float64)) if top else 0.0


def _drift(node: Expr, dtype: str) -> float:
    """Roundings mostly cancel, but those of a long run of terms of one sign lean one way."""
    count = _terms(node)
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

    drawn, fewest = _random_inputs(workload, np.random.default_rng(seed)), math.inf
    for move in _RANGES:
        moved = [np.asarray(move(x)) if x.dtype.kind == "f" else x for x in drawn]
        results = outputs(moved)
        lost = sum(int(np.count_nonzero(~np.isfinite(each))) for each in results)
        if workload.cells and not lost:
            pairs = zip(tolerances(moved, results), results, strict=True)
            lost = sum(int(np.count_nonzero(e > LOOSEST * _rms(r.astype(float)))) for e, r in pairs)
        if lost < fewest:
            inputs, expected, fewest = moved, results, lost
        if not lost:
            break
    return Expectation(inputs, expected, tolerances(inputs, expected))
