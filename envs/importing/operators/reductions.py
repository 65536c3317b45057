"""Reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable

from metaschedule.codegen import affine
from metaschedule.codegen.language.dtypes import BOOL, FLOATS
from metaschedule.codegen.language.expr import Expr, exp, log, sqrt
from metaschedule.envs.importing.graph import Node, Unsupported
from metaschedule.envs.importing.operators.registry import Kind, register
from metaschedule.envs.importing.views import Point, View, mapped, memory_order, reduced, wide


def _along(name: str, x: View, axes: Iterable[int], reducer: str = "add") -> View:
    """The reduced dimensions stay, with an extent of 1. float16 gives float32."""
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


def _mean(name: str, x: View, axes: Iterable[int]) -> View:
    total = _along(f"{name}_sum", x, axes)
    count = math.prod(x.shape) // math.prod(total.shape)
    return mapped(name, lambda each: each / count, total)


def _same(x: Expr) -> Expr:
    return x


def _square(x: Expr) -> Expr:
    return wide(x) ** 2


# The term, the reducer, and what is done with the total.
_REDUCTIONS: dict[str, tuple[Callable[[Expr], Expr], str, Callable[[Expr], Expr]]] = {
    "ReduceSum": (_same, "add", _same),
    "ReduceMax": (_same, "max", _same),
    "ReduceMin": (_same, "min", _same),
    "ReduceL1": (abs, "add", _same),
    "ReduceL2": (_square, "add", sqrt),
    "ReduceSumSquare": (_square, "add", _same),
}


@register(", ".join([*_REDUCTIONS, "ReduceMean"]), Kind.REDUCTION)
def _reduce(node: Node, x: View) -> View:
    every = () if node.get("noop_with_empty_axes") else range(len(x.shape))
    axes, dtype = node.get("axes", position=1) or every, node.output.dtype.replace(BOOL, "uint8")
    if dtype not in FLOATS and node.op in ("ReduceMean", "ReduceL2"):
        raise Unsupported(f"it is of {dtype}")
    if node.op == "ReduceMean":
        total, finish = _mean("mean", x, axes), _REDUCTIONS["ReduceSum"][2]
    else:
        term, reducer, finish = _REDUCTIONS[node.op]
        total = _along("total", mapped("term", term, x), axes, reducer)
    return mapped("result", lambda e: finish(e).astype(dtype), total).reshaped(node.output.shape)


@register("Softmax, LogSoftmax", Kind.REDUCTION)
def _softmax(node: Node, x: View) -> View:
    rank, dtype = len(x.shared().shape), node.output.dtype
    axes = [node.get("axis", -1)] if node.opset >= 13 else range(node.get("axis", 1) % rank, rank)
    shifted = mapped("shifted", operator.sub, x, _along("max", x, axes, "max"))
    powers = mapped("exp", exp, shifted)
    if node.op == "LogSoftmax":
        scale = mapped("log", log, _along("sum", powers, axes))
        return mapped("softmax", lambda e, s: (e - s).astype(dtype), shifted, scale)
    scale = mapped("scale", lambda total: 1 / total, _along("sum", powers.shared(), axes))
    return mapped("softmax", lambda e, s: (e * s).astype(dtype), powers, scale)


def _normalised(node: Node, x: View, axes: range, gain: View, bias: View | None) -> View:
    epsilon, dtype = node.get("epsilon", 1e-5), node.output.dtype
    centred = mapped("centred", operator.sub, x.shared(), _mean("mean", x, axes))
    variance = _mean("variance", mapped("square", _square, centred), axes)
    scale = mapped("scale", lambda each: 1 / sqrt(each + epsilon), variance)
    result = mapped("normal", lambda e, s, g: (e * s * g).astype(dtype), centred, scale, gain)
    return mapped("biased", operator.add, result, bias) if bias else result


@register("LayerNormalization", Kind.REDUCTION, 3)
def _layer_norm(node: Node, x: View, gain: View, bias: View | None = None) -> View:
    rank = len(x.shape)
    return _normalised(node, x, range(node.get("axis", -1) % rank, rank), gain, bias)


@register("InstanceNormalization", Kind.REDUCTION, 3)
def _instance_norm(node: Node, x: View, gain: View, bias: View) -> View:
    rank = len(x.shape)
    return _normalised(node, x, range(2, rank), gain.per_channel(rank), bias.per_channel(rank))
