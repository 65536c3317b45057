"""One load or store of a statement: how wide it is, how often it runs, and what each run costs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.cuda.plan import TILE, VECTOR_BYTES, WARP, Home
from metaschedule.codegen.schedule.stage import FRAGMENT, GLOBAL, LOCAL, THREADS
from metaschedule.cost_model.features.cuda import warp
from metaschedule.cost_model.features.cuda.reuse import distinct
from metaschedule.cost_model.features.cuda.statement import Statement
from metaschedule.cost_model.features.cuda.warp import SECTOR, WORD, Request

MOST_HOISTED = 16  # loads that leave a loop in which they do not vary
SCATTERED = 67  # elements between the lanes of a gather, which puts each in a line of its own
_QUARTER_ROWS = 8


class Buffer(NamedTuple):
    name: str
    home: Home
    size: int  # bytes of an element
    depth: int = 0  # how many loops are outside it: each of their iterations fills it anew


class Access(NamedTuple):
    buffer: Buffer
    writes: bool
    offset: Affine
    statement: Statement
    indexed: bool  # its offset is known only at run time, so it cannot be a register
    width: int  # elements in a request, for each lane
    requests: float  # of one warp
    request: Request

    @property
    def space(self) -> str:
        return LOCAL if self.buffer.home.space == FRAGMENT else self.buffer.home.space

    @property
    def nbytes(self) -> int:
        return self.width * self.buffer.size

    @property
    def sectors(self) -> float:
        """The sectors of global memory that a block asks for."""
        return self.requests * self.statement.active.warps * self.request.sectors


def offset_in(buffer: Buffer, indices: Sequence[Affine | None], statement: Statement) -> Affine:
    """The offset of an access. An index from data differs for each thread and each iteration."""
    home, local = buffer.home, list[Affine]()
    for index, base in zip(indices, home.box.base, strict=True):
        if index is None:
            moving = [*[each.var for each in statement.levels], *[v for v, _ in statement.bound]]
            anywhere = affine.position(moving)
            local.append(anywhere * SCATTERED % home.box.extents[len(local)])
        else:
            local.append(index.plus(base, -1) if base.terms or base.const else index)
    offset, size = affine.strided(local, home.strides), home.size
    if home.space != FRAGMENT and (home.threads or home.virtual):
        threads = {THREADS[dim]: var for var, dim in statement.bound if var.hi}
        for var in [*[threads[t] for t in home.threads[::-1] if t in threads], *home.virtual[::-1]]:
            offset, size = offset.plus(affine.of(var), size), size * var.extent
    return offset


def _width(offset: Affine, size: int, at: Statement, writes: bool, tested: Collection[Var]) -> int:
    """The elements of one vector access.

    A store needs a vectorized loop. For a load, any unrolled loop along a row is enough.
    """
    for each in reversed(at.levels):
        var = each.var
        if offset.terms.get(var) == 1 and (var is at.vector or not (writes or tested)):
            if var in at.guarded or var in tested or offset.stride(var) != 1:
                continue
            most = math.gcd(VECTOR_BYTES // size, each.copies, var.extent)
            return affine.alignment(offset - affine.of(var), most)
    return 1


def _shared_loads(offset: Affine, at: Statement, depth: int) -> float:
    """The elements that a thread asks for, if equal loads are made once."""
    used, counts = offset.vars, dict[Var, int]()
    covered, reached = 1.0, 1
    for each in reversed(at.levels):
        var = each.var
        if each.depth < max(depth, at.outer) or var in at.guarded:
            break
        if var in used:
            counts[var] = each.copies
            covered, reached = covered * each.copies, reached * each.copies
            if each.turns > 1:
                break
        elif each.turns == 1 or reached <= MOST_HOISTED:
            covered *= var.extent
        else:
            covered *= each.copies
            break
    return at.trips / covered * (distinct(offset, counts) if len(counts) > 1 else reached)


def access(
    buffer: Buffer, offset: Affine, at: Statement, writes: bool, tested: Collection[Var] = ()
) -> Access:
    """Describes an access. `tested` are the loops in the condition of a load under a branch."""
    space, size, lanes = buffer.home.space, buffer.size, at.active.lanes
    if space == FRAGMENT:
        indexed = any(each.turns > 1 and each.var in offset.vars for each in at.levels)
        words = 1 if at.in_tile else TILE * TILE // WARP * size // WORD
        count = _shared_loads(offset, at, buffer.depth) * words if indexed else 0
        return Access(buffer, writes, offset, at, indexed, 1, count, Request(WORD, 1))
    offset = offset.substitute(at.in_tile) if at.in_tile else offset
    elements = at.trips if tested else _shared_loads(offset, at, buffer.depth)
    if space == LOCAL:
        indexed = not at.unrolled.issuperset(offset.vars)
        request = Request(size * lanes / SECTOR, max(size // WORD, 1))
        return Access(buffer, writes, offset, at, indexed, 1, elements, request)
    width = _width(offset, size, at, writes, tested)
    bound = {var for var, _ in at.bound}
    across = {atom: k * size for atom, k in offset.terms.items() if not bound.isdisjoint(atom.vars)}
    if space == GLOBAL:
        others = [k * size for a, k in offset.terms.items() if a not in across and abs(k) >= width]
        shift = math.gcd(SECTOR, offset.const * size, *others)
        request = warp.global_request(Affine(across), shift, at.bound, at.block, lanes)
    else:
        request = warp.shared_request(Affine(across), width * size, at.bound, at.block, lanes)
    count = max(elements / width, 1)
    return Access(buffer, writes, offset, at, True, width, count, request)


def matrix_load(buffer: Buffer, offset: Affine, at: Statement) -> Access:
    """Describes an `ldmatrix`, which reads four quarters of a tile with no bank conflict."""
    return Access(buffer, False, offset, at, True, _QUARTER_ROWS, at.trips, Request(0, 4))
