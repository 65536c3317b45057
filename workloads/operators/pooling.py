"""Pooling over channels-last images."""

from __future__ import annotations

import math

from metaschedule.codegen.language.dtypes import BYTES, FLOATS, accumulator_type, identity
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.language.tensor import compute, placeholder, reduction
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import one_of
from metaschedule.workloads.operators.elementwise import mapped
from metaschedule.workloads.operators.precision import float_type
from metaschedule.workloads.operators.registry import Ints, operator, require_positive
from metaschedule.workloads.operators.windows import Window


def _total_type(kind: str, dtype: str, count: int) -> str:
    """The type in which a window of `count` elements is reduced."""
    if kind != "max" and BYTES[dtype] == 1:
        return "int32" if count * 255 < 2**31 else "int64"
    if kind != "avg":
        return dtype
    return {"int32": "int64", "int64": "float64"}.get(dtype, accumulator_type(dtype))


def _mean(total: Expr, count: int) -> Expr:
    if total.dtype in FLOATS:
        return total * (1 / count)
    return total.astype("float32" if total.dtype == "int32" else "float64") / count


@operator
def pool2d(
    h: int, w: int, c: int, kernel: Ints = 2, stride: Ints | None = None, padding: Ints = 0,
    kind: str = "max", n: int = 1, dtype: str = "float32",
) -> Workload:  # fmt: skip
    """Pools 2-D windows by `kind`: max, sum or avg. The default stride is `kernel`.

    An average counts the padding, and that of integers is float32. A sum of 8-bit types is int32.
    """
    require_positive(h=h, w=w, c=c, n=n)
    kind = one_of("kind of pooling", kind, ("max", "sum", "avg"))
    reducer = "max" if kind == "max" else "add"
    window = Window([h, w], kernel, kernel if stride is None else stride, padding)
    x = placeholder((n, h, w, c), dtype, "X")
    image = window.pad(x, fill=identity(reducer, x.dtype))
    count = math.prod(window.kernel)

    def body(n: Expr, h: Expr, w: Expr, c: Expr) -> Expr:
        element = image[n, *window.under([h, w]), c]
        return reduction(reducer, element.astype(_total_type(kind, x.dtype, count)), window.taps)

    pool = compute((n, *window.outputs, c), body, "pool")
    if kind == "avg":
        pool = mapped("mean", lambda total: _mean(total, count).astype(float_type(x.dtype)), pool)
    return Workload(x, pool)
