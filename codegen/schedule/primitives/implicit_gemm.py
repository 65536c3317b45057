"""`to_gemm` and `reindex`: rewrite a contraction as a padded batch of matrix products.

Reading guide. `contraction_of` sorts the stage's axes into B, M, N and K. `_operand` makes a stage
that gathers each factor's matrix (im2col); if that stage is computed at a tile, the matrix is never
stored whole. Both matrices are padded with zeros, so padding adds nothing to a sum. The original
stage becomes a copy out of the product, and `reindex` lets that copy follow the product's tiles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.definition import Definition, Scatter
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.expr import Expr, cast, const, walk
from metaschedule.codegen.language.tensor import MAX_ELEMENTS
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.primitives.caching import load_at, unused_name
from metaschedule.codegen.schedule.primitives.layout import inverted
from metaschedule.codegen.schedule.primitives.placement import with_loads
from metaschedule.codegen.schedule.stage import Graph, Stage, new_stage

Shapes = tuple[tuple[int, ...], ...]  # of the tensors that a stage reads


class Contraction(NamedTuple):
    """A contraction's factors and axes. The factors are ordered so that N has the last axis."""

    factors: tuple[Expr, ...]  # before any widening
    casts: tuple[str, ...]  # the type of their product, then each type that it is cast to
    axes: dict[str, list[Var]]  # of each kind
    values: dict[Var, Affine]  # each spatial axis, in terms of the stage's own axes
    k_last: tuple[bool, ...]  # for each factor, whether K is its most contiguous dimension

    def size(self, kind: str) -> int:
        return math.prod([axis.extent for axis in self.axes[kind]])


def zero_unless(condition: Expr, value: Expr) -> Expr:
    return normal.fold(Expr("select", value.dtype, (condition, value, const(0, value.dtype))))


def _widens(node: Expr) -> bool:
    source = node.args[0].dtype if node.op == "cast" else node.dtype
    return source != "bool" and BYTES[source] < BYTES[node.dtype]


def _split_grouped_axis(axis: Var, factors: Sequence[Expr]) -> tuple[dict[Var, Affine], Affine]:
    """Splits an axis that is read as `(axis + c) // n`, as in a grouped convolution, in two.

    Returns the new axes in terms of `axis`, and `axis` in terms of them. Other axes stay whole.
    """
    forms = [node.value for each in factors for node in walk(each) if node.op == "index"]
    for part in (atom for form in forms for atom in form.terms if isinstance(atom, Part)):
        if part.arg.terms == {axis: 1} and part.by < axis.extent:
            shift = part.arg.const % part.by
            high = Var(f"{axis.name}.high", (axis.hi + shift) // part.by + 1)
            low = Var(f"{axis.name}.low", part.by)
            values = (affine.of(axis) + shift).divmod(part.by)
            whole = affine.of(high) * part.by + affine.of(low) - shift
            return dict(zip((high, low), values, strict=True)), whole
    return {axis: affine.of(axis)}, affine.of(axis)


def _stride(factor: Expr, axes: Sequence[Var], shapes: dict[str, tuple[int, ...]]) -> float:
    """How far the factor's reads move for a step of the last of `axes`."""
    steps = []
    for load in (node for node in walk(factor) if node.op == "load" and axes):
        indices = [arg.value if arg.op == "index" else affine.ZERO for arg in load.args]
        steps.append(affine.flatten(indices, shapes[load.value]).stride(axes[-1]))
    return min([abs(step) for step in steps if step], default=math.inf)


@lru_cache(maxsize=1024)
def contraction_of(definition: Definition, shapes: Shapes) -> Contraction | None:
    if gemm_view(definition) is None or definition.where:
        return None
    term, casts, conditions = definition.term, list[str](), list[Expr]()
    while term.op != "mul":
        if term.op == "cast":
            casts.insert(0, term.dtype)
        elif term.args[2].value != 0:
            return None
        else:
            conditions.insert(0, term.args[0])
        term = term.args[term.op == "select"]
    factors = [each.args[0] if _widens(each) else each for each in term.args]
    for condition in conditions:
        factors = [zero_unless(condition, each) for each in factors]

    spatial, values = list[Var](), dict[Var, Affine]()
    for axis in definition.axes:
        parts, whole = _split_grouped_axis(axis, factors)
        spatial += parts
        values |= parts
        factors = [normal.substitute(each, {axis: whole}) for each in factors]
        for test in affine.undecided([whole, affine.below(whole, axis.extent)]):
            # Each value of one part goes with some real point; a pair of values may not.
            both = [normal.vars_in(each).issuperset(parts) for each in factors]
            pairs = zip(factors, both, strict=True)
            factors = [zero_unless(normal.test(test), e) if tested else e for e, tested in pairs]

    spatial = [axis for axis in spatial if axis.hi]
    uses = [normal.vars_in(each) for each in factors]
    if spatial and spatial[-1] in uses[0] - uses[1]:
        factors, uses = factors[::-1], uses[::-1]
    axes = {
        "B": [axis for axis in spatial if axis in uses[0] and axis in uses[1]],
        "M": [axis for axis in spatial if axis not in uses[1]],
        "N": [axis for axis in spatial if axis in uses[1] and axis not in uses[0]],
        "K": [axis for axis in definition.reduce_axes if axis.hi],
    }
    known = dict(zip(definition.sources, shapes, strict=True))
    k_last = [
        _stride(factor, axes["K"], known) < _stride(factor, axes[kind], known)
        for factor, kind in zip(factors, "MN", strict=True)
    ]
    return Contraction(tuple(factors), (term.dtype, *casts), axes, values, tuple(k_last))


def source_shapes(graph: Graph, stage: Stage) -> Shapes:
    return tuple([graph.tensor_type(source)[0] for source in stage.definition.sources])


def contraction(graph: Graph, stage: Stage) -> Contraction | None:
    return contraction_of(stage.definition, source_shapes(graph, stage))


@lru_cache(maxsize=1024)
def _operand(old: Definition, shapes: Shapes, which: int, sizes: tuple[int, ...]) -> Definition:
    """`sizes` are the padded B, M or N, and K."""
    found, extents = (
        contraction_of(old, shapes),
        dict(zip(("B", "MN"[which], "K"), sizes, strict=True)),
    )
    assert found
    order = ("B", "MN"[which], "K") if found.k_last[which] else ("B", "K", "MN"[which])
    axes = {kind: Var(kind.lower(), extents[kind]) for kind in order}
    term = found.factors[which]
    point = dict.fromkeys(normal.vars_in(term), affine.ZERO)
    for kind, var in axes.items():
        point |= affine.unflatten(affine.of(var), {axis: axis.extent for axis in found.axes[kind]})
    term = normal.substitute(term, point)
    for kind, var in axes.items():
        real = normal.test(affine.below(affine.of(var), found.size(kind)))
        padded = term.op == "select" and term.args[2].op == "const" and term.args[2].value == 0
        # Tests alone may be joined: a condition that reads would read past its tensor.
        if padded and all(node.op != "load" for node in walk(term.args[0])):
            real, term = normal.fold(Expr("and", "bool", (real, term.args[0]))), term.args[1]
        term = zero_unless(real, term)
    return Definition(tuple(axes.values()), term.dtype, term)


@lru_cache(maxsize=512)
def _definitions(
    old: Definition, shapes: Shapes, sizes: tuple[int, ...], names: tuple[str, ...]
) -> tuple[Definition, ...]:
    """Returns the definitions of the two operands, their product, and the copy out of it."""
    found = contraction_of(old, shapes)
    assert found
    operands = [_operand(old, shapes, n, (sizes[0], sizes[1 + n], sizes[3])) for n in (0, 1)]
    *axes, k = every = [Var(name, extent) for name, extent in zip("bmnk", sizes, strict=True)]
    named = {axis.name: axis for axis in every}
    loads = [
        cast(load_at(name, each.dtype, [named[axis.name] for axis in each.axes]), found.casts[0])
        for name, each in zip(names, operands, strict=False)
    ]
    term = Expr("mul", found.casts[0], tuple(loads))
    for dtype in found.casts[1:]:
        term = cast(term, dtype)
    place = [
        affine.flatten([found.values[axis] for axis in run], [axis.extent for axis in run])
        for run in map(found.axes.__getitem__, "BMN")
    ]
    result = Expr("load", term.dtype, tuple(map(normal.index, place)), names[2])
    product = Definition(tuple(axes), term.dtype, term, "add", (k,))
    return *operands, product, Definition(old.axes, old.dtype, cast(result, old.dtype))


def require_unscheduled(graph: Graph, stage: Stage, action: str) -> None:
    legality.require_own_axes(stage, action)
    if not stage.is_untouched or stage.attachment or graph.guests(stage.name):
        reason = "that replaces its loops, so do it before scheduling or attaching them"
        raise Illegal(f"cannot {action}: {reason}", stage.name)


def expanded(
    graph: Graph, stage: Stage, added: dict[str, Definition], copy: Definition, action: str
) -> Graph:
    """The graph with new stages in front of `stage`, which becomes a `copy` of their result."""
    if any(math.prod(each.shape) > MAX_ELEMENTS for each in added.values()):
        raise Illegal(f"cannot {action}: a matrix would have over 2^40 elements", stage.name)
    stages: dict[str, Stage] = {}
    for name, each in graph.stages.items():
        if name == stage.name:
            stages |= {n: new_stage(n, definition) for n, definition in added.items()}
            each = stage.redefined(copy)
        stages[name] = each
    return legality.check(graph.with_stages(stages), *added, stage.name)


def to_gemm(
    graph: Graph, stage: Stage, multiples: tuple[int, ...]
) -> tuple[Graph, tuple[str, str, str]]:
    action = f"turn {stage.name} into matrix products"
    if stage.definition.where:
        raise Illegal(f"cannot {action}: it is padded, or in a scan's cell", stage.name)
    if (found := contraction(graph, stage)) is None:
        raise Illegal(f"cannot {action}: it is not a sum of products", stage.name)
    require_unscheduled(graph, stage, action)
    a, b, c = (unused_name(graph, f"{stage.name}.{part}") for part in ("a", "b", "gemm"))
    steps = zip("BMNK", (1, *multiples), strict=True)
    sizes = tuple([-(-found.size(kind) // step) * step for kind, step in steps])
    *added, copy = _definitions(stage.definition, source_shapes(graph, stage), sizes, (a, b, c))
    return expanded(graph, stage, dict(zip((a, b, c), added, strict=True)), copy, action), (a, b, c)


@lru_cache(maxsize=512)
def _reindexed(old: Definition, name: str, source: Definition) -> Definition:
    reads = [read.indices for read in old.reads if read.tensor == name]
    forms = [index for indices in reads for index in indices if index is not None]
    inside = zip(forms, source.shape, strict=False)
    if len(reads) != 1 or len(forms) != len(source.axes) or old.reducer or source.scatter:
        raise Illegal(f"it must be no reduction, and read {name} at one point")
    if any(form.lo < 0 or form.hi >= extent for form, extent in inside):
        raise Illegal(f"its indices may fall outside {name}")
    axes = tuple(Var(axis.name, axis.extent) for axis in source.axes)
    point, where = inverted(old, forms, axes)
    scatter = Scatter(old.shape, tuple(point.values()))
    new = replace(old, axes=axes, term=normal.substitute(old.term, point), where=where)
    direct = load_at(name, source.dtype, axes)
    return replace(with_loads(new, name, lambda _: direct), scatter=scatter)


def reindex(graph: Graph, stage: Stage, tensor: str) -> Graph:
    action = f"reindex {stage.name} by {tensor}"
    require_unscheduled(graph, stage, action)
    try:
        definition = _reindexed(stage.definition, tensor, graph.stages[tensor].definition)
    except Illegal as error:
        raise Illegal(f"cannot {action}: {error.reason}", stage.name) from None
    graph = graph.with_stages({**graph.stages, stage.name: stage.redefined(definition)})
    return legality.check(graph, stage.name)
