"""The features of a CPU schedule, in the groups and the order in which a row has them.

Counts are of the whole run, over all cores, unless they say otherwise. An *update* is one vector
statement, and the *main* stage is the one with the most arithmetic.
"""

from __future__ import annotations

from dataclasses import fields

from metaschedule.common.native.marks import compiled_class

STREAMS_SHOWN = 3  # the main stage's write, and its first reads
OTHER_STAGES = 3  # beside the main one, the dearest that are described one by one


@compiled_class
class Overall:
    log_seconds_over_roofline: float  # by the analytic estimate
    log_roofline_cycles: float
    stages: float
    root_stages: float
    shared_buffer_bytes: float  # of the temporaries that outlive a loop
    local_buffer_bytes: float
    serial_share: float  # of the cycles


@compiled_class
class Costs:
    share_of_cycles: float
    cycles_per_point: float
    compute_cycles_per_point: float
    memory_over_compute: float


@compiled_class
class Loops:
    points: float = 0.0
    recompute: float = 0.0
    busiest_core_share: float = 1.0
    jobs: float = 1.0
    lanes: float = 1.0
    lane_use: float = 0.0
    vectors: float = 0.0  # in the innermost tile
    accumulators: float = 1.0
    register_pressure: float = 0.0
    unrolled: float = 1.0  # statements in the innermost loop,
    unrolled_depth: float = 1.0  # and of those, steps of the reduction
    depth: float = 1.0  # steps of the reduction for which the accumulators stay in registers
    passes: float = 0.0
    inner_trips: float = 1.0  # of the innermost loop that is left in the code
    second_trips: float = 1.0
    loads_per_update: float = 0.0
    gathers_per_update: float = 0.0
    scatters: float = 1.0
    cycles_per_update: float = 0.0
    latency_bound: float = 0.0
    tail_waste: float = 1.0
    guards: float = 0.0
    conditions: float = 0.0
    address_divisions: float = 0.0
    outer_loops: float = 0.0
    buffer_bytes: float = 0.0
    job_bytes: float = 0.0
    contested_lines: float = 0.0  # of the result, which two threads write


@compiled_class
class Caches:
    l1_fill_over_compute: float
    l2_fill_over_compute: float
    l3_fill_over_compute: float
    l1_occupancy: float
    l2_occupancy: float


@compiled_class
class Access:
    l1_bytes_per_point: float
    l2_bytes_per_point: float
    jump_bytes: float  # the stride of the innermost loop that does not move it by one element
    jump_power_of_two: float
    run_bytes: float  # that are contiguous, inside the outermost loop


@compiled_class
class Brief:
    share_of_cycles: float
    memory_over_compute: float
    recompute: float
    busiest_core_share: float
    lane_use: float
    unrolled: float
    inner_trips: float
    gathers_per_update: float
    conditions: float
    outer_loops: float
    buffer_bytes: float
    cycles_per_point: float


@compiled_class
class PerCycle:
    """Counts for each estimated cycle, so each stands for a cost that the estimate may miss."""

    others_compute: float = 0.0  # the first eight are of the other stages, on the busiest core
    others_l1_fills: float = 0.0
    others_bodies: float = 0.0
    others_loop_exits: float = 0.0
    others_updates: float = 0.0
    others_tests: float = 0.0
    others_ragged_updates: float = 0.0
    others_misaligned_updates: float = 0.0
    contested_lines: float = 0.0
    launches: float = 0.0
    lines_kept: float = 0.0  # of what one stage writes, those that the same core reads
    lines_moved: float = 0.0
    rows_cut: float = 0.0
    lines_per_core: float = 0.0


@compiled_class
class Detail:
    cycles: float
    lines_per_core: float
    unrolled_in_all: float
    buffer_bytes_in_all: float
    main_bytes_per_core: float
    main_write_share_per_core: float
    main_write_run_bytes: float
    main_last_read_run_bytes: float
    main_tile_rows: float
    main_compute_cycles_per_job: float
    main_spare_lanes: float  # in the tile's last vector
    main_share_past_guards: float
    main_write_alignment: float


@compiled_class
class Operand:
    """The main stage's read from which its vectors come."""

    l1_bytes_per_point: float
    l2_bytes_per_point: float
    bytes_per_core: float
    run_bytes_per_core: float
    share_per_core: float
    alignment: float
    row_stride_bytes: float  # between the tile's rows
    run_bytes_per_job: float
    bytes_per_pass: float  # while the accumulators stay in registers
    run_bytes_per_pass: float


@compiled_class
class Processor:
    """What the target does in a cycle, so that one set of trees can tell processors apart."""

    vector_bytes: float
    multiply_adds: float  # of vectors
    l2_bytes: float
    l3_bytes: float
    memory_bytes: float


_BASIC_GROUPS = [
    ("", Overall),
    *[("main.", kind) for kind in (Costs, Loops, Caches)],
    *[(f"main.{each}.", Access) for each in ("write", "read_1", "read_2")],
    *[(f"other_{n + 1}.", Brief) for n in range(OTHER_STAGES)],
]
_GROUPS = [
    *_BASIC_GROUPS, ("per_cycle.", PerCycle), ("", Detail), ("main.operand.", Operand),
    ("processor.", Processor),
]  # fmt: skip
NAMES = tuple(prefix + field.name for prefix, kind in _GROUPS for field in fields(kind))
WIDTH = len(NAMES)
BASIC = sum(len(fields(kind)) for _, kind in _BASIC_GROUPS)  # what the estimate is made from
