"""How many distinct elements and sectors an offset reaches, while some of its loops run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from metaschedule.codegen.affine import Affine, Atom, Part, Var
from metaschedule.cost_model.features.cuda.warp import SECTOR


def _span(atom: Atom, counts: Mapping[Var, int]) -> int:
    if not isinstance(atom, Part):
        return counts.get(atom.vars[0], 1)
    span = 1 + sum([abs(k) * (_span(each, counts) - 1) for each, k in atom.arg.terms.items()])
    span = -(-span // atom.by) if atom.is_quotient else min(span, atom.by)
    return min(span, math.prod([counts.get(var, 1) for var in atom.vars]))


def distinct(offset: Affine, counts: Mapping[Var, int], grain: int = 1) -> int:
    """How many runs of `grain` elements are reached as each loop takes its first `counts`."""
    total, unit, reach = 1, grain, 1
    for stride, span in sorted([(abs(k), _span(a, counts)) for a, k in offset.terms.items()]):
        if span == 1:
            continue
        if stride <= max(reach, unit):  # it leaves no gap
            reach += stride * (span - 1)
        else:
            total, unit, reach = total * -(-reach // unit), stride, stride * span
    return min(total * -(-reach // unit), math.prod([counts.get(v, 1) for v in offset.vars]))


def fetched(
    offset: Affine, size: int, together: Mapping[Var, int], loops: Sequence[Var], capacity: float
) -> tuple[int, bool]:
    """The bytes that a cache takes in while threads run `loops` `together`, and whether it still
    holds them all at the end. An element has `size` bytes."""
    counts, trips = {**together, **{var: var.extent for var in loops}}, 1
    nbytes = SECTOR * distinct(offset, counts, SECTOR // size)
    if nbytes <= capacity:
        return nbytes, True
    for var in loops:
        del counts[var]
        inside = SECTOR * distinct(offset, counts, SECTOR // size)
        if inside <= capacity:  # each iteration finds what the last one left
            break
        trips, nbytes = trips * var.extent, inside
    return trips * nbytes, False
