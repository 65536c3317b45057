"""The rule that tiles float16 contractions for a GPU's tensor cores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from metaschedule.codegen.cuda.plan import TILE
from metaschedule.codegen.schedule.primitives.implicit_gemm import Contraction
from metaschedule.codegen.schedule.stage import FRAGMENT, LDMATRIX, MMA, PER_LANE
from metaschedule.envs.space.cuda.block_tiles import Problem
from metaschedule.envs.space.cuda.gemm_tiling import GemmTiling, Shape
from metaschedule.envs.space.draft import Draft


def _in_fragments(draft: Draft, name: str, intrinsic: str) -> None:
    stage = draft.schedule[name]
    *_, rows, columns = stage.loops
    *outer, first, _ = stage.tile(rows, columns, TILE, TILE)
    for loop in outer:
        stage.unroll(loop)
    draft.intrinsics[name] = first, intrinsic


@dataclass(frozen=True)
class TensorCoreTiling(GemmTiling):
    """Tiles each float16 contraction as `GemmTiling` does, but in warps and 16 × 16 fragments.

    The operands may be cast to float32 before their product, or after it. The postprocessor
    `RewriteTensorCore` must follow.

    Args:
        max_buffers: The deepest pipeline of shared tiles. With 1, there is no double buffering.
    """

    _tensor_cores: ClassVar[bool] = True
    _depths: ClassVar[tuple[int, ...]] = (1, 2, 4)
    _accumulator_scope: ClassVar[str] = FRAGMENT

    def _choices(self, found: Contraction) -> tuple[int, ...]:
        halves = all(factor.dtype == "float16" for factor in found.factors)
        if not halves or found.casts not in (("float32",), ("float16", "float32")):
            return ()
        least, most = sorted(map(found.size, "MN"))
        return (1,) if least >= 4 else (0, 1) if most >= 8 and found.size("K") >= TILE else ()

    def _tile(
        self, draft: Draft, name: str, problem: Problem, shape: Shape, operands: list[str]
    ) -> tuple[str, str]:
        s, stage = draft.schedule, draft.schedule[name]
        *batch, _, _, summed = stage.loops
        m = stage.split("m", factors=[shape.down, shape.rows, TILE])
        n = stage.split("n", factors=[shape.across, shape.columns, TILE])
        k = stage.split(summed, factors=[shape.slices, shape.depth, TILE])
        stage.reorder(m[0], n[0], m[1], n[1], *k[:3], m[2], n[2], m[3], n[3], k[3])
        stage.bind(stage.fuse(*batch, m[0], n[0]), "blockIdx.x")
        stage.bind(warp := stage.fuse(m[1], n[1]), "threadIdx.y")
        stage.bind(k[1], "threadIdx.z")
        for loop in (k[2], m[2], n[2]):
            stage.unroll(loop)
        draft.intrinsics[name] = m[3], MMA
        for operand in operands:
            fragment = s.cache_read(operand, FRAGMENT, [name])
            s[fragment].compute_at(name, k[2])
            _in_fragments(draft, fragment, LDMATRIX)
        return warp, k[0]

    def _finish(self, draft: Draft, name: str) -> None:
        _in_fragments(draft, name, PER_LANE)
