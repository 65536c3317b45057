"""How many distinct elements and sectors an offset reaches, while some of its loops run."""

from __future__ import annotations

from metaschedule.codegen.compact.forms import Atom, Form
from metaschedule.common.native.marks import compiled, compiled_class
from metaschedule.common.native.numbers import ceil_div
from metaschedule.cost_model.features.cuda.given import SECTOR, Loop


@compiled_class
class _Run:
    stride: int
    span: int


@compiled
def _points(form: Form, loops: list[Loop]) -> float:
    count = 1.0
    for loop in loops:
        count *= loop.extent if form.uses(loop.level) else 1
    return count


@compiled
def _span(atom: Atom, loops: list[Loop]) -> int:
    span, arg = 1, atom.arg
    if not arg:
        for loop in loops:
            span = loop.extent if loop.level == atom.innermost else span
        return span
    for term in arg.terms:
        span += abs(term.k) * (_span(term.atom, loops) - 1)
    span = ceil_div(span, atom.by) if atom.is_quotient else min(span, atom.by)
    return int(min(span, _points(arg, loops)))


@compiled
def distinct(offset: Form, loops: list[Loop], grain: int) -> float:
    """How many runs of `grain` elements are reached as `loops` run, and no others do."""
    runs = [_Run(abs(term.k), _span(term.atom, loops)) for term in offset.terms]
    for n in range(1, len(runs)):
        while n and (runs[n].stride - runs[n - 1].stride or runs[n].span - runs[n - 1].span) < 0:
            runs[n - 1], runs[n], n = runs[n], runs[n - 1], n - 1
    total, unit, reach = 1.0, grain, 1
    for run in runs:
        if run.stride <= max(reach, unit) or run.span == 1:  # it leaves no gap
            reach += run.stride * (run.span - 1)
        else:
            total, unit, reach = total * ceil_div(reach, unit), run.stride, run.stride * run.span
    return min(total * ceil_div(reach, unit), _points(offset, loops))


@compiled
def fetched(
    offset: Form, size: int, together: list[Loop], loops: list[Loop], capacity: float
) -> tuple[float, bool]:
    """The bytes that a cache takes in while threads run `loops` `together`, and whether it still
    holds them all at the end. An element has `size` bytes."""
    grain, trips = max(SECTOR // size, 1), 1.0
    nbytes = SECTOR * distinct(offset, together + loops, grain)
    if nbytes <= capacity:
        return nbytes, True
    for n, loop in enumerate(loops):
        inside = SECTOR * distinct(offset, together + loops[n + 1 :], grain)
        if inside <= capacity:  # each iteration finds what the last one left
            break
        trips, nbytes = trips * loop.extent, inside
    return trips * nbytes, False
