"""Convolutions. Images are channels-last and filters (spatial..., in, out), unless stated."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from metaschedule.codegen.language.expr import Expr, if_then_else, maximum
from metaschedule.codegen.language.tensor import compute, placeholder, reduce_axis, reduce_sum
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.workloads.operators.elementwise import mapped
from metaschedule.workloads.operators.precision import multiply
from metaschedule.workloads.operators.registry import (
    Ints,
    checked_flag,
    each_dimension,
    operator,
    require_positive,
)
from metaschedule.workloads.operators.windows import Window, padded


def _convolution(
    size: Sequence[int],
    window: Window,
    n: int,
    ci: int,
    co: int,
    groups: int,
    first: bool,
    dtype: str,
    unrounded: bool = False,
) -> Workload:
    """With channels `first`, the image is (n, c, ...) and the filter (out, in, ...). With
    `unrounded`, a float16 convolution gives its float32 sums."""
    require_positive(n=n, ci=ci, co=co, groups=groups)
    if ci % groups or co % groups:
        raise InputError(f"groups={groups} must divide both ci={ci} and co={co}")
    depth = ci // groups
    c = reduce_axis(depth, "c")
    if checked_flag("channels_first", first):
        x = placeholder((n, ci, *size), dtype, "X")
        w = placeholder((co, depth, *window.kernel), dtype, "W")
    else:
        x = placeholder((n, *size, ci), dtype, "X")
        w = placeholder((*window.kernel, depth, co), dtype, "W")
    image = window.pad(x, 2 if first else 1)
    times = partial(multiply, unrounded=unrounded)

    def body(b: Expr, *rest: Expr) -> Expr:
        o, at = (rest[0], window.under(rest[1:])) if first else (rest[-1], window.under(rest[:-1]))
        channel = o // (co // groups) * depth + c if groups > 1 else c
        if first:
            product = times(image[b, channel, *at], w[o, c, *window.taps])
            return reduce_sum(product, [c, *window.taps])
        return reduce_sum(times(image[b, *at, channel], w[*window.taps, c, o]), [*window.taps, c])

    if first:
        return Workload([x, w], compute((n, co, *window.outputs), body, "conv", f"no{window.axes}"))
    return Workload([x, w], compute((n, *window.outputs, co), body, "conv", f"n{window.axes}o"))


@operator
def conv1d(
    w: int, ci: int, co: int, kernel: Ints = 3, stride: Ints = 1, padding: Ints = 0,
    dilation: Ints = 1, groups: int = 1, n: int = 1, channels_first: bool = False,
    dtype: str = "float32",
) -> Workload:  # fmt: skip
    """A 1-D convolution of `n` signals, from `ci` channels to `co`."""
    require_positive(w=w)
    window = Window([w], kernel, stride, padding, dilation)
    return _convolution([w], window, n, ci, co, groups, channels_first, dtype)


@operator
def conv2d(
    h: int, w: int, ci: int, co: int, kernel: Ints = 3, stride: Ints = 1, padding: Ints = 0,
    dilation: Ints = 1, groups: int = 1, n: int = 1, channels_first: bool = False,
    dtype: str = "float32",
) -> Workload:  # fmt: skip
    """A 2-D convolution of `n` images, from `ci` channels to `co`."""
    require_positive(h=h, w=w)
    window = Window([h, w], kernel, stride, padding, dilation)
    return _convolution([h, w], window, n, ci, co, groups, channels_first, dtype)


@operator
def conv3d(
    d: int, h: int, w: int, ci: int, co: int, kernel: Ints = 3, stride: Ints = 1, padding: Ints = 0,
    dilation: Ints = 1, groups: int = 1, n: int = 1, channels_first: bool = False,
    dtype: str = "float32",
) -> Workload:  # fmt: skip
    """A 3-D convolution of `n` volumes, from `ci` channels to `co`."""
    require_positive(d=d, h=h, w=w)
    window = Window([d, h, w], kernel, stride, padding, dilation)
    return _convolution([d, h, w], window, n, ci, co, groups, channels_first, dtype)


@operator
def conv_bn_relu(
    h: int, w: int, ci: int, co: int, kernel: Ints = 3, stride: Ints = 1, padding: Ints = 0,
    n: int = 1, dtype: str = "float32",
) -> Workload:  # fmt: skip
    """relu((conv2d + bias) * scale + offset). The inputs are X, W, bias, offset and scale."""
    require_positive(h=h, w=w)
    window = Window([h, w], kernel, stride, padding)
    base = _convolution([h, w], window, n, ci, co, 1, False, dtype, unrounded=True)
    conv = base.outputs[0]
    bias, offset, scale = (placeholder(co, dtype, name) for name in ("bias", "offset", "scale"))
    bn = compute(
        conv.shape, lambda n, h, w, o: (conv[n, h, w, o] + bias[o]) * scale[o] + offset[o], "bn"
    )
    relu = mapped("relu", lambda value: maximum(value, 0).astype(bias.dtype), bn)
    return Workload([*base.inputs, bias, offset, scale], relu)


@operator
def depthwise_conv2d(
    h: int, w: int, c: int, kernel: Ints = 3, stride: Ints = 1, padding: Ints = 0,
    dilation: Ints = 1, multiplier: int = 1, n: int = 1, dtype: str = "float32",
) -> Workload:  # fmt: skip
    """Convolves each channel separately. The filter is (multiplier, kernel rows, columns, c)."""
    require_positive(h=h, w=w, c=c, multiplier=multiplier, n=n)
    window = Window([h, w], kernel, stride, padding, dilation)
    x = placeholder((n, h, w, c), dtype, "X")
    weights = placeholder((multiplier, *window.kernel, c), dtype, "W")
    image = window.pad(x)

    def body(n: Expr, h: Expr, w: Expr, o: Expr) -> Expr:
        channel, copy = o // multiplier, o % multiplier
        product = image[n, *window.under([h, w]), channel] * weights[copy, *window.taps, channel]
        return reduce_sum(product, window.taps)

    return Workload([x, weights], compute((n, *window.outputs, c * multiplier), body, "conv"))


@operator
def capsule_conv2d(
    h: int, w: int, ci: int, co: int, kernel: Ints = 3, stride: Ints = 1, padding: Ints = 0,
    capsule: int = 4, n: int = 1, dtype: str = "float32",
) -> Workload:  # fmt: skip
    """conv[n, h, w, i, j, o] = sum of X[n, .., .., i, k, c] * W[rh, rw, k, j, c, o]."""
    require_positive(h=h, w=w, ci=ci, co=co, capsule=capsule, n=n)
    window = Window([h, w], kernel, stride, padding)
    x = placeholder((n, h, w, capsule, capsule, ci), dtype, "X")
    weights = placeholder((*window.kernel, capsule, capsule, ci, co), dtype, "W")
    image, k, c = window.pad(x), reduce_axis(capsule, "k"), reduce_axis(ci, "c")

    def body(n: Expr, h: Expr, w: Expr, i: Expr, j: Expr, o: Expr) -> Expr:
        product = image[n, *window.under([h, w]), i, k, c] * weights[*window.taps, k, j, c, o]
        return reduce_sum(product, [*window.taps, k, c])

    return Workload([x, weights], compute((n, *window.outputs, capsule, capsule, co), body, "conv"))


def _transposed(
    size: Sequence[int],
    n: int,
    ci: int,
    co: int,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dtype: str,
) -> Workload:
    """Input i reaches output `i * stride + r - padding` through tap r.

    So an output sees every `stride`-th tap, and the sum runs over those: no zeros are inserted.
    """
    require_positive(n=n, ci=ci, co=co)
    kernels = each_dimension("kernel", kernel, len(size))
    strides = each_dimension("stride", stride, len(size))
    paddings = each_dimension("padding", padding, len(size), least=0)
    axes = "dhw"[-len(size) :]
    outputs, before, after, taps = [], [], [], []
    for extent, k, s, p, axis in zip(size, kernels, strides, paddings, axes, strict=True):
        outputs.append((extent - 1) * s + k - 2 * p)
        if outputs[-1] < 1:
            raise InputError(f"a padding of {p} leaves no output")
        taps.append(reduce_axis(-(-k // s), f"r{axis}"))
        before.append(max((k - 1) // s - p // s, 0))
        after.append(max((outputs[-1] - 1 + p) // s - (extent - 1), 0))
    x, w = placeholder((n, *size, ci), dtype, "X"), placeholder((*kernels, ci, co), dtype, "W")
    image, c = padded(x, 1, before, after), reduce_axis(ci, "c")

    def body(b: Expr, *rest: Expr) -> Expr:
        shifted = [at + p for at, p in zip(rest, paddings, strict=False)]
        at = [shifted[d] // strides[d] - tap + before[d] for d, tap in enumerate(taps)]
        through = [shifted[d] % strides[d] + tap * strides[d] for d, tap in enumerate(taps)]
        pixel, weight = image[b, *at, c], w[*through, c, rest[-1]]
        guards = [r < k for r, k, s in zip(through, kernels, strides, strict=True) if k % s]
        product = multiply(pixel, weight, unrounded=bool(guards))
        for guard in guards:
            product = if_then_else(guard, product, 0)
        return reduce_sum(product, [*taps, c]).astype(x.dtype)

    return Workload([x, w], compute((n, *outputs, co), body, "conv", f"n{axes}o"))


@operator
def conv1d_transpose(
    w: int, ci: int, co: int, kernel: Ints = 4, stride: Ints = 2, padding: Ints = 0, n: int = 1,
    dtype: str = "float32",
) -> Workload:  # fmt: skip
    """A transposed 1-D convolution."""
    require_positive(w=w)
    return _transposed([w], n, ci, co, kernel, stride, padding, dtype)


@operator
def conv2d_transpose(
    h: int, w: int, ci: int, co: int, kernel: Ints = 4, stride: Ints = 2, padding: Ints = 0,
    n: int = 1, dtype: str = "float32",
) -> Workload:  # fmt: skip
    """A transposed 2-D convolution."""
    require_positive(h=h, w=w)
    return _transposed([h, w], n, ci, co, kernel, stride, padding, dtype)


@operator
def conv3d_transpose(
    d: int, h: int, w: int, ci: int, co: int, kernel: Ints = 4, stride: Ints = 2, padding: Ints = 0,
    n: int = 1, dtype: str = "float32",
) -> Workload:  # fmt: skip
    """A transposed 3-D convolution."""
    require_positive(d=d, h=h, w=w)
    return _transposed([d, h, w], n, ci, co, kernel, stride, padding, dtype)
