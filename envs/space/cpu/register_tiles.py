"""The register tiles that suit a reduction on a target, each with a rough merit from 0 to 1."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from metaschedule.codegen.lowering.unrolling import most_vector_copies
from metaschedule.codegen.target import Target
from metaschedule.envs.space.analysis import accesses, ceil_div, fill, packs_for_free, points
from metaschedule.envs.space.draft import Draft
from metaschedule.envs.space.memory import per_graph
from metaschedule.envs.space.rules.tile_tree import Tiles, tree_of

LATENCY = 4  # cycles of a multiply-add, and so the least that a step of a tile can take
KEEP_AXIS, KEEP_TILE = 0.4, 0.6  # of the best merit


@per_graph
def axis_merits(draft: Draft, name: str) -> dict[str, float]:
    """How well each data-parallel loop would fill vectors, less what strided access would cost."""
    definition, nest = draft.definition(name), draft.schedule.nests[name]
    lanes, depth = draft.target.lanes(definition.dtype), points(definition.reduce_axes)
    loops = zip(nest.vars, nest.stage.loops, strict=True)
    extents = {var.name: var.extent for var, loop in loops if not loop.reduces and var.extent > 1}
    write, *reads = accesses(draft, name)
    merits = {}
    for loop, extent in extents.items():
        cost = 1.0 if write.strides.get(loop) == 1 else 1.05 + 2 * lanes / depth
        for read in reads:
            stride = read.strides.get(loop, 0)
            if stride not in (0, 1) and not packs_for_free(draft, name, read.tensor, loop):
                reuse = math.prod([n for other, n in extents.items() if other not in read.strides])
                gather = 0.5 if stride == 2 else lanes
                cost += min(gather, 1.5 * lanes / reuse)  # packing pays that once for all its uses
        merits[loop] = fill(extent, lanes) / cost
    return merits


def good_axes(draft: Draft, name: str) -> dict[str, float]:
    merits = axis_merits(draft, name)
    return {k: merit for k, merit in merits.items() if merit >= KEEP_AXIS * max(merits.values())}


def _shapes(limits: list[int], budget: int) -> Iterator[tuple[int, ...]]:
    """Extents for the loops beside the vector: at most two over 1, with a product in budget."""
    yield (1,) * len(limits)
    for count in (1, 2):
        for chosen in itertools.combinations(range(len(limits)), count):
            ranges = [range(2, min(limits[n], budget) + 1) for n in chosen]
            for sizes in itertools.product(*ranges):
                if math.prod(sizes) <= budget:
                    picked = dict(zip(chosen, sizes, strict=True))
                    yield tuple(picked.get(n, 1) for n in range(len(limits)))


@lru_cache(maxsize=1024)
def tiles(
    extents: tuple[int, ...],
    uses: tuple[tuple[bool, ...], ...],
    exact: tuple[bool, ...],
    widths: tuple[int, ...],
    lanes: int,
    target: Target,
) -> Tiles:
    """Tiles over loops of `extents`, the vector loop first.

    `uses` says which loops each read depends on, `exact` which loops a tile must divide, and
    `widths` the vector extents to consider, if not all.
    """

    def step_cycles(sizes: Any) -> float:
        counts = (ceil_div(sizes[0], lanes), *sizes[1:])
        loads = sum(math.prod(itertools.compress(counts, used)) for used in uses)
        work = math.prod(counts)
        return max(work / target.vector_pipes, loads / 2, LATENCY) + 0.1 * loads

    most = most_vector_copies(extents[0], lanes)
    found = {}
    for width in widths or [min(n * lanes, extents[0]) for n in range(1, most + 1)]:
        vectors = ceil_div(width, lanes)
        budget = max((target.registers - 1) // vectors - 1, 1)  # one row of operands stays loaded
        for rows in _shapes(list(extents[1:]), budget):
            sizes = (width, *rows)
            parts = [divmod(extent, size) for extent, size in zip(extents, sizes, strict=True)]
            if any(rest and must for (_, rest), must in zip(parts, exact, strict=True)):
                continue
            runs = [
                [(size, whole), (rest, 1)][: 1 + bool(rest)]
                for size, (whole, rest) in zip(sizes, parts, strict=True)
            ]
            cycles = sum(
                step_cycles([size for size, _ in each]) * math.prod([n for _, n in each])
                for each in itertools.product(*runs)
            )
            simple = 0.97 if sum(size > 1 for size in rows) > 1 else 1
            found[sizes] = simple * math.prod(extents) / (lanes * target.vector_pipes * cycles)
    if not found:  # no whole number of vectors divides the loop, so take part of one
        return tiles(extents, uses, exact, (math.gcd(extents[0], lanes),), lanes, target)
    best = max(found.values())
    return tree_of({sizes: merit for sizes, merit in found.items() if merit >= KEEP_TILE * best})
