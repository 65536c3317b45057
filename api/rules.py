"""The parts of a search space, for those who put their own together."""

from metaschedule.envs.space.draft import Decision, Draft, Effect, Fetch, Rejected
from metaschedule.envs.space.mutators.choice import MutateChoice
from metaschedule.envs.space.mutators.compute_location import MutateComputeLocation
from metaschedule.envs.space.mutators.parallel import MutateParallel
from metaschedule.envs.space.mutators.tile_size import MutateTileSize
from metaschedule.envs.space.mutators.unroll import MutateUnroll
from metaschedule.envs.space.postprocessors.disallow_dynamic_loops import DisallowDynamicLoops
from metaschedule.envs.space.postprocessors.rewrite_cooperative_fetch import RewriteCooperativeFetch
from metaschedule.envs.space.postprocessors.rewrite_parallel_vectorize_unroll import (
    RewriteParallelVectorizeUnroll,
)
from metaschedule.envs.space.postprocessors.rewrite_reduction_block import RewriteReductionBlock
from metaschedule.envs.space.postprocessors.rewrite_tensor_core import RewriteTensorCore
from metaschedule.envs.space.postprocessors.rewrite_unbound_blocks import RewriteUnboundBlocks
from metaschedule.envs.space.postprocessors.verify_gpu_code import VerifyGPUCode
from metaschedule.envs.space.presets import DEFAULT, DEFAULT_CUDA, LEGACY, LEGACY_CUDA, RuleSet
from metaschedule.envs.space.rules.add_rfactor import AddRFactor
from metaschedule.envs.space.rules.auto_inline import AutoInline
from metaschedule.envs.space.rules.bind_threads import BindThreads
from metaschedule.envs.space.rules.cross_thread_reduction import CrossThreadReduction
from metaschedule.envs.space.rules.fit_untiled import FitUntiledStages
from metaschedule.envs.space.rules.gemm_tiling import GemmTiling
from metaschedule.envs.space.rules.multi_level_tiling import MultiLevelTiling
from metaschedule.envs.space.rules.pack_operands import PackOperands
from metaschedule.envs.space.rules.parallelize_vectorize_unroll import ParallelizeVectorizeUnroll
from metaschedule.envs.space.rules.prefetch_operands import PrefetchOperands
from metaschedule.envs.space.rules.random_compute_location import RandomComputeLocation
from metaschedule.envs.space.rules.register_tiling import RegisterTiling
from metaschedule.envs.space.rules.roll_buffers import RollBuffers
from metaschedule.envs.space.rules.roll_stencils import RollStencils
from metaschedule.envs.space.rules.scans import BindScans, TileScans
from metaschedule.envs.space.rules.separate_rows import SeparateRows
from metaschedule.envs.space.rules.split_reduction import SplitReduction
from metaschedule.envs.space.rules.spread_reduction import SpreadReduction
from metaschedule.envs.space.rules.tensor_core_tiling import TensorCoreTiling
from metaschedule.envs.space.rules.tile_transposes import TileTransposes

__all__ = [
    "DEFAULT", "DEFAULT_CUDA", "LEGACY", "LEGACY_CUDA", "AddRFactor", "AutoInline", "BindScans",
    "BindThreads", "CrossThreadReduction", "Decision", "DisallowDynamicLoops", "Draft", "Effect",
    "Fetch", "FitUntiledStages", "GemmTiling", "MultiLevelTiling", "MutateChoice",
    "MutateComputeLocation", "MutateParallel", "MutateTileSize", "MutateUnroll", "PackOperands",
    "ParallelizeVectorizeUnroll", "PrefetchOperands", "RandomComputeLocation", "RegisterTiling",
    "Rejected", "RewriteCooperativeFetch", "RewriteParallelVectorizeUnroll",
    "RewriteReductionBlock", "RewriteTensorCore", "RewriteUnboundBlocks", "RollBuffers",
    "RollStencils", "RuleSet", "SeparateRows", "SplitReduction", "SpreadReduction",
    "TensorCoreTiling", "TileScans", "TileTransposes", "VerifyGPUCode",
]  # fmt: skip
