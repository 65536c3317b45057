"""The rule that tiles contractions for a GPU's shared memory and registers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from metaschedule.codegen.cuda.plan import VECTOR_BYTES, WARP
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.primitives.implicit_gemm import Contraction, contraction
from metaschedule.codegen.schedule.stage import LOCAL, SHARED
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.native.numbers import ceil_div, fill
from metaschedule.envs.space.analysis import can_inline, follower, gpu_of
from metaschedule.envs.space.cuda.analysis import POWERS, by_merit, is_free, widest_vector
from metaschedule.envs.space.cuda.block_tiles import MAX_TILING_THREADS, Problem, block_tiles
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect, Fetch, Tiling

MAX_EXCHANGED_BYTES = 32 * 1024  # of partial results, where K is sliced
LAUNCH = 256  # steps of K that take about as long as a second launch
WARPS_TO_FILL = 8  # that keep a multiprocessor busy


class Shape(NamedTuple):
    """A tiling of a product. `columns`, `rows` and `depth` are a worker's, in `Problem.unit`s.

    A block has `across` by `down` workers.
    """

    columns: int
    rows: int
    across: int
    down: int
    splits: int = 1  # of K, over blocks
    slices: int = 1  # and over a block's workers
    depth: int = 1

    def block(self, unit: int) -> tuple[int, int, int]:
        """The M, N and K of a block's tile, in elements."""
        return (
            self.rows * self.down * unit,
            self.columns * self.across * unit,
            self.slices * self.depth * unit,
        )


def _shared_bytes(problem: Problem, shape: Shape, buffers: int) -> int:
    """An upper bound on a block's shared memory, which takes the rows to be padded."""
    *sides, depth = shape.block(problem.unit)
    padding = 0 if problem.tensor_cores else 2 * VECTOR_BYTES
    padded = [
        side * (depth * problem.operand_bytes + padding * last)
        for side, last in zip(sides, problem.k_last, strict=True)
    ]
    return buffers * sum(padded) + _exchanged_bytes(problem, shape) + 64


def _exchanged_bytes(problem: Problem, shape: Shape) -> int:
    height, width, _ = shape.block(problem.unit)
    return height * width * shape.slices * problem.total_bytes * (shape.slices > 1)


@dataclass(frozen=True)
class GemmTiling:
    """Tiles each contraction for a GPU, as a batch of matrix products padded to whole tiles.

    The inner loops need no guard, whatever the shape, and a convolution is an implicit GEMM. A
    block copies tiles of the operands to shared memory some steps ahead, and its threads keep a
    tile of the result in registers. If the results are too few to fill the device, K is divided
    among a block's threads or among blocks. Only choices that the device can run are offered.

    Args:
        max_buffers: The deepest pipeline of shared tiles. With 1, there is no double buffering.
    """

    max_buffers: int = 4
    _tensor_cores: ClassVar[bool] = False
    _depths: ClassVar[tuple[int, ...]] = (4, 8, 16, 32)
    _accumulator_scope: ClassVar[str] = LOCAL

    def __call__(self, draft: Draft) -> Asking[None]:
        target = gpu_of(draft, self)
        for name in draft.consumers_first():
            graph = draft.schedule.graph
            if not is_free(graph, name) or name in draft.combiners:
                continue
            found = contraction(graph, graph.stages[name])
            if found and (choices := self._choices(found)):
                kind = "tensor_cores" if self._tensor_cores else "shared_tiles"
                if (yield Decision(f"{name}.{kind}", "pack", choices, stage=name)):
                    yield from self._schedule(draft, name, found, target)

    def _choices(self, found: Contraction) -> tuple[int, ...]:
        """The answers to "tile this stage?". A thin product is better left to the later rules."""
        least = min(map(found.size, "MN"))
        return () if least < 3 else (1,) if min(least, found.size("K")) >= 16 else (0, 1)

    def _schedule(
        self, draft: Draft, name: str, found: Contraction, target: CudaTarget
    ) -> Asking[None]:
        s, wide = draft.schedule, BYTES[draft.definition(name).term.dtype]
        width = max(BYTES[factor.dtype] for factor in found.factors)
        problem = Problem(
            tuple(map(found.size, "BMNK")), width, wide, found.k_last, self._tensor_cores
        )
        shape = yield from self._ask_tiles(name, problem, target)
        shape = yield from self._ask_depth(name, problem, target, shape)
        height, breadth, depth = shape.block(problem.unit)
        steps = ceil_div(problem.sizes[3], depth * shape.splits)
        sizes = {
            n: _shared_bytes(problem, shape, n) for n in range(1, min(self.max_buffers, steps) + 1)
        }
        counts = [n for n, size in sizes.items() if size <= target.shared_bytes]
        buffers = yield Decision(
            f"{name}.buffers", "pack", counts, [1 if n == 1 else 4 for n in counts], name,
            effect=lambda n: Effect(footprint=sizes[n]),
        )  # fmt: skip
        padded = any(found.k_last) and not self._tensor_cores  # those swizzle their tiles instead
        padding = yield Decision(
            f"{name}.padding", "pack", (0, 1)[: 1 + padded], (1, 2)[: 1 + padded], name
        )

        last = follower(draft, name)
        *operands, tiled = s.to_gemm(name, (height, breadth, depth * shape.splits))
        if last and not draft.definition(last).reducer and can_inline(draft, name):
            s[name].compute_inline()
        else:
            last = name
        if shape.splits > 1:
            draft.combiners.add(tiled)
            tiled = s.rfactor(tiled, s[tiled].split("k", steps * depth)[0])
        worker, step = self._tile(draft, tiled, problem, shape, operands)
        draft.tilings[tiled] = Tiling(name, (worker, step))
        if shape.splits == 1:
            s[tiled].set_scope(self._accumulator_scope)
            s[last].reindex(tiled)
            s[last].reverse_compute_at(tiled, worker)
            self._finish(draft, last)
        for operand, side, k_last in zip(operands, (height, breadth), found.k_last, strict=True):
            s[operand].set_scope(SHARED)
            s[operand].compute_at(tiled, step)
            if padding and k_last:  # rows an odd number of vectors apart
                vector = VECTOR_BYTES // BYTES[draft.definition(operand).dtype]
                s[operand].storage_align(s[operand].loops[1], 2 * vector, vector)
            if buffers > 1:
                s[operand].double_buffer(buffers)
            widest = widest_vector(s.graph, operand, depth if k_last else side)
            draft.fetches[operand] = Fetch(widest, unroll=8)

    def _ask_tiles(self, name: str, problem: Problem, target: CudaTarget) -> Asking[Shape]:
        tiles, sizes = block_tiles(problem, target), list[int]()

        def effect(size: int) -> Effect:
            shape = Shape(*[*sizes, size, 1, 1, 1][:4])
            height, width, _ = shape.block(problem.unit)
            return Effect(
                vector_use=fill(problem.sizes[1], height) * fill(problem.sizes[2], width),
                accumulators=problem.accumulators(shape.rows, shape.columns),
                jobs=problem.blocks(height, width),
            )

        for part, kind, extent in zip(
            ("n.registers", "m.registers", "n.threads", "m.threads"),
            ("vector", "registers", "tile", "tile"),
            (problem.sizes[2], problem.sizes[1]) * 2,
            strict=True,
        ):
            at, best = len(sizes), dict[int, float]()
            for tile, merit in tiles.items():
                if merit > best.get(tile[at], 0):
                    best[tile[at]] = merit
            sizes.append((yield Decision(
                f"{name}.{part}", kind, list(best), [merit**6 for merit in best.values()], name,
                ceil_div(extent, problem.unit), effect, f"{name}.{part[0]}",
            )))  # fmt: skip
            tiles = {tile: merit for tile, merit in tiles.items() if tile[at] == sizes[at]}
        return Shape(*sizes)

    def _ask_depth(
        self, name: str, problem: Problem, target: CudaTarget, shape: Shape
    ) -> Asking[Shape]:
        total, least = problem.sizes[3], self._depths[0] * problem.unit
        blocks = problem.blocks(*shape.block(problem.unit)[:2])
        threads = shape.across * shape.down * problem.worker_threads

        def cost(splits: int, slices: int) -> float:
            """The rough time of this division of K, in steps of K."""
            each = ceil_div(blocks * splits, target.multiprocessors)
            idle = math.pow(max(WARPS_TO_FILL * WARP / (each * threads * slices), 1), 0.7)
            second_launch = LAUNCH * problem.unit * (splits > 1)
            return each * idle * (total / splits + 4 * slices) + second_launch

        def fits(slices: int) -> bool:
            sliced = shape._replace(slices=slices, depth=self._depths[0])
            return slices == 1 or (
                threads * slices <= MAX_TILING_THREADS
                and problem.fits_registers(shape.rows, shape.columns, threads * slices)
                and _exchanged_bytes(problem, sliced) <= MAX_EXCHANGED_BYTES
                and _shared_bytes(problem, sliced, 1) <= target.shared_bytes
            )

        fitting = [n for n in POWERS[:4] if fits(n)]

        def costs_at(splits: int) -> dict[int, float]:
            return {n: cost(splits, n) for n in fitting if n == 1 or total >= splits * n * least}

        counts = [n for n in POWERS[:9] if n == 1 or total >= 4 * n * least]
        counts = [n for n in counts if n == 1 or blocks * n <= 4 * target.multiprocessors]
        splits = yield by_merit(
            f"{name}.k.blocks", "rfactor", {n: min(costs_at(n).values()) for n in counts}, name,
            total, lambda n: Effect(jobs=blocks * n),
        )  # fmt: skip
        slices = yield by_merit(
            f"{name}.k.threads", "rfactor", costs_at(splits), name, total, worst=1.5
        )
        shapes = {n: shape._replace(splits=splits, slices=slices, depth=n) for n in self._depths}
        sizes = {n: _shared_bytes(problem, each, 1) for n, each in shapes.items()}
        costs = {
            n: (1 + self._depths[0] / (2 * n)) / fill(total, n * slices * splits * problem.unit)
            for n in self._depths
            if n == self._depths[0] or sizes[n] <= target.shared_bytes // 2
        }
        depth = yield by_merit(
            f"{name}.k.tile", "reduction_tile", costs, name, total,
            lambda n: Effect(footprint=sizes[n]), worst=1.6,
        )  # fmt: skip
        return shapes[depth]

    def _tile(
        self, draft: Draft, name: str, problem: Problem, shape: Shape, operands: list[str]
    ) -> tuple[str, str]:
        """Returns the innermost loop over workers, and the loop over a block's tiles of K.

        Neighbouring threads take neighbouring vectors, and each has several such, as its virtual
        threads. So shared memory is read with no conflict, and stores are coalesced.
        """
        stage = draft.schedule[name]
        *batch, _, _, k = stage.loops
        lanes = VECTOR_BYTES // problem.operand_bytes
        counts = zip((shape.rows, shape.columns), problem.k_last, strict=True)
        runs = [1 if k_last else math.gcd(count, lanes) for count, k_last in counts]
        m = stage.split("m", factors=[shape.rows // runs[0], shape.down, runs[0]])
        n = stage.split("n", factors=[shape.columns // runs[1], shape.across, runs[1]])
        step, piece, inner = stage.split(k, factors=[shape.slices, shape.depth])
        stage.reorder(m[0], n[0], m[1], n[1], m[2], n[2], step, piece, inner, m[3], n[3])
        stage.bind(stage.fuse(*batch, m[0], n[0]), "blockIdx.x")
        for loop in (m[1], n[1]):
            stage.bind(loop, "vthread")
        for loop, tag in ((n[2], "threadIdx.x"), (m[2], "threadIdx.y"), (piece, "threadIdx.z")):
            stage.bind(loop, tag)
        stage.unroll(inner)
        stage.unroll(m[3])
        stage.vectorize(n[3])
        return n[2], step

    def _finish(self, draft: Draft, name: str) -> None:
        """Schedules the stage that takes a worker's results."""
        draft.schedule[name].unroll("m")
        draft.schedule[name].vectorize("n")
