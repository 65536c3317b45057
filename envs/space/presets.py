"""Sets of rules, with the postprocessors and mutators that go with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from metaschedule.codegen.errors import InputError, one_of
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Choice, Postprocessor, Rule
from metaschedule.envs.space.mutators.choice import MutateChoice
from metaschedule.envs.space.mutators.compute_location import MutateComputeLocation
from metaschedule.envs.space.mutators.parallel import MutateParallel
from metaschedule.envs.space.mutators.tile_size import MutateTileSize
from metaschedule.envs.space.mutators.unroll import MutateUnroll
from metaschedule.envs.space.postprocessors.disallow_dynamic_loops import DisallowDynamicLoops
from metaschedule.envs.space.postprocessors.rewrite_parallel_vectorize_unroll import (
    RewriteParallelVectorizeUnroll,
)
from metaschedule.envs.space.postprocessors.rewrite_reduction_block import RewriteReductionBlock
from metaschedule.envs.space.rules.add_rfactor import AddRFactor
from metaschedule.envs.space.rules.auto_inline import AutoInline
from metaschedule.envs.space.rules.fit_untiled import FitUntiledStages
from metaschedule.envs.space.rules.multi_level_tiling import MultiLevelTiling
from metaschedule.envs.space.rules.pack_operands import PackOperands
from metaschedule.envs.space.rules.parallelize_vectorize_unroll import ParallelizeVectorizeUnroll
from metaschedule.envs.space.rules.random_compute_location import RandomComputeLocation
from metaschedule.envs.space.rules.register_tiling import RegisterTiling
from metaschedule.envs.space.rules.split_reduction import SplitReduction

Mutator: TypeAlias = Callable[[Candidate, np.random.Generator], dict[str, Choice] | None]


@dataclass(frozen=True)
class RuleSet:
    """Rules run in order, then postprocessors. Each mutator comes with its probability."""

    rules: Sequence[Rule]
    postprocessors: Sequence[Postprocessor] = (RewriteParallelVectorizeUnroll(),)
    mutators: Sequence[tuple[Mutator, float]] = (
        (MutateTileSize(), 0.5),
        (MutateComputeLocation(), 0.15),
        (MutateUnroll(), 0.07),
        (MutateParallel(), 0.03),
        (MutateChoice(), 0.25),
    )
    name: str = "custom"


DEFAULT = RuleSet(
    rules=(
        AutoInline(
            disallow_if_then_else=False,
            require_injective=False,
            require_ordered=False,
            disallow_op=(),
            disallow_recompute=True,
        ),
        SplitReduction(),
        RegisterTiling(),
        PackOperands(),
        FitUntiledStages(),
    ),
    name="default",
)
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
PRESETS = {"default": DEFAULT, "legacy": LEGACY}
Rules: TypeAlias = str | RuleSet | Sequence[Rule]


def as_rule_set(given: Rules) -> RuleSet:
    if isinstance(given, RuleSet):
        return given
    if not isinstance(given, list | tuple):
        return PRESETS[one_of("rule set", given, PRESETS)]
    for rule in given:
        if not callable(rule) or isinstance(rule, type):
            raise InputError(f"a rule is a function of a Draft, or a rule's instance; got {rule!r}")
    return RuleSet(tuple(given))
