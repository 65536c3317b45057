"""Sets of rules, with the postprocessors and mutators that go with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, one_of, true_or_false
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.cpu.add_rfactor import AddRFactor
from metaschedule.envs.space.cpu.compiled.rules import (
    FitUntiledStages,
    FuseChains,
    PackOperands,
    RandomComputeLocation,
    RegisterTiling,
    SplitReduction,
)
from metaschedule.envs.space.cpu.compiled.space import (
    CompiledSpace,
    compiled_space,
)
from metaschedule.envs.space.cpu.narrow_products import UseDotProducts, WidenOperands
from metaschedule.envs.space.cpu.roll_stencils import RollStencils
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
from metaschedule.envs.space.draft import Choice, Draft, Postprocessor, Rule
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
from metaschedule.envs.space.rules.auto_inline import AutoInline
from metaschedule.envs.space.rules.multi_level_tiling import MultiLevelTiling
from metaschedule.envs.space.rules.parallelize_vectorize_unroll import ParallelizeVectorizeUnroll
from metaschedule.workloads.compiling import Schedule

Mutator: TypeAlias = Callable[[Candidate, np.random.Generator], dict[str, Choice] | None]


@dataclass(frozen=True)
class RuleSet:
    """The parts that define a search space.

    Args:
        rules: They run in order, and ask for the decisions.
        postprocessors: They run after the rules, and finish or reject the candidate.
        mutators: Pairs of a mutator and its probability. A mutator takes a `Candidate` and a
            random generator, and returns the decisions to change, or `None`.
        name: What the records of this space store as their `rules`.
        hints: Whether the decisions keep their weights. An argument `hints=False` turns it off.
        incremental: Whether the rules apply each answer at once, so that at every decision the
            draft's schedule runs and is the schedule so far. An environment's `partial` is then a
            copy of it. Otherwise the rules are run again, with neutral answers for the rest.
        impatient: Whether a trial is a timeout once a run has taken a quarter of a second, and
            1.3 times as long as the best trial, or three times as long as the plain nest should.
    """

    rules: Sequence[Rule]
    postprocessors: Sequence[Postprocessor] = (RewriteParallelVectorizeUnroll(), FitToModel())
    mutators: Sequence[tuple[Mutator, float]] = (
        (MutateTileSize(), 0.5),
        (MutateComputeLocation(), 0.15),
        (MutateUnroll(), 0.07),
        (MutateParallel(), 0.03),
        (MutateChoice(), 0.25),
    )
    name: str = "custom"
    hints: bool = True
    incremental: bool = False
    impatient: bool = False

    @property
    def is_open(self) -> bool:
        """Whether its one rule is `ChoosePrimitives`, as under `rules="open"`."""
        return list(self.rules) == [ChoosePrimitives()]

    @property
    def is_relaxed(self) -> bool:
        """Whether its schedules may use a relaxed primitive, such as `winograd`. They may if one of
        its rules has a true attribute `is_relaxed`, as under `rules="relaxed"` on a CPU."""
        return any(getattr(rule, "is_relaxed", False) for rule in self.rules)

    @property
    def is_built_in(self) -> bool:
        """Whether its rules are those of `"default"`, `"relaxed"`, `"legacy"` or `"open"`."""
        return any(self.rules is each.rules for sets in PRESETS.values() for each in sets.values())


_REWRITES: tuple[Rule, ...] = (  # these come first, and ask nothing
    UseDotProducts(),
    WidenOperands(),
    AutoInline(
        disallow_if_then_else=False,
        require_injective=False,
        require_ordered=False,
        disallow_op=(),
        disallow_recompute=True,
    ),
)
DEFAULT = RuleSet(
    rules=(
        *_REWRITES,
        TileScans(),
        SplitReduction(),
        FuseChains(),
        RegisterTiling(),
        PackOperands(),
        RollStencils(),
        FitUntiledStages(),
    ),
    name="default",
)
"""What `rules="default"` means on a CPU: register tiles that need not divide, and packing."""

RELAXED = replace(
    DEFAULT, rules=(*_REWRITES, Winograd(), *DEFAULT.rules[len(_REWRITES) :]), name="relaxed"
)
"""What `rules="relaxed"` means on a CPU: the default rules, and Winograd's algorithm."""

LEGACY = RuleSet(
    rules=(
        AutoInline(),
        AddRFactor(max_jobs_per_core=16, max_innermost_factor=64),
        MultiLevelTiling("SSRSRS", cache_write="may", write_scope="global", fusion_levels=(1, 2)),
        ParallelizeVectorizeUnroll(
            max_jobs_per_core=16, max_vectorize_extent=32, unroll_max_steps=(0, 16, 64, 512)
        ),
        RandomComputeLocation(),
    ),
    postprocessors=(
        RewriteParallelVectorizeUnroll(),
        RewriteReductionBlock(),
        DisallowDynamicLoops(),
    ),
    mutators=(
        (MutateTileSize(), 0.90),
        (MutateComputeLocation(("location",)), 0.05),
        (MutateUnroll(), 0.03),
        (MutateParallel(), 0.02),
    ),
    name="legacy",
)
"""What `rules="legacy"` means on a CPU: multi-level tiling, with sizes that divide."""

_FREE_INLINE = AutoInline(
    into_producer=True,
    disallow_if_then_else=False,
    require_injective=False,
    require_ordered=False,
    disallow_op=(),
)
DEFAULT_CUDA = RuleSet(
    rules=(
        replace(_FREE_INLINE, disallow_growth=True),
        BindScans(),
        TensorCoreTiling(),
        GemmTiling(),
        SpreadReduction(),
        CrossThreadReduction(),
        TileTransposes(),
        BindThreads(),
    ),
    postprocessors=(
        RewriteCooperativeFetch(),
        RewriteUnboundBlocks(),
        RewriteParallelVectorizeUnroll(),
        RewriteReductionBlock(),
        RewriteTensorCore(),
        VerifyGPUCode(max_virtual_threads=64, max_vector_bytes=128),
    ),
    name="default",
)
"""What `rules="default"` means on a GPU: padded GEMM tiles, tensor cores and fused reductions."""

RELAXED_CUDA = replace(DEFAULT_CUDA, name="relaxed")
"""What `rules="relaxed"` means on a GPU, which has no relaxed rule: the default rules."""

LEGACY_CUDA = RuleSet(
    rules=(
        MultiLevelTiling(
            "SSSRRSRS",
            binds=("blockIdx.x", "vthread", "threadIdx.x"),
            cache_read="must",
            read_scope="shared",
            read_levels=(4,),
            cache_write="must",
            write_scope="local",
            fusion_levels=(3,),
            max_vector_load=4,
        ),
        _FREE_INLINE,
        ParallelizeVectorizeUnroll(
            max_jobs_per_core=0, max_vectorize_extent=0, unroll_max_steps=(0, 16, 64, 512, 1024)
        ),
    ),
    postprocessors=(
        RewriteCooperativeFetch(),
        RewriteUnboundBlocks(),
        RewriteParallelVectorizeUnroll(),
        RewriteReductionBlock(),
        DisallowDynamicLoops(),
        VerifyGPUCode(),
    ),
    mutators=((MutateTileSize(), 0.90), (MutateUnroll(), 0.10)),
    name="legacy",
)
"""What `rules="legacy"` means on a GPU: multi-level tiling, with sizes that divide."""

OPEN = RuleSet(
    (ChoosePrimitives(),),
    (),
    ((MutateMoves(), 1.0),),
    name="open",
    incremental=True,
    impatient=True,
)
"""What `rules="open"` means on a CPU: the agent chooses the primitives, from the plain nest on."""

OPEN_CUDA = replace(OPEN, postprocessors=(VerifyGPUCode(math.inf, math.inf),))
"""What `rules="open"` means on a GPU, where a schedule that could not be launched is rejected."""

PRESETS = {
    "cpu": {"default": DEFAULT, "relaxed": RELAXED, "legacy": LEGACY, "open": OPEN},
    "cuda": {
        "default": DEFAULT_CUDA,
        "relaxed": RELAXED_CUDA,
        "legacy": LEGACY_CUDA,
        "open": OPEN_CUDA,
    },
}
Rules: TypeAlias = str | RuleSet | Sequence[Rule]


@lru_cache(maxsize=1024)
def _default_space(
    workload: Workload, identity: int, target: Target, hints: bool
) -> CompiledSpace | None:
    """Equal workloads may differ in name and in tensors, so `identity` tells them apart."""
    is_cpu = target.backend == "cpu"
    return compiled_space(workload, target, DEFAULT.rules, hints) if is_cpu else None


@lru_cache(maxsize=1024)
def can_relax(workload: Workload, target: Target) -> bool:
    """Whether `rules="relaxed"` offers anything for a workload that the default rules do not."""
    draft = Draft(Schedule(workload), target)
    for rule in _REWRITES:
        rule(draft)
    return Winograd().may_apply(draft)


def _has_steps_of(rules: RuleSet, preset: RuleSet) -> bool:
    return rules is preset or (
        (*rules.rules, None, *rules.postprocessors) == (*preset.rules, None, *preset.postprocessors)
    )


def compiled_space_of(workload: Workload, target: Target, rules: RuleSet) -> CompiledSpace | None:
    """The space in compiled code, if it is that of the default CPU rules."""
    is_default = _has_steps_of(rules, DEFAULT) or (
        _has_steps_of(rules, RELAXED) and not can_relax(workload, target)
    )
    return _default_space(workload, id(workload), target, rules.hints) if is_default else None


def as_rule_set(given: Rules, target: Target, hints: bool = True) -> RuleSet:
    """The rule set that a name or a list stands for on a target.

    A list of rules gets the postprocessors of the target's default.
    """
    if not true_or_false("hints", hints):
        return replace(as_rule_set(given, target), hints=False)
    presets = PRESETS[target.backend]
    if isinstance(given, RuleSet):
        return given
    if not isinstance(given, list | tuple):
        return presets[one_of("rule set", given, presets)]
    for rule in given:
        if not callable(rule) or isinstance(rule, type):
            raise InputError(f"a rule is a function of a Draft, or a rule's instance; got {rule!r}")
    return RuleSet(tuple(given), presets["default"].postprocessors)
