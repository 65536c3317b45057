"""Arithmetic that both Python and compiled code use."""

from __future__ import annotations

from metaschedule.common.native.marks import compiled

HASH_MASK = 2**62 - 1  # Python's integers do not wrap, so hashes keep only the bits that agree


@compiled
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@compiled
def fill(extent: int, step: int) -> float:
    """The share of `extent`, rounded up to whole steps, that is real."""
    return extent / (ceil_div(extent, step) * step)


@compiled
def gcd(a: int, b: int) -> int:
    a, b = abs(a), abs(b)
    while b > 1:
        a, b = b, a % b
    return b or a


@compiled
def power_of_two_in(number: int, most: int) -> int:
    """The largest that divides the number, up to `most`, which is one too."""
    return (number | most) & -(number | most)


@compiled
def product(factors: list[int]) -> int:
    result = 1
    for each in factors:
        result *= each
    return result


@compiled
def total(values: list[float]) -> float:
    result = 0.0
    for each in values:
        result += each
    return result


@compiled
def largest(values: list[float]) -> float:
    """0 if there are none, or none is positive."""
    result = 0.0
    for each in values:
        result = max(result, each)
    return result


@compiled
def add_in_order(values: list[int], value: int) -> None:
    """Adds to a sorted list that has each value once."""
    if value not in values:
        values.append(value)
        n = len(values) - 1
        while n and values[n - 1] > value:
            values[n - 1], values[n], n = value, values[n - 1], n - 1


@compiled
def mixed(a: int, b: int) -> int:
    """A hash of two integers."""
    value = ((a + 0x1B873593) * 0x2545F4914F6CDD1D) & HASH_MASK
    value = (((value ^ (value >> 31)) + b) * 0x1F51AFD7ED558CCD) & HASH_MASK
    return value ^ (value >> 29)
