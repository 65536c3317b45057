"""A GPU schedule as a row of numbers, and the analytic estimate of its time."""

from __future__ import annotations

from dataclasses import fields

import numpy as np

from metaschedule.codegen.cuda.plan import TILE, WARP
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.native.image import Image
from metaschedule.common.native.library import Entry
from metaschedule.common.native.marks import Floats, compiled, compiled_class, floats
from metaschedule.common.native.memory import use_scratch
from metaschedule.common.native.numbers import ceil_div, total
from metaschedule.cost_model.features.cuda.estimate import Demand, Estimate, Waits, estimate
from metaschedule.cost_model.features.cuda.export import kernel_of
from metaschedule.cost_model.features.cuda.given import GLOBAL, SECTOR, SHARED, Device, Kernel
from metaschedule.cost_model.features.cuda.work import Work

VERSION = 2  # any change to a feature or to the estimate is a new version
LAUNCH_SECONDS = 2e-6  # that each launch adds
LAUNCHES_SHOWN = 2  # the dearest


@compiled_class
class Summary:
    """One launch. Means are over requests, and are 0 where there is none."""

    share: float  # of the whole estimate
    blocks: float
    threads: float
    registers: float
    spilled: float
    local_bytes: float
    shared_bytes: float
    resident_blocks: float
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
    accumulators: float
    unrolled: float
    loads_per_update: float
    barriers: float
    buffers: float
    asynchronous: float  # the share of the sectors that are read
    exchanges: float
    conditional: float  # stages
    instructions: float
    l2_bytes: float
    memory_bytes: float


_PER_LAUNCH = [
    prefix + field.name
    for prefix, kind in (("", Summary), ("demand.", Demand), ("wait.", Waits))
    for field in fields(kind)
]
NAMES = (
    *("seconds_over_roofline", "roofline_microseconds", "launches", "launch_share", "stages"),
    *[f"launch_{n + 1}.{name}" for n in range(LAUNCHES_SHOWN) for name in _PER_LAUNCH],
)


@compiled_class
class _Requests:
    """Sums over the requests of one kind that a block makes."""

    count: float = 0.0
    sectors: float = 0.0
    nbytes: float = 0.0
    ways: float = 0.0
    useful_bytes: float = 0.0

    def mean(self, of: float) -> float:
        return of / self.count if self.count else 0.0


@compiled
def _requests(works: list[Work], space: int, writes: bool) -> _Requests:
    made = _Requests()
    for work in works:
        for each in work.accesses:
            if each.space == space and each.writes == writes:
                active, sectors = each.statement.active, each.request.sectors
                weight = each.requests * active.warps
                made.count += weight
                made.sectors += weight * sectors
                made.nbytes += weight * each.nbytes
                made.ways += weight * each.request.ways
                made.useful_bytes += weight * min(each.nbytes * active.lanes, sectors * SECTOR)
    return made


@compiled
def _summary(found: Estimate, device: Device, cycles: float) -> Summary:
    """The features of one launch. `cycles` are the estimated cycles of all launches together."""
    launch, works, home, units = found.launch, found.works, found.residence, device.multiprocessors
    loads, stores = _requests(works, GLOBAL, False), _requests(works, GLOBAL, True)
    shared_loads, shared_stores = _requests(works, SHARED, False), _requests(works, SHARED, True)
    main, buffers, conditional = works[0], 1, 0
    tensor = arithmetic = copied = exchanges = reads = 0.0
    for work in works:
        main = work if work.role.expression.iterations > main.role.expression.iterations else main
        buffers, conditional = max(buffers, work.role.buffers), conditional + work.conditional
        tensor += work.products * TILE * TILE * TILE / WARP
        arithmetic, exchanges = arithmetic + work.arithmetic, exchanges + work.exchanges
        for each in work.accesses:
            copied += each.sectors * work.asynchronous
    for each in main.accesses:
        reads += each.requests * (each.indexed and not each.writes)
    at, per_trip = main.statement, TILE * TILE * TILE / WARP if main.products else 1.0
    iterations = at.trips * launch.blocks * at.active.threads * per_trip
    moved = (loads.sectors + stores.sectors) * SECTOR
    asynchronous = copied / loads.sectors if loads.sectors else 0.0
    return Summary(
        share=found.cycles / cycles,
        blocks=launch.blocks,
        threads=launch.threads,
        registers=home.registers,
        spilled=home.spilled,
        local_bytes=home.local_bytes,
        shared_bytes=launch.shared_bytes,
        resident_blocks=home.blocks,
        occupancy=home.blocks * launch.warps * WARP / device.resident_threads,
        waves=launch.blocks / (home.blocks * units),
        wave_use=launch.blocks / (ceil_div(launch.blocks, units) * units),
        load_sectors=loads.mean(loads.sectors),
        store_sectors=stores.mean(stores.sectors),
        coalescing=(loads.useful_bytes + stores.useful_bytes) / moved,
        load_bytes=loads.mean(loads.nbytes),
        store_bytes=stores.mean(stores.nbytes),
        shared_load_bytes=shared_loads.mean(shared_loads.nbytes),
        load_conflicts=shared_loads.mean(shared_loads.ways),
        store_conflicts=shared_stores.mean(shared_stores.ways),
        tensor_share=tensor / max(tensor + arithmetic, 1),
        lane_use=at.active.threads / (launch.warps * WARP),
        padding=iterations / main.role.expression.iterations,
        accumulators=main.role.accumulators,
        unrolled=at.copies,
        loads_per_update=reads / at.trips,
        barriers=found.barriers,
        buffers=buffers,
        asynchronous=asynchronous,
        exchanges=exchanges,
        conditional=conditional,
        instructions=found.instructions,
        l2_bytes=found.traffic.l2_bytes,
        memory_bytes=found.traffic.memory_bytes,
    )


@Entry
@compiled
def _describe(kernel: Kernel, written: Floats) -> None:
    use_scratch()
    device, found = kernel.device, [estimate(kernel, each) for each in kernel.launches]
    for n in range(1, len(found)):
        while n and found[n].cycles > found[n - 1].cycles:
            found[n - 1], found[n], n = found[n], found[n - 1], n - 1
    cycles, limit = total([each.cycles for each in found]), kernel.roofline_seconds
    count = float(len(found))
    seconds = max(cycles / device.hertz + count * LAUNCH_SECONDS, limit)
    overhead = count * LAUNCH_SECONDS / seconds
    row = [seconds, seconds / limit, limit * 1e6, count, overhead, float(kernel.stages)]
    for each in found[:LAUNCHES_SHOWN]:
        blocks = ceil_div(each.launch.blocks, device.multiprocessors)
        rounds = ceil_div(blocks, each.residence.blocks)
        row = row + floats(_summary(each, device, cycles))
        row = row + [blocks * unit / each.cycles for unit in floats(each.demand)]
        row = row + [rounds * wait / each.cycles for wait in floats(each.waits)]
    for n, value in enumerate(row):
        written[n] = value


def describe(nests: LoopNest, target: CudaTarget) -> Array:
    """The estimated seconds, followed by the features."""
    row, kernel = np.zeros(1 + len(NAMES)), Image(kernel_of(nests, target))
    _describe(kernel.address, row.ctypes.data)
    return row
