"""What a relaxed kernel, such as Winograd's, is allowed that no other kernel is.

It does not add up a contraction's own terms, so its results are inexact even where those sums are
exact, and their error follows the largest terms nearby rather than the result itself. Each
contraction of floats therefore gets an error in proportion to its largest result, or to the largest
norm of one result's terms if those cancel. That is about 1e-5, and a wrong coefficient gives 1e-2
or more. A NaN or an infinity may also reach every result of its tiles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from metaschedule.codegen.language import reference
from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.dtypes import FLOATS, Array, accumulator_type
from metaschedule.codegen.language.expr import Expr, cast
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.minimal_filtering import ALGORITHMS
from metaschedule.codegen.schedule.primitives.winograd import convolution
from metaschedule.codegen.schedule.stage import initial_graph
from metaschedule.cost_model.measuring.checks.terms import terms_of

Values = Mapping[Tensor, Array]
TRANSFORM_ROUNDINGS = 16  # in units of eps, beside the square root of the number of terms
LONGEST_RUN = 2**14  # of terms; longer sums are added up in blocks, so their error stops growing


def _contractions(workload: Workload) -> Iterator[Tensor]:
    graph, stepped = initial_graph(workload), {e for cell in workload.cells for e in cell.stages}
    for stage in workload.stages:
        definition = graph.stages[workload.names[stage]].definition
        if stage.dtype in FLOATS and stage not in stepped and gemm_view(definition):
            yield stage


def _squared(term: Expr) -> Expr:
    """A product stays a product of two factors, which the reference multiplies as matrices."""
    if term.op == "select":
        return Expr("select", "float64", (term.args[0], *map(_squared, term.args[1:])))
    factors = [cast(each, "float64") for each in (term.args if term.op == "mul" else [term])]
    return math.prod([each * each for each in factors[1:]], start=factors[0] * factors[0])


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def relaxed_errors(workload: Workload, values: Values) -> dict[int, float]:
    """How far a relaxed kernel's result of each contraction may be from its `values`.

    The keys are the ids of the reductions' nodes.
    """
    errors = {}
    for stage in _contractions(workload):
        body = stage.body
        assert body is not None
        squares = Expr("reduce", "float64", (_squared(body.args[0]),), body.value)
        norms = replace(stage, dtype="float64", body=squares)
        largest = math.sqrt(_largest(reference.run([norms], values)[norms]))
        roundings = TRANSFORM_ROUNDINGS + math.sqrt(min(terms_of(body), LONGEST_RUN))
        eps = float(np.finfo(accumulator_type(stage.dtype)).eps)
        errors[id(body)] = max(largest, _largest(values[stage])) * roundings * eps
    return errors


def _near(marked: Array, dim: int, reach: int) -> Array:
    """Whether each element is within `reach` steps of a marked one, along a dimension."""
    counts = np.insert(marked.cumsum(dim), 0, 0, dim)
    at, extent = np.arange(marked.shape[dim]), marked.shape[dim]
    ends = np.minimum(at + reach + 1, extent), np.maximum(at - reach, 0)
    return np.asarray(counts.take(ends[0], dim) > counts.take(ends[1], dim))


def unchecked_outputs(workload: Workload, values: Values) -> list[Array] | None:
    """The elements of each output that a NaN or an infinity may spoil by spreading over its tiles.

    It is None if every convolution's results are finite, as they nearly always are.
    """
    graph, reaches = initial_graph(workload), dict[int, dict[int, int]]()
    for stage in _contractions(workload):
        own = graph.stages[workload.names[stage]]
        if found := convolution(graph, own):
            dims = [own.definition.axes.index(found.values[e.axis].vars[0]) for e in found.sides]
            steps = [(max(ALGORITHMS) - 1) * side.dilation for side in found.sides]
            reaches[id(stage.body)] = dict(zip(dims, steps, strict=True))
    if all(np.isfinite(values[e]).all() for e in workload.stages if id(e.body) in reaches):
        return None

    def spread(node: Expr, value: Array, /, *_: Array) -> Array:
        if id(node) not in reaches:
            return value
        spoilt = ~np.isfinite(value)
        for dim, reach in reaches[id(node)].items():
            spoilt = _near(spoilt, dim, reach)
        return np.where(spoilt, np.nan, value)

    worst = reference.run(workload.stages, {e: values[e] for e in workload.inputs}, spread)
    return [np.asarray(worst[each] != values[each]) for each in workload.outputs]
