"""Operators that reduce along rows. They compute in float32 or wider, and round only the result."""

from __future__ import annotations

from metaschedule.codegen.language.expr import Expr, exp, sqrt
from metaschedule.codegen.language.tensor import (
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


@operator
def softmax(m: int, n: int, dtype: str = "float32") -> Workload:
    """The softmax of each of `m` rows. Integers give float32."""
    require_positive(m=m, n=n)
    x, k = placeholder((m, n), dtype, "X"), reduce_axis(n, "k")
    top = compute(m, lambda i: reduce_max(x[i, k], k), "max")
    powers = compute((m, n), lambda i, j: exp(as_float(x[i, j]) - top[i]), "exp")
    total = compute(m, lambda i: reduce_sum(powers[i, k], k), "sum")
    y = compute((m, n), lambda i, j: (powers[i, j] / total[i]).astype(float_type(x.dtype)), "Y")
    return Workload(x, y)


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
    x, k = placeholder((m, n), dtype, "X"), reduce_axis(n, "k")
    gamma, beta = placeholder(n, dtype, "gamma"), placeholder(n, dtype, "beta")
    if shifted:
        total = compute(m, lambda i: reduce_sum(as_float(x[i, k]) - as_float(x[i, 0]), k), "sum")
        mean = compute(m, lambda i: total[i] / n + as_float(x[i, 0]), "mean")
    else:
        total = compute(m, lambda i: reduce_sum(as_float(x[i, k]), k), "sum")
        mean = mapped("mean", lambda s: s / n, total)
    squares = compute(m, lambda i: reduce_sum((x[i, k] - mean[i]) ** 2, k), "squares")
    scale = mapped("scale", lambda s: 1.0 / sqrt(s / n + epsilon), squares)

    def normalized(i: Expr, j: Expr) -> Expr:
        return ((x[i, j] - mean[i]) * scale[i] * gamma[j] + beta[j]).astype(float_type(x.dtype))

    return Workload([x, gamma, beta], compute((m, n), normalized, "Y"))


@operator
def norm(m: int, n: int, b: int = 1, dtype: str = "float32") -> Workload:
    """The Frobenius norm of each of `b` matrices. Integers give float32."""
    require_positive(m=m, n=n, b=b)
    x, i, j = placeholder((b, m, n), dtype, "X"), reduce_axis(m, "i"), reduce_axis(n, "j")
    squares = compute(
        b, lambda b: reduce_sum(as_float(x[b, i, j]) * as_float(x[b, i, j]), [i, j]), "squares"
    )
    return Workload(x, mapped("Y", lambda s: sqrt(s).astype(float_type(x.dtype)), squares))
