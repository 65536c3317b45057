"""The tiles of a thread and of a block that suit a matrix product on a GPU, with rough merits."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.cuda.plan import BLOCK_REGISTERS, PER_LANE_OF_TILE, TILE, WARP
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.native.numbers import ceil_div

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

    def fits_registers(self, rows: Any, columns: Any, threads: Any) -> Any:
        """For one tile, or for arrays of them."""
        words = ceil_div(self.total_bytes, 4)
        held = [8 if self.tensor_cores else 4 if last else 2 * words for last in self.k_last]
        needed = self.accumulators(rows, columns) * words + rows * held[0] + columns * held[1]
        needed += OTHER_REGISTERS
        return (needed <= 255) & (needed * threads <= BLOCK_REGISTERS)

    def blocks(self, height: int, width: int) -> int:
        return self.sizes[0] * ceil_div(self.sizes[1], height) * ceil_div(self.sizes[2], width)


def _cycles(problem: Problem, target: CudaTarget, tiles: Array) -> Any:
    columns, rows, across, down = tiles.T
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
    parts = np.array([[1], [4], [16], [64]])
    rounds = -(-blocks * parts // target.multiprocessors)
    return np.min(
        rounds
        * (depth / parts + 2 * problem.unit)
        * (np.max([compute, loads, fetch], axis=0) + 0.2 * (loads + fetch))
        * np.sqrt(np.maximum(6 / (warps * rounds), 1))
        + (parts > 1) * (2000 + parts * blocks * (height * width / 2) / target.multiprocessors),
        axis=0,
    )


@lru_cache(maxsize=256)
def block_tiles(problem: Problem, target: CudaTarget) -> dict[tuple[int, ...], float]:
    """The good tiles in order, with their merits. A tile is a worker's columns and rows in units,
    then the workers across and down."""
    units = [ceil_div(size, problem.unit) for size in problem.sizes[1:3]]
    counts = (1, 2, 4, 8) if problem.tensor_cores else (1, 2, 4, 8, 16, 32)
    tiles = np.reshape(np.meshgrid((1, 2, 3, 4, 6, 8), range(1, 9), counts, counts), (4, -1)).T
    columns, rows, across, down = tiles.T
    threads = across * down * problem.worker_threads
    wasteful = (rows > units[0]) | (columns > units[1]) | (across * columns >= 2 * units[1])
    wasteful |= (down * rows >= 2 * units[0]) & (threads > WARP)
    small = (threads < WARP) & ((down * rows < units[0]) | (across * columns < units[1]))
    fits = (threads <= MAX_TILING_THREADS) & problem.fits_registers(rows, columns, threads)
    tiles = tiles[fits & ~wasteful & ~small]
    merits = 1 / _cycles(problem, target, tiles)
    good = merits >= KEEP * merits.max()
    shares = (merits[good] / merits.max()).tolist()
    return dict(sorted(zip(map(tuple, tiles[good].tolist()), shares, strict=True)))
