"""`x ** y` as e^(y log x), and the float64 `exp` and `log` that it is made of.

The product y log x can be several hundred, and its absolute error becomes the result's relative
error. So the logarithm is taken with more digits than the result has: in float64 for a float32, and
as a pair of float64 for a float64. The series are Taylor's.
"""

from __future__ import annotations

import math
from fractions import Fraction

from metaschedule.codegen.language.expr import Expr, cast, if_then_else
from metaschedule.codegen.lowering.floats import (
    F64,
    Pair,
    at_most,
    double,
    exact_product,
    exact_sum,
    exp_by,
    exponent_and_fraction,
    fma,
    polynomial,
    rint,
    with_sign,
    with_special_logs,
)

_LN2 = sum(Fraction(1, n * 2**n) for n in range(1, 128))
LN2_HIGH = math.floor(_LN2 * 2**32) / 2**32  # its product with an exponent is exact
LN2_LOW = float(_LN2 - Fraction(LN2_HIGH))
_ATANH = [2 / (2 * k + 3) for k in range(13)]  # of s³, s⁵ and so on in 2 atanh(s)


def exp64(x: Expr, terms: int = 14) -> Expr:
    x = at_most(if_then_else(x < -746.0, double(-746.0), x), 710.0)
    return exp_by(x, (LN2_HIGH, LN2_LOW), [1 / math.factorial(k) for k in range(terms)])


def log64(x: Expr, terms: int = 11) -> Expr:
    """log(1 + f) is 2 atanh(s), with s = f / (2 + f), and 2s is f - f * s."""
    n, f = exponent_and_fraction(x)
    s = f / (f + 2.0)
    rest = polynomial(_ATANH[:terms], s * s) * (s * s)
    return with_special_logs(fma(n, LN2_HIGH, fma(s, rest - f, n * LN2_LOW) + f), x)


def _times(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a[0], b[0])
    return high, fma(a[0], b[1], fma(a[1], b[0], low))


def _log_as_pair(x: Expr) -> Pair:
    """As `log64`, with the first two terms of the series in twice the precision."""
    n, f = exponent_and_fraction(x)
    divisor, divisor_low = exact_sum(f, double(2.0))
    quotient = f / divisor
    s = quotient, fma(-quotient, divisor_low, fma(-quotient, divisor, f)) / divisor
    square = _times(s, s)
    third_low = float(Fraction(2, 3) - Fraction(2 / 3))
    later = fma(polynomial(_ATANH[1:], square[0]), square[0], third_low)
    rest = _times(_times(square, s), exact_sum(double(2 / 3), later))
    high, low = n * LN2_HIGH, fma(s[1], 2.0, rest[1])
    for term in (2.0 * s[0], rest[0], n * LN2_LOW):
        high, lost = exact_sum(high, term)
        low += lost
    return with_special_logs(high, x), low


def _power_of_magnitude(x: Expr, y: Expr) -> Expr:
    if x.dtype != F64:
        return cast(exp64(cast(y, F64) * log64(cast(x, F64), terms=6), terms=10), x.dtype)
    high, low = _times(_log_as_pair(x), (y, double(0.0)))
    rough = exp64(high)
    return if_then_else((rough > 0.0) & (rough < math.inf), fma(rough, low, rough), rough)


def power(x: Expr, y: Expr) -> Expr:
    """Returns `x ** y`, with the special cases of C's `pow`."""
    size = _power_of_magnitude(abs(x), y)
    size = if_then_else((y == 0.0) | (abs(x) == 1.0) & (y == y) | (x == 1.0), 1.0, size)
    whole = rint(y) == y
    odd = whole & (rint(y * 0.5) != y * 0.5)
    undefined = (x < 0.0) & (x > -math.inf) & ~whole
    return if_then_else(undefined, math.nan, if_then_else(odd, with_sign(size, x), size))
