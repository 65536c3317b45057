"""Reductions along axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable

from metaschedule.codegen import affine
from metaschedule.codegen.language.dtypes import FLOATS
from metaschedule.codegen.language.expr import Expr, const, exp, if_then_else, log, log1p, sqrt
from metaschedule.workloads.onnx.graph import Node
from metaschedule.workloads.onnx.operators.functions import divide
from metaschedule.workloads.onnx.operators.registry import Kind, register
from metaschedule.workloads.onnx.views import Point, View, index_expr, mapped, memory_order, reduced
from metaschedule.workloads.operators.precision import wide

Reduction = Callable[[View, Iterable[int]], View]


def along(name: str, x: View, axes: Iterable[int], reducer: str = "add") -> View:
    """Reduces `x` along `axes`, which stay with an extent of 1. float16 gives float32."""
    rank = len(x.shape)
    gone = {axis % rank for axis in axes}
    order = memory_order(rank, x.channels_last)
    summed = [dim for dim in order if dim in gone]
    kept = [dim for dim in order if dim not in gone and x.shape[dim] > 1]

    def term(at: Point, inner: Point) -> Expr:
        index = dict(zip([*kept, *summed], [*at, *inner], strict=True))
        return wide(x[[index.get(dim, affine.ZERO) for dim in range(rank)]])

    extents = [x.shape[dim] for dim in summed]
    result = reduced(name, [x.shape[dim] for dim in kept], extents, term, reducer)
    shape = [1 if dim in gone else extent for dim, extent in enumerate(x.shape)]
    return result.moved(shape, lambda at: [at[dim] for dim in kept])


def mean(name: str, x: View, axes: Iterable[int]) -> View:
    total = along(f"{name}_sum", x, axes)
    count = math.prod(x.shape) // math.prod(total.shape)
    return mapped(name, lambda each: divide(each, const(count, each.dtype)), total)


def square(x: Expr) -> Expr:
    return wide(x) ** 2


def log_sum_exp(shifted: View, axes: Iterable[int]) -> View:
    """log(sum(exp(shifted))), of values whose largest is 0.

    The largest are counted apart from the rest, which would be lost in a sum beside their 1.
    """
    ties = mapped("is_top", lambda e: (e == 0).astype(e.dtype), shifted)
    rest = mapped("exp", lambda e: if_then_else(e == 0, 0, exp(e)), shifted)
    totals = along("ties", ties, axes), along("sum", rest, axes)
    return mapped("log", lambda count, total: log1p(count - 1 + total), *totals)


def _identity(x: Expr) -> Expr:
    return x


def _real(x: Expr) -> Expr:
    """Casts integers to float64, and float16 to float32."""
    return wide(x) if x.dtype in FLOATS else x.astype("float64")


def _widest(x: Expr) -> Expr:
    return x.astype("float64" if x.dtype in FLOATS else "int64")


def _simple(
    term: Callable[[Expr], Expr], reducer: str = "add", finish: Callable[[Expr], Expr] = _identity
) -> Reduction:
    """`finish` of the reduction of each element's `term`."""
    return lambda x, axes: mapped(
        "result", finish, along("total", mapped("term", term, x), axes, reducer)
    )


def _mean_of_any_type(x: View, axes: Iterable[int]) -> View:
    return mean("mean", mapped("term", lambda e: e if e.dtype in FLOATS else _widest(e), x), axes)


def _stable_log_sum_exp(x: View, axes: Iterable[int]) -> View:
    """The largest value is taken out first, so that no power overflows."""
    values = mapped("real", _real, x.shared())
    top = along("max", values, axes, "max")
    rest = log_sum_exp(mapped("shifted", operator.sub, values, top), axes)
    return mapped("result", lambda t, r: if_then_else(abs(t) == math.inf, t, t + r), top, rest)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _simple(_identity),
    "ReduceMax": _simple(_identity, "max"),
    "ReduceMin": _simple(_identity, "min"),
    "ReduceProd": _simple(_widest, "mul"),  # a partial product may overflow, though the whole fits
    "ReduceL1": _simple(abs),
    "ReduceL2": _simple(lambda e: square(_real(e)), finish=sqrt),
    "ReduceSumSquare": _simple(square),
    "ReduceLogSum": _simple(_real, finish=log),
    "ReduceLogSumExp": _stable_log_sum_exp,
    "ReduceMean": _mean_of_any_type,
}


@register(", ".join(_REDUCTIONS), Kind.REDUCTION)
def _reduce(node: Node, x: View) -> View:
    every = () if node.get("noop_with_empty_axes") else range(len(x.shape))
    result = _REDUCTIONS[node.op](x, node.get("axes", position=1) or every)
    result = mapped("result", lambda e: e.astype(node.output.element_type), result)
    return result.reshaped(node.output.shape)


@register("ArgMax, ArgMin", Kind.REDUCTION)
def _position(node: Node, x: View) -> View:
    """Finds the extreme, and then the first or last place that has it. A NaN wins, as in NumPy."""
    axis, last = node.get("axis", 0), node.get("select_last_index")
    extent, best = x.shape[axis], along("best", x.shared(), [axis], node.op[-3:].lower())
    dtype = "int32" if extent < 2**31 else "int64"

    def candidate(e: Expr, extreme: Expr, place: Expr) -> Expr:
        wins = (e == extreme) | (e != e) if e.dtype in FLOATS else e == extreme
        return if_then_else(wins, place, 0 if last else extent - 1)

    places = View(x.shape, lambda at: index_expr(at[axis]).astype(dtype), plain=True)
    candidates = mapped("candidate", candidate, x, best, places)
    found = along("place", candidates, [axis], "max" if last else "min")
    return found.astype("int64").reshaped(node.output.shape)
