"""Copies a tiled stage's operands into the order in which its register tile reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.schedule.bounds import Nest
from metaschedule.codegen.schedule.index_map import IndexMap
from metaschedule.envs.space import places
from metaschedule.envs.space.analysis import only_read, panel_dimension, strides
from metaschedule.envs.space.constants import ahead
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect, Tiling

NONE = "none"
MIN_REUSE = 3  # uses of each copied element, below which a contiguous operand is not worth copying
PANELS, BLOCKS = "panels", "blocks"
Cut: TypeAlias = tuple[int, int]  # a dimension that the reduction takes in blocks, and their size


@lru_cache(maxsize=4096)
def _panels(
    before: tuple[int, ...], dim: int, after: tuple[int, ...], width: int, cut: Cut | None
) -> IndexMap:
    return IndexMap.of(
        lambda *i: (
            *(i[d] for d in before),
            *([i[cut[0]] // cut[1]] if cut else []),
            i[dim] // width,
            *(i[d] % cut[1] if cut and d == cut[0] else i[d] for d in after),
            i[dim] % width,
        ),
        len(before) + 1 + len(after),
    )


def _layout(nest: Nest, operand: _Operand, cut: Cut | None = None) -> IndexMap:
    """Dimensions that the reduction walks go inside the panel, in the order of its loops. With a
    `cut`, all the panels of one of its blocks come before those of the next."""
    indices, dim, width = operand.indices, operand.dim, operand.var.extent
    loops = zip(nest.vars, nest.stage.loops, strict=True)
    summed = {var: n for n, (var, loop) in enumerate(loops) if loop.reduces}
    depths = {
        d: max([summed.get(var, -1) for var in index.vars], default=-1)
        for d, index in enumerate(indices)
        if d != dim
    }
    after = sorted((d for d in depths if depths[d] >= 0), key=depths.__getitem__)
    return _panels(tuple(d for d in depths if depths[d] < 0), dim, tuple(after), width, cut)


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
    indices = only_read(nest, tensor) or []
    used = {var.name: var for index in indices for var in index.vars}
    var = next((used[e] for e in (tiling.vector, *tiling.rows[::-1]) if e in used), None)
    if var is None:
        return None
    dim = panel_dimension(indices, var)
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
    elif operand.streams or everywhere[places.ROOT].nbytes < draft.target.on_chip_bytes[0]:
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
        s[cache].transform_layout(_layout(nest, operand))
        places.move(draft, cache, label, found)
        draft.packs.add(cache)


def _cut(nest: Nest, tiling: Tiling, operand: _Operand) -> Cut | None:
    """The dimension that the reduction's outer loop moves through, a whole block at a time."""
    passes = [var for var, loop in nest.loops if loop.reduces and loop.name in tiling.outer]
    for dim, index in enumerate(operand.indices):
        size = index.stride(passes[0]) if passes and dim != operand.dim else None
        if size and size > 1:
            rest = index.plus(affine.of(passes[0]), -size)
            if rest.lo >= 0 and rest.hi < size:
                return dim, size
    return None


def _pack_ahead(draft: Draft, nest: Nest, tensor: str, operand: _Operand) -> Asking[None]:
    """That costs a call nothing, so no place in the loops could be better, nor could a gather."""
    s, name = draft.schedule, nest.stage.name
    tiling = draft.tilings[name]
    weights = {places.ROOT: 1.0} if operand.gathers else {NONE: 0.03, places.ROOT: 1.0}
    label = yield Decision(
        f"{tiling.label}.pack.{tensor}", "pack", list(weights), list(weights.values()), name
    )
    if label == NONE:
        return
    if cut := _cut(nest, tiling, operand):
        order = yield Decision(
            f"{tiling.label}.layout.{tensor}", "order", (PANELS, BLOCKS), (1, 2), name
        )
        cut = cut if order == BLOCKS else None
    cache = s.cache_read(tensor, "global", [name])
    s[cache].transform_layout(_layout(nest, operand, cut))
    draft.packs.add(cache)


@dataclass(frozen=True)
class PackOperands:
    """Packing is `cache_read`, `transform_layout` and `compute_at`, at any level of the tiling.
    A constant is packed ahead of time, however few its uses."""

    def __call__(self, draft: Draft) -> Asking[None]:
        known = ahead(draft)
        for name in [e for e in draft.tilings if e not in draft.lane_partials and e not in known]:
            nest = draft.schedule.nests[name]  # packing one operand changes nothing for another
            for tensor in draft.definition(name).sources:
                if operand := _packable(draft, nest, tensor):
                    pack = _pack_ahead if tensor in known else _pack
                    yield from pack(draft, nest, tensor, operand)
