"""`exp`, `log`, `tanh` and `erf` of float32, as branch-free arithmetic that vectorizes.

Each is within 3 units in the last place, and treats NaN, infinities and denormals as NumPy does.
The polynomials interpolate at Chebyshev points. Beside the language's own operations these use
`fma`, `bits` (a float as an integer of its size, or back), `shl` and `shr`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.dtypes import BYTES, SAME_BITS
from metaschedule.codegen.language.expr import Expr, Operand, as_expr, cast, if_then_else

F32 = "float32"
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


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    return Expr("fma", a.dtype, (a, as_expr(b, a.dtype), as_expr(c, a.dtype)))


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    value = as_expr(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        value = fma(value, x, coefficient)
    return value


def bits_of(x: Expr) -> Expr:
    return Expr("bits", SAME_BITS[x.dtype], (x,))


def shift(op: str, x: Expr, by: int) -> Expr:
    return Expr(op, x.dtype, (x, as_expr(by, x.dtype)))


def at_most(x: Expr, limit: float) -> Expr:
    return if_then_else(x > limit, as_expr(limit, x.dtype), x)


def with_sign(magnitude: Expr, of: Expr) -> Expr:
    return bits_of(bits_of(magnitude) | (bits_of(of) & -(2 ** (8 * BYTES[of.dtype] - 1))))


def exp_by(x: Expr, ln2: tuple[float, float], series: Sequence[float]) -> Expr:
    """2^n * e^r, with 2^n in two factors so that it may overflow and underflow gradually.

    `x` has been clamped to where that is so, and `series` gives e^r.
    """
    limits = np.finfo(x.dtype)
    digits, bias = int(limits.nmant), int(limits.maxexp) - 1
    magic = (
        1.5 * 2**digits + 2 * bias
    )  # adding it rounds to an integer, with two biases in its bits
    shifted = fma(x, math.log2(math.e), magic)
    n = shifted - magic
    r = fma(n, -ln2[1], fma(n, -ln2[0], x))
    half = shift("shr", bits_of(shifted), 1)
    first, second = (bits_of(shift("shl", e, digits)) for e in (half, bits_of(shifted) - half))
    return polynomial(series, r) * first * second


def exp(x: Expr) -> Expr:
    x = at_most(if_then_else(x < -104.0, -104.0, x), 89.0)
    return exp_by(x, (LN2_HIGH, LN2_LOW), [1.0, 1.0, *_coefficients("exp")])


def log(x: Expr) -> Expr:
    """n * log 2 + log(1 + f), with 1 + f between the square roots of a half and of two."""
    denormal = x < 2.0**-126
    bits = bits_of(if_then_else(denormal, x * 2.0**23, x))
    exponent = shift("shr", bits - int(np.float32(math.sqrt(0.5)).view(np.int32)), 23)
    f = bits_of(bits - shift("shl", exponent, 23)) - 1.0
    n = cast(exponent, F32) - if_then_else(denormal, 23.0, 0.0)
    value = fma(n, LN2_HIGH, fma(polynomial(_coefficients("log"), f), f * f, n * LN2_LOW) + f)
    special = if_then_else(x == 0.0, -math.inf, if_then_else(x < 0.0, math.nan, x))
    return if_then_else((x > 0.0) & (x < math.inf), value, special)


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


EXPANSIONS = {"exp": exp, "log": log, "tanh": tanh, "erf": erf}


class Expansion(NamedTuple):
    """A function's `value` in terms of `operand`, a leaf that an emitter gives a value to."""

    operand: Expr
    value: Expr


@cache
def expansion(op: str, dtype: str) -> Expansion | None:
    """None unless it is one of these functions, of a float32 or a float16."""
    if op not in EXPANSIONS or dtype == "float64":
        return None
    operand = Expr("operand", dtype)
    return Expansion(operand, cast(EXPANSIONS[op](cast(operand, F32)), dtype))
