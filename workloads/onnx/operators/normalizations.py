"""Softmax and the normalisations, which divide a tensor by its own statistics."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

from metaschedule.codegen.language.dtypes import accumulator_type
from metaschedule.codegen.language.expr import Expr, const, exp, if_then_else, sqrt
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.operators.functions import constant_power
from metaschedule.workloads.onnx.operators.movement import bordered
from metaschedule.workloads.onnx.operators.reductions import along, log_sum_exp, mean, square
from metaschedule.workloads.onnx.operators.registry import Kind, register
from metaschedule.workloads.onnx.views import Point, View, mapped, reduced
from metaschedule.workloads.operators.precision import wide


@register("Softmax, LogSoftmax", Kind.REDUCTION)
def _softmax(node: Node, x: View) -> View:
    rank, dtype = len(x.shared().shape), node.output.dtype
    axes = [node.get("axis", -1)] if node.opset >= 13 else range(node.get("axis", 1) % rank, rank)
    shifted = mapped("shifted", operator.sub, x, along("max", x, axes, "max"))
    if node.op == "LogSoftmax":
        scale = log_sum_exp(shifted, axes)
        return mapped("softmax", lambda e, s: (e - s).astype(dtype), shifted, scale)
    powers = mapped("exp", exp, shifted)
    scale = mapped("scale", lambda total: 1 / total, along("sum", powers.shared(), axes))
    return mapped("softmax", lambda e, s: (e * s).astype(dtype), powers, scale)


def _centred(x: View, means: Sequence[View]) -> View:
    return mapped("centred", lambda e, rounded, rest: e - rounded - rest, x, *means)


def _moments(node: Node, x: View, axes: Iterable[int]) -> tuple[list[View], View]:
    """The mean, as its rounded value and the rest, and the variance.

    Whatever error the mean has is divided by the deviation, which may be far smaller than the mean
    or 0. So it is summed in float64, and the variance is taken of the centred values.
    """
    dtype = accumulator_type(node.sources[0].dtype)
    exact = mean("exact_mean", mapped("double", lambda e: e.astype("float64"), x.shared()), axes)
    means = [
        mapped("mean", lambda m: m.astype(dtype), exact),
        mapped("mean_rest", lambda m: (m - m.astype(dtype)).astype(dtype), exact),
    ]
    return means, mean("variance", mapped("square", square, _centred(x, means)), axes)


def _inverse_deviation(node: Node, variance: View) -> View:
    return mapped("scale", lambda each: 1 / sqrt(each + node.get("epsilon", 1e-5)), variance)


def _scaled(node: Node, centred: View, scale: View, gain: View, bias: View | None) -> View:
    result = mapped("normal", lambda e, s, g: e * s * g, centred, scale, gain)
    result = mapped("biased", operator.add, result, bias) if bias else result
    return result.astype(node.output.dtype)


@register("LayerNormalization", Kind.REDUCTION, 3)
def _layer_norm(node: Node, x: View, gain: View, bias: View | None = None) -> list[View]:
    rank = len(x.shape)
    means, variance = _moments(node, x, range(node.get("axis", -1) % rank, rank))
    scale = _inverse_deviation(node, variance)
    statistics = [each.astype("float32") for each in (means[0], scale)]
    return [_scaled(node, _centred(x, means), scale, gain, bias), *statistics]


@register("InstanceNormalization, GroupNormalization", Kind.REDUCTION, 3)
def _group_norm(node: Node, x: View, gain: View, bias: View) -> View:
    """An instance norm has a group for each channel."""
    (batch, channels, *sides), rank = x.shared().shape, len(x.shape)
    groups = node.get("num_groups", channels)
    if groups < 1 or channels % groups:
        raise Unsupported(f"its {channels} channels do not make {groups} groups")
    size = channels // groups
    grouped = x.moved(
        [batch, size, groups, *sides], lambda at: [at[0], at[2] * size + at[1], *at[3:]]
    )
    grouped.channels_last = x.channels_last
    means, variance = _moments(node, grouped, [1, *range(3, rank + 1)])

    def by_channel(each: View, count: int = 1) -> View:
        """`each` has a value for every group, in `count` rows."""
        rows = each.shared().reshaped([count, groups])
        return rows.moved([count, channels, *[1] * len(sides)], lambda at: [at[0], at[1] // size])

    def parameter(each: View) -> View:  # before opset 21, there is one for each group
        return each.per_channel(rank) if each.shape == (channels,) else by_channel(each)

    centred = _centred(x, [by_channel(each, batch) for each in means])
    scale = by_channel(_inverse_deviation(node, variance), batch)
    if not {gain.shape, bias.shape} <= {(channels,), (groups,)}:
        raise Unsupported("its scale or its bias is not one for each channel or group")
    return _scaled(node, centred, scale, parameter(gain), parameter(bias))


@register("MeanVarianceNormalization", Kind.REDUCTION)
def _standardised(node: Node, x: View) -> View:
    means, variance = _moments(node, x, node.get("axes", [0, 2, 3]) or range(len(x.shape)))
    deviation = mapped("deviation", lambda each: sqrt(each) + node.get("epsilon", 1e-9), variance)
    result = mapped("normal", operator.truediv, _centred(x, means), deviation)
    return result.astype(node.output.dtype)


@register("LpNormalization", Kind.REDUCTION)
def _unit_length(node: Node, x: View) -> View:
    axes, euclidean = [node.get("axis", -1)], node.get("p", 2) == 2
    total = along("total", mapped("term", square if euclidean else abs, x.shared()), axes)
    norm = mapped("norm", sqrt, total) if euclidean else total
    result = mapped("normal", lambda e, n: if_then_else(n == 0, 0, e / n), x, norm)
    return result.astype(node.output.dtype)


@register("LRN", Kind.REDUCTION)
def _local_response(node: Node, x: View) -> View:
    (batch, channels, *sides), size = x.shared().shape, node.get("size")
    before = [0, (size - 1) // 2, *[0] * len(sides)]
    padded = bordered(x, before, [batch, channels + size - 1, *sides], const(0, node.output.dtype))

    def term(at: Point, inner: Point) -> Expr:
        return square(padded[[at[0], at[1] + inner[0], *at[2:]]])

    def normal(e: Expr, total: Expr) -> Expr:
        base = node.get("bias", 1.0) + node.get("alpha", 1e-4) / size * total
        return wide(e) * constant_power(base, -node.get("beta", 0.75))

    totals = reduced("total", x.shape, [size], term, "add", x.channels_last)
    return mapped("normal", normal, x, totals).astype(node.output.dtype)
