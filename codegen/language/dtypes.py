"""Element types, and how two of them combine.

A stage with several values at each point has a *record* type, such as "float32,int32". Each field
of a record gets a buffer of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from metaschedule.common.errors import InputError, one_of

Array = npt.NDArray[Any]

FLOATS = ("float16", "float32", "float64")
BYTE_TYPES = ("int8", "uint8")
INTEGERS = (*BYTE_TYPES, "int32", "int64")
BOOL = "bool"
INDEX = "index"  # the 64-bit type of arithmetic on axes; it is promoted to any tensor's type
SAME_BITS = {"float32": "int32", "int32": "float32", "float64": "int64", "int64": "float64"}


def fields(dtype: str) -> list[str]:
    return dtype.split(",")


class _Widths(dict[str, int]):
    """Bytes by type. A record counts as its widest field, which sets a vector's lane count."""

    def __missing__(self, dtype: str) -> int:
        if "," not in dtype:
            raise KeyError(dtype)
        return max(self[each] for each in fields(dtype))


BYTES = _Widths({name: np.dtype(name).itemsize for name in FLOATS + INTEGERS} | {BOOL: 1, INDEX: 8})


def element_type(dtype: Any) -> str:
    """Returns the name of a supported element type, given a string or a NumPy type."""
    if not isinstance(dtype, str | None):
        try:
            dtype = np.dtype(dtype).name
        except TypeError:
            raise InputError(f"{dtype!r} is not a dtype") from None
    return one_of("dtype", dtype, FLOATS + INTEGERS)


def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype("int64" if dtype == INDEX else dtype)


def common_type(a: str, b: str) -> str:
    """Returns the type of a binary operation: the widest float, or else int64 or int32."""
    if a == b or b == BOOL:
        return a
    if a == BOOL:
        return b
    floats = [each for each in (a, b) if each in FLOATS]
    if floats:
        return max(floats, key=BYTES.__getitem__)
    return "int64" if "int64" in (a, b) else "int32"


def accumulator_type(dtype: str) -> str:
    return dtype.replace("float16", "float32")


def identity(reducer: str, dtype: str) -> int | float:
    """The value that a reduction starts from."""
    if reducer == "add":
        return 0.0 if dtype in FLOATS else 0
    if dtype in FLOATS:
        return float("-inf" if reducer == "max" else "inf")
    limits = np.iinfo(numpy_type(dtype))
    return int(limits.min if reducer == "max" else limits.max)
