"""Computes the parts of a vector of words as one longer vector.

The parts of a word are one expression at neighbouring points, as in `word(A[4*w], A[4*w + 1],
A[4*w + 2], A[4*w + 3])`. With `w` in the lanes, that is `A[u]` for four times as many lanes of `u`.
So neighbouring bytes take one load, and a quantisation that is inlined reads its floats in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.language.normal import vars_in


class Run(NamedTuple):
    """The parts of the words, in order, as `element` for each value of `var`."""

    element: Expr
    var: Var


class _Unlike(Exception):
    """The parts are not one expression at evenly spaced points."""


def side_by_side(word: Expr, lane: Var | None) -> Run | None:
    """Returns the run of all the lanes' words, or of one word if `lane` does not change it."""
    count, done = len(word.args), dict[tuple[int, ...], Expr]()
    moving = lane if lane in vars_in(word) else None
    var = Var("part", count * (moving.extent if moving else 1))

    def form_of(forms: Sequence[Affine]) -> Affine:
        first, step = forms[0], forms[1].const - forms[0].const
        if any(form != first + n * step for n, form in enumerate(forms)):
            raise _Unlike
        if moving and not step:
            return first.substitute({moving: affine.of(var) // count})
        if moving and first.stride(moving) != count * step:
            raise _Unlike
        rest = Affine({a: k for a, k in first.terms.items() if a is not moving}, first.const)
        return rest + affine.of(var) * step

    def merged(nodes: Sequence[Expr]) -> Expr:
        first, key = nodes[0], tuple(map(id, nodes))
        if key not in done:
            if any((e.op, e.dtype) != (first.op, first.dtype) for e in nodes):
                raise _Unlike
            value = first.value
            if first.op in ("index", "test"):
                value = form_of([each.value for each in nodes])
            elif any(each.value is not value for each in nodes):
                raise _Unlike
            args = tuple(map(merged, zip(*[each.args for each in nodes], strict=True)))
            done[key] = Expr(first.op, first.dtype, args, value)
        return done[key]

    try:
        return Run(merged(word.args), var)
    except _Unlike:
        return None
