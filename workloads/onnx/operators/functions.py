"""Functions of numbers that ONNX has and the compute language lacks, in terms of those that it has.

Each is written so that it does not cancel for small arguments or overflow before its result does.
"""

from __future__ import annotations

import math

import numpy as np

from metaschedule.codegen.language.dtypes import BYTES, FLOATS
from metaschedule.codegen.language.expr import (
    MAX_MULTIPLIED_POWER,
    Expr,
    as_expr,
    exp,
    expm1,
    if_then_else,
    log,
    log1p,
    maximum,
    minimum,
    sqrt,
)

WHOLE = 2.0**52  # every float from here on is an integer
LARGE = 2.0**27  # from here on, 1 is lost beside the square of a float


def _negated_like(size: Expr, x: Expr) -> Expr:
    return if_then_else(x < 0, -size, size)


def divide(a: Expr, b: Expr) -> Expr:
    """Integers round towards zero."""
    if a.dtype in FLOATS:
        return a / b
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def fmod(a: Expr, b: Expr) -> Expr:
    """The remainder that has the sign of `a`."""
    return _negated_like(abs(a) % abs(b), a) if a.dtype in FLOATS else a - divide(a, b) * b


def floor(x: Expr) -> Expr:
    near = x.astype("int64").astype(x.dtype)
    return if_then_else(abs(x) < WHOLE, if_then_else(near > x, near - 1, near), x)


def round_to_even(x: Expr) -> Expr:
    whole = 2.0 ** int(np.finfo(x.dtype).nmant)  # a sum of this size has no fraction
    return if_then_else(abs(x) < whole, _negated_like(abs(x) + whole - whole, x), x)


def sign(x: Expr) -> Expr:
    return if_then_else((x > 0) | (x < 0), (x > 0) - (x < 0), x)  # 0 and NaN stay


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def log_add_exp(a: Expr, b: Expr) -> Expr:
    """log(exp(a) + exp(b))."""
    top = maximum(a, b)
    return if_then_else(abs(top) == math.inf, top, top + log1p(exp(-abs(a - b))))


def cosh(x: Expr) -> Expr:
    root = exp(abs(x) * 0.5)
    return 0.5 * root * root + 0.5 / (root * root)


def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    return _negated_like(if_then_else(abs(x) < 20, (grown + grown / (grown + 1)) / 2, cosh(x)), x)


def asinh(x: Expr) -> Expr:
    size = abs(x)
    near = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return _negated_like(if_then_else(size < LARGE, near, log(size) + math.log(2)), x)


def acosh(x: Expr) -> Expr:
    near = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return if_then_else(x < LARGE, near, log(x) + math.log(2))


def atanh(x: Expr) -> Expr:
    return _negated_like(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def atan(x: Expr) -> Expr:
    """The angle is brought below 45° and halved twice, after which Taylor's series is short."""
    tangent = minimum(abs(x), 1 / abs(x))
    for _ in range(2):
        tangent = tangent / (1 + sqrt(1 + tangent * tangent))
    series = as_expr(0.0, x.dtype)
    for k in reversed(range(12 if x.dtype == "float64" else 6)):
        series = 1 / (2 * k + 1) - series * (tangent * tangent)
    angle = 4 * tangent * series
    return _negated_like(if_then_else(abs(x) > 1, math.pi / 2 - angle, angle), x)


def asin(x: Expr) -> Expr:
    return atan(x / sqrt((1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


def _integer_power(x: Expr, n: Expr) -> Expr:
    """Exact, by squaring. A negative power is rounded towards zero."""
    bits = 8 * BYTES[x.dtype]  # a larger exponent overflows, unless the base is 0, 1 or -1
    steps = if_then_else((n >= 0) & (n < bits), n, bits - 2 + (n & 1))
    result, square = as_expr(1, x.dtype), x
    for bit in range(bits.bit_length() - 1):
        result = if_then_else((steps & 2**bit) != 0, result * square, result)
        square = square * square
    return if_then_else((n < 0) & (abs(x) != 1), 0, result)


def power(x: Expr, y: Expr) -> Expr:
    """`x ** y` for any two types. No integer is rounded to a narrower float on the way."""
    if x.dtype in FLOATS:
        return x**y if x.dtype == y.dtype else x.astype("float64") ** y.astype("float64")
    whole = y.astype("int64")
    if y.dtype not in FLOATS:
        return _integer_power(x, whole)
    # The factor keeps a root that is a whole number from being cut to the one below it.
    root = x.astype("float64") ** y.astype("float64") * (1 + 2.0**-50)
    return if_then_else(whole == y, _integer_power(x, whole), root.astype(x.dtype))


def constant_power(x: Expr, y: float) -> Expr:
    """As `power`, with products or a square root where those do."""
    if y == 0:
        return as_expr(1, x.dtype)
    if x.dtype in FLOATS and y < 0 and (y == -0.5 or y in range(-MAX_MULTIPLIED_POWER, 0)):
        return 1 / constant_power(x, -y)
    if y in range(1, MAX_MULTIPLIED_POWER + 1):
        return x ** int(y)
    if x.dtype in FLOATS and y == 0.5:  # unlike the square root, it is positive at -0 and -inf
        return if_then_else(x == -math.inf, math.inf, abs(sqrt(x)))
    exact = x.dtype in FLOATS and float(np.float32(y)) == y
    return power(x, as_expr(y, x.dtype if exact else "int64" if isinstance(y, int) else "float64"))
