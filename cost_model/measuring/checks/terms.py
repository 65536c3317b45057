"""The terms of a reduction, or the steps of a scan, and the input elements that they come from."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language import reference
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.expr import (
    Axis,
    Expr,
    Reducer,
    axes_in,
    cast,
    if_then_else,
    joined,
    parts,
    rewrite,
    start_of,
    walk,
)
from metaschedule.codegen.language.tensor import Tensor, point_of
from metaschedule.codegen.language.workload import Workload


class Reduction(NamedTuple):
    """A stage that has a result for each point of `row_axes`, from terms along `term_axes`."""

    stage: Tensor
    row_axes: tuple[Axis, ...]
    term_axes: tuple[Axis, ...]
    operations: frozenset[str]  # that combine its terms

    @property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.row_axes)

    @property
    def terms(self) -> int:
        return math.prod(axis.extent for axis in self.term_axes)

    @property
    def selects(self) -> bool:
        """Whether it only picks among its terms, as a maximum or a logical `and` does."""
        return self.operations.isdisjoint({"add", "sub", "mul", "div"})


def nodes_of(stages: Sequence[Tensor]) -> Iterator[Expr]:
    """Every node of the stages' bodies."""
    return (node for stage in stages if stage.body is not None for node in walk(stage.body))


def loads_in(node: Expr) -> list[Expr]:
    """The reads of tensors in an expression."""
    return [each for each in walk(node) if each.op == "load"]


def terms_of(node: Expr) -> int:
    """The number of terms of a reduction, or 1 for any other node."""
    return math.prod(axis.extent for axis in node.value[1]) if node.op == "reduce" else 1


def reductions(workload: Workload) -> Iterator[Reduction]:
    """The reductions outside scans, and each scan as one reduction whose terms are its steps."""
    cells = {cell.scan: cell for cell in workload.cells}
    stepped = {stage for cell in workload.cells for stage in cell.stages}
    for stage in workload.stages:
        if stage in cells:
            nodes = nodes_of(cells[stage].stages)
            ops = frozenset(node.op for node in nodes if node.dtype != "index")
            yield Reduction(stage, stage.axes[1:], stage.axes[:1], ops)
        elif stage.body is not None and stage.reduce_axes and stage not in stepped:
            reducer = stage.body.value[0]
            is_users = isinstance(reducer, Reducer)
            ops = frozenset([e.op for e in walk(reducer.combine)] if is_users else [reducer])
            yield Reduction(stage, stage.axes, stage.reduce_axes, ops)


def _point(axes: Sequence[Axis], flat: Array) -> dict[Axis, Array]:
    if not axes:
        return {}
    coordinates = np.unravel_index(flat, [axis.extent for axis in axes])
    return {axis: each + axis.start for axis, each in zip(axes, coordinates, strict=True)}


def _at(index: Expr, point: Mapping[Axis, Array], inputs: Mapping[Tensor, Array]) -> Array:
    numbers = {axis: n for n, axis in enumerate(point)}
    free = rewrite(
        index, lambda e: Expr("operand", e.dtype, value=numbers[e.value]) if e.op == "axis" else e
    )
    return reference.evaluate(free, {}, inputs, None, list(point.values()))


def _index_tensors(load: Expr) -> set[Tensor]:
    return {each.value for index in load.args for each in loads_in(index)}


def sources(
    reduction: Reduction, rows: Array, terms: Array, inputs: Mapping[Tensor, Array]
) -> dict[Tensor, Array]:
    """For each of `inputs` that varies from term to term, the flat index of an element that feeds
    term `terms[n]` of row `rows[n]`, or -1 where there is none, as in padding.

    Only the first read of a tensor is followed, and only the middle term of an inner reduction.
    The indices of a gather are left out.
    """
    found: dict[Tensor, Array] = {}
    start = _point(reduction.row_axes, rows) | _point(reduction.term_axes, terms)
    stack = [(reduction.stage, start, set(reduction.term_axes), np.ones(terms.shape, bool))]
    seen = {reduction.stage}
    while stack:
        stage, point, moving, valid = stack.pop()
        loads = [node for node in nodes_of([stage]) if node.op == "load"]
        seen |= {index for load in loads for index in _index_tensors(load)}
        for load in loads:
            tensor, gathers = load.value, _index_tensors(load)
            if tensor in seen or moving.isdisjoint(axes_in(load)) or not gathers <= inputs.keys():
                continue
            seen.add(tensor)
            at = [np.broadcast_to(_at(index, point, inputs), terms.shape) for index in load.args]
            bounds = [(e >= 0) & (e < extent) for e, extent in zip(at, tensor.shape, strict=True)]
            inside = np.logical_and.reduce([valid, *bounds])
            if tensor in inputs:
                found[tensor] = np.where(inside, np.ravel_multi_index(at, tensor.shape, "clip"), -1)
            elif tensor.body is not None:
                inner = {e: np.asarray(e.start + e.extent // 2) for e in tensor.reduce_axes}
                pairs = zip(tensor.axes, load.args, strict=True)
                moved = {axis for axis, index in pairs if not moving.isdisjoint(axes_in(index))}
                stack.append(
                    (tensor, dict(zip(tensor.axes, at, strict=True)) | inner, moved, inside)
                )
    return found


def without(reduction: Reduction, term: int) -> Tensor:
    """A faulty copy of a reduction's stage, which drops one term. It must not be a scan."""
    body, axes = reduction.stage.body, reduction.term_axes
    assert body is not None
    at = zip(point_of(axes), _point(axes, np.asarray(term)).values(), strict=True)
    dropped = functools.reduce(operator.and_, [axis == int(position) for axis, position in at])
    reducer, value = body.value[0], body.args[0]
    if reducer == "add" and value.op == "mul":  # it stays a matrix product
        value = if_then_else(dropped, 0, value.args[0]) * value.args[1]
    else:
        nothing = cast(start_of(reducer, value.dtype), value.dtype)
        value = joined(parts(Expr("select", value.dtype, (dropped, nothing, value))))
    return replace(reduction.stage, body=Expr("reduce", body.dtype, (value,), body.value))


def spread(terms: int, count: int) -> Array:
    """`count` positions among `terms`: both ends, and between them one in each equal stretch.

    They fall in turn on each remainder of a power of two, so on each lane of a vector.
    """
    if count >= terms:
        return np.arange(count) % terms
    if count < 3:
        return np.array([terms // 2, terms - 1][:count])
    turn = np.arange(count - 2)
    starts, width = 1 + turn * (terms - 2) // turn.size, (terms - 2) // turn.size
    between = starts + (turn - starts) % 2 ** (width.bit_length() - 1)
    return np.concatenate([[0], between, [terms - 1]])
