"""What a right kernel gives on a probe's inputs, and whether all right kernels agree on it.

Those inputs are far from random, so roundings cannot be taken to cancel. A sum's error is bounded
for the worst order, from the terms themselves. Most sums of a probe turn out to be exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language import reference
from metaschedule.codegen.language.dtypes import FLOATS, Array, accumulator_type, fields
from metaschedule.codegen.language.expr import Expr, Reducer
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.cost_model.measuring.checks import expectation
from metaschedule.cost_model.measuring.checks.relaxed import relaxed_errors
from metaschedule.cost_model.measuring.checks.terms import nodes_of, terms_of

Values = Mapping[Tensor, Array]
COMPARED = 4096  # elements of a large output; the random inputs have checked them all
MOST_PRODUCTS = 2**24  # that are formed one by one, where the reference multiplies matrices
NEGLIGIBLE = 1e-30  # what a function that underflows may give in place of 0
MOST_RELAXED_ERROR = 1e28  # past this, the terms are so large that their transforms may overflow


class Sample(NamedTuple):
    """Some elements of an output: their flat indices, their values, and how close they must be."""

    places: Array
    values: Array
    tolerance: Any


class Ambiguous(Exception):
    """Right kernels may differ by any amount on these inputs."""


def _pieces(stage: Tensor, node: Expr, values: Values) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """`node` at every point of `stage`, a box at a time, with the place of the box's rows."""
    whole = reference.whole_box(stage.axes + stage.reduce_axes)
    for box in reference.boxes(whole, [list(whole)], sum(1 for _ in nodes_of([stage]))):
        piece = np.broadcast_to(reference.evaluate(node, box, values), [*map(len, box.values())])
        yield tuple(slice(box[axis].start, box[axis].stop) for axis in stage.axes), piece


def _grain(sizes: Array) -> float:
    """The largest power of two that divides all of these positive floats."""
    fractions, exponents = np.frexp(sizes.astype(np.float64))
    digits = np.ldexp(fractions, 53).astype(np.int64)
    return float(np.ldexp(digits & -digits, exponents - 53).min(initial=math.inf))


def _sum_error(stage: Tensor, body: Expr, values: Values) -> Any:
    """Bounds a sum's error in any order. None if every partial sum is exactly representable."""
    limits, axes = np.finfo(accumulator_type(stage.dtype)), range(-len(stage.reduce_axes), 0)
    total, count, grain = np.zeros(stage.shape), 0, math.inf
    for place, piece in _pieces(stage, body.args[0], values):
        sizes = np.abs(piece)
        total[place] += sizes.sum(tuple(axes), np.float64)
        if not total[place].max() < limits.max:
            raise Ambiguous
        nonzero = sizes[sizes > 0]
        count, grain = count + nonzero.size, min(grain, _grain(nonzero))
    if total.max() * 8 * float(limits.eps) <= grain:
        return None
    return total * expectation.worst_drift(min(count, terms_of(body)), stage.dtype)


def _users_terms(stage: Tensor, body: Expr, values: Values) -> int:
    """How many terms of a result, at most, are not the identity.

    The reference combines in float64, so here the reducer is tried in its own types: on its
    results, and on as many copies of a typical term as it has terms.
    """
    reducer, count = body.value[0], 0
    empty = reference.values_of(reducer.identity, ())
    for _, piece in _pieces(stage, body.args[0], values):
        terms = _fields(piece)
        count += int(np.logical_or.reduce([*map(np.not_equal, terms, empty)]).sum())
    typical = [np.sort(each.flat[:101])[min(each.size, 101) // 2] for each in terms]
    for _ in range(terms_of(body).bit_length()):
        typical = reference.values_of(reducer.combine, typical * 2)
    results = _fields(values[stage])
    again = reference.values_of(reducer.combine, empty + results)
    if not all(np.isfinite(each).all() for each in typical + again):
        raise Ambiguous
    return min(count, terms_of(body))


def _fields(array: Array) -> list[Array]:
    return [array[name] for name in array.dtype.names] if array.dtype.names else [array]


def _require_defined(workload: Workload, values: Values) -> None:
    """Raises `Ambiguous` if a float is cast to an integer type that cannot hold it."""
    for stage in workload.stages:
        for node in nodes_of([stage]):
            if node.op == "cast" and node.args[0].dtype in FLOATS and "int" in node.dtype:
                limits = np.iinfo(node.dtype)
                for _, piece in _pieces(stage, node.args[0], values):
                    if not limits.min <= float(piece.min()) <= float(piece.max()) <= limits.max:
                        raise Ambiguous


def _places(output: Array, unusual: int) -> Array:
    """The flat indices to compare: random ones, and up to `unusual` that stand out."""
    if output.size <= unusual:
        return np.arange(output.size)
    rng, flat = np.random.default_rng(0), output.reshape(-1)
    anywhere = rng.integers(flat.size, size=COMPARED // 4)
    others = np.flatnonzero(flat != np.sort(flat[anywhere])[anywhere.size // 2])
    chosen = rng.choice(others, unusual, replace=False) if others.size > unusual else others
    return np.union1d(anywhere, chosen)


class Results:
    """The reference's values on `inputs`. Raises `Ambiguous` if one is NaN, or if a reduction
    overflows, which may depend on the order of its terms. `relaxed` kernels get more room."""

    def __init__(self, workload: Workload, inputs: Values, relaxed: bool = False) -> None:
        self._workload, self._inputs, self._relaxed = workload, inputs, relaxed
        self._sums: dict[int, Array | None] = {}  # the error of each, by the id of its node
        self._counts: dict[int, int] = {}  # of the terms of users' reducers
        self._inexact = False
        self.runs = 1  # of the reference, or work of that size
        self.values = reference.run(workload.stages, inputs, self._watched)
        for stage in workload.stages:
            body = stage.body if stage.reduce_axes else None
            rounds = body is not None and body.value[0] not in ("max", "min")
            for each in _fields(self.values[stage]):
                if (~np.isfinite(each) if rounds else np.isnan(each)).any():
                    raise Ambiguous

    def _watched(self, node: Expr, value: Array, /, *sizes: Array) -> Array:
        if sizes or node.op != "reduce":
            self._inexact |= self._error(node, value, *sizes) is not None
        return value

    def _error(self, node: Expr, value: Array, partial: Array | None = None) -> Any:
        if node.dtype not in FLOATS:
            return None
        whole = node.args[0] if node.op == "field" else node
        if whole.op != "reduce":
            is_trivial = node.op == "exp" and ((value == 0) | (value == 1)).all()
            return None if is_trivial else expectation.function_error(node, value)
        if id(node) in self._sums:
            return self._sums[id(node)]
        count, drift = self._counts.get(id(whole), terms_of(whole)), expectation.worst_drift
        if partial is None:
            return (np.abs(value) + expectation.rms(value)) * drift(count, node.dtype)
        return expectation.reducer_error(node, value, partial, count, drift)

    def _bound_reductions(self) -> None:
        stepped = {stage for cell in self._workload.cells for stage in cell.stages}
        for stage in self._workload.stages:
            body = stage.body
            if body is None or body.op != "reduce" or set(FLOATS).isdisjoint(fields(stage.dtype)):
                continue
            products = math.prod(stage.shape) * terms_of(body) * (body.args[0].op == "mul")
            if stage in stepped or products > MOST_PRODUCTS:
                self._inexact = True
            elif isinstance(body.value[0], Reducer):
                self._counts[id(body)] = _users_terms(stage, body, self.values)
            elif body.value[0] == "add":
                self._sums[id(body)] = _sum_error(stage, body, self.values)
                self._inexact |= self._sums[id(body)] is not None
        self.runs += bool(self._sums or self._counts)

    def _allow_for_relaxing(self) -> None:
        """Adds a relaxed kernel's error to the bound on each contraction."""
        errors = relaxed_errors(self._workload, self.values)
        if max(errors.values(), default=0) > MOST_RELAXED_ERROR:
            raise Ambiguous
        for stage in self._workload.stages:
            if stage.body is not None and (extra := errors.get(id(stage.body))):
                own = self._error(stage.body, self.values[stage])
                self._sums[id(stage.body)] = np.asarray(extra if own is None else own + extra)
                self._inexact = True

    @np.errstate(all="ignore")
    def samples(self, results: int) -> list[Sample]:
        """Samples each output, with room for a reduction's `results`. May raise `Ambiguous`."""
        workload, values = self._workload, self.values
        _require_defined(workload, values)
        self._bound_reductions()
        if self._relaxed:
            self._allow_for_relaxing()
        places = {each: _places(values[each], COMPARED + results) for each in workload.outputs}
        roughs: dict[Tensor, list[Array]] = {each: [] for each in places}
        integers = [each for each in workload.stages if "int" in each.dtype]
        runs = expectation.rough_runs(workload, self._inputs, self._error)
        for rough in runs if self._inexact else ():
            self.runs += 1
            for stage in integers:  # such as an argmax among terms that tie but for a rounding
                pairs = zip(_fields(values[stage]), _fields(rough[stage]), strict=True)
                if any(a.dtype.kind != "f" and not np.array_equal(a, b) for a, b in pairs):
                    raise Ambiguous
            for output, at in places.items():
                roughs[output].append(rough[output].take(at))
                if np.isnan(roughs[output][-1]).any():
                    raise Ambiguous
        samples = []
        for output, at in places.items():
            expected = values[output].take(at)
            # Where nothing is inexact, a float16 result is not allowed another rounding.
            judged = expected if self._inexact else expected.astype(accumulator_type(output.dtype))
            tolerance = expectation.tolerance(judged, roughs[output], NEGLIGIBLE)
            if workload.cells and expectation.too_loose(expected, tolerance):
                raise Ambiguous
            samples.append(Sample(at, expected, tolerance))
        return samples
