"""Copies a tiled stage's operands into the order in which its register tile reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.schedule.bounds import Nest
from metaschedule.codegen.schedule.layout import IndexMap
from metaschedule.envs.space import places
from metaschedule.envs.space.analysis import strides
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect

NONE = "none"
MIN_REUSE = 3  # uses of each copied element, below which a contiguous operand is not worth copying


def _panel_dimension(indices: list[Affine], var: Var) -> int | None:
    """The one dimension that `var` walks through, a whole aligned panel at a time."""
    dims = [dim for dim, index in enumerate(indices) if var in index.vars]
    if len(dims) != 1 or indices[dims[0]].stride(var) != 1:
        return None
    index = indices[dims[0]]
    others = [index.const, *(k for atom, k in index.terms.items() if atom is not var)]
    return dims[0] if all(k % var.extent == 0 for k in others) else None


@lru_cache(maxsize=4096)
def _panels(before: tuple[int, ...], dim: int, after: tuple[int, ...], width: int) -> IndexMap:
    return IndexMap.of(
        lambda *i: (
            *(i[d] for d in before),
            i[dim] // width,
            *(i[d] for d in after),
            i[dim] % width,
        ),
        len(before) + 1 + len(after),
    )


def _layout(nest: Nest, indices: list[Affine], dim: int, width: int) -> IndexMap:
    """Dimensions that the reduction walks go inside the panel, in the order of its loops."""
    loops = zip(nest.vars, nest.stage.loops, strict=True)
    summed = {var: n for n, (var, loop) in enumerate(loops) if loop.reduces}
    depths = {
        d: max([summed.get(var, -1) for var in index.vars], default=-1)
        for d, index in enumerate(indices)
        if d != dim
    }
    after = sorted((d for d in depths if depths[d] >= 0), key=depths.__getitem__)
    return _panels(tuple(d for d in depths if depths[d] < 0), dim, tuple(after), width)


class _Operand(NamedTuple):
    """A read that the register tile could take from panels, `var` wide along dimension `dim`."""

    indices: list[Affine]
    var: Var
    dim: int
    gathers: bool  # as it is stored, its lanes are not neighbours
    streams: bool  # as it is stored, each row of the tile reads whole cache lines


def _packable(draft: Draft, nest: Nest, tensor: str) -> _Operand | None:
    """None if the operand cannot be cut into panels, or is read in their order already."""
    tiling = draft.tilings[nest.stage.name]
    first, *others = (read.indices for read in nest.reads if read.tensor == tensor)
    indices = [index for index in first if index is not None]
    used = {var.name: var for index in indices for var in index.vars}
    var = next((used[e] for e in (tiling.vector, *tiling.rows[::-1]) if e in used), None)
    if others or len(indices) < len(first) or var is None:
        return None
    dim = _panel_dimension(indices, var)
    if dim is None:
        return None
    summed = [v for v, loop in zip(nest.vars, nest.stage.loops, strict=True) if loop.reduces]
    steps = strides(indices, draft.schedule.graph.tensor_type(tensor)[0], {var, *summed})
    step = next((steps[each.name] for each in reversed(summed) if each.name in steps), 0)
    in_lanes = var.name == tiling.vector
    gathers = in_lanes and steps[var.name] != 1
    if not gathers and step in (0, var.extent):
        return None
    return _Operand(indices, var, dim, gathers, step == 1 and not in_lanes)


def _pack(draft: Draft, nest: Nest, tensor: str, operand: _Operand) -> Asking[None]:
    s, name = draft.schedule, nest.stage.name
    size, work = math.prod(s.graph.tensor_type(tensor)[0]), nest.stage.definition.iterations
    everywhere = places.places_of_copy(
        draft, tensor, nest, operand.indices, draft.tilings[name].outer
    )
    copies = work / (size * (MIN_REUSE / 2 if operand.gathers else MIN_REUSE))
    found = {label: place for label, place in everywhere.items() if place.recompute <= copies}
    source = s.graph.stages.get(tensor)
    if not found or (source and source.attachment) or nest.host:
        return
    weights = [places.appeal(draft, place, size, work) for place in found.values()]
    unpacked = 0.3
    if operand.gathers:
        unpacked = 0.02 * sum(weights)
    elif operand.streams or everywhere[places.ROOT].nbytes < draft.target.caches[0]:
        unpacked = 5 * sum(weights) + 0.5
    label = yield Decision(
        f"{draft.tilings[name].label}.pack.{tensor}",
        "pack",
        [NONE, *found],
        [unpacked, *weights],
        name,
        effect=lambda at: found[at].effect if at in found else Effect(),
    )
    if label != NONE:
        cache = s.cache_read(tensor, "global", [name])
        s[cache].transform_layout(_layout(nest, operand.indices, operand.dim, operand.var.extent))
        places.move(draft, cache, label, found)
        draft.packs.add(cache)


@dataclass(frozen=True)
class PackOperands:
    """Packing is `cache_read`, `transform_layout` and `compute_at`, at any level of the tiling."""

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in [each for each in draft.tilings if each not in draft.lane_partials]:
            nest = draft.schedule.nests[name]  # packing one operand changes nothing for another
            for tensor in draft.definition(name).sources:
                if operand := _packable(draft, nest, tensor):
                    yield from _pack(draft, nest, tensor, operand)
