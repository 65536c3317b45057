"""`reducer`: a user-defined reduction of one value or of several.

A schedule may combine the terms in any order and grouping, and may add identities anywhere. So
`check_laws` tests each use of a reducer on random values, and refuses one whose result would
change.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from metaschedule.codegen.language import dtypes, expr
from metaschedule.codegen.language.dtypes import BYTES, FLOATS, Array, identity
from metaschedule.codegen.language.expr import Expr, Reducer
from metaschedule.codegen.language.reference import values_of
from metaschedule.codegen.language.tensor import MAX_FIELDS, checked_name, reduction, stored
from metaschedule.common.errors import InputError, as_tuple

SAMPLES = 256
Values = list[Array]


def _start(name: str, number: float, dtype: str) -> Expr:
    if dtype not in FLOATS and abs(number) == math.inf:
        return expr.const(identity("min" if number > 0 else "max", dtype), dtype)
    if dtype not in FLOATS and number % 1 != 0:
        raise InputError(f"the identity of {name} has {number} for a value that is {dtype}")
    return expr.const(number if dtype in FLOATS else int(number), dtype)


def traced(
    name: str, combine: Callable[..., Sequence[Any]], start: Sequence[float], dtype: str
) -> Reducer:
    """Traces `combine`, which takes both values' fields in one list, for terms of `dtype`."""
    types = dtypes.fields(dtypes.accumulator_type(dtype))
    given = combine(*(Expr("operand", each, value=n) for n, each in enumerate(types * 2)))
    if not len(given) == len(start) == len(types):
        raise InputError(
            f"{name} has {len(start)} values in its identity, {len(types)} in its term, and "
            f"{len(given)} from its combine; they must be as many"
        )
    results = list(map(expr.as_expr, given, types))
    for n, (result, wanted) in enumerate(zip(results, types, strict=True)):
        if result.dtype in FLOATS and wanted not in FLOATS:
            raise InputError(
                f"{name} combines value {n} to {result.dtype}, but that of its term is {wanted}; "
                "make the term's a float"
            )
    value = expr.joined(list(map(expr.cast, results, types)))
    if any(node.op in ("load", "axis", "reduce") for node in expr.walk(value)):
        raise InputError(f"the combine of {name} may use only its two arguments, and numbers")
    return Reducer(
        name, expr.joined([_start(name, *e) for e in zip(start, types, strict=True)]), value
    )


def _samples(term: Expr) -> list[Values]:
    """Draws many triples of terms. They come from few distinct values, so that ties occur."""
    rng, leaves = np.random.default_rng(0), list[Array]()
    turns = rng.permuted(np.broadcast_to(np.arange(3), (SAMPLES, 3)), axis=1).T
    axes: dict[object, Expr] = {}

    def leaf(values: Array, dtype: str) -> Expr:
        leaves.append(values.astype(dtypes.numpy_type(dtype)))
        return Expr("operand", dtype, value=len(leaves) - 1)

    def drawn(node: Expr) -> Expr:
        if node.op == "axis":
            steps = turns if node.value.reduces else 0 * turns
            return axes.setdefault(node.value, leaf(steps + node.value.start, node.dtype))
        if node.op in ("load", "field"):
            scale = 0.5 if node.dtype in FLOATS else 1
            return leaf(scale * rng.integers(1, 6, turns.shape), dtypes.fields(node.dtype)[0])
        return node

    sampled = expr.rewrite(expr.cast(term, dtypes.accumulator_type(term.dtype)), drawn)
    values = values_of(sampled, [*leaves, turns])
    finite = np.logical_and.reduce([np.isfinite(each).all(axis=0) for each in values])
    return [[each[n, finite] for each in values] for n in range(3)]


@np.errstate(all="ignore")
def check_laws(reducer: Reducer, term: Expr) -> None:
    def join(a: Values, b: Values) -> Values:
        return values_of(reducer.combine, a + b)

    terms = _samples(term)
    empty = values_of(reducer.identity, terms[0])
    a, b, c = (join(empty, each) for each in terms)
    laws: list[tuple[str, str, Values, str, Values]] = [
        ("have an identity", "combine(identity, identity)", join(empty, empty), "identity", empty),
        ("have an identity", "combine(a, identity)", join(a, empty), "a", a),
        ("merge partial results", "combine(identity, a)", join(empty, a), "a", a),
        ("be commutative", "combine(a, b)", join(a, b), "combine(b, a)", join(b, a)),
        ("merge partial results", "combine(a, term)", join(a, terms[1]),
         "combine(a, combine(identity, term))", join(a, b)),
        ("be associative", "combine(combine(a, b), c)", join(join(a, b), c),
         "combine(a, combine(b, c))", join(a, join(b, c))),
    ]  # fmt: skip
    for (law, left, got, right, wanted), n in itertools.product(laws, range(len(a))):
        slack = 1e-3 * (got[n].dtype.kind == "f")
        if (wrong := ~np.isclose(got[n], wanted[n], rtol=slack, atol=slack)).any():
            at = wrong.argmax()
            one, other, *given = (
                "(" + ", ".join(f"{each[at]:.6g}" for each in values) + ")"
                for values in (got, wanted, a, b, c)
            )
            raise InputError(
                f"the reducer {reducer} must {law}, or its result would depend on the schedule: "
                f"{left} is {one}, but {right} is {other}, where a, b and c are {', '.join(given)}"
            )


@dataclass(frozen=True)
class UserReducer:
    """A reduction made by `reducer`. Call it like `ms.sum`, with a term and an axis."""

    combine: Callable[[Any, Any], Any]
    identity: tuple[float, ...]
    name: str
    several: bool

    def _combined(self, *operands: Expr) -> Sequence[Any]:
        half = len(operands) // 2
        pair = (operands[:half], operands[half:]) if self.several else operands[::half]
        return as_tuple(self.combine(*pair))

    def __call__(self, term: Any, axis: Expr | Sequence[Expr]) -> Any:
        given = as_tuple(term)
        if len(given) != len(self.identity):
            raise InputError(f"{self.name} reduces {len(self.identity)} values, not {len(given)}")
        floats = [each.dtype for each in given if isinstance(each, Expr) and each.dtype in FLOATS]
        wide = dtypes.accumulator_type(max(floats, key=BYTES.__getitem__, default="float32"))
        value = expr.joined(
            [stored(expr.as_expr(e, wide) if isinstance(e, float) else e) for e in given]
        )
        reducer = traced(self.name, self._combined, self.identity, value.dtype)
        result = reduction(reducer, value, axis)
        check_laws(reducer, value)
        return expr.parts(result) if self.several else result


def reducer(
    combine: Callable[[Any, Any], Any], identity: float | Sequence[float], name: str = "reducer"
) -> UserReducer:
    """Defines a reduction of your own, such as a product or an argmax.

        product = reducer(lambda a, b: a * b, 1)
        P[i] = product(X[i, k], axis=k)    →    for i: P[i] = 1; for k: P[i] = P[i] * X[i, k]

    Args:
        combine: Joins two values, or two tuples of values. It must be commutative and associative,
            since it also merges partial results.
        identity: The starting value, or a tuple of them. For integers, infinity means the extreme.
        name: The reducer's name in loop nests and error messages.

    Returns:
        A function that is called like `sum`, with a term and an axis.

    Raises:
        InputError: If `combine` is not a function, or `identity` is not numeric. The returned
            function raises it if random values show that the result depends on the order of terms.
    """
    start, several = as_tuple(identity), isinstance(identity, tuple | list)
    if not callable(combine):
        raise InputError(f"combine must be a function of two values, got {combine!r}")
    if not 1 <= len(start) <= MAX_FIELDS or not all(isinstance(each, Real) for each in start):
        raise InputError(f"identity must be a number, or up to {MAX_FIELDS}; got {identity!r}")
    return UserReducer(combine, start, checked_name(name), several)
