"""`sin` and `cos` of float32 and float64, with no branch and no table in memory.

The argument is first reduced to within an eighth of a turn of a multiple of a quarter turn. To do
that for a huge argument takes hundreds of digits of 1/2π, but only a window of them matters: the
earlier digits give whole turns, and the later ones are too small (Payne and Hanek's method). The
window is chosen by comparisons, and multiplied by the argument in float64 with no rounding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from metaschedule.codegen.language.expr import Expr, cast, const, if_then_else
from metaschedule.codegen.lowering.floats import (
    F32,
    F64,
    double,
    exact_product,
    exact_sum,
    fma,
    polynomial,
    rint,
    with_sign,
)

_BITS_OF_PI = 1400  # enough for the last window of float64


@cache
def _turn() -> Fraction:
    """2π, by Machin's formula."""

    def arccot(n: int) -> int:
        terms = range(_BITS_OF_PI // 4)
        return sum((-1) ** k * (2**_BITS_OF_PI // ((2 * k + 1) * n ** (2 * k + 1))) for k in terms)

    return Fraction(32 * arccot(5) - 8 * arccot(239), 2**_BITS_OF_PI)


def _digits(skipped: int, widths: Sequence[int]) -> list[float]:
    """Returns the fractional part of 2^skipped / 2π, as floats with `widths` significant bits."""
    rest, pieces = 2**skipped / _turn() % 1, []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(rest)[1] - width)
        pieces.append(float(rest // unit * unit))
        rest %= unit
    return pieces


def _window(size: Expr, step: int, widths: Sequence[int]) -> tuple[Expr, list[Expr]]:
    """Returns `size` / 2^s in float64, and the bits of 1/2π after the first s.

    s is the largest multiple of `step` for which that quotient is surely a whole number, or else 0.
    """
    limits, wide = np.finfo(size.dtype), cast(size, F64)
    chosen = [double(each) for each in (1.0, *_digits(0, widths))]
    for skipped in range(step, limits.maxexp - limits.nmant, step):
        reached = wide >= 2.0 ** (skipped + limits.nmant)
        numbers = 2.0**-skipped, *_digits(skipped, widths)
        chosen = [if_then_else(reached, *pair) for pair in zip(numbers, chosen, strict=True)]
    return wide * chosen[0], chosen[1:]


def _fraction(turns: Expr) -> Expr:
    return turns - rint(turns)


def _reduced32(size: Expr) -> tuple[Expr, Expr]:
    """Returns the quarter turns in `size` and the angle left. 24 + 29 bits are exact in float64."""
    scaled, digits = _window(size, 27, (29, 29, 53))
    first, second, third = _fraction(scaled * digits[0]), scaled * digits[1], scaled * digits[2]
    quarters = rint((first + second + third) * 4.0)
    return quarters, cast((fma(quarters, -0.25, first) + second + third) * math.tau, F32)


def _reduced64(size: Expr) -> tuple[Expr, Expr]:
    """As `_reduced32`. The turns are summed in twice the precision, since they may cancel."""
    scaled, digits = _window(size, 90, (53,) * 5)
    high = low = quarters = double(0.0)
    for term in (part for digit in digits for part in exact_product(scaled, digit)):
        high, lost = exact_sum(high, _fraction(term))
        whole = rint(high * 4.0)
        quarters += whole
        high, low = exact_sum(fma(whole, -0.25, high), low + lost)
    rest = fma(high, float(_turn() - Fraction(math.tau)), low * math.tau)
    return quarters, if_then_else(size < 0.75, size, fma(high, math.tau, rest))


def _sine(size: Expr, ahead: int) -> Expr:
    """The sine of `size`, which is not negative, plus `ahead` quarter turns."""
    (quarters, angle), terms = (_reduced64(size), 9) if size.dtype == F64 else (_reduced32(size), 5)
    quadrant, square = cast(quarters, "int32") + ahead, angle * angle
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(2 * terms + 1)]
    sine = fma(polynomial(series[3::2], square) * square, angle, angle)
    value = if_then_else((quadrant & 1) == 0, sine, polynomial(series[::2], square))
    return if_then_else((quadrant & 2) == 0, value, -value)


def sin(x: Expr) -> Expr:
    return _sine(abs(x), 0) * with_sign(const(1.0, x.dtype), x)


def cos(x: Expr) -> Expr:
    return _sine(abs(x), 1)
