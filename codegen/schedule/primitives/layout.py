"""Stores a stage's buffer in another order.

The stage gets one axis for each dimension of the new layout, and finds its old point through the
inverse of the map; its readers go through the map itself. Bounds inference needs nothing new.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Atom, Part, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import INDEX
from metaschedule.codegen.language.expr import Axis, Expr
from metaschedule.codegen.language.tensor import MAX_ELEMENTS, MAX_RANK
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.index_map import IndexMap
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.primitives.placement import with_loads
from metaschedule.codegen.schedule.stage import Graph, Stage
from metaschedule.common.errors import fresh_name

_MAX_SIZE = 16 * affine.MAX_SIZE  # each change of layout can double an index


def _inverse(forms: Sequence[Affine], axes: Sequence[Var]) -> dict[Atom, Affine]:
    """Solves `forms == axes` for as many atoms as can be told apart."""
    known: dict[Atom, Affine] = {}

    def solve(form: Affine, value: Affine) -> None:
        """Reads off the atoms of `form` as the digits of a mixed-radix number, if they are."""
        digits = sorted(((a, k) for a, k in form.terms.items() if a.hi), key=lambda t: -abs(t[1]))
        for n, (_, k) in enumerate(digits):
            if abs(k) <= sum(abs(lower) * atom.hi for atom, lower in digits[n + 1 :]):
                return
        value -= form.lo
        for atom, k in digits:
            digit, value = value.divmod(abs(k))
            known.setdefault(atom, digit if k > 0 else -digit + atom.hi)

    for form, axis in zip(forms, axes, strict=True):
        solve(form, affine.of(axis))
    count = 0
    while count < len(known):
        count = len(known)
        for atom in list(known):
            if isinstance(atom, Part) and not atom.is_quotient:
                quotient = atom.quotient
                if all(each in known for each in quotient.terms):
                    whole = known[atom] + quotient.const * atom.by
                    for each, k in quotient.terms.items():
                        whole = whole.plus(known[each], k * atom.by)
                    solve(atom.arg, whole)
    return known


def inverted(
    old: Definition, forms: Sequence[Affine], axes: Sequence[Var]
) -> tuple[dict[Var, Affine], tuple[Affine, ...]]:
    """Returns the point of `old` where `forms` equal `axes`, and the conditions that it exists."""
    known = _inverse(forms, axes)
    lost = [axis.name for axis in old.axes if axis.hi and axis not in known]
    if lost:
        raise Illegal(f"the index map must give each element its own place, but loses {lost[0]}")
    point = {axis: known.get(axis, affine.ZERO).recombined() for axis in old.axes}
    where = [condition.substitute(point) for condition in old.where]
    for axis, value in point.items():
        where += [value, affine.below(value, axis.extent)]
    for form, axis in zip(forms, axes, strict=True):  # gaps: places that no point maps to
        miss = (form.substitute(point) - affine.of(axis)).recombined()
        where += [miss, -miss]
    return point, affine.undecided(where)


@lru_cache(maxsize=512)
def _transformed(old: Definition, index_map: IndexMap) -> tuple[Definition, tuple[Expr, ...]]:
    stand_ins = {Axis(axis.name, axis.extent): axis for axis in old.axes}
    mapped = index_map(*(Expr("axis", INDEX, value=axis) for axis in stand_ins))
    forward = tuple(normal.normalise(each, stand_ins, {}) for each in mapped)
    if any(each.op != "index" or each.value.lo < 0 for each in forward):
        raise Illegal("the index map must be made of splits, permutations and fusions from 0 up")
    forms: list[Affine] = [each.value for each in forward]
    taken = [axis.name for axis in old.reduce_axes]
    axes = [Var(fresh_name(f"ax{dim}", taken), form.hi + 1) for dim, form in enumerate(forms)]
    if len(axes) > 2 * MAX_RANK or math.prod(axis.extent for axis in axes) > MAX_ELEMENTS:
        raise Illegal(f"the layout is too large: over {2 * MAX_RANK} dimensions or 2^40 elements")
    point, where = inverted(old, forms, axes)
    term = normal.substitute(old.term, point)
    new = Definition(tuple(axes), old.dtype, term, old.reducer, old.reduce_axes, where)
    indices = [node.value for node in new.nodes if node.op in ("index", "test")]
    if max((each.size for each in (*where, *indices)), default=0) > _MAX_SIZE:
        raise Illegal(f"its indices would grow too complex; the limit is {_MAX_SIZE} terms")
    return new, forward


@lru_cache(maxsize=512)
def _redirected(reader: Definition, name: str, old: Definition, index_map: IndexMap) -> Definition:
    forward = _transformed(old, index_map)[1]

    def through_map(load: Expr) -> Expr:
        indices = tuple(normal.applied(each, old.axes, load.args) for each in forward)
        return Expr("load", load.dtype, indices, name)

    return with_loads(reader, name, through_map)


def _require_own_layout(graph: Graph, stage: Stage, action: str) -> Callable[[str], Illegal]:
    """Refuses a stage whose layout is fixed. Returns a `refusal` for the caller's own checks."""
    refuse = legality.refusal(f"cannot {action} {stage.name}", stage.name)
    if stage.name in graph.outputs:
        raise refuse("it is an output, whose layout is the caller's; do that to its cache_write")
    legality.require_own_axes(stage, f"{action} {stage.name}")
    return refuse


def require_free_layout(graph: Graph, stage: Stage) -> Callable[[str], Illegal]:
    """Refuses a stage that `transform_layout` cannot change, whatever the map."""
    refuse = _require_own_layout(graph, stage, "change the layout of")
    if not stage.is_untouched or graph.guests(stage.name) or stage.settings.is_padded:
        raise refuse("that replaces its loops, so do it before scheduling them")
    return refuse


def transform_layout(graph: Graph, stage: Stage, index_map: IndexMap) -> Graph:
    refuse = require_free_layout(graph, stage)
    try:
        definition = _transformed(stage.definition, index_map)[0]
    except Illegal as error:
        raise refuse(error.reason) from None
    stages = {**graph.stages, stage.name: stage.redefined(definition)}
    for reader in graph.consumers(stage.name):
        redirected = _redirected(reader.definition, stage.name, stage.definition, index_map)
        stages[reader.name] = reader._replace(definition=redirected)
    graph = graph.with_stages(stages)
    return legality.check(graph, stage.name, *graph.wiring.readers[stage.name])


def storage_align(graph: Graph, stage: Stage, axis: str, factor: int, offset: int) -> Graph:
    refuse = _require_own_layout(graph, stage, "align")
    names = [each.name for each in stage.definition.axes]
    if axis not in names:
        raise refuse(f"it has no axis {axis!r}; its axes are: {', '.join(names) or 'none'}")
    if offset >= factor:
        raise refuse(f"the offset, {offset}, must be less than the factor, {factor}")
    dim = names.index(axis)
    others = [each for each in stage.settings.alignments if each[0] != dim]
    return graph.with_settings(stage, alignments=(*others, (dim, factor, offset)))


def set_axis_separators(graph: Graph, stage: Stage, given: Sequence[int | str]) -> Graph:
    refuse = _require_own_layout(graph, stage, "separate the axes of")
    names = [each.name for each in stage.definition.axes]
    dims: list[int] = []
    for each in given:
        dim = each if isinstance(each, int) else names.index(each) if each in names else 0
        if not 0 < dim < len(names):
            legal = ", ".join(f"{name} ({n})" for n, name in enumerate(names) if n) or "none"
            raise refuse(f"{each!r} is not an axis after the first. Those are: {legal}")
        dims.append(dim)
    if dims != sorted(set(dims)):
        raise refuse("the separators must be in order, each once")
    return graph.with_settings(stage, separators=tuple(dims))
