"""Convolutions and pooling."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language.dtypes import identity
from metaschedule.codegen.language.expr import Expr, const, if_then_else, maximum, minimum
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.operators.functions import constant_power
from metaschedule.workloads.onnx.operators.movement import bordered
from metaschedule.workloads.onnx.operators.quantization import centered
from metaschedule.workloads.onnx.operators.registry import Kind, register
from metaschedule.workloads.onnx.views import Point, View, all_hold, index_expr, mapped, reduced
from metaschedule.workloads.operators.precision import multiply, wide


class _Side(NamedTuple):
    """One spatial dimension of a window, which slides over `extent` to give `results`."""

    extent: int
    results: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        """From the first window's start to the last one's end."""
        return (self.results - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def trimmed(self) -> _Side:
        """Without the last taps, if they lie past the image for every window."""
        return self._replace(
            kernel=min(self.kernel, -(-(self.before + self.extent) // self.dilation))
        )


def _sides(
    node: Node, large: Sequence[int], small: Sequence[int], kernel: Sequence[int]
) -> list[_Side]:
    """A transposed convolution has the sides of the convolution that it undoes."""
    rank, automatic = len(kernel), node.get("auto_pad", "NOTSET")
    strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    pads, extra = node.get("pads", [0] * 2 * rank), node.get("output_padding", [0] * rank)
    sides = []
    for n, given in enumerate(zip(large, small, kernel, strides, dilations, strict=True)):
        side = _Side(*given, pads[n], pads[rank + n])
        if automatic.startswith("SAME") or node.get("output_shape"):
            total = max(side.reach + extra[n] - side.extent, 0)
            before = total // 2 if automatic == "SAME_UPPER" else total - total // 2
            side = side._replace(before=before, after=total - before)
        sides.append(side)
    return sides


def _padded(x: View, before: list[int], extents: list[int], fill: Expr) -> View:
    if not any(before) and all(map(operator.le, extents, x.shape[2:])):
        return x.shared()
    shape = [*x.shape[:2], *extents]
    image = bordered(x, [0, 0, *before], shape, fill)
    image.name, image.channels_last = "pad", x.channels_last
    return image.shared()


def _under(sides: Sequence[_Side], at: Point, taps: Point) -> list[Affine]:
    return [i * e.stride + tap * e.dilation for e, i, tap in zip(sides, at, taps, strict=True)]


def _with_bias(result: View, bias: View | None) -> View:
    """A bias may cancel most of a sum, so a float16 `result` that has one must still be float32."""
    if bias is None:
        return result
    spread = bias.per_channel(len(result.shape))
    return mapped("biased", lambda total, b: (total + b).astype(b.dtype), result, spread)


def _convolved(node: Node, x: View, w: View, fill: Expr, times: Callable[..., Expr]) -> View:
    """The sums of `times(pixel, weight)`, where the pixels beyond the image are `fill`."""
    out, groups, (count, depth, *kernel) = node.output, node.get("group", 1), w.shared().shape
    if x.shape[1] != groups * depth or count % groups:
        raise Unsupported("the channels of its image and of its filter do not agree")
    sides = _sides(node, x.shape[2:], out.shape[2:], kernel)
    image = _padded(x, [e.before for e in sides], [e.reach for e in sides], fill)

    def term(at: Point, inner: Point) -> Expr:
        c, *taps = [inner[-1], *inner[:-1]] if x.channels_last else inner
        channel = at[1] // (count // groups) * depth + c
        pixel = image[[at[0], channel, *_under(sides, at[2:], taps)]]
        return times(pixel, w[[at[1], c, *taps]])

    summed = [*kernel, depth] if x.channels_last else [depth, *kernel]
    return reduced("conv", out.shape, summed, term, "add", out.channels_last)


@register("Conv", Kind.WINDOW, 3)
def _convolution(node: Node, x: View, w: View, bias: View | None = None) -> View:
    times = functools.partial(multiply, unrounded=bool(bias))
    return _with_bias(_convolved(node, x, w, const(0, node.output.dtype), times), bias)


@register("ConvInteger", Kind.WINDOW, 4)
def _convolution_of_integers(
    node: Node, x: View, w: View, x_zero: View | None = None, w_zero: View | None = None
) -> View:
    """The image is padded with its zero point, so that the border adds nothing to a sum."""
    if x_zero and math.prod(x_zero.shape) > 1:
        raise Unsupported("its image has several zero points")
    zero = x_zero.reshaped(()).shared()[()] if x_zero else const(0, node.sources[0].dtype)
    w_zero = w_zero and w_zero.reshaped([math.prod(w_zero.shape), *[1] * (len(w.shape) - 1)])

    def times(pixel: Expr, weight: Expr) -> Expr:
        level = pixel.astype("int32")
        return (level - zero.astype("int32") if x_zero else level) * weight

    return _convolved(node, x, centered(node, 1, w, w_zero), zero, times)


@register("ConvTranspose", Kind.WINDOW, 3)
def _transposed(node: Node, x: View, w: View, bias: View | None = None) -> View:
    """An output sees every `stride`-th tap, and the sum runs over those: no zeros are inserted."""
    out, (_, count, *kernel) = node.output, w.shared().shape
    depth, sides = (
        x.shape[1] // node.get("group", 1),
        _sides(node, out.shape[2:], x.shape[2:], kernel),
    )
    if any(side.stride > 1 and side.dilation > 1 for side in sides):
        raise Unsupported("it is both strided and dilated")
    steps = [-(-side.kernel // side.stride) for side in sides]
    before = [
        max((n - 1) * e.dilation - e.before // e.stride, 0)
        for n, e in zip(steps, sides, strict=True)
    ]
    ends = [(e.extent - 1 + e.before) // e.stride + 1 for e in sides]
    image = _padded(x, before, list(map(operator.add, before, ends)), const(0, out.dtype))

    def term(at: Point, inner: Point) -> Expr:
        (group, o), where, taps = at[1].divmod(count), [], []
        for side, index, step, low in zip(sides, at[2:], inner, before, strict=False):
            source, phase = (index + side.before).divmod(side.stride)
            where.append(source - step * side.dilation + low)
            taps.append(phase + step * side.stride)
        channel = group * depth + inner[-1]
        real = all_hold(list(map(affine.below, taps, kernel)))
        pixel, weight = image[[at[0], channel, *where]], w[[channel, o, *taps]]
        product = multiply(pixel, weight, unrounded=bool(bias) or real is not None)
        return product if real is None else if_then_else(real, product, 0)

    result = reduced("conv", out.shape, [*steps, depth], term, "add", out.channels_last)
    is_wide = not bias and result.store().dtype != out.dtype
    return result.astype(out.dtype) if is_wide else _with_bias(result, bias)


def _counted(side: _Side, index: Affine, with_border: bool) -> Expr | int:
    """How many elements the window at `index` averages over."""
    low = 0 if with_border else side.before
    high = side.before + side.extent + side.after * with_border
    if not low and side.reach <= high:
        return side.kernel
    first = index_expr(index * side.stride)
    start = (maximum(low - first, 0) + side.dilation - 1) // side.dilation
    return minimum((high - 1 - first) // side.dilation + 1, side.kernel) - start


@register(
    "MaxPool, AveragePool, LpPool, GlobalMaxPool, GlobalAveragePool, GlobalLpPool", Kind.WINDOW
)
def _pool(node: Node, x: View) -> View:
    out, reducer = node.output, "max" if "Max" in node.op else "add"
    kernel = node.get("kernel_shape", x.shape[2:])
    sides, fill = _sides(node, x.shape[2:], out.shape[2:], kernel), identity(reducer, out.dtype)
    used = [side.trimmed() for side in sides]
    image = _padded(x, [e.before for e in used], [e.reach for e in used], const(fill, out.dtype))

    def term(at: Point, taps: Point) -> Expr:
        element = image[[*at[:2], *_under(sides, at[2:], taps)]]
        if "Lp" in node.op:
            return constant_power(abs(wide(element)), node.get("p", 2))
        return element if reducer == "max" else wide(element)

    def mean(at: Point) -> Expr:
        with_border = bool(node.get("count_include_pad"))
        counts = [_counted(e, index, with_border) for e, index in zip(sides, at[2:], strict=True)]
        if all(isinstance(each, int) for each in counts):
            return (pool[at] * (1 / math.prod(kernel))).astype(out.dtype)
        return (pool[at] / functools.reduce(operator.mul, counts)).astype(out.dtype)

    pool = reduced("pool", out.shape, [e.kernel for e in used], term, reducer, out.channels_last)
    if "Lp" in node.op:
        root = mapped("root", lambda e: constant_power(e, 1 / node.get("p", 2)), pool)
        return root.astype(out.dtype)
    return pool if reducer == "max" else View(out.shape, mean)
