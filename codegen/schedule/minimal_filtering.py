"""Winograd's minimal filtering algorithms F(2, 3) and F(4, 3), as tables of coefficients.

F(m, 3) gives m results of a filter g of three taps from m + 2 inputs d, with m + 2 products:

    results = Aᵀ ((G g) ⊙ (Bᵀ d))

It evaluates two polynomials at m + 1 points and at infinity, multiplies the values, and
interpolates. The interpolation's divisors are in Aᵀ, so Bᵀ and G hold only numbers that are exact
in binary. Applying each transform along two dimensions gives F(m × m, 3 × 3).

In a schedule, `transform(row, d0, d1, ...)` is one element of a matrix times a vector. Lowering
turns it into a choice among the rows' sums. Where the loop over the rows is unrolled, no condition
is left, the coefficients are literals, and the back end computes each shared partial sum once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from metaschedule.codegen import affine
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.dtypes import BOOL
from metaschedule.codegen.language.expr import Expr, const

TAPS = 3
TRANSFORM = "transform"  # the operation; its node has a `Transform` as its value
Sum: TypeAlias = Mapping[str, float]  # the coefficient of each value that it adds, by name


def _added(total: Expr | None, coefficient: float, value: Expr) -> Expr:
    dtype = value.dtype
    if total is None:
        return value if coefficient == 1 else Expr("mul", dtype, (const(coefficient, dtype), value))
    if abs(coefficient) == 1:
        return Expr("add" if coefficient > 0 else "sub", dtype, (total, value))
    return Expr("fma", dtype, (const(coefficient, dtype), value, total))


class Transform(NamedTuple):
    """A matrix, written as sums. Its inputs are named "0", "1" and so on."""

    inputs: int
    shared: Mapping[str, Sum]  # partial sums that several rows use
    rows: Sequence[Sum]

    def __call__(self, inputs: Sequence[Expr]) -> list[Expr]:
        """An expression for each row. Each term after a sum's first costs one instruction."""
        values = {str(n): each for n, each in enumerate(inputs)}

        def total(terms: Sum) -> Expr:
            result = None
            for name, coefficient in terms.items():
                result = _added(result, coefficient, values[name])
            assert result is not None
            return result

        for name, terms in self.shared.items():
            values[name] = total(terms)
        return [total(row) for row in self.rows]


def spelled_out(node: Expr) -> Expr:
    """A `transform` node as conditions on its row, and the sum of each row."""
    row, *inputs = node.args
    *sums, value = node.value(inputs)
    for n in reversed(range(len(sums))):
        is_chosen = normal.fold(Expr("le", BOOL, (row, normal.index(affine.constant(n)))))
        value = normal.fold(Expr("select", node.dtype, (is_chosen, sums[n], value)))
    result: Expr = value
    return result


class Algorithm(NamedTuple):
    image: Transform  # Bᵀ
    filter: Transform  # G
    result: Transform  # Aᵀ


# The points are 0, 1 and -1.
_F2 = Algorithm(
    Transform(4, {}, [{"0": 1, "2": -1}, {"1": 1, "2": 1}, {"2": 1, "1": -1}, {"3": 1, "1": -1}]),
    Transform(
        TAPS,
        {"ends": {"0": 1, "2": 1}},
        [{"0": 1}, {"ends": 1, "1": 1}, {"ends": 1, "1": -1}, {"2": 1}],
    ),
    Transform(4, {}, [{"0": 1, "1": 1 / 2, "2": 1 / 2}, {"3": 1, "1": 1 / 2, "2": -1 / 2}]),
)

# The points are 0, 1, -1, 1/2 and -2, which give a third of the error of the usual 0, ±1 and ±2.
# A row of Bᵀ has a factor for each other point: "a" to "d" are x² - 1, and "p" and "q" are
# (x - 1/2)(x + 2), applied at successive inputs.
_F4 = Algorithm(
    Transform(
        6,
        {
            "a": {"2": 1, "0": -1},
            "b": {"3": 1, "1": -1},
            "c": {"4": 1, "2": -1},
            "d": {"5": 1, "3": -1},
            "p": {"b": 1, "2": 3 / 2},
            "q": {"c": 1, "3": 3 / 2},
        },
        [
            {"c": 1, "b": 3 / 2, "a": -1},
            {"q": 1, "p": 1},
            {"q": 1, "p": -1},
            {"c": 1, "b": 2},
            {"c": 1, "b": -1 / 2},
            {"d": 1, "c": 3 / 2, "b": -1},
        ],
    ),
    Transform(
        TAPS,
        {"ends": {"0": 1, "2": 1}},
        [
            {"0": 1},
            {"ends": 1, "1": 1},
            {"ends": 1, "1": -1},
            {"0": 1, "1": 1 / 2, "2": 1 / 4},
            {"2": 1, "1": -1 / 2, "0": 1 / 4},
            {"2": 1},
        ],
    ),
    Transform(
        6,
        {"even": {"1": 1, "2": -1}, "odd": {"1": 1, "2": 1}},
        [
            {"0": 1, "even": 1 / 3, "3": -16 / 15, "4": 4 / 15},
            {"odd": 1 / 3, "3": -8 / 15, "4": -8 / 15},
            {"even": 1 / 3, "3": -4 / 15, "4": 16 / 15},
            {"5": 1, "odd": 1 / 3, "3": -2 / 15, "4": -32 / 15},
        ],
    ),
)

ALGORITHMS = {2: _F2, 4: _F4}  # by the results that a tile has along each dimension
