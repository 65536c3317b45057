"""Products of 8-bit integers, and the 32-bit *words* in which processors multiply them.

A word is an int32 that holds four bytes, or two 16-bit halves, the first in its lowest bits. Two
operations exist only in a schedule, after `to_dot`:

| op | args | value |
| --- | --- | --- |
| `word` | four or two values of int8 or uint8 | them side by side; two are extended to halves |
| `dot_<kind>` | two words; once lowered, also a total | the sum of their parts' products, wrapped |

A *kind* names the parts of the two words, such as `u8s8` for unsigned by signed bytes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BYTE_TYPES
from metaschedule.codegen.language.expr import POSITION, Expr, const, walk
from metaschedule.codegen.language.normal import vars_in

WORD = "word"
MOST_EXACT_TERMS = (2**31 - 1) // 255**2  # a longer sum of bytes' products may wrap in int32


class DotKind(NamedTuple):
    """A dot product of two words."""

    op: str
    parts: int  # in each word
    signed: tuple[bool, bool]  # whether the parts of each word are


KINDS = {
    "u8s8": DotKind("dot_u8s8", 4, (False, True)),
    "s8s8": DotKind("dot_s8s8", 4, (True, True)),
    "u8u8": DotKind("dot_u8u8", 4, (False, False)),
    "s16s16": DotKind("dot_s16s16", 2, (True, True)),
}
DOTS = {kind.op: kind for kind in KINDS.values()}


class Factor(NamedTuple):
    """`byte + offset`. The offset is an int32 that is the same in all the terms of a sum."""

    byte: Expr
    offset: Expr | None = None

    def shifted(self, amount: Expr) -> Factor:
        return Factor(self.byte, amount if self.offset is None else self.offset + amount)


class ByteProduct(NamedTuple):
    """The term of a sum: the product of two factors where all `conditions` hold, and else 0."""

    factors: tuple[Factor, Factor]
    conditions: tuple[Expr, ...]


def _byte_for(value: float, factor: Factor) -> Expr | None:
    """The byte with which `factor` is `value`, as it is at the padding of an image."""
    dtype, offset = factor.byte.dtype, factor.offset
    if offset is not None:
        zero = offset.args[0] if offset.op == "neg" else offset
        if offset.op == "neg" and zero.op == "cast" and zero.args[0].dtype == dtype and not value:
            is_whole = all(e.op != "load" or not any(map(vars_in, e.args)) for e in walk(zero))
            return zero.args[0] if is_whole else None
        if zero.op != "const":
            return None
        value += zero.value if offset.op == "neg" else -zero.value
    limits = np.iinfo(dtype)
    return const(value, dtype) if value in range(limits.min, limits.max + 1) else None


def _factor(node: Expr, definition: Definition, may_shift: bool) -> Factor | None:
    if node.dtype in BYTE_TYPES:
        return Factor(node)
    if node.op == "cast":  # every other type holds all bytes
        return _factor(node.args[0], definition, False)
    if node.op == "select" and node.args[2].op == "const":
        inner = _factor(node.args[1], definition, may_shift)
        if inner and (fill := _byte_for(node.args[2].value, inner)) is not None:
            choice = Expr("select", fill.dtype, (node.args[0], inner.byte, fill))
            return inner._replace(byte=choice)
    if not may_shift or node.op not in ("add", "sub"):
        return None
    for moving, fixed in (node.args, node.args[::-1])[: 2 if node.op == "add" else 1]:
        is_fixed = vars_in(fixed).isdisjoint(definition.reduce_axes)
        if is_fixed and (found := _factor(moving, definition, True)):
            return found.shifted(fixed if node.op == "add" else -fixed)
    return None


def _reads(node: Expr) -> bool:
    return any(each.op == "load" for each in walk(node))


def byte_product(definition: Definition) -> ByteProduct | None:
    """Returns the term of a sum of bytes' products that can be worked out exactly in int32.

    An int32 sum may subtract a zero point from each factor. A sum of a wider or a floating type
    must be too short to wrap in int32.
    """
    term, conditions = definition.term, list[Expr]()
    while term.op == "select" and term.args[2].op == "const" and term.args[2].value == 0:
        conditions.append(term.args[0])
        term = term.args[1]
    wraps = term.dtype in ("int32", *BYTE_TYPES)
    if (
        definition.reducer != "add"
        or term.op != "mul"
        or POSITION in definition.ops
        or any(map(_reads, conditions))
        or not (wraps or math.prod(definition.reduce_shape) <= MOST_EXACT_TERMS)
    ):
        return None
    a, b = (_factor(e, definition, term.dtype == "int32" and not conditions) for e in term.args)
    if a and b and _reads(a.byte) and _reads(b.byte):
        return ByteProduct((a, b), tuple(conditions))
    return None
