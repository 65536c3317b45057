"""Permutes the 16-byte pieces in a shared tile's rows, so that `ldmatrix` has no bank conflict.

Padded rows have none either, but a copy from a line of global memory then straddles two of shared
memory, and L2 is asked for it twice.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.cuda.lower import Entry
from metaschedule.codegen.cuda.plan import LANES
from metaschedule.codegen.cuda.tensor_cores import MATRIX_LOADS, ROW_HALVES
from metaschedule.codegen.language.expr import walk
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Buffer, Call, Store

PIECES_IN_LINE = 8  # which is one word of each bank


class Swizzle(NamedTuple):
    """An offset `x` becomes `x ^ (x >> shift & mask)`. Adding `period` commutes with that."""

    shift: int
    mask: int
    period: int


def for_pitch(pitch: int) -> Swizzle | None:
    """The swizzle for rows that are `pitch` halves apart. An odd number of pieces needs none."""
    pieces = pitch // ROW_HALVES
    even = pieces & -pieces
    ways, line = min(even, PIECES_IN_LINE), max(even, PIECES_IN_LINE)
    if ways < 2:
        return None
    return Swizzle(line.bit_length() - 1, (ways - 1) * ROW_HALVES, line * ways * ROW_HALVES)


def swizzles(entry: Entry) -> dict[Buffer, Swizzle]:
    """The swizzle of each buffer that `ldmatrix` reads, unless something gathers from it."""
    pitches: dict[Buffer, int] = {}
    gathered = set[Buffer]()
    for each in tree.statements(entry.body):
        if isinstance(each, Store):
            gathered |= {e.value for e in walk(each.value) if e.op == "load" and len(e.args) > 1}
        elif isinstance(each, Call) and each.op in MATRIX_LOADS:
            buffer, offset = each.places[1]
            origin = dict.fromkeys(offset.vars, affine.ZERO)
            second = origin | {entry.indices[LANES]: affine.constant(1)}
            pitch = offset.substitute(second).const - offset.substitute(origin).const
            pitches[buffer] = math.gcd(pitches.get(buffer, buffer.size), pitch)
    found = {each: for_pitch(pitch) for each, pitch in pitches.items() if each not in gathered}
    return {buffer: swizzle for buffer, swizzle in found.items() if swizzle}
