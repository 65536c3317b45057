"""A CPU schedule as a row of the features in `columns`, and the analytic estimate of its time."""

from __future__ import annotations

import math

import numpy as np

from metaschedule.codegen.compact.export import exported
from metaschedule.codegen.compact.graph import Graph, Machine, Stage
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.bounds import LINE, LoopNest
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.native.library import Entry
from metaschedule.common.native.marks import (
    Floats,
    compiled,
    compiled_class,
    completes,
    empty,
    floats,
)
from metaschedule.common.native.memory import use_scratch
from metaschedule.common.native.numbers import total
from metaschedule.cost_model.features.cpu import columns
from metaschedule.cost_model.features.cpu.columns import BASIC, OTHER_STAGES, STREAMS_SHOWN, WIDTH
from metaschedule.cost_model.features.cpu.profile import TRANSFERS, Profile, alignment, profile_of
from metaschedule.cost_model.features.cpu.sharing import Exchange, Portion

VERSION = 4  # any change to a feature or to the estimate is a new version
CALL_CYCLES = 2500  # of a call from Python
# The transfers between cores for each line that is shared, each that must move, and each cut row.
SHARED_COST, MOVED_COST, CUT_COST = 0.12, 0.4, 0.36
MAX_ITERATIONS = 2.0**63  # of a stage's own loops, which are counted in integers
MAX_SECONDS = 1e24  # beyond which features overflow float32


@compiled
def _alignment(profile: Profile, access: int) -> int:
    return alignment(profile.statement, profile.offsets[access], profile.streams[access].width)


@compiled
def _spare_lanes(profile: Profile, machine: Machine) -> int:
    vector = profile.statement.vector
    return -vector.extent % machine.lanes(profile.nest.definition) if vector else 0


@compiled
def _access(main: Profile, n: int) -> columns.Access:
    if n >= len(main.streams):
        return columns.Access(0.0, 0.0, 0.0, 0.0, 0.0)
    stream, points, jump, innermost = main.streams[n], main.loops.points, 0, -1
    for move in stream.moves:
        if move.stride > 1 and move.position > innermost:
            jump, innermost = move.stride * stream.width, move.position
    l1, l2 = main.caches[0].fetched[n], main.caches[1].fetched[n]
    run = stream.table[min(1, len(stream.table) - 1)].run
    return columns.Access(l1 / points, l2 / points, jump, jump & -jump, run)


@compiled
def _operand(main: Profile) -> columns.Operand:
    """The largest of the reads that the vector loop moves."""
    statement, n, best = main.statement, 0, -1
    for read in range(1, len(main.streams)):
        is_moved = statement.vector is not None and main.offsets[read].uses(statement.vector.level)
        merit = main.streams[read].table[0].nbytes + (is_moved << 60)
        if merit > best:
            n, best = read, merit
    stream, own, points, row_stride = main.streams[n], main.portions[n], main.loops.points, 0
    for each in statement.unrolled:
        if each.loop is not statement.vector and not each.loop.reduces:
            row_stride = max(row_stride, abs(main.offsets[n].coefficient(each.loop.level)))
    in_pass = stream.table[max(len(statement.loops) - statement.held - 1, 0)]
    return columns.Operand(
        main.caches[0].fetched[n] / points,
        main.caches[1].fetched[n] / points,
        own.nbytes,
        own.run,
        own.nbytes / own.of_all,
        _alignment(main, n),
        stream.width * row_stride,
        stream.table[main.in_job].run,
        in_pass.nbytes,
        in_pass.run,
    )


@compiled
def _main(main: Profile, machine: Machine, cycles: float) -> list[float]:
    compute, points, fills = main.compute_cycles, main.loops.points, main.fills
    costs = columns.Costs(
        main.cycles / cycles, main.cycles / points, compute / points, main.memory_cycles / compute
    )
    caches = columns.Caches(
        fills[0] / compute,
        fills[1] / compute,
        fills[2] / compute,
        main.caches[0].resident / machine.caches[0],
        main.caches[1].resident / machine.caches[1],
    )
    row = floats(costs) + floats(main.loops) + floats(caches)
    for n in range(STREAMS_SHOWN):
        row = row + floats(_access(main, n))
    return row


@compiled
def _brief(profile: Profile, cycles: float) -> columns.Brief:
    loops = profile.loops
    return columns.Brief(
        profile.cycles / cycles,
        profile.memory_cycles / profile.compute_cycles,
        loops.recompute,
        loops.busiest_core_share,
        loops.lane_use,
        loops.unrolled,
        loops.inner_trips,
        loops.gathers_per_update,
        loops.conditions,
        loops.outer_loops,
        loops.buffer_bytes,
        profile.cycles / loops.points,
    )


@compiled
def _counts(
    main: Profile, others: list[Profile], lines: Exchange, machine: Machine
) -> columns.PerCycle:
    """They are yet to be divided by the cycles."""
    found = columns.PerCycle()
    for each in others:
        loops, share = each.loops, each.loops.busiest_core_share
        updates = share * loops.points / loops.lanes
        found.others_compute += share * each.compute_cycles
        found.others_l1_fills += share * each.fills[0]
        found.others_bodies += share * each.bodies
        found.others_loop_exits += share * each.bodies / loops.inner_trips
        found.others_updates += updates
        found.others_tests += updates * loops.conditions
        found.others_ragged_updates += (
            updates / max(loops.vectors, 1) * (_spare_lanes(each, machine) > 0)
        )
        found.others_misaligned_updates += updates * (_alignment(each, 0) < LINE // 2)
    for each in [main] + others:
        found.contested_lines += each.loops.contested_lines
        found.launches += 0 if each.loops.outer_loops else each.launches
    found.lines_kept, found.lines_moved = lines.kept / LINE, lines.moved / LINE
    found.rows_cut, found.lines_per_core = lines.cuts, total([e / LINE for e in lines.touched])
    return found


@compiled
def _detail(
    main: Profile, others: list[Profile], lines: float, machine: Machine, cycles: float
) -> columns.Detail:
    loops, write, stages = main.loops, main.portions[0], [main] + others
    return columns.Detail(
        cycles,
        lines,
        total([each.loops.unrolled for each in stages]),
        total([each.loops.buffer_bytes for each in stages]),
        total([float(each.nbytes) for each in main.portions]),
        write.nbytes / write.of_all,
        write.run,
        main.portions[-1].run,
        loops.unrolled / loops.unrolled_depth / max(loops.vectors, 1),
        main.compute_cycles / loops.jobs,
        _spare_lanes(main, machine),
        main.guarded,
        _alignment(main, 0),
    )


@compiled
def _processor(machine: Machine) -> columns.Processor:
    fills = machine.rates.fill_bytes
    return columns.Processor(
        machine.vector_bytes, machine.rates.multiply_adds, fills[0], fills[1], fills[2]
    )


@compiled
def _is_dearer(one: Profile, other: Profile) -> bool:
    """Ties go by the other features, so that the order of the stages does not matter."""
    if one.cycles != other.cycles:
        return one.cycles > other.cycles
    theirs = [other.compute_cycles, other.memory_cycles] + floats(other.loops)
    for n, value in enumerate([one.compute_cycles, one.memory_cycles] + floats(one.loops)):
        if value != theirs[n]:
            return value > theirs[n]
    return False


@compiled
def _ranked(profiles: list[Profile]) -> tuple[Profile, list[Profile]]:
    """The main stage, which is the same however it is scheduled; and the others, dearest first."""
    main, most, others = profiles[0], 0.0, empty(Profile)
    for each in profiles:
        work = each.nest.definition.iterations * (each.nest.definition.instructions + 0.1)
        if work > most:
            main, most = each, work
    for each in profiles:
        if each is not main:
            n = len(others)
            others.append(each)
            while n and _is_dearer(each, others[n - 1]):
                others[n], others[n - 1], n = others[n - 1], each, n - 1
    return main, others


@compiled_class
class Description:
    graph: Graph
    row: Floats  # gets the estimate in seconds, and then the features


@compiled
def _describe(wanted: Description) -> None:
    graph, program, machine = wanted.graph, wanted.graph.program, wanted.graph.program.machine
    # To a call, the stages that run ahead of time are as inputs are.
    profiles = [profile_of(graph, each) for each in graph.stages[::-1] if not each.is_ahead][::-1]
    lines = Exchange(empty(Stage), empty(int), empty(Portion), empty(int))
    shared, roots, is_threaded = 0.0, 0, False
    for each in profiles:
        lines.add(each.portions, each.job is not None, each.is_local)
        shared += 0 if each.is_local or each.nest.stage.is_output else each.loops.buffer_bytes
        roots += each.nest.host is None
        is_threaded |= each.loops.busiest_core_share < 1
        trips = each.statement.trips
        if trips[-1] / trips[each.statement.first_own] >= MAX_ITERATIONS:
            return
    cycles = CALL_CYCLES + total([each.cycles for each in profiles])
    if is_threaded:  # what one thread has written, another reads
        transfers = (SHARED_COST * shared + MOVED_COST * lines.moved) / LINE + CUT_COST * lines.cuts
        cycles += transfers / TRANSFERS * machine.rates.launch_cycles / machine.cores
    seconds, (main, others) = cycles / machine.rates.hertz, _ranked(profiles)
    if not seconds < MAX_SECONDS:
        return
    roofline = program.roofline_seconds / machine.rates.speed
    overall = columns.Overall(
        math.log2(seconds / roofline),
        math.log2(roofline * machine.rates.hertz),
        len(profiles),
        roots,
        shared,
        total([each.loops.buffer_bytes for each in others if each.loops.outer_loops]),
        total([each.cycles for each in others if each.loops.busiest_core_share == 1]) / cycles,
    )
    row, counts = (
        floats(overall) + _main(main, machine, cycles),
        _counts(main, others, lines, machine),
    )
    for each in others[:OTHER_STAGES]:
        row = row + floats(_brief(each, cycles))
    row = row + [0.0] * (BASIC - len(row)) + [count / cycles for count in floats(counts)]
    detail = _detail(main, others, counts.lines_per_core, machine, cycles)
    row = row + floats(detail) + floats(_operand(main)) + floats(_processor(machine))
    for n, value in enumerate([seconds] + row):
        wanted.row[n] = value


@compiled
def describe_graph(graph: Graph, row: Floats) -> None:
    """Writes the estimate in seconds, and then the features. The estimate is infinite if the
    loops have too many iterations to count."""
    row[0] = math.inf
    completes(_describe, Description(graph, row))


@Entry
@compiled
def _describe_export(given: Graph, row: Floats) -> None:
    use_scratch()
    describe_graph(given.copy(), row)


def describe(nests: LoopNest, target: CpuTarget) -> Array:
    """The estimated seconds, followed by the features."""
    row = np.zeros(1 + WIDTH)
    _describe_export(exported(nests, target).address, row.ctypes.data)
    return row
