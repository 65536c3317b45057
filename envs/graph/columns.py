"""The columns of the graph observation. `docs/observations.md` says what each one means.

Every feature is in [0, 1]. A count or a size is `scaled`. A link is a node's number, where 0 is the
whole program, and also stands for "none".
"""

from __future__ import annotations

import math
from typing import NamedTuple

from metaschedule.codegen.schedule.stage import GLOBAL, LOCAL, SHARED, TAGS
from metaschedule.envs.observation import CHOICE_COLUMNS
from metaschedule.envs.space.draft import KINDS
from metaschedule.envs.space.open.moves import PRIMITIVES, STOP
from metaschedule.envs.space.open.rule import OTHER


def scaled(count: float, bits: int) -> float:
    """`log2(1 + count) / bits`, which reaches 1 at about `2 ** bits`."""
    return math.log2(1 + count) / bits if count > 0 else 0.0


def remainder(count: int) -> float:
    """Shows a size's alignment, and tells apart neighbours whose logarithms round alike."""
    return count % 64 / 64


class StageRow(NamedTuple):
    """A stage, or an input of the workload."""

    element_bytes: float
    is_float: float
    rank: float
    elements: float
    buffer_bytes: float
    footprint_l1: float
    footprint_l2: float
    is_input: float = 0
    is_output: float = 0
    is_sum: float = 0
    is_other_reduction: float = 0
    is_scan: float = 0
    is_copy: float = 0
    operations: float = 0
    divisions: float = 0
    functions: float = 0
    conditions: float = 0
    iterations: float = 0
    executed: float = 0
    recompute: float = 0
    guards: float = 0
    is_producer: float = 0
    is_follower: float = 0
    is_shared: float = 0
    is_local: float = 0
    is_fragment: float = 0
    is_padded: float = 0
    is_rolling: float = 0
    buffers: float = 0
    is_constant: float = 0
    order: float = 0


class AnyLoopRow(NamedTuple):
    """A loop of a stage, or a former one that has been split or fused."""

    extent: float
    remainder: float
    full_extent: float
    full_remainder: float
    vector_use: float
    job_balance: float
    is_spatial: float
    is_reduction: float
    is_axis: float
    part: float
    fused_part: float
    is_guarded: float


class PresentLoopRow(NamedTuple):
    """The rest of a loop's row, which is 0 for a former loop."""

    is_present: float = 0
    depth: float = 0
    height: float = 0
    is_outermost: float = 0
    is_innermost: float = 0
    outer_iterations: float = 0
    inner_iterations: float = 0
    is_time: float = 0
    is_parallel: float = 0
    is_vectorized: float = 0
    is_unrolled: float = 0
    is_block: float = 0
    is_thread: float = 0
    is_virtual_thread: float = 0
    is_tensorized: float = 0
    dimension: float = 0
    unroll_factor: float = 0
    pragma: float = 0
    prefetches: float = 0
    starts_reduction: float = 0


class AccessRow(NamedTuple):
    """A stage's write, or all its reads of one tensor."""

    is_write: float
    is_gather: float
    loads: float
    spread: float
    innermost_stride: float
    order: float


class StrideRow(NamedTuple):
    """An edge from an access to a loop that it moves with."""

    stride: float
    reach: float
    is_contiguous: float
    is_backward: float
    is_irregular: float
    is_of_axis: float


class TargetRow(NamedTuple):
    is_gpu: float
    is_arm: float
    vector_bytes: float
    registers: float
    vector_pipes: float
    parallel_units: float
    hertz: float
    l1_bytes: float
    l2_bytes: float
    l3_bytes: float
    memory_bandwidth: float
    workload_flops: float
    workload_bytes: float
    roofline_nanoseconds: float


class DecisionRow(NamedTuple):
    """The numbers of the pending decision, which come before its one-hot columns."""

    actions: float
    run_length: float
    extent: float
    moves_left: float = 0
    stages_left: float = 0
    statements_left: float = 0


ARGUMENTS = tuple(
    dict.fromkeys(["primitive", "stage", *[a for e in PRIMITIVES.values() for a in e.arguments]])
)
WORDS = (
    STOP, *PRIMITIVES, OTHER, GLOBAL, SHARED, LOCAL, *TAGS,
    "root", "none", "outer", "inner", "tile", "block", "panels", "blocks",
)  # fmt: skip
_KINDS = tuple(f"kind={each}" for each in (*KINDS, "other"))
_CHOICE = ("size", "remainder", *(f"word={each}" for each in WORDS))

COLUMNS: dict[str, tuple[str, ...]] = {
    "stages": StageRow._fields,
    "stages_links": ("attached_to", "innermost_loop"),
    "loops": AnyLoopRow._fields + PresentLoopRow._fields,
    "loops_links": ("stage", "outer_loop", "split_from", "fused_into"),
    "accesses": AccessRow._fields,
    "accesses_links": ("stage", "tensor"),
    "strides": StrideRow._fields,
    "strides_links": ("access", "loop"),
    "answers": (*_CHOICE, "order", "position", *_KINDS),
    "answers_links": ("node", "stage"),
    "choices": (*_CHOICE, *CHOICE_COLUMNS),
    "choices_links": ("node",),
    "decision": (
        *DecisionRow._fields,
        *_KINDS,
        *(f"primitive={each}" for each in PRIMITIVES),
        *(f"argument={each}" for each in ARGUMENTS),
    ),
    "decision_links": ("node", "stage"),
    "target": TargetRow._fields,
}
