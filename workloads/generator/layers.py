"""The layers of a network. A layer knows its shape, and defines its stages only when asked."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from metaschedule.codegen.language.expr import Expr, sqrt
from metaschedule.codegen.language.tensor import compute, placeholder, reduce_axis, reduce_sum
from metaschedule.codegen.language.workload import Workload
from metaschedule.workloads.operators.convolution import conv1d, conv2d, conv3d, depthwise_conv2d
from metaschedule.workloads.operators.elementwise import ACTIVATIONS, mapped
from metaschedule.workloads.operators.linear import einsum
from metaschedule.workloads.operators.normalization import layer_norm_of_rows, softmax_of_rows
from metaschedule.workloads.operators.pooling import pool2d

EPSILON = 1e-5
_CONVOLUTIONS: dict[int, Callable[..., Workload]] = {1: conv1d, 2: conv2d, 3: conv3d}


@dataclass(eq=False)
class Layer:
    """One operator of a network, or one of its inputs.

    Attributes:
        name: What the layer does, which also names its stages.
        axes: A letter for each dimension. Elementwise layers broadcast by these letters.
        shape: The shape of the result.
        sources: The layers that it reads, one for each input of its definition.
        define: Returns the layer's workload. It is None for an input.
        growth: The result's mean square, if that of each source is 1.
        is_elementwise: Whether each element depends on one element of each source.
    """

    name: str
    axes: str
    shape: tuple[int, ...]
    sources: tuple[Layer, ...] = ()
    define: Callable[[], Workload] | None = None
    growth: float = 1
    is_elementwise: bool = False

    @cached_property
    def definition(self) -> Workload:
        assert self.define is not None
        return self.define()

    def extent(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)]

    def parameter(self, name: str, axes: str) -> Layer:
        """A new input that spans the given axes of this layer."""
        return Layer(name, axes, tuple(map(self.extent, axes)))


def _broadcast(function: Callable[..., Expr], sources: Sequence[Layer]) -> Workload:
    first, inputs = sources[0], [placeholder(source.shape) for source in sources]

    def body(*point: Expr) -> Expr:
        at = dict(zip(first.axes, point, strict=True))
        return function(
            *(
                tensor[tuple(at[a] if each.extent(a) == first.extent(a) else 0 for a in each.axes)]
                for tensor, each in zip(inputs, sources, strict=True)
            )
        )

    return Workload(inputs, compute(first.shape, body, "Y", first.axes))


def elementwise(name: str, function: Callable[..., Expr], x: Layer, *others: Layer) -> Layer:
    """Applies `function` to the elements of `x` and of `others`, which are broadcast to it."""
    sources = (x, *others)
    define = partial(_broadcast, function, sources)
    return Layer(name, x.axes, x.shape, sources, define, is_elementwise=True)


def activation(kind: str, x: Layer) -> Layer:
    return elementwise(kind, ACTIVATIONS[kind], x)


def add(x: Layer, other: Layer) -> Layer:
    return elementwise("add", operator.add, x, other)


def gate(x: Layer, other: Layer) -> Layer:
    return elementwise("gate", operator.mul, x, other)


def bias(x: Layer, axes: str) -> Layer:
    return elementwise("bias", operator.add, x, x.parameter("b", axes))


def batch_norm(x: Layer) -> Layer:
    """Batch normalisation at inference, with its statistics folded into a scale and an offset."""
    parameters = x.parameter("gamma", "c"), x.parameter("beta", "c")
    return elementwise("batch_norm", lambda e, gamma, beta: e * gamma + beta, x, *parameters)


def contraction(name: str, subscripts: str, *sources: Layer) -> Layer:
    """A product, a sum or a transpose, in the notation of `numpy.einsum`."""
    operands, axes = subscripts.split("->")
    shapes = [source.shape for source in sources]
    extents = dict(zip(operands.replace(",", ""), sum(shapes, ()), strict=True))
    terms = math.prod(extent for axis, extent in extents.items() if axis not in axes)
    shape = tuple(extents[axis] for axis in axes)
    return Layer(name, axes, shape, sources, partial(einsum, subscripts, *shapes), terms)


def softmax(x: Layer) -> Layer:
    define = partial(softmax_of_rows, x.shape, x.axes)
    return Layer("softmax", x.axes, x.shape, (x,), define, growth=1 / x.shape[-1])


def layer_norm(x: Layer) -> Layer:
    sources = x, x.parameter("gamma", x.axes[-1]), x.parameter("beta", x.axes[-1])
    define = partial(layer_norm_of_rows, x.shape, x.axes, EPSILON)
    return Layer("layer_norm", x.axes, x.shape, sources, define)


def _rms_norm(m: int, n: int) -> Workload:
    x, gamma, k = placeholder((m, n)), placeholder(n), reduce_axis(n)
    squares = compute(m, lambda i: reduce_sum(x[i, k] ** 2, k), "squares")
    scale = mapped("scale", lambda total: 1.0 / sqrt(total / n + EPSILON), squares)
    return Workload([x, gamma], compute((m, n), lambda i, j: x[i, j] * scale[i] * gamma[j]))


def rms_norm(x: Layer) -> Layer:
    sources = x, x.parameter("gamma", x.axes[-1])
    return Layer("rms_norm", x.axes, x.shape, sources, partial(_rms_norm, *x.shape))


def spatial_shape(x: Layer) -> tuple[int, ...]:
    return tuple(x.extent(axis) for axis in x.axes if axis not in "nc")


def _windowed_shape(x: Layer, channels: int, span: int, stride: int, pad: int) -> tuple[int, ...]:
    kept = {"n": x.extent("n"), "c": channels}
    return tuple(kept.get(a, (x.extent(a) + 2 * pad - span) // stride + 1) for a in x.axes)


def convolution(
    x: Layer,
    channels: int,
    kernel: int = 1,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
    padded: bool = True,
) -> Layer:
    """A convolution over all the axes of `x` but n and c. Padding keeps the size at stride 1."""
    size, first, span = spatial_shape(x), x.axes[1] == "c", (kernel - 1) * dilation + 1
    padding = span // 2 if padded or span > min(size) else 0
    depth, taps = x.extent("c") // groups, (kernel,) * len(size)
    window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    function: Callable[..., Workload]
    if x.axes == "nhwc" and groups == channels == x.extent("c"):
        name, filter_shape = "depthwise", (1, *taps, channels)
        function = partial(depthwise_conv2d, c=channels)
    else:
        name = "conv" if groups == 1 else "grouped_conv"
        filter_shape = (channels, depth, *taps) if first else (*taps, depth, channels)
        channel_counts = {"ci": x.extent("c"), "co": channels, "groups": groups}
        function = partial(_CONVOLUTIONS[len(size)], channels_first=first, **channel_counts)
    define = partial(function, *size, n=x.extent("n"), **window)
    shape = _windowed_shape(x, channels, span, stride, padding)
    sources = x, Layer("W", "", filter_shape)
    return Layer(name, x.axes, shape, sources, define, depth * math.prod(taps))


def pool(kind: str, x: Layer, kernel: int) -> Layer:
    """Halves a channels-last image."""
    n, h, w, c = x.shape
    padding = (kernel - 1) // 2 if kernel <= min(h, w) else kernel // 2
    define = partial(pool2d, h, w, c, kernel=kernel, stride=2, padding=padding, kind=kind, n=n)
    return Layer(f"{kind}_pool", x.axes, _windowed_shape(x, c, kernel, 2, padding), (x,), define)


def global_pool(x: Layer) -> Layer:
    """Averages each channel of a channels-last image."""
    n, h, w, c = x.shape
    define = partial(pool2d, h, w, c, kernel=(h, w), kind="avg", n=n)
    return Layer("global_pool", x.axes, (n, 1, 1, c), (x,), define)
