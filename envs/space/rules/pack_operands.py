"""Copies a tiled stage's operands into the order in which its register tile reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.schedule import caching, placement
from metaschedule.codegen.schedule.bounds import Nest
from metaschedule.codegen.schedule.layout import IndexMap
from metaschedule.envs.space import places
from metaschedule.envs.space.analysis import accesses, iterations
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


@dataclass(frozen=True)
class PackOperands:
    """Packing is `cache_read`, `transform_layout` and `compute_at`, at any level of the tiling."""

    def __call__(self, draft: Draft) -> Asking[None]:
        for name in list(draft.tilings):
            for tensor in draft.definition(name).sources:
                yield from self._pack(draft, name, tensor)

    def _pack(self, draft: Draft, name: str, tensor: str) -> Asking[None]:
        s, tiling = draft.schedule, draft.tilings[name]
        nest = s.nests[name]
        reads = [read.indices for read in nest.reads if read.tensor == tensor]
        indices = [index for index in reads[0] if index is not None]
        if len(reads) > 1 or len(indices) < len(reads[0]) or name in draft.lane_partials:
            return
        used = {var.name: var for index in indices for var in index.vars}
        var = next((used[e] for e in (tiling.vector, *tiling.rows[::-1]) if e in used), None)
        dim = _panel_dimension(indices, var) if var else None
        stage = s.graph.stages[name]
        if var is None or dim is None:
            return
        strides = next(each for each in accesses(draft, name)[1:] if each.tensor == tensor).strides
        step = next((strides.get(v.name) for v, e in zip(nest.vars[::-1], stage.loops[::-1], strict=True)
                     if e.reduces and v.name in strides), 0)  # fmt: skip
        in_lanes = var.name == tiling.vector
        gathers = in_lanes and strides[var.name] != 1
        if not gathers and step in (0, var.extent):
            return  # it is read in order as it is

        size, work = math.prod(s.graph.tensor_type(tensor)[0]), iterations(stage.definition)
        found = {
            label: place
            for label, place in places.places_of_copy(draft, tensor, name, tiling.outer).items()
            if work >= (1.5 if gathers else MIN_REUSE) * size * place.recompute
        }
        if not found or not placement.is_legal(
            caching.cache_read, s.graph, tensor, "global", [stage]
        ):
            return
        weights = [places.appeal(draft, place, size, work) for place in found.values()]
        # An operand that streams through whole cache lines, or is small, seldom gains.
        needless = (step == 1 and not in_lanes) or found.get(
            places.ROOT, next(iter(found.values()))
        ).nbytes < draft.target.caches[0]
        unpacked = 0.02 * sum(weights) if gathers else 5 * sum(weights) + 0.5 if needless else 0.3
        label = yield Decision(
            f"{name.removesuffix('.global')}.pack.{tensor}", "pack", [NONE, *found], [unpacked, *weights],
            name, effect=lambda at: found[at].effect if at in found else Effect(),
        )  # fmt: skip
        if label != NONE:
            layout = _layout(nest, indices, dim, var.extent)
            cache = s.cache_read(tensor, "global", [name])
            s[cache].transform_layout(layout)
            places.move(draft, cache, label, found)
            draft.packs.add(cache)
