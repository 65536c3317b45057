"""`winograd`: rewrites a contraction over a 3 × 3 window as products of transformed tiles.

Reading guide. `convolution` recognises the window: two axes, each of which one factor (the image)
reads only in a sum with a reduction axis of three steps, and which the other factor (the filter)
does not read. The other axes are sorted as for `to_gemm`, and flattened into five kinds:

    y, x   a place in a tile          t   a tile, of any image of the batch
    g      a group                    c   an input channel       o   an output channel

`_definitions` gathers each operand's tiles, and transforms them along y and then along x. The
matrices are in `minimal_filtering`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.expr import Expr, cast, walk
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.minimal_filtering import ALGORITHMS, TAPS, TRANSFORM, Transform
from metaschedule.codegen.schedule.primitives.caching import load_at, unused_name
from metaschedule.codegen.schedule.primitives.implicit_gemm import (
    Contraction,
    Shapes,
    contraction_of,
    expanded,
    require_unscheduled,
    source_shapes,
    zero_unless,
)
from metaschedule.codegen.schedule.stage import Graph, Stage


class WinogradStages(NamedTuple):
    """The names of the stages that `Schedule.winograd` adds.

    Their axes are `y` and `x` for a place in a tile, `t` for a tile, `g` for a group, `c` for an
    input channel and `o` for an output channel.

    Attributes:
        tiles: The overlapping tiles of the image, with the axes y, x, t, g and c.
        tiles_y: Those, transformed along y.
        tiles_yx: Those, transformed along x too.
        filters: The weights, with the axes y, x, g, c and o.
        filters_y: Those, transformed along y.
        filters_yx: Those, transformed along x too.
        products: The sums over c of `tiles_yx` times `filters_yx`, with the axes y, x, t, g and o.
        results_y: Those, transformed back along y.
        results_yx: Those, transformed back along x too, which gives the tiles of the result.
    """

    tiles: str
    tiles_y: str
    tiles_yx: str
    filters: str
    filters_y: str
    filters_yx: str
    products: str
    results_y: str
    results_yx: str


class Side(NamedTuple):
    """One dimension of a window. The image is read at `axis + step * tap`, and so `step` is the
    dilation, and is negative if the filter is flipped."""

    axis: Var
    tap: Var
    step: int
    reach: Var  # that sum, counted from its least value

    @property
    def dilation(self) -> int:
        return abs(self.step)

    def tiles(self, size: int) -> int:
        """A dilated filter sees every so many points, and each such grid is tiled by itself."""
        return -(-self.axis.extent // (size * self.dilation)) * self.dilation


class Convolution(NamedTuple):
    """A contraction with a 3 × 3 window."""

    sides: tuple[Side, ...]
    image: Expr  # in terms of each side's `reach`
    filter: Expr
    batch: list[Var]
    groups: list[Var]
    inputs: list[Var]  # the channels, with any other axis that is summed over
    outputs: list[Var]
    values: dict[Var, Affine]  # each spatial axis, in terms of the stage's own axes

    def tiles(self, size: int) -> int:
        return count(self.batch) * math.prod([side.tiles(size) for side in self.sides])


def count(axes: Sequence[Var]) -> int:
    return math.prod([axis.extent for axis in axes])


def _slid(image: Expr, axis: Var, tap: Var) -> tuple[Side, Expr] | None:
    """The image in terms of `axis + step * tap`, if it depends on the two in no other way."""
    forms = [node.value for node in walk(image) if node.op in ("index", "test")]
    forms += [atom.arg for form in forms for atom in form.terms if isinstance(atom, affine.Part)]
    both = [(e.terms[axis], e.terms[tap]) for e in forms if axis in e.terms and tap in e.terms]
    if not both or both[0][1] % both[0][0] or abs(step := both[0][1] // both[0][0]) > axis.extent:
        return None
    reach = Var(axis.name, axis.extent + (TAPS - 1) * abs(step))
    start = affine.of(reach) + min(step, 0) * (TAPS - 1) - affine.of(tap) * step
    slid = normal.substitute(image, {axis: start})
    return None if tap in normal.vars_in(slid) else (Side(axis, tap, step, reach), slid)


def _window(found: Contraction, which: int) -> Convolution | None:
    """The convolution whose image is that one of the factors, with its last two sliding axes."""
    image, weights = found.factors[which], found.factors[1 - which]
    own, others = (found.axes[kind] for kind in ("NM" if which else "MN"))
    batch, inputs, sides = list(own), list(found.axes["K"]), list[Side]()
    for axis in reversed(own):
        for tap in [each for each in inputs if each.extent == TAPS and len(sides) < 2]:
            if axis in batch and (result := _slid(image, axis, tap)):
                side, image = result
                sides.insert(0, side)
                batch.remove(axis)
                inputs.remove(tap)
    if len(sides) < 2:
        return None
    image, weights = (cast(each, found.casts[0]) for each in (image, weights))
    groups = found.axes["B"]
    inputs.sort(key=lambda axis: axis.extent)  # the channels go last, where vectors will run
    return Convolution(tuple(sides), image, weights, batch, groups, inputs, others, found.values)


def _as_products(definition: Definition) -> Iterator[Definition]:
    """The definition with a plain product as its term. A condition around that, as for padding,
    moves to one factor and then to the other."""
    term, conditions = definition.term, list[Expr]()
    while term.op == "select" and term.args[2].op == "const" and term.args[2].value == 0:
        conditions.insert(0, term.args[0])
        term = term.args[1]
    if term.op != "mul" or term.dtype not in ("float32", "float64"):
        return
    for which in (0, 1) if conditions else (0,):
        factors = list(term.args)
        for condition in conditions:
            factors[which] = zero_unless(condition, factors[which])
        yield replace(definition, term=Expr("mul", term.dtype, tuple(factors)))


@lru_cache(maxsize=1024)
def _convolution(definition: Definition, shapes: Shapes) -> Convolution | None:
    if definition.reduce_shape.count(TAPS) < 2:
        return None
    known = dict(zip(definition.sources, shapes, strict=True))
    for each in _as_products(definition):
        found = contraction_of(each, tuple([known[name] for name in each.sources]))
        if found and (window := _window(found, 0) or _window(found, 1)):
            return window
    return None


def convolution(graph: Graph, stage: Stage) -> Convolution | None:
    """The stage as a convolution, if it sums products of floats over a 3 × 3 window of stride 1."""
    return _convolution(stage.definition, source_shapes(graph, stage))


def _unflattened(flat: Var, axes: Sequence[Var]) -> dict[Var, Affine]:
    return affine.unflatten(affine.value_of(flat), {axis: axis.extent for axis in axes})


def _gathered(term: Expr, point: dict[Var, Affine]) -> Expr:
    """`term` at a point. An axis that the point lacks has one step."""
    return normal.substitute(term, dict.fromkeys(normal.vars_in(term), affine.ZERO) | point)


def _is_zero_unless(term: Expr, test: Affine) -> bool:
    """Whether padding already makes `term` zero wherever `test` fails."""
    padded = term.op == "select" and term.args[2].op == "const" and term.args[2].value == 0
    tests = normal.conjuncts(term.args[0]) if padded else []
    return all(each.op == "test" for each in tests) and any(
        each.value.terms == test.terms and each.value.const <= test.const for each in tests
    )


def _tiles(found: Convolution, size: int, axes: tuple[Var, ...]) -> Definition:
    """The image's tiles. The last ones may overhang it, and are filled with zeros."""
    *places, t, g, c = axes
    extents = {axis: axis.extent for axis in found.batch}
    extents |= {side.axis: side.tiles(size) for side in found.sides}
    point = affine.unflatten(affine.value_of(t), extents)
    for side, place in zip(found.sides, places, strict=True):
        tile, phase = point[side.axis].divmod(side.dilation)
        point[side.reach] = (tile * size + affine.of(place)) * side.dilation + phase
    term = _gathered(
        found.image, point | _unflattened(g, found.groups) | _unflattened(c, found.inputs)
    )
    tests = affine.undecided([affine.below(point[e.reach], e.reach.extent) for e in found.sides])
    for test in [each for each in tests if not _is_zero_unless(term, each)]:
        term = zero_unless(normal.test(test), term)
    return Definition(axes, term.dtype, term)


def _filters(found: Convolution, axes: tuple[Var, ...], dtype: str) -> Definition:
    *places, g, c, o = axes
    point = _unflattened(g, found.groups) | _unflattened(c, found.inputs)
    for side, place in zip(found.sides, places, strict=True):
        point[side.tap] = (
            affine.of(place) if side.step > 0 else affine.below(affine.of(place), TAPS)
        )
    term = _gathered(found.filter, point | _unflattened(o, found.outputs))
    return Definition(axes, dtype, cast(term, dtype))


def _transformed(
    name: str, source: Definition, dim: int, transform: Transform, dtype: str | None = None
) -> Definition:
    """The stage `name`, multiplied by a matrix along one of its dimensions."""
    axes = [Var(axis.name, axis.extent) for axis in source.axes]
    axes[dim] = Var(axes[dim].name, len(transform.rows))

    def load(place: int) -> Expr:
        at = [affine.constant(place) if n == dim else affine.of(e) for n, e in enumerate(axes)]
        return Expr("load", source.dtype, tuple(map(normal.index, at)), name)

    operands = normal.index(affine.of(axes[dim])), *map(load, range(transform.inputs))
    term = Expr(TRANSFORM, source.dtype, operands, transform)
    return Definition(tuple(axes), dtype or term.dtype, cast(term, dtype or term.dtype))


def _copy(old: Definition, found: Convolution, size: int, name: str) -> Definition:
    """The old stage, which now takes each of its points from a tile."""

    def flat(axes: Sequence[Var]) -> Affine:
        return affine.flatten([found.values[e] for e in axes], [axis.extent for axis in axes])

    places, t = [], flat(found.batch)
    for side in found.sides:
        on_grid, phase = found.values[side.axis].divmod(side.dilation)
        tile, place = on_grid.divmod(size)
        places.append(place)
        t = t * side.tiles(size) + tile * side.dilation + phase
    at = (*places, t, flat(found.groups), flat(found.outputs))
    result = Expr("load", found.image.dtype, tuple(map(normal.index, at)), name)
    return Definition(old.axes, old.dtype, cast(result, old.dtype))


@lru_cache(maxsize=256)
def _definitions(
    old: Definition, shapes: Shapes, size: int, float64_filters: bool, names: WinogradStages
) -> tuple[Definition, ...]:
    """Returns the definitions of the new stages, and then that of the old one."""
    found, algorithm = _convolution(old, shapes), ALGORITHMS[size]
    assert found
    dtype, span = found.image.dtype, algorithm.image.inputs
    extents = {"t": found.tiles(size), "g": count(found.groups)}
    extents |= {"c": count(found.inputs), "o": count(found.outputs)}

    def axes(side: int, kinds: str) -> tuple[Var, ...]:
        return (Var("y", side), Var("x", side), *[Var(kind, extents[kind]) for kind in kinds])

    tiles = _tiles(found, size, axes(span, "tgc"))
    tiles_y = _transformed(names.tiles, tiles, 0, algorithm.image)
    tiles_yx = _transformed(names.tiles_y, tiles_y, 1, algorithm.image)
    filters = _filters(found, axes(TAPS, "gco"), "float64" if float64_filters else dtype)
    filters_y = _transformed(names.filters, filters, 0, algorithm.filter)
    filters_yx = _transformed(names.filters_y, filters_y, 1, algorithm.filter, dtype)
    y, x, t, g, o, c = axes(span, "tgoc")
    factors = (
        load_at(names.tiles_yx, dtype, (y, x, t, g, c)),
        load_at(names.filters_yx, dtype, (y, x, g, c, o)),
    )
    products = Definition((y, x, t, g, o), dtype, Expr("mul", dtype, factors), "add", (c,))
    results_y = _transformed(names.products, products, 0, algorithm.result)
    results_yx = _transformed(names.results_y, results_y, 1, algorithm.result)
    return (
        tiles, tiles_y, tiles_yx, filters, filters_y, filters_yx, products, results_y, results_yx,
        _copy(old, found, size, names.results_yx),
    )  # fmt: skip


def winograd(
    graph: Graph, stage: Stage, size: int, float64_filters: bool
) -> tuple[Graph, WinogradStages]:
    action = f"compute {stage.name} by Winograd's algorithm"
    refuse = legality.refusal(f"cannot {action}", stage.name)
    if stage.definition.where:
        raise refuse("it is padded, or in a scan's cell")
    if "float" not in stage.definition.term.dtype:
        raise refuse("the algorithm has fractions, so it needs floats")
    if convolution(graph, stage) is None:
        raise refuse("it is not a sum of products over a 3 × 3 window of stride 1")
    require_unscheduled(graph, stage, action)
    names = WinogradStages(
        *[unused_name(graph, f"{stage.name}.{part}") for part in WinogradStages._fields]
    )
    shapes = source_shapes(graph, stage)
    *added, copy = _definitions(stage.definition, shapes, size, float64_filters, names)
    return expanded(graph, stage, dict(zip(names, added, strict=True)), copy, action), names
