"""The rules, postprocessors and mutators from which a search space is put together."""

from metaschedule.envs.space.cpu.add_rfactor import AddRFactor
from metaschedule.envs.space.cpu.compiled.rules import (
    FitUntiledStages,
    FuseChains,
    PackOperands,
    RandomComputeLocation,
    RegisterTiling,
    SplitReduction,
)
from metaschedule.envs.space.cpu.narrow_products import UseDotProducts, WidenOperands
from metaschedule.envs.space.cpu.prefetch_operands import PrefetchOperands
from metaschedule.envs.space.cpu.roll_buffers import RollBuffers
from metaschedule.envs.space.cpu.roll_stencils import RollStencils
from metaschedule.envs.space.cpu.separate_rows import SeparateRows
from metaschedule.envs.space.cpu.tile_scans import TileScans
from metaschedule.envs.space.cpu.winograd import Winograd
from metaschedule.envs.space.cuda.bind_scans import BindScans
from metaschedule.envs.space.cuda.bind_threads import BindThreads
from metaschedule.envs.space.cuda.cross_thread_reduction import CrossThreadReduction
from metaschedule.envs.space.cuda.gemm_tiling import GemmTiling
from metaschedule.envs.space.cuda.rewrite_cooperative_fetch import RewriteCooperativeFetch
from metaschedule.envs.space.cuda.rewrite_tensor_core import RewriteTensorCore
from metaschedule.envs.space.cuda.rewrite_unbound_blocks import RewriteUnboundBlocks
from metaschedule.envs.space.cuda.spread_reduction import SpreadReduction
from metaschedule.envs.space.cuda.tensor_core_tiling import TensorCoreTiling
from metaschedule.envs.space.cuda.tile_transposes import TileTransposes
from metaschedule.envs.space.cuda.verify_gpu_code import VerifyGPUCode
from metaschedule.envs.space.draft import Decision, Draft, Effect, Fetch, Rejected
from metaschedule.envs.space.mutators.choice import (
    MutateChoice,
    MutateComputeLocation,
    MutateParallel,
    MutateUnroll,
)
from metaschedule.envs.space.mutators.tile_size import MutateTileSize
from metaschedule.envs.space.open.mutators import MutateMoves
from metaschedule.envs.space.open.rule import ChoosePrimitives
from metaschedule.envs.space.postprocessors.disallow_dynamic_loops import DisallowDynamicLoops
from metaschedule.envs.space.postprocessors.fit_to_model import FitToModel
from metaschedule.envs.space.postprocessors.rewrite_parallel_vectorize_unroll import (
    RewriteParallelVectorizeUnroll,
)
from metaschedule.envs.space.postprocessors.rewrite_reduction_block import RewriteReductionBlock
from metaschedule.envs.space.presets import (
    DEFAULT,
    DEFAULT_CUDA,
    LEGACY,
    LEGACY_CUDA,
    OPEN,
    OPEN_CUDA,
    RELAXED,
    RELAXED_CUDA,
    RuleSet,
)
from metaschedule.envs.space.rules.auto_inline import AutoInline
from metaschedule.envs.space.rules.multi_level_tiling import MultiLevelTiling
from metaschedule.envs.space.rules.parallelize_vectorize_unroll import ParallelizeVectorizeUnroll

__all__ = [
    "DEFAULT",
    "DEFAULT_CUDA",
    "LEGACY",
    "LEGACY_CUDA",
    "OPEN",
    "OPEN_CUDA",
    "RELAXED",
    "RELAXED_CUDA",
    "AddRFactor",
    "AutoInline",
    "BindScans",
    "BindThreads",
    "ChoosePrimitives",
    "CrossThreadReduction",
    "Decision",
    "DisallowDynamicLoops",
    "Draft",
    "Effect",
    "Fetch",
    "FitToModel",
    "FitUntiledStages",
    "FuseChains",
    "GemmTiling",
    "MultiLevelTiling",
    "MutateChoice",
    "MutateComputeLocation",
    "MutateMoves",
    "MutateParallel",
    "MutateTileSize",
    "MutateUnroll",
    "PackOperands",
    "ParallelizeVectorizeUnroll",
    "PrefetchOperands",
    "RandomComputeLocation",
    "RegisterTiling",
    "Rejected",
    "RewriteCooperativeFetch",
    "RewriteParallelVectorizeUnroll",
    "RewriteReductionBlock",
    "RewriteTensorCore",
    "RewriteUnboundBlocks",
    "RollBuffers",
    "RollStencils",
    "RuleSet",
    "SeparateRows",
    "SplitReduction",
    "SpreadReduction",
    "TensorCoreTiling",
    "TileScans",
    "TileTransposes",
    "UseDotProducts",
    "VerifyGPUCode",
    "WidenOperands",
    "Winograd",
]  # fmt: skip
