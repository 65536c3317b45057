"""Operators that reduce along rows. They compute in float32 or wider, and round only the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from metaschedule.codegen.language.expr import Expr, exp, sqrt
from metaschedule.codegen.language.tensor import (
    Tensor,
    compute,
    placeholder,
    reduce_axis,
    reduce_max,
    reduce_sum,
)
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.workloads.operators.elementwise import mapped
from metaschedule.workloads.operators.precision import as_float, float_type
from metaschedule.workloads.operators.registry import operator, require_positive


def powers_and_sums(x: Tensor, axes: str) -> tuple[Tensor, Tensor]:
    """A softmax's numerators and denominators. `axes` has a letter for each dimension."""
    shape, k = x.shape, reduce_axis(x.shape[-1], "k")
    top = compute(shape[:-1], lambda *row: reduce_max(x[*row, k], k), "max", axes[:-1])
    powers = compute(shape, lambda *i: exp(as_float(x[i]) - top[i[:-1]]), "exp", axes)
    return powers, compute(shape[:-1], lambda *r: reduce_sum(powers[*r, k], k), "sum", axes[:-1])


def softmax_of_rows(shape: Sequence[int], axes: str, dtype: str = "float32") -> Workload:
    """The softmax over the last dimension. `axes` has a letter for each dimension."""
    x = placeholder(shape, dtype, "X")
    (powers, total), result = powers_and_sums(x, axes), float_type(x.dtype)
    y = compute(shape, lambda *i: (powers[i] / total[i[:-1]]).astype(result), "Y", axes)
    return Workload(x, y)


@operator
def softmax(m: int, n: int, dtype: str = "float32") -> Workload:
    """The softmax of each of `m` rows. Integers give float32."""
    require_positive(m=m, n=n)
    return softmax_of_rows((m, n), "ij", dtype)


def layer_norm_of_rows(
    shape: Sequence[int],
    axes: str,
    epsilon: float = 1e-5,
    dtype: str = "float32",
    shifted: bool = True,
) -> Workload:
    """Layer normalisation over the last dimension. `axes` has a letter for each dimension."""
    n = shape[-1]
    x, k = placeholder(shape, dtype, "X"), reduce_axis(n, "k")
    gamma, beta = placeholder(n, dtype, "gamma"), placeholder(n, dtype, "beta")

    def per_row(name: str, body: Callable[..., Expr]) -> Tensor:
        return compute(shape[:-1], body, name, axes[:-1])

    if shifted:
        total = per_row("sum", lambda *i: reduce_sum(as_float(x[*i, k]) - as_float(x[*i, 0]), k))
        mean = per_row("mean", lambda *i: total[i] / n + as_float(x[*i, 0]))
    else:
        total = per_row("sum", lambda *i: reduce_sum(as_float(x[*i, k]), k))
        mean = mapped("mean", lambda s: s / n, total)
    squares = per_row("squares", lambda *i: reduce_sum((x[*i, k] - mean[i]) ** 2, k))
    scale = mapped("scale", lambda s: 1.0 / sqrt(s / n + epsilon), squares)

    def normalized(*point: Expr) -> Expr:
        i, j = point[:-1], point[-1]
        return ((x[point] - mean[i]) * scale[i] * gamma[j] + beta[j]).astype(float_type(x.dtype))

    return Workload([x, gamma, beta], compute(shape, normalized, "Y", axes))


@operator
def layer_norm(
    m: int, n: int, epsilon: float = 1e-5, dtype: str = "float32", shifted: bool = True
) -> Workload:
    """Normalises each of `m` rows. The inputs are X, gamma and beta. Integers give float32.

    The mean is `shifted`: it is summed relative to the row's first element, so that it is exact for
    a constant row. The datasets of version 1 sum the elements themselves.
    """
    require_positive(m=m, n=n)
    if isinstance(epsilon, bool) or not isinstance(epsilon, int | float) or not 0 <= epsilon < 1e30:
        raise InputError(f"epsilon must be a number that is not negative, got {epsilon!r}")
    return layer_norm_of_rows((m, n), "ij", epsilon, dtype, shifted)


@operator
def norm(m: int, n: int, b: int = 1, dtype: str = "float32") -> Workload:
    """The Frobenius norm of each of `b` matrices. Integers give float32."""
    require_positive(m=m, n=n, b=b)
    x, i, j = placeholder((b, m, n), dtype, "X"), reduce_axis(m, "i"), reduce_axis(n, "j")
    squares = compute(
        b, lambda b: reduce_sum(as_float(x[b, i, j]) * as_float(x[b, i, j]), [i, j]), "squares"
    )
    return Workload(x, mapped("Y", lambda s: sqrt(s).astype(float_type(x.dtype)), squares))
