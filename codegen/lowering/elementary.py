"""The language's functions of float32 and float16, as branch-free arithmetic that vectorizes.

Each is within 3 units in the last place, and treats NaN, infinities and denormals as NumPy does.
The fitted polynomials interpolate at Chebyshev points.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from metaschedule.codegen.language.expr import Expr, cast, if_then_else
from metaschedule.codegen.lowering.floats import (
    F32,
    F64,
    at_most,
    exp_by,
    exponent_and_fraction,
    fma,
    polynomial,
    with_sign,
    with_special_logs,
)
from metaschedule.codegen.lowering.powers import exp64, log64, power
from metaschedule.codegen.lowering.trigonometry import cos, sin

T = TypeVar("T")
LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH

_CURVES: dict[str, tuple[Callable[[float], float], float, float, int]] = {
    # name: (function, from, to, degree)
    "exp": (lambda r: (math.expm1(r) - r) / r**2 if abs(r) > 1e-6 else 0.5, -0.3466, 0.3466, 4),
    "log": (lambda f: (math.log1p(f) - f) / f**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8),
    "tanh": (lambda s: (math.tanh(s**0.5) / s**0.5 - 1) / s, 0.0, 0.625**2, 4),
    "erf": (lambda s: math.erf(s**0.5) / s**0.5 - 1, 0.0, 1.0, 6),
    "erfc": (lambda t: math.log(math.erfc(t + 1)), 0.0, 3.0, 8),
}


@cache
def _coefficients(name: str) -> list[float]:
    function, low, high, degree = _CURVES[name]
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(each) for each in fit.convert(kind=np.polynomial.Polynomial).coef]


def exp(x: Expr) -> Expr:
    x = at_most(if_then_else(x < -104.0, -104.0, x), 89.0)
    return exp_by(x, (LN2_HIGH, LN2_LOW), [1.0, 1.0, *_coefficients("exp")])


def log(x: Expr) -> Expr:
    """n * log 2 + log(1 + f), with 1 + f between the square roots of a half and of two."""
    n, f = exponent_and_fraction(x)
    value = fma(n, LN2_HIGH, fma(polynomial(_coefficients("log"), f), f * f, n * LN2_LOW) + f)
    return with_special_logs(value, x)


def tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    near = fma(polynomial(_coefficients("tanh"), square) * square, size, size)
    far = 1.0 - 2.0 / (exp(size + size) + 1.0)
    return with_sign(if_then_else(size < 0.625, near, far), x)


def erf(x: Expr) -> Expr:
    size = abs(x)
    near = fma(polynomial(_coefficients("erf"), x * x), size, size)
    far = 1.0 - exp(polynomial(_coefficients("erfc"), at_most(size, 4.0) - 1.0))
    return with_sign(if_then_else(size < 1.0, near, far), x)


def log1p(x: Expr) -> Expr:
    """log(1 + x), corrected by what was lost when the sum was rounded. Takes float64 too."""
    total = x + 1.0
    rough = log64(total) if x.dtype == F64 else log(total)
    lost = if_then_else(abs(rough) < math.inf, (x - (total - 1.0)) / total, 0.0)
    return with_sign(abs(rough + lost), x)


def expm1(x: Expr) -> Expr:
    """Taylor's series near 0, where subtracting 1 would cancel. Takes float64 too."""
    far, degree = (exp64(x), 19) if x.dtype == F64 else (exp(x), 11)
    series = [1 / math.factorial(k) for k in range(2, degree + 1)]
    near = with_sign(fma(polynomial(series, x) * x, x, x), x)
    return if_then_else(abs(x) < 1.0, near, far - 1.0)


# The functions from `log1p` on also take float64, which a GPU needs because it has no C library.
EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp, "log": log, "tanh": tanh, "erf": erf,
    "log1p": log1p, "expm1": expm1, "sin": sin, "cos": cos, "pow": power,
}  # fmt: skip


class Expansion(NamedTuple):
    """A function's `value` in terms of `operands`, the leaves that an emitter gives values to."""

    operands: tuple[Expr, ...]
    value: Expr

    def given(self, values: Sequence[T]) -> dict[int, T]:
        """Pairs the id of each operand's leaf with its value."""
        return dict(zip(map(id, self.operands), values, strict=True))


def operands_of(op: str, dtype: str) -> tuple[Expr, ...]:
    return tuple(Expr("operand", dtype) for _ in range(2 if op == "pow" else 1))


@cache
def expansion(op: str, dtype: str) -> Expansion | None:
    """Returns a function's expansion for float32 or float16, and None for any other operation."""
    if op not in EXPANSIONS or dtype == F64:
        return None
    operands = operands_of(op, dtype)
    return Expansion(operands, cast(EXPANSIONS[op](*(cast(e, F32) for e in operands)), dtype))
