"""Where an element of a tensor is, for the thread that asks.

A fragment is made of 16 × 16 tiles, each spread over a warp as `mma.m16n8k16` wants it. Lane `l`
holds rows `l // 4` and 8 below, and in each the columns `2 * (l % 4)` and the next, and 8 further
on. Its eight elements are in the order column, row half, column half. Rows are M or N; columns are
K, and in a result N.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.cuda.plan import PER_LANE_OF_TILE, TILE, Home
from metaschedule.codegen.lowering.tree import Buffer
from metaschedule.codegen.schedule.stage import FRAGMENT
from metaschedule.common.errors import ScheduleError


def held_by(lane: Affine, slot: Affine) -> tuple[Affine, Affine]:
    """The row and the column, in a tile, of one of a lane's elements."""
    return lane // 4 + (slot // 2 % 2) * 8, (lane % 4) * 2 + slot % 2 + (slot // 4) * 8


class View(NamedTuple):
    name: str
    buffers: Sequence[Buffer]  # one for each field of a record
    home: Home
    copy: Affine = affine.ZERO  # which of the buffer's copies is this thread's
    lane: Affine = affine.ZERO
    transposed: bool = False  # of a fragment: whether its rows are the tensor's last dimension

    def offset(self, indices: Sequence[Affine]) -> Affine:
        local = self.home.box.local(indices)
        if self.home.space == FRAGMENT:
            return self._in_fragment(local) + self.copy * self.home.size
        return affine.strided(local, self.home.strides) + self.copy * self.home.size

    def _in_fragment(self, local: Sequence[Affine]) -> Affine:
        *extents, height, width = self.home.box.extents
        tiles = [*local[:-2], *[index // TILE for index in local[-2:]]]
        row, column = (index % TILE for index in local[-2:][:: -1 if self.transposed else 1])
        if ((row % 8) * 4 + column % 8 // 2).recombined() != self.lane:
            raise ScheduleError(
                f"the fragment {self.name} is used where its elements are in other lanes: "
                "tensorize its readers, on tiles that start at multiples of 16"
            )
        tile = affine.flatten(tiles, [*extents, height // TILE, width // TILE])
        slot = column % 2 + (row // 8) * 2 + (column // 8) * 4
        return (tile * PER_LANE_OF_TILE + slot).recombined()
