"""Blocks of networks that chain several contractions, which `FuseChains` can compute together.

They compute in float32 or wider, and round only their results. Integers give float32.
"""

from __future__ import annotations

import math

from metaschedule.codegen.language.expr import Expr, if_then_else
from metaschedule.codegen.language.tensor import (
    Tensor,
    compute,
    placeholder,
    reduce_axis,
    reduce_sum,
)
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, one_of
from metaschedule.workloads.operators.elementwise import ACTIVATIONS, Function, mapped
from metaschedule.workloads.operators.normalization import powers_and_sums
from metaschedule.workloads.operators.precision import as_float, float_type
from metaschedule.workloads.operators.registry import (
    Ints,
    checked_flag,
    each_dimension,
    operator,
    require_positive,
)
from metaschedule.workloads.operators.windows import Window


@operator
def attention(
    b: int, length: int, heads: int, d: int, keys: int | None = None, causal: bool = False,
    dtype: str = "float32",
) -> Workload:  # fmt: skip
    """softmax(Q @ K^T / sqrt(d)) @ V, as PyTorch's `scaled_dot_product_attention`.

    Q and the result are (b, heads, length, d). K and V have `keys` rows, by default `length`. If
    it is `causal`, query i sees only the keys up to i.
    """
    keys = length if keys is None else keys
    require_positive(b=b, length=length, heads=heads, d=d, keys=keys)
    q = placeholder((b, heads, length, d), dtype, "Q")
    k, v = (placeholder((b, heads, keys, d), dtype, name) for name in "KV")
    depth, key, shape = reduce_axis(d, "k"), reduce_axis(keys, "j"), (b, heads, length, keys)
    is_causal = checked_flag("causal", causal)

    def score(n: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        return reduce_sum(as_float(q[n, h, i, depth]) * as_float(k[n, h, j, depth]), depth)

    def scaled(n: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        value = scores[n, h, i, j] * (1 / math.sqrt(d))
        return if_then_else(j <= i, value, -math.inf) if is_causal else value

    def weighted(n: Expr, h: Expr, i: Expr, c: Expr) -> Expr:
        return reduce_sum(weights[n, h, i, key] * as_float(v[n, h, key, c]), key)

    scores = compute(shape, score, "scores")
    powers, total = powers_and_sums(compute(shape, scaled, "scaled"), "nhij")
    scale = mapped("scale", lambda each: 1 / each, total)
    weights = compute(shape, lambda *i: powers[i] * scale[i[:-1]], "weights", "nhij")
    return Workload([q, k, v], _rounded(compute(q.shape, weighted, "values"), q.dtype))


def _rounded(result: Tensor, given: str) -> Tensor:
    """The result in the type that suits operands of the `given` type."""
    dtype = float_type(given)
    return result if result.dtype == dtype else mapped("Y", lambda e: e.astype(dtype), result)


def _activation(name: str) -> Function:
    return ACTIVATIONS[one_of("activation", name, ACTIVATIONS)]


def _biased(name: str, total: Tensor, bias: Tensor, finish: Function = lambda x: x) -> Tensor:
    axes = [axis.name for axis in total.axes]
    return compute(total.shape, lambda *i: finish(total[i] + as_float(bias[i[-1]])), name, axes)


def _projected(name: str, x: Tensor, weights: Tensor, axes: str) -> Tensor:
    """The product of the last dimension of `x` with a matrix."""
    k = reduce_axis(x.shape[-1], "k")

    def body(*at: Expr) -> Expr:
        return reduce_sum(as_float(x[*at[:-1], k]) * as_float(weights[k, at[-1]]), k)

    return compute((*x.shape[:-1], weights.shape[1]), body, name, axes)


@operator
def feed_forward(
    m: int, d: int, hidden: int, activation: str = "gelu", dtype: str = "float32"
) -> Workload:
    """activation(X @ W1 + bias1) @ W2 + bias2, for `m` rows of `d` features."""
    require_positive(m=m, d=d, hidden=hidden)
    shapes = {"X": (m, d), "W1": (d, hidden), "bias1": (hidden,), "W2": (hidden, d), "bias2": (d,)}
    x, w1, bias1, w2, bias2 = inputs = [placeholder(e, dtype, name) for name, e in shapes.items()]
    inner = _biased("activation", _projected("up", x, w1, "ij"), bias1, _activation(activation))
    result = _biased("biased", _projected("down", inner, w2, "ij"), bias2)
    return Workload(inputs, _rounded(result, x.dtype))


@operator
def inverted_residual(
    h: int, w: int, ci: int, hidden: int, co: int = 0, kernel: Ints = 3, stride: Ints = 1,
    activation: str = "relu6", n: int = 1, dtype: str = "float32",
) -> Workload:  # fmt: skip
    """MobileNetV2's block: a 1×1 convolution to `hidden` channels, and a padded depthwise one.

    Each has a bias and the activation. Unless `co` is 0, a 1×1 convolution to `co` channels with a
    bias follows, and X is added if it has the result's shape. The inputs are X, and then each
    layer's weights and bias. The depthwise filter is (kernel rows, columns, hidden).
    """
    require_positive(h=h, w=w, ci=ci, hidden=hidden, n=n)
    if co != 0:
        require_positive(co=co)
    kernels = each_dimension("kernel", kernel, 2)
    if not all(each % 2 for each in kernels):
        raise InputError(f"kernel must be odd, got {kernel!r}")
    window = Window([h, w], kernel, stride, [each // 2 for each in kernels])
    finish = _activation(activation)
    shapes = {"X": (n, h, w, ci), "W1": (ci, hidden), "bias1": (hidden,)}
    shapes |= {"W2": (*kernels, hidden), "bias2": (hidden,)}
    shapes |= {"W3": (hidden, co), "bias3": (co,)} if co else {}
    x, w1, bias1, w2, bias2, *rest = inputs = [placeholder(e, dtype, k) for k, e in shapes.items()]
    image = window.pad(_biased("expanded", _projected("expand", x, w1, "nhwc"), bias1, finish))

    def body(n: Expr, h: Expr, w: Expr, c: Expr) -> Expr:
        product = image[n, *window.under([h, w]), c] * as_float(w2[*window.taps, c])
        return reduce_sum(product, window.taps)

    depthwise = compute((n, *window.outputs, hidden), body, "depthwise")
    result = _biased("filtered", depthwise, bias2, finish)
    if rest:
        result = _biased("projected", _projected("project", result, rest[0], "nhwo"), rest[1])
    if rest and result.shape == x.shape:
        result = mapped("residual", lambda a, b: a + as_float(b), result, x)
    return Workload(inputs, _rounded(result, x.dtype))
