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
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.common.native.marks import UNSET, compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, power_of_two_in, product
from metaschedule.cost_model.features.cpu.columns import Loops
from metaschedule.cost_model.features.cpu.footprint import Stream, Traffic, traffic
from metaschedule.cost_model.features.cpu.sharing import Portion, portion
from metaschedule.cost_model.features.cpu.statement import Statement, offset_in, statement_of

# These are effective figures, from a least-squares fit to records of the training split.
LATENCY, SHORT_CHAIN = 3.2, 80  # a multiply-add's cycles; the updates that the next tile overlaps
LOADS, ISSUE_WIDTH = 1.6, 3  # in a cycle
STORE_CYCLES, SPILL_MOVES, LOOP_EXIT_CYCLES = 1.3, 1.7, 0.5
LOOP_WORK, DIVISION_WORK, CONDITION_WORK, GUARD_WORK = 0.3, 2.5, 2.4, 0.3  # in instructions
UNHIDDEN_WORK, LONG_BODY_WORK = 0.015, 0.04  # cycles for each instruction
LONG_BODY = 400  # statements
L1_FILL_COST, L2_FILL_COST, L3_FILL_COST = 0.8, 0.65, 1.2
OVERLAP = 1.3  # the norm that joins the cycles of arithmetic and of memory; at 1 they would add up
UNHIDDEN_LAUNCH = 0.5  # the launching thread works while the others arrive
SPILL_LATENCY = 7  # from a spilled accumulator's store to its next load; a typical figure
TRANSFERS = 100  # cache lines that can move between cores, several at a time, in a launch's time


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
def alignment(statement: Statement, offset: Form, width: int) -> int:
    """The bytes, up to a cache line, that the address of each of its vectors is a multiple of."""
    steps, vector = offset.const, statement.vector
    for term in offset.terms:
        if term.atom.arg or not vector or term.atom.innermost != vector.level:
            steps |= term.k
    return power_of_two_in(width * (steps & -steps), LINE)


@compiled
def _straddling(profile: Profile, offset: Form) -> float:
    """The share of an access's vectors that lie in two cache lines, and so count twice."""
    width = profile.nest.definition.width
    return max(profile.loops.lanes * width - alignment(profile.statement, offset, width), 0) / LINE


@compiled
def _live_values(statement: Statement, offset: Form) -> float:
    """The registers that hold an operand in one step of a reduction.

    The unrolled updates are issued in the loops' order. So a value stays live across each unrolled
    loop that it does not depend on, together with the others that the loops inside that one read.
    """
    inside, live = 1.0, 0.0
    for each in statement.unrolled:
        if not each.loop.reduces and each.copies > 1:
            if offset.uses(each.loop.level):
                inside *= each.copies
            else:
                live = inside
    return live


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
            loads += count * (1 + _straddling(profile, offset) * (stride == 1))
        else:
            gathers += count * (2 if stride == 2 or transposes else loops.lanes)
        live = max(live, _live_values(statement, offset))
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
    work = definition.instructions * unrolled + gathers
    stores = unrolled * loops.scatters * STORE_CYCLES
    stores, latency = stores * (1 + 0.6 * _straddling(profile, profile.offsets[0])), 0.0
    if definition.reducer:
        loops.register_pressure = (loops.accumulators + live + 1) / machine.registers
        spilled = max(loops.register_pressure - 1, 0) * machine.registers * steps * SPILL_MOVES
        moves = stores / loops.depth
        stores, loads = moves + spilled, loads + moves + spilled
        if (
            not statement.vector
            and steps >= unrolling.MIN_FOLD
            and definition.term.op == terms.LOAD
        ):
            lanes = machine.lanes(definition)
            work, loads = work / lanes + math.log2(steps) * 2, loads / lanes
        elif loops.depth > 1:  # short chains overlap with the next tile's
            step = LATENCY + (SPILL_LATENCY if spilled else 0)
            latency = step * steps * min(loops.depth * loops.accumulators / SHORT_CHAIN, 1)
    total = work + loads + gathers + stores + LOOP_WORK + DIVISION_WORK * divisions
    total += CONDITION_WORK * loops.conditions + GUARD_WORK * loops.guards
    busy = max(
        max(work / machine.rates.multiply_adds, (loads + gathers) / LOADS), max(stores, latency)
    )
    overhead = (LOOP_EXIT_CYCLES + 2 * divisions) / loops.inner_trips
    overhead += (UNHIDDEN_WORK + LONG_BODY_WORK * (unrolled > LONG_BODY)) * total
    body = max(busy, total / ISSUE_WIDTH) + overhead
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
    profile.caches = [traffic(streams, totals, trips, float(size)) for size in machine.caches]
    profile.fills = fills = [
        each.cost * profile.guarded / machine.rates.fill_bytes[n]
        for n, each in enumerate(profile.caches)
    ]
    profile.memory_cycles = (
        L1_FILL_COST * fills[0] + L2_FILL_COST * fills[1] + L3_FILL_COST * fills[2]
    )
    definition = profile.nest.definition
    if definition.has(terms.TRANSFORM) and not definition.reducer:
        # It reads and writes each element about once. Its footprints say more, since they take a
        # quotient of the tile's number to sweep the whole image.
        once = 2 * definition.width * profile.loops.points / machine.rates.fill_bytes[0]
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
    powers = math.pow(made.compute_cycles, OVERLAP) + math.pow(made.memory_cycles, OVERLAP)
    both = math.pow(powers, 1 / OVERLAP)
    launches = UNHIDDEN_LAUNCH * made.launches + made.loops.contested_lines / TRANSFERS
    made.cycles = made.loops.busiest_core_share * both + launches * machine.rates.launch_cycles
    made.portions = [
        portion(tensors[n], offset, made.streams[n], made.job, machine.cores)
        for n, offset in enumerate(made.offsets)
    ]
    return made
