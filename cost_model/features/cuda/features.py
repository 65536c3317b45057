"""A GPU schedule as a row of numbers, and the analytic estimate of its time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from metaschedule.codegen.cuda import plan
from metaschedule.codegen.cuda.plan import TILE, WARP
from metaschedule.codegen.language.definition import main_stage
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.schedule.stage import GLOBAL, SHARED
from metaschedule.codegen.target import CudaTarget
from metaschedule.cost_model.features.cuda.access import Access, Buffer
from metaschedule.cost_model.features.cuda.estimate import Demand, Estimate, Waits, estimate
from metaschedule.cost_model.features.cuda.warp import SECTOR

VERSION = 2  # any change to a feature or to the estimate is a new version
LAUNCH_SECONDS = 2e-6  # that each launch adds
LAUNCHES_SHOWN = 2  # the dearest


class Summary(NamedTuple):
    """One launch. Means are over requests, and are 0 where there is none."""

    share: float  # of the whole estimate
    blocks: int
    threads: int
    registers: int
    spilled: int
    local_bytes: int
    shared_bytes: int
    resident_blocks: int
    occupancy: float
    waves: float
    wave_use: float  # the share of the multiprocessors' turns that have a block
    load_sectors: float  # of a request
    store_sectors: float
    coalescing: float  # the bytes that lanes ask for, over those of their sectors
    load_bytes: float  # of a lane
    store_bytes: float
    shared_load_bytes: float
    load_conflicts: float  # ways
    store_conflicts: float
    tensor_share: float  # of the arithmetic
    lane_use: float  # in the stage with the most iterations, as are the next four
    padding: float  # iterations that it runs, for each that it has
    accumulators: int
    unrolled: int
    loads_per_update: float
    barriers: float
    buffers: int
    asynchronous: float  # the share of the sectors that are read
    exchanges: float
    conditional: int  # stages
    instructions: float
    l2_bytes: float
    memory_bytes: float


_PER_LAUNCH = (
    *Summary._fields,
    *[f"demand.{name}" for name in Demand._fields],
    *[f"wait.{name}" for name in Waits._fields],
)
NAMES = (
    *("seconds_over_roofline", "roofline_microseconds", "launches", "launch_share", "stages"),
    *[f"launch_{n + 1}.{name}" for n in range(LAUNCHES_SHOWN) for name in _PER_LAUNCH],
)


def estimates(nests: LoopNest, target: CudaTarget) -> list[Estimate]:
    """The estimate of each launch. Raises `ScheduleError` for what the target could not run."""
    graph, launches, buffers = nests.graph, plan.launches(nests), dict[str, Buffer]()
    for name in graph.inputs:
        shape, dtype = graph.tensor_type(name)
        buffers[name] = Buffer(name, plan.argument_home(shape), BYTES[dtype])
    for launch in launches:
        plan.check_limits(launch, target)
        for name, role in launch.roles.items():
            size, depth = BYTES[role.nest.stage.definition.dtype], len(nests.storage(name).outer)
            for each in (name, *role.nest.stage.definition.states):
                buffers[each] = Buffer(each, role.home, size, depth)
    nbytes = sum([e.home.size * e.size for e in buffers.values() if e.home.space == GLOBAL])
    return [estimate(each, buffers, target, nbytes <= target.l2_bytes) for each in launches]


def _mean(pairs: Iterable[tuple[Access, float]]) -> float:
    total = weights = 0.0
    for each, value in pairs:
        weight = each.requests * each.statement.active.warps
        total, weights = total + weight * value, weights + weight
    return total / weights if weights else 0.0


def summary(found: Estimate, target: CudaTarget, cycles: float) -> Summary:
    """The features of one launch. `cycles` are the estimated cycles of all launches together."""
    launch, works, home = found.launch, found.works, found.residence
    accesses = [each for work in works for each in work.accesses]
    loads, stores, shared_loads, shared_stores = (
        [each for each in accesses if each.space == space and each.writes == writes]
        for space in (GLOBAL, SHARED)
        for writes in (False, True)
    )
    blocks, warps = launch.blocks, launch.warps
    stages = {work.role.nest.stage.name: work.role.nest.stage.definition for work in works}
    main = works[list(stages).index(main_stage(stages))]
    at, per_trip = main.statement, TILE**3 / WARP if main.products else 1
    tensor = sum([work.products * TILE**3 / WARP for work in works])
    read = sum([each.sectors for each in loads])
    copied = sum([each.sectors for work in works if work.asynchronous for each in work.accesses])
    moved = [(each, each.request.sectors * SECTOR) for each in loads + stores]
    useful = _mean([(e, min(e.nbytes * e.statement.active.lanes, n)) for e, n in moved])
    reads = sum([each.requests for each in main.accesses if each.indexed and not each.writes])
    iterations = blocks * at.active.threads * at.trips * per_trip
    return Summary(
        share=found.cycles / cycles,
        blocks=blocks,
        threads=launch.threads,
        registers=home.registers,
        spilled=home.spilled,
        local_bytes=home.local_bytes,
        shared_bytes=home.shared_bytes,
        resident_blocks=home.blocks,
        occupancy=home.occupancy,
        waves=found.waves,
        wave_use=blocks / (-(-blocks // target.multiprocessors) * target.multiprocessors),
        load_sectors=_mean([(each, each.request.sectors) for each in loads]),
        store_sectors=_mean([(each, each.request.sectors) for each in stores]),
        coalescing=useful / _mean(moved),
        load_bytes=_mean([(each, each.nbytes) for each in loads]),
        store_bytes=_mean([(each, each.nbytes) for each in stores]),
        shared_load_bytes=_mean([(each, each.nbytes) for each in shared_loads]),
        load_conflicts=_mean([(each, each.request.ways) for each in shared_loads]),
        store_conflicts=_mean([(each, each.request.ways) for each in shared_stores]),
        tensor_share=tensor / max(tensor + sum([work.arithmetic for work in works]), 1),
        lane_use=at.active.threads / (warps * WARP),
        padding=iterations / main.role.nest.stage.definition.iterations,
        accumulators=main.role.accumulators,
        unrolled=at.copies,
        loads_per_update=reads / at.trips,
        barriers=found.barriers,
        buffers=max(map(launch.buffers, launch.roles.values())),
        asynchronous=copied / read if read else 0.0,
        exchanges=sum([work.exchanges for work in works]),
        conditional=sum([work.conditional for work in works]),
        instructions=found.instructions,
        l2_bytes=found.traffic.l2_bytes,
        memory_bytes=found.traffic.memory_bytes,
    )


def describe(nests: LoopNest, target: CudaTarget) -> list[float]:
    """The estimated seconds, followed by the features."""
    found = sorted(estimates(nests, target), key=lambda each: -each.cycles)
    cycles, limit = sum([e.cycles for e in found]), target.roofline_seconds(nests.graph.workload)
    seconds = max(cycles / target.hertz + len(found) * LAUNCH_SECONDS, limit)
    overhead = len(found) * LAUNCH_SECONDS / seconds
    row = [seconds / limit, limit * 1e6, len(found), overhead, len(nests.graph.stages)]
    for each in found[:LAUNCHES_SHOWN]:
        blocks = -(-each.launch.blocks // target.multiprocessors)
        rounds = -(-blocks // each.residence.blocks)
        row += summary(each, target, cycles)
        row += [blocks * unit / each.cycles for unit in each.demand]
        row += [rounds * wait / each.cycles for wait in each.waits]
    return [seconds, *row] + [0.0] * (len(NAMES) - len(row))
