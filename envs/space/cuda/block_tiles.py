"""The tiles of a thread and of a block that suit a matrix product on a GPU, with rough merits."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen.cuda.plan import BLOCK_REGISTERS, PER_LANE_OF_TILE, TILE, WARP
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.native.numbers import ceil_div
from metaschedule.envs.space.rules.tile_tree import Tiles, tree_of

KEEP = 0.6  # of the best merit
MAX_TILING_THREADS = 512
OTHER_REGISTERS = 56  # for addresses, counters and what is being fetched


class Problem(NamedTuple):
    """A matrix product that is to be tiled.

    A worker is a thread, or on tensor cores a warp, whose unit of work is then 16 × 16 × 16.
    """

    sizes: tuple[int, ...]  # B, M, N and K
    operand_bytes: int
    total_bytes: int  # of an accumulator
    k_last: tuple[bool, ...]
    tensor_cores: bool

    @property
    def unit(self) -> int:
        return TILE if self.tensor_cores else 1

    @property
    def worker_threads(self) -> int:
        return WARP if self.tensor_cores else 1

    def accumulators(self, rows: int, columns: int) -> int:
        return rows * columns * (PER_LANE_OF_TILE if self.tensor_cores else 1)

    def fits_registers(self, rows: int, columns: int, threads: int) -> bool:
        words = ceil_div(self.total_bytes, 4)
        held = [8 if self.tensor_cores else 4 if last else 2 * words for last in self.k_last]
        needed = self.accumulators(rows, columns) * words + rows * held[0] + columns * held[1]
        return needed + OTHER_REGISTERS <= min(255, BLOCK_REGISTERS // threads)

    def blocks(self, height: int, width: int) -> int:
        return self.sizes[0] * ceil_div(self.sizes[1], height) * ceil_div(self.sizes[2], width)


def _cycles(problem: Problem, target: CudaTarget, tile: tuple[int, ...]) -> float:
    columns, rows, across, down = tile
    height, width = rows * down * problem.unit, columns * across * problem.unit
    warps, depth = across * down * problem.worker_threads / WARP, problem.sizes[3]
    if problem.tensor_cores:
        compute, loads = height * width / target.tensor_multiply_adds, warps * (rows + columns) / 4
    else:
        loads = warps * (rows + columns) * problem.operand_bytes / 10
        compute = (height * width + 8 * warps * (rows + columns)) / target.multiply_adds
    fetch = (height + width) * problem.operand_bytes / target.bytes_per_cycle(2)
    blocks = problem.blocks(height, width)
    # K can be spread over more warps and blocks, which then have their results to add up.
    return min(
        ceil_div(blocks * parts, target.multiprocessors)
        * (depth / parts + 2 * problem.unit)
        * (max(compute, loads, fetch) + 0.2 * (loads + fetch))
        * math.sqrt(max(6 / (warps * ceil_div(blocks * parts, target.multiprocessors)), 1))
        + (parts > 1) * (2000 + parts * blocks * height * width / (2 * target.multiprocessors))
        for parts in (1, 4, 16, 64)
    )


@lru_cache(maxsize=256)
def block_tiles(problem: Problem, target: CudaTarget) -> Tiles:
    """The good tiles: a worker's columns and rows in units, then the workers across and down."""
    units = [ceil_div(size, problem.unit) for size in problem.sizes[1:3]]
    counts = (1, 2, 4, 8) if problem.tensor_cores else (1, 2, 4, 8, 16, 32)
    merits = {}
    for tile in itertools.product((1, 2, 3, 4, 6, 8), range(1, 9), counts, counts):
        columns, rows, across, down = tile
        threads = across * down * problem.worker_threads
        wasteful = rows > units[0] or columns > units[1] or across * columns >= 2 * units[1]
        wasteful |= down * rows >= 2 * units[0] and threads > WARP
        small = threads < WARP and (down * rows < units[0] or across * columns < units[1])
        fits = threads <= MAX_TILING_THREADS and problem.fits_registers(rows, columns, threads)
        if fits and not (wasteful or small):
            merits[tile] = 1 / _cycles(problem, target, tile)
    best = max(merits.values())
    return tree_of({tile: merit / best for tile, merit in merits.items() if merit >= KEEP * best})
