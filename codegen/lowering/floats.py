"""The pieces of branch-free float arithmetic from which the elementary functions are made.

Beside the language's own operations these use `fma`, `rint` (the nearest whole number), `bits` (a
float as an integer of its size, or back), `shl` and `shr`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from metaschedule.codegen.language.dtypes import BYTES, SAME_BITS
from metaschedule.codegen.language.expr import Expr, Operand, as_expr, cast, const, if_then_else

F32, F64 = "float32", "float64"
Pair = tuple[Expr, Expr]  # a number of twice the precision: its rounded value, and the remainder


def double(value: float) -> Expr:
    return as_expr(value, F64)


def rint(x: Expr) -> Expr:
    return Expr("rint", x.dtype, (x,))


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
    """Computes e^x as 2^n * e^r, for a clamped `x`. `series` has the coefficients of e^r.

    2^n is applied in two factors, so that the result overflows and underflows gradually.
    """
    limits = np.finfo(x.dtype)
    digits, bias = int(limits.nmant), int(limits.maxexp) - 1
    # Adding this rounds to an integer, and leaves that integer plus two biases in the low bits.
    magic = 1.5 * 2**digits + 2 * bias
    shifted = fma(x, math.log2(math.e), magic)
    n = shifted - magic
    r = fma(n, -ln2[1], fma(n, -ln2[0], x))
    half = shift("shr", bits_of(shifted), 1)
    first, second = (bits_of(shift("shl", e, digits)) for e in (half, bits_of(shifted) - half))
    return polynomial(series, r) * first * second


def exponent_and_fraction(x: Expr) -> tuple[Expr, Expr]:
    """Returns n and f such that x = 2^n (1 + f), where 1 + f is between sqrt(1/2) and sqrt(2)."""
    limits, scale = np.finfo(x.dtype), 54 if x.dtype == F64 else 23  # it makes a denormal normal
    denormal = x < float(limits.tiny)
    bits = bits_of(if_then_else(denormal, x * 2.0**scale, x))
    least = int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))
    exponent = shift("shr", bits - least, limits.nmant)
    f = bits_of(bits - shift("shl", exponent, limits.nmant)) - 1.0
    n = cast(cast(exponent, "int32"), x.dtype)
    return n - if_then_else(denormal, const(scale, x.dtype), 0.0), f


def with_special_logs(value: Expr, x: Expr) -> Expr:
    """Returns `value` where `x` is positive and finite, and NumPy's `log(x)` elsewhere."""
    special = if_then_else(x == 0.0, -math.inf, if_then_else(x < 0.0, math.nan, x))
    return if_then_else((x > 0.0) & (x < math.inf), value, special)


def exact_sum(a: Expr, b: Expr) -> Pair:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def exact_product(a: Expr, b: Operand) -> Pair:
    """Returns the rounded product and its error. It needs a fused `fma`, which some CPUs lack."""
    product = a * b
    return product, fma(a, b, -product)
