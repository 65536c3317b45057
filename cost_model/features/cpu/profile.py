"""Reads one stage's bounds, with no lowering, and estimates its cycles.

The estimate is the model's starting point, and everything on the way to it is a feature.
"""

from __future__ import annotations

import math

from metaschedule.codegen.compact import terms
from metaschedule.codegen.compact.bounds import guard_count, nest_of, storage, stored_at
from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.graph import PARALLEL, Graph, Loop, Machine, Nest, Stage
from metaschedule.codegen.lowering import unrolling
from metaschedule.common.native.marks import UNSET, compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, product
from metaschedule.cost_model.features.cpu.columns import Loops
from metaschedule.cost_model.features.cpu.footprint import Stream, Traffic, traffic
from metaschedule.cost_model.features.cpu.sharing import Portion, portion
from metaschedule.cost_model.features.cpu.statement import Statement, offset_in, statement_of

LATENCY = 4  # cycles of a multiply-add
LOAD_PORTS, ISSUE_WIDTH = 2, 4
LAUNCH_CYCLES, LOOP_EXIT_CYCLES = 1800, 4
TRANSFER_CYCLES = 20  # for a cache line to move between cores, with others in flight


@compiled_class
class Profile:
    """Lists are of the stage's write, and then of each read."""

    nest: Nest
    statement: Statement
    loops: Loops
    offsets: list[Form]
    streams: list[Stream]
    is_local: bool  # its buffer never leaves the loop that it is made in
    guarded: float = 1.0  # the share of iterations that pass the guards
    bodies: float = 0.0  # runs of the innermost loop's body
    launches: float = 0.0
    job: Loop | None = None  # the parallel loop,
    in_job: int = 0  # and the position of the first loop inside it
    caches: list[Traffic] = UNSET
    fills: list[float] = UNSET  # the cycles to fill each cache
    portions: list[Portion] = UNSET
    compute_cycles: float = 0.0
    memory_cycles: float = 0.0
    cycles: float = 0.0  # the estimate, on the wall clock


@compiled
def _count_points(profile: Profile, lanes: int) -> None:
    nest, statement, loops = profile.nest, profile.statement, profile.loops
    definition, vector = nest.definition, statement.vector
    loops.guards, extents = guard_count(nest), definition.shape + definition.reduce_shape
    for n in range(len(extents) if loops.guards else 0):
        axis = (n + len(definition.shape)) % len(extents)  # those of the reduction first
        at, extent, tile = nest.point[axis], extents[axis], 1
        if at.hi - at.lo + 1 > extent:
            profile.guarded *= extent / (at.hi - at.lo + 1)
            for each in statement.unrolled:
                tile += abs(at.coefficient(each.loop.level)) * (each.loop.extent - 1)
            loops.tail_waste *= ceil_div(extent, tile) * tile / extent
    profile.guarded *= nest.stage.window.share if nest.stage.window else 1
    loops.points = statement.trips[-1] * profile.guarded
    loops.recompute = loops.points / definition.iterations
    loops.lanes = vector.extent / ceil_div(vector.extent, lanes) if vector else 1
    loops.lane_use = loops.lanes / lanes
    for each in statement.unrolled:
        loops.unrolled *= each.copies
        loops.unrolled_depth *= each.copies if each.loop.reduces else 1
        loops.vectors += each.copies if each.loop is vector else 0
    loops.accumulators, loops.depth = statement.accumulators, statement.depth
    loops.passes = definition.iterations / product(definition.shape) / statement.depth
    trips = statement.rolled + [1, 1]
    loops.inner_trips, loops.second_trips, loops.outer_loops = (
        trips[0],
        trips[1],
        statement.first_own,
    )
    profile.bodies = loops.points * math.sqrt(loops.tail_waste) / (loops.lanes * loops.unrolled)


@compiled
def _count_reads(profile: Profile) -> tuple[float, float, float]:
    """For one run of the body: its loads, its gathers' loads, and the operands that stay live."""
    statement, loops = profile.statement, profile.loops
    innermost = max(len(statement.loops) - len(statement.unrolled) - 1, 0)
    loads = gathers = live = 0.0
    for offset in profile.offsets[1:]:
        count, transposes, stride = 1.0, False, statement.stride_of(offset)
        for each in statement.unrolled:
            count *= each.copies if offset.uses(each.loop.level) else 1
            transposes |= offset.coefficient(each.loop.level) == 1 and each.copies % 4 == 0
        # The parts of words that lie side by side are read as whole vectors.
        if stride in (0, 1) or (stride in (2, 4) and profile.nest.definition.has(terms.WORD)):
            loads += count
        else:
            gathers += count * (2 if stride == 2 or transposes else loops.lanes)
        if count < loops.unrolled:
            each_step = count / loops.unrolled_depth
            live = min(live, each_step) if live else each_step
        for term in offset.terms:
            if term.atom.arg and term.atom.uses(statement.loops[innermost].level):
                loops.address_divisions += 1
    return loads, gathers, live


@compiled
def _time_body(profile: Profile, machine: Machine) -> None:
    statement, loops, definition = profile.statement, profile.loops, profile.nest.definition
    unrolled, steps = loops.unrolled, loops.unrolled_depth
    loads, gathers, live = _count_reads(profile)
    if statement.vector and statement.stride_of(profile.offsets[0]) != 1:
        loops.scatters = loops.lanes
    loops.conditions, divisions = definition.tests, loops.address_divisions
    work = definition.instructions * unrolled + gathers + 0.1 * loops.conditions * unrolled
    stores, latency = unrolled * loops.scatters, 0.0
    if definition.reducer:
        loops.register_pressure = (loops.accumulators + live + 1) / machine.registers
        spilled = max(loops.register_pressure - 1, 0) * machine.registers * steps
        moves = unrolled / loops.depth * loops.scatters
        stores, loads = moves + spilled, loads + moves + spilled
        if (
            not statement.vector
            and steps >= unrolling.MIN_FOLD
            and definition.term.op == terms.LOAD
        ):
            lanes = machine.lanes(definition)
            work, loads = work / lanes + math.log2(steps) * 2, loads / lanes
        elif loops.depth > 1:  # short chains overlap with the next tile's
            latency = LATENCY * steps * min(loops.depth * loops.accumulators / 64, 1)
    total = work + loads + gathers + stores + 5 * divisions + 1.5 + loops.conditions
    busy = max(
        max(work / machine.vector_pipes, (loads + gathers) / LOAD_PORTS), max(stores, latency)
    )
    overhead = (LOOP_EXIT_CYCLES + 2 * divisions) / loops.inner_trips + (
        unrolled > 400
    ) * 0.2 * total
    body = max(busy, total / ISSUE_WIDTH) + 0.04 * total + overhead
    loops.loads_per_update, loops.gathers_per_update = loads / unrolled, gathers / unrolled
    loops.cycles_per_update, loops.latency_bound = body / unrolled, latency / body
    profile.compute_cycles = profile.bodies * body


@compiled
def _share_out(profile: Profile, cores: int) -> None:
    for position, loop in enumerate(profile.statement.loops):
        if loop.kind == PARALLEL:
            profile.job, profile.in_job = loop, position + 1
            profile.launches, rounds = (
                profile.statement.trips[position],
                ceil_div(loop.extent, cores),
            )
            share = rounds / loop.extent / math.pow(profile.guarded, 1 / (1 + rounds))
            profile.loops.jobs, profile.loops.busiest_core_share = loop.extent, min(share, 1)
            return


@compiled
def _time_memory(profile: Profile, machine: Machine) -> None:
    streams, trips = profile.streams, profile.statement.trips
    totals = [0.0] * len(trips)
    for stream in streams:
        for n, each in enumerate(stream.table):
            totals[n] += each.nbytes
    profile.loops.job_bytes = totals[profile.in_job]
    totals[0] *= profile.loops.busiest_core_share
    profile.caches = [traffic(streams, totals, trips, 0.9 * size) for size in machine.caches]
    profile.fills = fills = [
        each.cost * profile.guarded / machine.bytes_per_cycle[n + 1]
        for n, each in enumerate(profile.caches)
    ]
    profile.memory_cycles = 0.5 * fills[0] + 0.7 * fills[1] + fills[2]
    definition = profile.nest.definition
    if definition.has(terms.TRANSFORM) and not definition.reducer:
        # It reads and writes each element about once. Its footprints say more, since they take a
        # quotient of the tile's number to sweep the whole image.
        once = 2 * definition.width * profile.loops.points / machine.bytes_per_cycle[1]
        profile.memory_cycles = min(profile.memory_cycles, once)


@compiled
def _contested_lines(profile: Profile, job: Loop) -> float:
    """Threads take runs of the parallel loop. Each row that a run's end cuts has a shared line."""
    stride, coarsest, rows, is_moved = 0, -1, 1.0, False
    for term in profile.offsets[0].terms:
        by = term.atom.by if term.atom.is_quotient else 0
        if term.atom.uses(job.level) and by > coarsest:
            stride, coarsest = abs(term.k), by
    for move in profile.streams[0].moves:
        is_moved |= move.position == profile.in_job - 1
        rows *= move.extent if move.position >= profile.in_job - 1 and move.stride > stride else 1
    return profile.launches * rows if is_moved else 0.0


@compiled
def profile_of(graph: Graph, stage: Stage) -> Profile:
    nest, machine = nest_of(graph, stage), graph.program.machine
    statement = statement_of(nest, machine.lanes(stage.definition))
    box, depth = storage(graph, stage)
    made = Profile(nest, statement, Loops(), empty(Form), empty(Stream), depth > 0)
    tensors = [stage] + [graph.tensor(read.tensor) for read in nest.reads]
    made.offsets.append(offset_in(box, [at for at in stored_at(nest)]))
    for n, read in enumerate(nest.reads):
        made.offsets.append(offset_in(storage(graph, tensors[n + 1])[0], read.indices))
    for n, offset in enumerate(made.offsets):
        made.streams.append(statement.stream(offset, tensors[n].definition.width))
    made.streams[0].writes, made.streams[0].held = True, statement.held
    made.loops.buffer_bytes = product(box.extents) * stage.definition.width
    _count_points(made, machine.lanes(stage.definition))
    _time_body(made, machine)
    _share_out(made, machine.cores)
    _time_memory(made, machine)
    made.loops.contested_lines = _contested_lines(made, made.job) if made.job else 0.0
    both = math.pow(math.pow(made.compute_cycles, 1.5) + math.pow(made.memory_cycles, 1.5), 1 / 1.5)
    made.cycles = made.loops.busiest_core_share * both + made.launches * LAUNCH_CYCLES
    made.cycles += made.loops.contested_lines * TRANSFER_CYCLES
    made.portions = [
        portion(tensors[n], offset, made.streams[n], made.job, machine.cores)
        for n, offset in enumerate(made.offsets)
    ]
    return made
