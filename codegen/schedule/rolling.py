"""Plans a rolling buffer: a producer keeps what later iterations read, and computes the rest.

Reading guide. A *chain* is one or more serial loops around the producer that together slide its box
along one dimension, in equal steps that are shorter than the box. After the chain's first
iteration, only the last `step` elements of that dimension are new. The buffer is allocated outside
the outermost chain. It wraps around in that chain's dimension, and covers all iterations in the
others. If a loop inside that chain does not move the box, only its first iteration computes.

This relies on all earlier iterations having run, so no enclosing guard may skip them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.schedule.legality import refusal
from metaschedule.codegen.schedule.stage import FRAGMENT, SERIAL, UNROLL, Loop, Stage


class Window(NamedTuple):
    depth: int  # how many loops stand outside the buffer
    spans: list[tuple[Affine, int]]  # (start, extent) of all that is computed inside those loops
    ring: int  # the dimension that wraps around
    size: int  # the extent of that dimension
    fresh: list[Affine]  # the conditions that a point is new
    share: float  # the fraction of the points that are new


def _runs_from_start(chain: Sequence[Var], guards: Sequence[Affine]) -> bool:
    """Whether every guard that admits an iteration of the chain admits all earlier ones too."""
    position = affine.position(chain)
    for guard in guards:
        step = guard.stride(chain[-1])
        if step is None or step > 0:
            return False
        if any(guard.stride(var) != step * position.terms[var] for var in chain):
            return False
    return True


def _chain(
    bases: Sequence[Affine], extent: int, dim: int, loops: Sequence[Var], guards: Sequence[Affine]
) -> list[Var]:
    base = bases[dim]
    others = {var for n, each in enumerate(bases) if n != dim for var in each.vars}
    movers = [var for var in loops if var in base.vars]
    step = base.stride(movers[-1]) if movers else 0
    if not step or not 0 < step < extent:
        return []
    for chain in (movers[start:] for start in range(len(movers))):
        even = all(base.stride(var) == step * affine.position(chain).terms[var] for var in chain)
        if even and others.isdisjoint(chain) and _runs_from_start(chain, guards):
            return chain
    return []


def window(
    stage: Stage,
    bases: Sequence[Affine],
    extents: Sequence[int],
    outer: Sequence[tuple[Var, Loop]],
    guards: Sequence[Affine],
) -> Window:
    """Plans the buffer of a stage whose box is at `bases`, inside `outer` loops with `guards`."""
    refuse = refusal(f"{stage.name} cannot be a rolling buffer", stage.name)
    if not stage.computed_at:
        raise refuse("it must be computed at a loop of its consumer")
    if stage.settings.buffers > 1 or stage.scope == FRAGMENT:
        raise refuse("it is double-buffered, or a fragment")
    loops: list[Var] = []
    for var, loop in outer:
        if var.hi:
            loops = [*loops, var] if loop.kind in (SERIAL, UNROLL) else []
    found = {dim: _chain(bases, extent, dim, loops, guards) for dim, extent in enumerate(extents)}
    chains = {dim: chain for dim, chain in found.items() if chain}
    if not chains:
        raise refuse(
            "no serial loop around it slides its region forward by less than its size, starting "
            "from that loop's first iteration"
        )
    ring = min(chains, key=lambda dim: loops.index(chains[dim][0]))
    loops = loops[loops.index(chains[ring][0]) :]
    fresh, share = list[Affine](), 1.0
    for dim, chain in chains.items():
        count, extent = math.prod([var.extent for var in chain]), extents[dim]
        kept = extent - bases[dim].terms[chain[-1]]
        is_first = (-affine.position(chain) + count) // count
        fresh.append(affine.of(stage.definition.axes[dim]) - bases[dim] + (is_first - 1) * kept)
        share *= 1 - kept * (count - 1) / (extent * count)
    for var in loops:
        if not any(var in base.vars for base in bases) and _runs_from_start([var], guards):
            fresh.append(-affine.of(var))
            share /= var.extent
    swept = [base.sweep(set(loops)) for base in bases]
    spans = [(start, span + n - 1) for (start, span), n in zip(swept, extents, strict=True)]
    leading = next((n for n, var in enumerate(loops) if var not in chains[ring]), len(loops))
    size = bases[ring].span(set(loops[leading:])) + extents[ring] - 1
    depth = [var for var, _ in outer].index(loops[0])
    return Window(depth, spans, ring, size, fresh, share)
