"""Views any contraction, including a convolution, as C = A × B by classifying its axes."""

from __future__ import annotations

import math
from typing import NamedTuple

from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.expr import Expr, walk
from metaschedule.codegen.language.normal import vars_in


class GemmView(NamedTuple):
    """The operands of a contraction, and the kind of each of its axes.

    A B axis indexes all three tensors, M indexes A and C, N indexes B and C, and K is summed over.
    An axis that neither factor uses has the kind None.
    """

    a: tuple[str, ...]  # the tensors that the left factor reads
    b: tuple[str, ...]
    kinds: dict[str, str | None]
    sizes: dict[str, int]  # the product of the extents of each kind


def _tensors(factor: Expr) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.value for node in walk(factor) if node.op == "load"))


def gemm_view(definition: Definition) -> GemmView | None:
    """Returns the view, or None unless the stage sums products of two factors that read tensors."""
    term = definition.term
    while term.op == "cast" or (term.op == "select" and term.args[2].op == "const"):
        term = term.args[term.op == "select"]
    if definition.reducer != "add" or term.op != "mul":
        return None
    a, b = map(_tensors, term.args)
    if not a or not b:
        return None
    in_a, in_b = map(vars_in, term.args)
    table = {(True, True): "B", (True, False): "M", (False, True): "N"}
    kinds = {axis: table.get((axis in in_a, axis in in_b)) for axis in definition.axes}
    kinds |= dict.fromkeys(definition.reduce_axes, "K")
    sizes = {k: math.prod(axis.extent for axis in kinds if kinds[axis] == k) for k in "BMNK"}
    return GemmView(a, b, {axis.name: kind for axis, kind in kinds.items()}, sizes)
