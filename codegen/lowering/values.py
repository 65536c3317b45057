"""The lowered expressions that every back end builds alike.

A value with several fields has a buffer for each, all with the same offsets.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language import expr, normal
from metaschedule.codegen.language.dtypes import FLOATS, INDEX
from metaschedule.codegen.language.expr import Expr, Reducer
from metaschedule.codegen.language.words import DOTS
from metaschedule.codegen.lowering.tree import Buffer, Store
from metaschedule.codegen.schedule.minimal_filtering import TRANSFORM, spelled_out

Buffers: TypeAlias = Sequence[Buffer]


def load_from(buffers: Buffers, offset: Affine) -> Expr:
    return expr.joined(
        [Expr("load", each.dtype, (normal.index(offset),), each) for each in buffers]
    )


def writes(buffers: Buffers, offset: Affine, value: Expr) -> tuple[Store, ...]:
    """Returns the stores that write `value`: one for each field, cast to its buffer's type."""
    pairs = zip(buffers, expr.parts(value), strict=True)
    return tuple([Store(buffer, offset, expr.cast(field, buffer.dtype)) for buffer, field in pairs])


def _is_start(reducer: str | Reducer, value: Expr) -> bool:
    pairs = zip(expr.parts(value), expr.parts(expr.start_of(reducer, value.dtype)), strict=True)
    return all(each.op == "const" and each.value == start.value for each, start in pairs)


def combined(reducer: str | Reducer, total: Expr, term: Expr) -> Expr:
    if term.op == "select" and _is_start(reducer, term.args[2]):
        test, then, _ = term.args
        return Expr("select", term.dtype, (test, combined(reducer, total, then), total))
    if reducer == "add" and term.op == "mul" and term.dtype in FLOATS:
        return Expr("fma", term.dtype, (*term.args, total))
    if reducer == "add" and term.op in DOTS:
        return Expr(term.op, term.dtype, (*term.args, total))
    return expr.merged(reducer, total, term)


class Accumulator(NamedTuple):
    """A running result of a reduction. A record is staged in `spares`, at the offset `aside`."""

    buffers: Buffers
    slot: Affine
    spares: Buffers = ()
    aside: Affine = affine.ZERO

    @property
    def value(self) -> Expr:
        return load_from(self.buffers, self.slot)

    def set_to(self, value: Expr) -> tuple[Store, ...]:
        """Returns the stores that assign `value`. All fields are computed before any is set."""
        if len(self.buffers) == 1:
            return writes(self.buffers, self.slot, value)
        first = writes(self.spares, self.aside, value)
        return first + writes(self.buffers, self.slot, load_from(self.spares, self.aside))


def lowered(term: Expr, convert: Callable[[Expr], Expr]) -> Expr:
    """Rewrites `term` with a back end's `convert`, and picks each field out of its record."""
    term = expr.rewrite(term, lambda e: spelled_out(e) if e.op == TRANSFORM else e)
    return expr.rewrite(
        term, lambda e: expr.parts(e.args[0])[e.value] if e.op == "field" else convert(e)
    )


def flat_load(
    load: Expr,
    buffers: Buffers,
    offset_of: Callable[[Sequence[Affine]], Affine],
    extents: Sequence[int],
    strides: Sequence[int],
) -> Expr:
    """Lowers a tensor's load to loads of its buffers. An index that is not affine is clamped."""
    gathered: Expr | None = None
    for arg, extent, stride in zip(load.args, extents, strides, strict=True):
        if arg.op != "index":
            positive = Expr("max", INDEX, (expr.cast(arg, INDEX), expr.const(0, INDEX)))
            clamped = Expr("min", INDEX, (positive, expr.const(extent - 1, INDEX)))
            step = Expr("mul", INDEX, (clamped, expr.const(stride, INDEX)))
            gathered = step if gathered is None else Expr("add", INDEX, (gathered, step))
    exact = [arg.value if arg.op == "index" else affine.ZERO for arg in load.args]
    offset = normal.index(offset_of(exact))
    args = (offset,) if gathered is None else (offset, gathered)
    return expr.joined([Expr("load", each.dtype, args, each) for each in buffers])
