"""One load or store of a statement: how wide it is, how often it runs, and what each run costs."""

from __future__ import annotations

from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.cuda.plan import TILE, VECTOR_BYTES, WARP
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import gcd
from metaschedule.cost_model.features.cuda import warp
from metaschedule.cost_model.features.cuda.given import (
    FRAGMENT,
    GLOBAL,
    LOCAL,
    SECTOR,
    WORD,
    Buffer,
    Loop,
    decoded,
)
from metaschedule.cost_model.features.cuda.reuse import distinct
from metaschedule.cost_model.features.cuda.statement import Statement, count_among
from metaschedule.cost_model.features.cuda.warp import Request

MOST_HOISTED = 16  # loads that leave a loop in which they do not vary
SCATTERED = 67  # elements between the lanes of a gather, which puts each in a line of its own


@compiled_class
class Access:
    buffer: Buffer
    writes: bool
    offset: Form
    statement: Statement
    indexed: bool  # its offset is known only at run time, so it cannot be a register
    width: int  # elements in a request, for each lane
    requests: float  # of one warp
    request: Request

    @property
    def space(self) -> int:
        return LOCAL if self.buffer.scope == FRAGMENT else self.buffer.scope

    @property
    def nbytes(self) -> int:
        return self.width * self.buffer.size

    @property
    def sectors(self) -> float:
        """The sectors of global memory that a block asks for."""
        return self.requests * self.statement.active.warps * self.request.sectors


@compiled
def position(loops: list[Loop]) -> Form:
    """The number of the current iteration of nested `loops`."""
    return forms.flattened([each.form for each in loops], [each.extent for each in loops])


@compiled
def offset_in(buffer: Buffer, indices: list[Form], gathered: list[int], at: Statement) -> Form:
    """The offset of an access. An index from data differs for each thread and each iteration."""
    offset, size, copies = forms.constant(0), buffer.elements, empty(Loop)
    for dim, base in enumerate(decoded(buffer.base)):
        index = indices[dim].plus(base, -1)
        if dim in gathered:
            anywhere = position(at.loops + at.bound)
            index = forms.divided(anywhere.times(SCATTERED), buffer.extents[dim])[1]
        offset.add(index, buffer.strides[dim])
    offset = forms.recombined(offset)
    for dim in buffer.threads:
        copies = copies + [each for each in at.bound if each.dim == dim and each.extent > 1][-1:]
    for loop in (buffer.virtual + copies)[::-1] if buffer.scope != FRAGMENT else empty(Loop):
        offset, size = offset.plus(loop.form, size), size * loop.extent
    return offset


@compiled
def _width(offset: Form, size: int, at: Statement, writes: bool, tested: list[int]) -> int:
    """The elements of one vector access.

    A store needs a vectorized loop. For a load, any unrolled loop along a row is enough.
    """
    for loop in at.loops[::-1]:
        level = loop.level
        if offset.stride(level) != 1 or level in at.guarded or level in tested:
            continue
        if level == at.vector or not (writes or len(tested) > 0):
            most = gcd(gcd(VECTOR_BYTES // size, loop.copies), gcd(loop.extent, offset.const))
            for term in offset.plus(loop.form, -1).terms:
                most = gcd(most, term.k) if term.atom.hi else most
            return most
    return 1


@compiled
def _shared_loads(offset: Form, at: Statement, depth: int) -> float:
    """The elements that a thread asks for, if equal loads are made once."""
    running, covered, reached = empty(Loop), 1.0, 1.0
    for loop in at.loops[::-1]:
        if loop.depth < max(depth, at.role.outer) or loop.level in at.guarded:
            break
        if offset.uses(loop.level):
            running.append(Loop(loop.level, loop.copies))
            covered, reached = covered * loop.copies, reached * loop.copies
            if loop.turns > 1:
                break
        elif loop.turns == 1 or reached <= MOST_HOISTED:
            covered *= loop.extent
        else:
            covered *= loop.copies
            break
    return at.trips / covered * (distinct(offset, running, 1) if len(running) > 1 else reached)


@compiled
def _request(buffer: Buffer, offset: Form, width: int, at: Statement) -> Request:
    across, bound, size = forms.constant(0), [each.level for each in at.bound], buffer.size
    shift = gcd(SECTOR, offset.const * size)
    for term in offset.terms:
        if count_among([term], bound)[0]:
            across.terms.append(term)
        elif abs(term.k) >= width:
            shift = gcd(shift, term.k * size)
    addresses = warp.values(across.times(size), at.active.first, at.bound, at.block)
    if buffer.scope == GLOBAL:
        return warp.from_sectors(addresses, shift)
    return warp.from_banks(addresses, width * size)


@compiled
def access(buffer: Buffer, offset: Form, at: Statement, writes: bool, tested: list[int]) -> Access:
    """Describes an access. `tested` are the loops in the condition of a load under a branch."""
    size, indexed = buffer.size, False
    if buffer.scope == FRAGMENT:
        for loop in at.loops:
            indexed |= loop.turns > 1 and offset.uses(loop.level)
        words = 1 if at.in_tile else TILE * TILE // WARP * size // WORD
        count = _shared_loads(offset, at, buffer.depth) * words * indexed
        return Access(buffer, writes, offset, at, indexed, 1, count, Request(WORD, 1))
    offset = at.in_lane(offset)
    elements = at.trips if tested else _shared_loads(offset, at, buffer.depth)
    if buffer.scope == LOCAL:
        request = Request(size * at.active.lanes / SECTOR, max(size // WORD, 1))
        return Access(buffer, writes, offset, at, at.varies(offset.terms), 1, elements, request)
    width = _width(offset, size, at, writes, tested)
    request = _request(buffer, offset, width, at)
    return Access(buffer, writes, offset, at, True, width, max(elements / width, 1), request)
