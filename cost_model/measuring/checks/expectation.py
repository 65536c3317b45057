"""The results to expect of a workload's kernels on its test inputs, and how close they must be.

Where a sum is inexact, or a function is approximated, the reference is run again with that rounding
error added, and the spread sets the tolerance. So an ill-conditioned workload is not failed, and a
well-conditioned one is not let off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language import reference
from metaschedule.codegen.language.dtypes import FLOATS, Array, accumulator_type
from metaschedule.codegen.language.expr import Expr, parts, walk
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.lowering.summation import HALF_PRECISION_FACTOR
from metaschedule.common.errors import InputError
from metaschedule.cost_model.measuring.checks.inputs import Attempt, revealing_inputs
from metaschedule.cost_model.measuring.checks.relaxed import relaxed_errors
from metaschedule.cost_model.measuring.checks.terms import terms_of

_ROUNDINGS = {"float16": 2, "float32": 8, "float64": 16}  # allowed for the last few operations
_FUNCTION_ERRORS = {"float16": 1, "float32": 5, "float64": 4}  # ours and NumPy's together, in eps
_EXACT = ("operand", "const", "select", "max", "min", "abs", "neg")
LOOSEST = 1e-2  # a scan that amplifies its roundings beyond this is tried on smaller inputs
SUM_ERROR = 1e-4  # of a float32 sum of like-signed terms; see `lowering.summation`
Drift = Callable[[int, str, bool], float]


class Expectation(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    tolerances: list[Any]


def rms(values: Array) -> float:
    """The root mean square of the finite values."""
    finite = np.abs(values[np.isfinite(values)])
    top = float(finite.max(initial=0))
    return top * math.sqrt(np.mean(np.square(finite / top), dtype=np.float64)) if top else 0.0


def _eps(dtype: str) -> float:
    return float(np.finfo(accumulator_type(dtype)).eps)


def _most_drift(dtype: str) -> float:
    """The largest relative error of a sum of any length. float32 sums are added up in blocks."""
    return {"float16": HALF_PRECISION_FACTOR * SUM_ERROR, "float32": SUM_ERROR}.get(dtype, math.inf)


def _drift(count: int, dtype: str, adds: bool = True) -> float:
    """The likely relative error of a reduction of `count` random terms.

    Roundings mostly cancel, but those of a long run of terms of one sign lean one way. A tolerance
    allows several times this error, so at its limit it still covers the worst sum.
    """
    likely = max(math.sqrt(count), count / 128) * _eps(dtype)
    return min(likely, _most_drift(dtype) / 3) if adds else likely


def worst_drift(count: int, dtype: str, adds: bool = True) -> float:
    """The relative error of `count` terms of one sign, if every rounding leans the same way."""
    worst = (count + 1) * _eps(dtype) / 2
    return min(worst, _most_drift(dtype)) if adds else worst


def reducer_error(node: Expr, value: Array, partial: Array, count: int, drift: Drift) -> Any:
    """The rounding error of one field of a user's reducer.

    It is None for a field that only picks among its terms, as argmax's do. In one that adds,
    `partial` results may cancel, so their size counts too.
    """
    whole, field = (node.args[0], node.value) if node.op == "field" else (node, 0)
    ops = {each.op for each in walk(parts(whole.value[0].combine)[field]) if each.dtype in FLOATS}
    if ops.issubset(_EXACT):
        return None
    adds = bool(ops & {"add", "sub"})
    size = np.abs(value) + partial * adds
    return size * (drift(count, node.dtype, adds) + float(np.finfo(node.dtype).eps) / 2)


def function_error(node: Expr, value: Array) -> Any:
    """How far a right kernel's `exp`, `sin` or other such function may be from NumPy's `value`."""
    limits = np.finfo(node.dtype)
    last_place = np.abs(value) * float(limits.eps) + limits.smallest_subnormal * (value != 0)
    return last_place * _FUNCTION_ERRORS[node.dtype]


def _error(node: Expr, value: Array, partial: Array | None = None) -> Any:
    """How far a right kernel's reduction, or its function, may be from `value` on random inputs."""
    if node.dtype not in FLOATS:
        return None
    if partial is not None:
        whole = node.args[0] if node.op == "field" else node
        return reducer_error(node, value, partial, terms_of(whole), _drift)
    if node.op != "reduce":
        return function_error(node, value)
    if np.array_equal(value, value.astype(np.float32)):
        return None
    eps = float(np.finfo(node.dtype).eps)
    return (np.abs(value) + rms(value)) * ((_drift(terms_of(node), node.dtype) + eps) / 2)


def tolerance(expected: Array, roughs: Sequence[Array], least: float | None = None) -> Any:
    """The error allowed in each element, given the results of `rough_runs`.

    An element near 0 is allowed `least`, or by default the rounding of a typical element.
    """
    is_float = expected.dtype.kind == "f"
    exact = expected.astype(accumulator_type(expected.dtype.name) if is_float else np.float64)
    spread: Any = 0
    for rough in roughs:
        spread = np.maximum(spread, np.nan_to_num(np.abs(rough - exact), posinf=0))
    if not is_float:
        return spread
    limits = np.finfo(expected.dtype)
    rounding = _ROUNDINGS[expected.dtype.name] * float(limits.eps)
    least = (rounding * rms(exact) if least is None else least) + float(limits.smallest_subnormal)
    own = rounding * np.nan_to_num(np.abs(exact), posinf=0)
    return own + 3 * (spread + rms(np.asarray(spread))) + least


def too_loose(expected: Array, tolerances: Any) -> int:
    """Counts the elements of a scan's result whose roundings have grown too large to bound."""
    return int(np.count_nonzero(tolerances > LOOSEST * rms(expected.astype(float))))


def mismatches(got: Array, want: Array, tolerances: Any) -> Array:
    """Whether each element is wrong. NaN matches NaN."""
    wrong = np.asarray(got != want)
    if wrong.any():
        with np.errstate(all="ignore"):
            gap = np.maximum(got, want) - np.minimum(got, want)  # negative only if it has wrapped
            wrong &= ~((gap >= 0) & (gap <= tolerances)) & ~(np.isnan(got) & np.isnan(want))
    return wrong


def _rounding(error_of: Callable[..., Any], sign: int, flipped: bool) -> reference.Rounding:
    rng = np.random.default_rng(1)

    def rounding(node: Expr, value: Array, /, *sizes: Array) -> Array:
        if (error := error_of(node, value, *sizes)) is None:
            return value
        flips = rng.integers(0, 2, value.shape, np.int8) * 2 - 1 if flipped else 1
        return np.where(np.isfinite(value), value + sign * flips * error, value)

    return rounding


def rough_runs(
    workload: Workload, inputs: Mapping[Tensor, Array], error_of: Callable[..., Any]
) -> Iterator[dict[Tensor, Array]]:
    """Every tensor's values with the errors added: all upwards, all downwards, and then at random.

    `error_of` takes the arguments of a `reference.Rounding`, and gives None where all is exact.
    """
    for flipped, sign in product((False, True), (1, -1)):
        yield reference.run(workload.stages, inputs, _rounding(error_of, sign, flipped))


def _tolerances(workload: Workload, values: Mapping[Tensor, Array], error_of: Any) -> list[Any]:
    """Those of each output, given every tensor's `values`. `error_of` is None if all is exact."""
    inputs, roughs = {tensor: values[tensor] for tensor in workload.inputs}, list[list[Array]]()
    for run in rough_runs(workload, inputs, error_of) if error_of else ():
        roughs.append([run[tensor] for tensor in workload.outputs])
    with np.errstate(all="ignore"):
        outputs = enumerate(workload.outputs)
        return [tolerance(values[each], [rough[n] for rough in roughs]) for n, each in outputs]


def relaxed_tolerances(workload: Workload, values: Mapping[Tensor, Array]) -> list[Any]:
    """The tolerances of a relaxed kernel's outputs, given every tensor's `values`."""
    errors = relaxed_errors(workload, values)

    def error_of(node: Expr, value: Array, /, *sizes: Array) -> Any:
        return errors[id(node)] if id(node) in errors else _error(node, value, *sizes)

    return _tolerances(workload, values, error_of)


def _out_of_range(workload: Workload, values: Mapping[Tensor, Array]) -> bool:
    try:
        workload.require_in_range(values)
    except InputError:
        return True
    return False


def expectation(workload: Workload, seed: int = 0) -> Expectation:
    """Chooses test inputs, and computes their expected outputs and tolerances."""
    inexact = False

    def watched(node: Expr, value: Array, /, *sizes: Array) -> Array:
        nonlocal inexact
        inexact = inexact or _error(node, value, *sizes) is not None
        return value

    def given(inputs: list[Array]) -> dict[Tensor, Array]:
        return dict(zip(workload.inputs, inputs, strict=True))

    def outputs(values: Mapping[Tensor, Array]) -> list[Array]:
        return [values[tensor] for tensor in workload.outputs]

    def tolerances(inputs: list[Array], expected: list[Array]) -> list[Any]:
        values = given(inputs) | dict(zip(workload.outputs, expected, strict=True))
        return _tolerances(workload, values, _error if inexact else None)

    def attempt(inputs: list[Array]) -> Attempt:
        values = reference.run(workload.stages, given(inputs), watched)
        results = outputs(values)
        lost = sum(int(np.count_nonzero(~np.isfinite(each))) for each in results)
        allowed = tolerances(inputs, results) if workload.cells and not lost else []
        lost += sum(map(too_loose, results, allowed))
        return Attempt(inputs, results, lost, _out_of_range(workload, values), allowed)

    best = revealing_inputs(workload, np.random.default_rng(seed), attempt)
    allowed = best.tolerances or tolerances(best.inputs, best.outputs)
    return Expectation(best.inputs, best.outputs, allowed)
