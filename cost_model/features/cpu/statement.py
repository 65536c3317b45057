"""The loops around a stage's statement, as the CPU back end will unroll and vectorize them."""

from __future__ import annotations

from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.graph import PARALLEL, SERIAL, UNROLL, VECTOR, Box, Loop, Nest
from metaschedule.codegen.lowering import unrolling
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div
from metaschedule.cost_model.features.cpu.footprint import Move, Stream, stream_of


@compiled_class
class Unrolled:
    loop: Loop
    copies: int  # of the statement


@compiled_class
class Statement:
    """Only loops of several iterations count, those of the stage's hosts included."""

    loops: list[Loop]
    positions: list[int]  # in `loops`, by level
    trips: list[float]  # how often each loop starts, and at last the statement
    unrolled: list[Unrolled]  # the innermost loops
    rolled: list[int]  # the trips of the stage's loops that are left in the code, innermost first
    first_own: int = 0
    vector: Loop | None = None
    accumulators: int = 1
    depth: int = 1  # the steps of a reduction for which those stay in registers,
    held: int = 0  # and the loops

    def stride_of(self, offset: Form) -> int:
        """From lane to lane."""
        return offset.stride(self.vector.level) if self.vector else 0

    def stream(self, offset: Form, width: int) -> Stream:
        moves = [
            Move(self.positions[term.atom.innermost], abs(term.k), term.atom.hi + 1)
            for term in offset.terms
            if term.atom.hi
        ]
        return stream_of(width, moves, len(self.loops))

    def _unroll(self, loop: Loop, lanes: int) -> None:
        count = unrolling.vector_count(loop.extent, lanes)
        if not self.rolled and loop.kind in (VECTOR, UNROLL):
            copies = unrolling.unrolled_copies(loop.extent, loop.unroll_factor)
            if loop.kind == VECTOR:
                copies = unrolling.vector_copies(loop.extent, lanes)
            self.unrolled.append(Unrolled(loop, copies))
            count = ceil_div(count, copies)
        if count > 1:
            self.rolled.append(count)

    def _accumulate(self, inside_out: list[Loop], lanes: int) -> None:
        count = 1
        for n, loop in enumerate(inside_out):
            if not loop.spatial:
                self.held, self.accumulators, self.depth = n, count, self.depth * loop.extent
                continue
            is_vector = loop is self.vector
            count *= unrolling.vector_count(loop.extent, lanes if is_vector else 1)
            is_long = is_vector and not unrolling.unrolls_vectors(loop.extent, lanes)
            if not unrolling.holds_accumulators(
                loop.kind not in (SERIAL, PARALLEL) and not is_long, count
            ):
                break


@compiled
def statement_of(nest: Nest, lanes: int) -> Statement:
    made = Statement(empty(Loop), empty(int), [1.0], empty(Unrolled), empty(int))
    for loop in nest.loops:
        made.positions.append(len(made.loops))
        if loop.extent > 1:
            made.loops.append(loop)
            made.trips.append(made.trips[-1] * loop.extent)
            made.first_own += loop.level < nest.first
            made.vector = loop if loop.kind == VECTOR else made.vector
    inside_out = made.loops[made.first_own :][::-1]
    for loop in inside_out:
        made._unroll(loop, lanes if loop is made.vector else 1)
    made._accumulate(inside_out, lanes)
    return made


@compiled
def offset_in(box: Box, indices: list[Form | None]) -> Form:
    """Where an access is in its buffer. An index that is not affine counts as 0."""
    local = empty(Form)
    for dim, index in enumerate(indices):
        base = box.base[dim]
        local.append((index.plus(base, -1) if base.terms else index) if index else forms.ZERO)
    return forms.flattened(local, box.extents)
