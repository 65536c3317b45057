"""The lowered expressions that every back end builds alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.dtypes import FLOATS, INDEX, identity
from metaschedule.codegen.language.expr import Expr, cast, const
from metaschedule.codegen.lowering.tree import Buffer


def load_from(buffer: Buffer, offset: Affine) -> Expr:
    return Expr("load", buffer.dtype, (normal.index(offset),), buffer)


def combined(reducer: str, total: Expr, term: Expr) -> Expr:
    if term.op == "select":
        test, then, otherwise = term.args
        if otherwise.op == "const" and otherwise.value == identity(reducer, term.dtype):
            return Expr("select", term.dtype, (test, combined(reducer, total, then), total))
    if reducer == "add" and term.op == "mul" and term.dtype in FLOATS:
        return Expr("fma", term.dtype, (*term.args, total))
    return Expr(reducer, term.dtype, (total, term))


def flat_load(
    load: Expr,
    buffer: Buffer,
    offset_of: Callable[[Sequence[Affine]], Affine],
    extents: Sequence[int],
    strides: Sequence[int],
) -> Expr:
    """A tensor's load as one of its buffer. An index that is not affine is clamped."""
    gathered: Expr | None = None
    for arg, extent, stride in zip(load.args, extents, strides, strict=True):
        if arg.op != "index":
            positive = Expr("max", INDEX, (cast(arg, INDEX), const(0, INDEX)))
            clamped = Expr("min", INDEX, (positive, const(extent - 1, INDEX)))
            step = Expr("mul", INDEX, (clamped, const(stride, INDEX)))
            gathered = step if gathered is None else Expr("add", INDEX, (gathered, step))
    exact = [arg.value if arg.op == "index" else affine.ZERO for arg in load.args]
    offset = normal.index(offset_of(exact))
    return Expr("load", load.dtype, (offset,) if gathered is None else (offset, gathered), buffer)
