"""Reads one stage's inferred bounds, with no lowering, and estimates its cycles.

The estimate is the model's starting point, and everything on the way to it is a feature.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BOOL, BYTES, INDEX
from metaschedule.codegen.language.expr import Reducer, walk
from metaschedule.codegen.lowering import unrolling
from metaschedule.codegen.schedule.bounds import LINE, Box, Nest
from metaschedule.codegen.schedule.stage import PARALLEL, SERIAL, UNROLL, VECTOR
from metaschedule.codegen.target import CpuTarget
from metaschedule.cost_model.features.cpu.footprint import Footprint, Stream, footprints, traffic
from metaschedule.cost_model.features.cpu.sharing import Portion, portion

_INSTRUCTIONS = {
    "div": 9, "sqrt": 12, "exp": 15, "log": 24, "tanh": 36, "erf": 40, "floordiv": 40, "mod": 40,
    "log1p": 40, "expm1": 32, "sin": 80, "cos": 80, "pow": 130,
    "max": 2, "min": 2, "select": 0.5, "load": 0, "const": 0, "tuple": 0, "field": 0, "operand": 0,
}  # fmt: skip
LATENCY, LOAD_PORTS, ISSUE_WIDTH = 4, 2, 4
LAUNCH_CYCLES, LOOP_EXIT_CYCLES = 1800, 4
TRANSFER_CYCLES = 20  # for a cache line to move between cores, with others in flight
STREAMS_SHOWN = 3
Buffer = tuple[Box, int]  # a tensor's stored box, and the bytes of an element


class Detail(NamedTuple):
    """What has no part in the estimate."""

    portions: tuple[Portion, ...]  # of the write, and then of each read
    launches: float
    bodies: float  # runs of the innermost loop's body
    spare_lanes: int  # in the tile's last vector
    guarded: float  # the share of iterations that pass the guards
    alignment: int  # bytes, of the write's vectors
    operand: tuple[float, ...]  # see `_operand_features`


class Profile(NamedTuple):
    """Counts are of the whole run, over all cores, unless they say otherwise."""

    cycles: float  # the estimate, on the wall clock
    compute_cycles: float
    memory_cycles: float
    points: float
    recompute: float
    share: float  # of the work that the busiest core has
    jobs: float
    lanes: float
    lane_use: float
    vectors: float  # in the innermost tile
    accumulators: float
    register_pressure: float
    unrolled: float  # statements in the innermost loop
    unrolled_depth: float  # of which, steps of the reduction
    depth: float  # steps of the reduction that the accumulators stay in registers for
    passes: float
    inner_trips: float  # of the innermost real loop
    second_trips: float
    loads_per_update: float
    gathers_per_update: float
    scatters: float
    cycles_per_update: float
    latency_bound: float
    tail_waste: float
    guards: float
    conditions: float
    divisions: float  # in addresses
    outer_loops: float
    buffer_bytes: float
    job_bytes: float
    contested_lines: float  # of the result, which two threads write
    cache_cycles: tuple[float, float, float]  # to fill L1, L2 and the last level
    resident: tuple[float, float]  # in L1 and L2, over the capacity
    streams: tuple[float, ...]  # for the write and two reads: see `_stream_features`
    detail: Detail


@lru_cache(maxsize=4096)
def instructions(definition: Definition) -> float:
    """Vector instructions for one point, loads and stores apart."""
    reducer, nodes = definition.reducer, definition.nodes
    nodes += tuple(walk(reducer.combine)) if isinstance(reducer, Reducer) else ()
    count = sum(_INSTRUCTIONS.get(n.op, 1) for n in nodes if n.dtype not in (INDEX, BOOL))
    if definition.reducer == "add":
        return count + ("mul" not in definition.ops)
    return count + (3 if definition.reducer else 0)


class _Loops:
    """The loops of several iterations around a statement, those of its hosts included."""

    def __init__(self, nest: Nest, lanes: int) -> None:
        outer = [(var, loop) for var, loop in nest.outer if var.extent > 1]
        own = [
            (v, loop) for v, loop in zip(nest.vars, nest.stage.loops, strict=True) if v.extent > 1
        ]
        self.all = outer + own
        self.first_own = len(outer)
        self.position = {var: n for n, (var, _) in enumerate(self.all)}
        self.trips = [1.0]
        for var, _ in self.all:
            self.trips.append(self.trips[-1] * var.extent)
        self.vector = next((var for var, loop in reversed(self.all) if loop.kind == VECTOR), None)
        # How many copies of the statement each innermost loop makes, and the real loops around.
        self.copies: dict[Var, int] = {}
        self.real: list[float] = []
        for var, loop in reversed(own):
            width = lanes if var is self.vector else 1
            count = unrolling.vector_count(var.extent, width)
            if not self.real and loop.kind in (VECTOR, UNROLL):
                self.copies[var] = step = (
                    unrolling.vector_copies(var.extent, width)
                    if loop.kind == VECTOR
                    else unrolling.unrolled_copies(var.extent, loop.unroll_factor or 0)
                )
                count = -(-count // step)
            if count > 1:
                self.real.append(count)
        self.accumulators, self.depth, self.held, count = 1, 1, 0, 1
        for n, (var, loop) in enumerate(reversed(own)):
            if not loop.spatial:
                self.held = n
                self.accumulators, self.depth = count, self.depth * var.extent
                continue
            count *= unrolling.vector_count(var.extent, lanes if var is self.vector else 1)
            rolled = var is self.vector and not unrolling.unrolls_vectors(var.extent, lanes)
            unrolled = loop.kind not in (SERIAL, PARALLEL) and not rolled
            if not unrolling.holds_accumulators(unrolled, count):
                break
        self.reducing = {var for var, loop in own if loop.reduces}

    def stream(self, offset: Affine, width: int, writes: bool) -> Stream:
        steps: dict[int, list[tuple[int, int]]] = {}
        for atom, k in offset.terms.items():
            if atom.hi:
                at = self.position.get(atom.vars[0], 0)
                for var in atom.vars[1:]:
                    at = max(at, self.position.get(var, 0))
                steps.setdefault(at, []).append((abs(k), atom.hi + 1))
        return Stream(width, steps, writes, self.held * writes)


def _offset(indices: tuple[Affine | None, ...], box: Box) -> Affine:
    local = [
        (index.plus(base, -1) if base.terms else index) if index else affine.ZERO
        for index, base in zip(indices, box.base, strict=True)
    ]
    return affine.flatten(local, box.extents)


def _stream_features(
    stream: Stream, table: list[Footprint], l1: float, l2: float, points: float
) -> tuple[float, ...]:
    """Reuse against L1 and L2, the stride of the innermost loop that moves it past a cache line's
    run, that stride's power of two, and the contiguous run of a whole job."""
    steps, width = stream.steps, stream.width
    jumps = [s * width for at in sorted(steps, reverse=True) for s, _ in steps[at] if s > 1]
    jump = jumps[0] if jumps else 0
    return l1 / points, l2 / points, jump, jump & -jump, table[min(1, len(table) - 1)][2]


def _alignment(offset: Affine, width: int, vector: Var | None) -> int:
    steps = [k for atom, k in offset.terms.items() if atom is not vector]
    return math.gcd(width * math.gcd(offset.const, *steps), LINE)


def _operand_features(
    loops: _Loops, offset: Affine, stream: Stream, table: list[Footprint], job_at: int
) -> tuple[float, ...]:
    """For the read that the vectors come from: its alignment, its stride between the tile's rows,
    its contiguous run in a job, and its bytes and run while the accumulators stay in registers."""
    rows = [var for var in loops.copies if var is not loops.vector and var not in loops.reducing]
    nbytes, _, run = table[max(len(loops.all) - loops.held - 1, 0)]
    return (
        _alignment(offset, stream.width, loops.vector),
        stream.width * max([abs(offset.terms.get(var, 0)) for var in rows], default=0),
        table[job_at][2],
        nbytes,
        run,
    )


@lru_cache(maxsize=1024)
def profile(nest: Nest, buffers: tuple[Buffer, ...], target: CpuTarget, main: bool) -> Profile:
    """`buffers` are those of the write, and then of each read. Only the `main` stage has its
    `streams` and its `operand` described."""
    definition = nest.stage.definition
    full = target.lanes(definition.dtype)
    loops = _Loops(nest, full)
    vector, copies = loops.vector, loops.copies

    real, tail_waste = 1.0, 1.0  # the share of iterations that pass the guards; ragged tiles
    for axis, at in nest.point.items() if nest.guards else ():
        span = at.hi - at.lo + 1
        if span > axis.extent:
            real *= axis.extent / span
            tile = 1 + sum([abs(at.terms.get(var, 0)) * var.hi for var in copies])
            tail_waste *= -(-axis.extent // tile) * tile / axis.extent
    real *= nest.window.share if nest.window else 1
    points = loops.trips[-1] * real
    lanes = vector.extent / -(-vector.extent // full) if vector else 1
    unrolled = math.prod(copies.values())
    steps = math.prod([n for var, n in copies.items() if var in loops.reducing])
    bodies = points * math.sqrt(tail_waste) / (lanes * unrolled)

    own_box, own_width = buffers[0]
    written = _offset(tuple(nest.stored_at), own_box)
    offsets, streams = [written], [loops.stream(written, own_width, True)]
    loads = gathers = live = 0.0
    divisions = 0
    innermost = loops.all[max(len(loops.all) - len(copies) - 1, 0)][0] if loops.all else None
    for (_, indices), (box, width) in zip(nest.reads, buffers[1:], strict=True):
        offset = _offset(indices, box)
        offsets.append(offset)
        streams.append(loops.stream(offset, width, False))
        used = offset.vars
        count = math.prod([n for var, n in copies.items() if var in used])
        stride = offset.stride(vector) if vector else 0
        if stride in (0, 1):
            loads += count
        else:
            transposes = any(offset.terms.get(var) == 1 and n % 4 == 0 for var, n in copies.items())
            gathers += count * (2 if stride == 2 or transposes else lanes)
        if count < unrolled:
            live = min(live, count / steps) if live else count / steps
        divisions += sum([innermost in a.vars for a in offset.terms if not isinstance(a, Var)])
    scatters = lanes if vector and written.stride(vector) != 1 else 1

    conditions = (
        sum([node.op == "test" for node in definition.nodes]) if "test" in definition.ops else 0
    )
    work = instructions(definition) * unrolled + gathers + 0.1 * conditions * unrolled
    stores, latency, pressure = unrolled * scatters, 0.0, 0.0
    depth = loops.depth
    if definition.reducer:
        pressure = (loops.accumulators + live + 1) / target.registers
        spilled = max(pressure - 1, 0) * target.registers * steps
        moves = unrolled / depth * scatters
        stores, loads = moves + spilled, loads + moves + spilled
        folds = not vector and steps >= unrolling.MIN_FOLD and definition.term.op == "load"
        if folds:
            work, loads = work / full + math.log2(steps) * 2, loads / full
        elif depth > 1:  # short chains overlap with the next tile's
            latency = LATENCY * steps * min(depth * loops.accumulators / 64, 1)
    total = work + loads + gathers + stores + 5 * divisions + 1.5 + conditions
    busy = max(work / target.vector_pipes, (loads + gathers) / LOAD_PORTS, stores, latency)
    inner_trips, second_trips, *_ = *loops.real, 1, 1
    overhead = (LOOP_EXIT_CYCLES + 2 * divisions) / inner_trips + (unrolled > 400) * 0.2 * total
    body = max(busy, total / ISSUE_WIDTH) + 0.04 * total + overhead

    jobs, share, launches, job_at = 1, 1.0, 0.0, 0
    for position, (var, loop) in enumerate(loops.all):
        if loop.kind == PARALLEL:
            jobs, launches, job_at = var.extent, loops.trips[position], position + 1
            rounds = -(-jobs // target.cores)
            share = min(rounds / jobs / real ** (1 / (1 + rounds)), 1)
            break

    tables = [footprints(stream, len(loops.all)) for stream in streams]
    sizes = [[each[0] for each in table] for table in tables]
    totals: list[float] = list(map(sum, zip(*sizes, strict=True)))
    totals[0] *= share
    l1, l2, l3 = (
        traffic(streams, tables, totals, loops.trips, 0.9 * size) for size in target.caches
    )
    fills = [e.cost * real / target.bytes_per_cycle(n) for n, e in enumerate((l1, l2, l3), 1)]
    compute, memory = bodies * body, 0.5 * fills[0] + 0.7 * fills[1] + fills[2]
    cycles = share * (compute**1.5 + memory**1.5) ** (1 / 1.5) + launches * LAUNCH_CYCLES
    # Threads take runs of the parallel loop. Each row that a run's end cuts has a shared line.
    contested = 0.0
    if steps_of_job := streams[0].steps.get(job_at - 1):
        cut = max(
            (a for a in written.terms if loops.all[job_at - 1][0] in a.vars),
            key=lambda a: a.by if isinstance(a, Part) and a.is_quotient else 0,
        )
        stride = abs(written.terms[cut])
        spans = [n for s, n in steps_of_job if s > stride]
        spans += [
            n
            for at, each in streams[0].steps.items()
            if at >= job_at
            for s, n in each
            if s > stride
        ]
        contested = launches * math.prod(spans)
    cycles += contested * TRANSFER_CYCLES

    job = loops.all[job_at - 1][0] if job_at else None
    portions = tuple([
        portion(offset, stream, table[0], job, target.cores)
        for offset, stream, table in zip(offsets, streams, tables, strict=True)
    ])  # fmt: skip
    shown: tuple[float, ...] = ()
    operand: tuple[float, ...] = ()
    if main:
        for n in range(min(STREAMS_SHOWN, len(streams))):
            shown += _stream_features(streams[n], tables[n], l1.fetched[n], l2.fetched[n], points)
        n = max(range(len(streams)), key=lambda n: (n > 0, vector in offsets[n].vars, sizes[n][0]))
        _, nbytes, run, of_all = portions[n]
        operand = l1.fetched[n] / points, l2.fetched[n] / points, nbytes, run, nbytes / of_all
        operand += _operand_features(loops, offsets[n], streams[n], tables[n], job_at)
    spare, alignment = (
        -vector.extent % full if vector else 0,
        _alignment(written, own_width, vector),
    )
    needed = definition.iterations
    return Profile(
        cycles,
        compute,
        memory,
        points,
        points / needed,
        share,
        jobs,
        lanes,
        lanes / full,
        copies.get(vector, 0) if vector else 0,
        loops.accumulators,
        pressure,
        unrolled,
        steps,
        depth,
        needed / math.prod(definition.shape) / depth,
        inner_trips,
        second_trips,
        loads / unrolled,
        gathers / unrolled,
        scatters,
        body / unrolled,
        latency / body,
        tail_waste,
        len(nest.guards),
        conditions,
        divisions,
        loops.first_own,
        math.prod(own_box.extents) * BYTES[definition.dtype],
        sum([each[job_at] for each in sizes]),
        contested,
        (fills[0], fills[1], fills[2]),
        (l1.resident / target.caches[0], l2.resident / target.caches[1]),
        shown + (0.0,) * (5 * STREAMS_SHOWN - len(shown)),
        Detail(portions, launches, bodies, spare, real, alignment, operand),
    )
