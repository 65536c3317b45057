"""The types in which operators compute, so that only their results are rounded to a narrow type.

For float32 and float64 operands nothing here adds a cast.
"""

from __future__ import annotations

import functools
import operator

from metaschedule.codegen.language.dtypes import BYTES, FLOATS, accumulator_type
from metaschedule.codegen.language.expr import Expr


def as_float(x: Expr) -> Expr:
    """Casts to a float of at least 32 bits. int32 and int64 become float64, as they do in NumPy."""
    if x.dtype in FLOATS:
        return wide(x)
    return x.astype("float32" if BYTES[x.dtype] == 1 else "float64")


def wide(x: Expr) -> Expr:
    """Casts float16 to float32, and returns a value of any other type unchanged."""
    return x.astype(accumulator_type(x.dtype))


def multiply(*factors: Expr, unrounded: bool) -> Expr:
    """The term of a sum of products. With `unrounded`, float16 factors give a float32 sum.

    A float16 sum accumulates in float32 and rounds once, but only if its whole term is a product of
    two factors. A guarded or longer product needs `unrounded`, as does a sum with an epilogue.
    """
    return functools.reduce(operator.mul, map(wide, factors) if unrounded else factors)


def float_type(dtype: str) -> str:
    """The type of a fractional result of `dtype` operands, which for integers is float32."""
    return dtype if dtype in FLOATS else "float32"
