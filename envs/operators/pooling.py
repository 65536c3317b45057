"""Pooling over channels-last images."""

from __future__ import annotations

import math

from metaschedule.codegen.errors import one_of
from metaschedule.codegen.language.dtypes import identity
from metaschedule.codegen.language.tensor import compute, placeholder, reduction
from metaschedule.codegen.language.workload import Workload
from metaschedule.envs.operators.elementwise import mapped
from metaschedule.envs.operators.registry import Ints, operator, positive
from metaschedule.envs.operators.windows import Window


@operator
def pool2d(
    h: int, w: int, c: int, kernel: Ints = 2, stride: Ints | None = None, padding: Ints = 0,
    kind: str = "max", n: int = 1, dtype: str = "float32",
) -> Workload:  # fmt: skip
    """`kind` is max, sum or avg; an average counts the padding. The default stride is `kernel`."""
    positive(h=h, w=w, c=c, n=n)
    kind = one_of("kind of pooling", kind, ("max", "sum", "avg"))
    reducer = "max" if kind == "max" else "add"
    window = Window([h, w], kernel, kernel if stride is None else stride, padding)
    x = placeholder((n, h, w, c), dtype, "X")
    image = window.pad(x, fill=identity(reducer, x.dtype))
    pool = compute(
        (n, *window.outputs, c),
        lambda n, h, w, c: reduction(reducer, image[n, *window.under([h, w]), c], window.taps),
        "pool",
    )
    if kind == "avg":
        pool = mapped("mean", lambda total: total * (1 / math.prod(window.kernel)), pool)
    return Workload(x, pool)
