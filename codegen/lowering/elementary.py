"""The language's elementary functions, as branch-free arithmetic that vectorizes.

Each is within 3 units in the last place, and treats NaN, infinities and denormals as NumPy does. A
CPU calls the C library only for float64 sines, cosines and powers. A GPU has no libdevice, so it
uses these for every type.

Reading guide. The building blocks come first, then the functions, and last `expansion`, which the
emitters call. Beside the language's own operations they use `fma`, `rint` (the nearest whole
number), `bits` (a float as an integer of its size, or back), `shl`, `shr` and `ldexp`. The
polynomials in `_CURVES` interpolate at Chebyshev points, those of erfc are fitted by least squares,
and the others are Taylor series.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from metaschedule.codegen.language.dtypes import BYTES, SAME_BITS
from metaschedule.codegen.language.expr import Expr, Operand, as_expr, cast, const, if_then_else

T = TypeVar("T")
F32, F64 = "float32", "float64"
LDEXP = "ldexp"
Pair = tuple[Expr, Expr]  # a number of twice the precision: its rounded value, and the remainder
LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
_LN2 = sum(Fraction(1, n * 2**n) for n in range(1, 128))
LN2_HIGH64 = math.floor(_LN2 * 2**32) / 2**32  # its product with an exponent is exact
LN2_LOW64 = float(_LN2 - Fraction(LN2_HIGH64))
_ATANH = [2 / (2 * k + 3) for k in range(13)]  # of s³, s⁵ and so on in 2 atanh(s)
_BITS_OF_PI = 1400  # enough for the last window of float64

_CURVES: dict[str, tuple[Callable[[float], float], float, float, int]] = {
    # name: (function, from, to, degree)
    "exp": (lambda r: (math.expm1(r) - r) / r**2 if abs(r) > 1e-6 else 0.5, -0.3466, 0.3466, 4),
    "log": (lambda f: (math.log1p(f) - f) / f**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8),
    "tanh": (lambda s: (math.tanh(s**0.5) / s**0.5 - 1) / s, 0.0, 0.625**2, 4),
    "erf": (lambda s: math.erf(s**0.5) / s**0.5 - 1, 0.0, 1.0, 6),
}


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
    """Computes e^x as 2^n * e^r, for a clamped `x`. `series` has the coefficients of e^r."""
    limits = np.finfo(x.dtype)
    # Adding this rounds to an integer, and leaves that integer plus two biases in the low bits.
    magic = 1.5 * 2 ** int(limits.nmant) + 2 * (int(limits.maxexp) - 1)
    shifted = fma(x, math.log2(math.e), magic)
    n = shifted - magic
    r = fma(n, -ln2[1], fma(n, -ln2[0], x))
    return Expr(LDEXP, x.dtype, (polynomial(series, r), n, shifted))


def ldexp(value: Expr, n: Expr, shifted: Expr) -> Expr:
    """Returns `value` * 2^n, for a processor with no such instruction. `shifted` is `exp_by`'s.

    2^n is applied in two factors, so that the result overflows and underflows gradually.
    """
    digits, half = int(np.finfo(value.dtype).nmant), shift("shr", bits_of(shifted), 1)
    first, second = (bits_of(shift("shl", e, digits)) for e in (half, bits_of(shifted) - half))
    return value * first * second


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


@cache
def _coefficients(name: str) -> list[float]:
    function, low, high, degree = _CURVES[name]
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(each) for each in fit.convert(kind=np.polynomial.Polynomial).coef]


@cache
def _tanh_series() -> list[float]:
    """The coefficients of x³, x⁵ and so on in tanh, from tanh' = 1 - tanh²."""
    terms = [Fraction(1)]
    for n in range(1, 22):
        terms.append(
            -sum((terms[k] * terms[n - 1 - k] for k in range(n)), Fraction()) / (2 * n + 1)
        )
    return [float(each) for each in terms[1:]]


@cache
def _erfc_series() -> list[float]:
    """erfc(x) e^(x²) from 1 to 6, in t = (x - 2.5) / (x + 2.5), by least squares."""
    t = 0.43 * np.cos(np.linspace(0, math.pi, 4000))
    scaled = [math.erfc(x) * math.exp(x * x) for x in (2.5 * (1 + t) / (1 - t)).tolist()]
    fit = np.polynomial.Chebyshev.fit(t, scaled, 15)
    fit += np.polynomial.Chebyshev.fit(t, scaled - fit(t), 15)
    return [float(each) for each in fit.convert(kind=np.polynomial.Polynomial).coef]


@cache
def _erfc_root() -> list[float]:
    """The fourth root of erfc(1 + t) for t from 0 to 3, weighted by its effect on erfc itself."""
    t = 1.5 + 1.5 * np.cos(np.linspace(0, math.pi, 400))
    root = np.array([math.erfc(1 + each) for each in t.tolist()]) ** 0.25
    fit = np.polynomial.Chebyshev.fit(t, root, 7, w=root**3 + 1e-4)
    return [float(each) for each in fit.convert(kind=np.polynomial.Polynomial).coef]


def exp64(x: Expr, terms: int = 14) -> Expr:
    x = at_most(if_then_else(x < -746.0, double(-746.0), x), 710.0)
    return exp_by(x, (LN2_HIGH64, LN2_LOW64), [1 / math.factorial(k) for k in range(terms)])


def log64(x: Expr, terms: int = 11) -> Expr:
    """log(1 + f) is 2 atanh(s), with s = f / (2 + f), and 2s is f - f * s."""
    n, f = exponent_and_fraction(x)
    s = f / (f + 2.0)
    rest = polynomial(_ATANH[:terms], s * s) * (s * s)
    return with_special_logs(fma(n, LN2_HIGH64, fma(s, rest - f, n * LN2_LOW64) + f), x)


def exp(x: Expr) -> Expr:
    if x.dtype == F64:
        return exp64(x)
    x = at_most(if_then_else(x < -104.0, -104.0, x), 89.0)
    return exp_by(x, (LN2_HIGH, LN2_LOW), [1.0, 1.0, *_coefficients("exp")])


def log(x: Expr) -> Expr:
    """n * log 2 + log(1 + f), with 1 + f between the square roots of a half and of two."""
    if x.dtype == F64:
        return log64(x)
    n, f = exponent_and_fraction(x)
    value = fma(n, LN2_HIGH, fma(polynomial(_coefficients("log"), f), f * f, n * LN2_LOW) + f)
    return with_special_logs(value, x)


def tanh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    series = _tanh_series() if x.dtype == F64 else _coefficients("tanh")
    near = fma(polynomial(series, square) * square, size, size)
    far = 1.0 - 2.0 / (exp(size + size) + 1.0)
    return with_sign(if_then_else(size < 0.625, near, far), x)


def erf(x: Expr) -> Expr:
    size, scale = abs(x), 2 / math.sqrt(math.pi)
    if x.dtype == F64:
        terms = (scale * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(1, 19))
        series, y = [scale - 1, *terms], at_most(size, 6.0)
        far = fma(-exp(-(y * y)), polynomial(_erfc_series(), (y - 2.5) / (y + 2.5)), 1.0)
    else:
        series = _coefficients("erf")
        root = polynomial(_erfc_root(), at_most(size, 4.0) - 1.0)
        square = root * root
        far = fma(-square, square, 1.0)
    near = fma(polynomial(series, x * x), size, size)
    return with_sign(if_then_else(size < 1.0, near, far), x)


def log1p(x: Expr) -> Expr:
    """log(1 + x), corrected by what was lost when the sum was rounded."""
    total = x + 1.0
    rough = log(total)
    lost = if_then_else(abs(rough) < math.inf, (x - (total - 1.0)) / total, 0.0)
    return with_sign(abs(rough + lost), x)


def expm1(x: Expr) -> Expr:
    """Taylor's series near 0, where subtracting 1 would cancel."""
    degree = 19 if x.dtype == F64 else 11
    series = [1 / math.factorial(k) for k in range(2, degree + 1)]
    near = with_sign(fma(polynomial(series, x) * x, x, x), x)
    return if_then_else(abs(x) < 1.0, near, exp(x) - 1.0)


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
    high, low = n * LN2_HIGH64, fma(s[1], 2.0, rest[1])
    for term in (2.0 * s[0], rest[0], n * LN2_LOW64):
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
    """Returns `x ** y` as e^(y log x), with the special cases of C's `pow`.

    The product's absolute error becomes the result's relative error. So the logarithm is taken with
    more digits than the result has: in float64 for a float32, and as a `Pair` for a float64.
    """
    size = _power_of_magnitude(abs(x), y)
    size = if_then_else((y == 0.0) | (abs(x) == 1.0) & (y == y) | (x == 1.0), 1.0, size)
    whole = rint(y) == y
    odd = whole & (rint(y * 0.5) != y * 0.5)
    undefined = (x < 0.0) & (x > -math.inf) & ~whole
    return if_then_else(undefined, math.nan, if_then_else(odd, with_sign(size, x), size))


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
    """The sine of `size`, which is not negative, plus `ahead` quarter turns.

    The angle is first reduced by quarter turns. For a huge one that takes hundreds of digits of
    1/2π, but only a window of them matters: the earlier digits give whole turns, and the later ones
    are too small (Payne and Hanek's method). Comparisons choose the window, so there is no table.
    """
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


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp, "log": log, "tanh": tanh, "erf": erf, LDEXP: ldexp,
    "log1p": log1p, "expm1": expm1, "sin": sin, "cos": cos, "pow": power,
}  # fmt: skip


class Expansion(NamedTuple):
    """A function's `value` in terms of `operands`, the leaves that an emitter gives values to."""

    operands: tuple[Expr, ...]
    value: Expr

    def given(self, values: Sequence[T]) -> dict[int, T]:
        """Pairs the id of each operand's leaf with its value."""
        return dict(zip(map(id, self.operands), values, strict=True))


@cache
def expansion(op: str, dtype: str) -> Expansion | None:
    """Returns an elementary function's expansion, and None for any other operation."""
    if op not in EXPANSIONS:
        return None
    operands = tuple(Expr("operand", dtype) for _ in range({"pow": 2, LDEXP: 3}.get(op, 1)))
    args = [cast(each, F64 if dtype == F64 else F32) for each in operands]
    return Expansion(operands, cast(EXPANSIONS[op](*args), dtype))
