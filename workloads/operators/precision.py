"""The types in which operators compute, so that only their results are rounded to a narrow type.

For float32 and float64 operands nothing here adds a cast.
"""

from __future__ import annotations

from metaschedule.codegen.language.dtypes import BYTES, FLOATS, accumulator_type
from metaschedule.codegen.language.expr import Expr


def widened(x: Expr) -> Expr:
    """`x` as a float of at least 32 bits. int32 and int64 become float64, as they do in NumPy."""
    if x.dtype in FLOATS:
        return unrounded(x)
    return x.astype("float32" if BYTES[x.dtype] == 1 else "float64")


def unrounded(x: Expr) -> Expr:
    """A float16 as float32, and any other value as it is."""
    return x.astype(accumulator_type(x.dtype))


def float_type(dtype: str) -> str:
    """The type of a fractional result of `dtype` operands, which for integers is float32."""
    return dtype if dtype in FLOATS else "float32"
