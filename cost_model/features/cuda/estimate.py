"""The cycles of one launch.

Reading guide. A block needs so many cycles of each unit of its multiprocessor (`Demand`). Units
work side by side, so the busiest decides, softened by `_overlapped`. No block is quicker than one
warp's own path through its instructions and its waits. Where the whole block waits together, at a
barrier, only other blocks can fill the gap. Blocks run in waves, of as many as are resident.

The rates are the target's. The latencies are nominal: none was fitted to a device.
"""

from __future__ import annotations

import math

from metaschedule.codegen.cuda.plan import TILE, WARP
from metaschedule.common.native.marks import compiled, compiled_class, floats
from metaschedule.common.native.numbers import ceil_div
from metaschedule.cost_model.features.cuda.given import (
    GLOBAL,
    LOCAL,
    SHARED,
    WORD,
    Device,
    Kernel,
    Launch,
)
from metaschedule.cost_model.features.cuda.residence import (
    SCHEDULERS,
    Residence,
    loaded_words,
    residence,
)
from metaschedule.cost_model.features.cuda.traffic import Traffic, traffic
from metaschedule.cost_model.features.cuda.work import LOOP_INSTRUCTIONS, Work, work

# Cycles until a result can be used.
ARITHMETIC, BRANCH, PRODUCT, NEAR, FROM_L2, FROM_MEMORY = 4, 12, 32, 30, 280, 600
BARRIER, BLOCK_START = 30, 120
THREAD_INSTRUCTIONS = 10  # to find its place and its arguments
INTEGER_LANES = 64  # of a multiprocessor
CACHED_INSTRUCTIONS = 8192  # a kernel of more is fetched again as it runs


@compiled_class
class Demand:
    """The cycles that a block needs of each unit. The schedulers divide the first four."""

    issue: float
    arithmetic: float = 0.0
    indexing: float = 0.0
    tensor_cores: float = 0.0
    wavefronts: float = 0.0
    l2: float = 0.0
    memory: float = 0.0


@compiled_class
class Waits:
    """The cycles that one block would wait, if it ran alone."""

    path: float  # of one warp, which other warps can fill
    together: float  # of all its warps at once
    pipeline: float = 0.0  # the least that its asynchronous copies take


@compiled_class
class Estimate:
    launch: Launch
    works: list[Work]
    residence: Residence
    traffic: Traffic
    demand: Demand  # of one block
    waits: Waits
    barriers: float  # that a block passes
    instructions: float = 0.0  # in the code
    spills: float = 0.0  # of a block
    fill: float = 0.0  # the cycles until its pipelines are full
    cycles: float = 0.0


@compiled
def _overlapped(cycles: list[float]) -> float:
    """A soft maximum: a little more than the largest, and more so if others come close."""
    total = 0.0
    for each in cycles:
        total += (each * each) * (each * each)
    return math.sqrt(math.sqrt(total))


@compiled
def _requests(each: Work, home: Residence) -> tuple[float, float]:
    """A warp's instructions that reach memory, and their wavefronts."""
    count = wavefronts = each.exchanges
    for one in each.accesses:
        if each.asynchronous:  # one instruction, and the data passes once
            count = each.accesses[0].requests
            wavefronts = max(wavefronts, one.requests * one.request.wavefronts)
        elif one.space != LOCAL or one.buffer in home.in_memory:
            count += one.requests
            wavefronts += one.requests * one.request.wavefronts
    return count, wavefronts


@compiled
def _spills(each: Work, home: Residence) -> float:
    """The loads and stores of accumulators that have no register."""
    updates = each.products * TILE * TILE / WARP or each.statement.trips
    return 2 * updates * min(home.spilled / max(each.role.accumulators or home.registers, 1), 1)


@compiled
def _barriers(works: list[Work]) -> float:
    """The barriers that a block passes.

    One follows each filling of a buffer, and one precedes the next, unless it is double-buffered.
    """
    count, places = 0.0, [-1]
    for each in works[::-1]:
        role, at = each.role, each.statement
        if role.buffer.scope == SHARED and role.place not in places:
            fills = at.refills(role.buffer.depth)
            count += fills if role.buffers > 1 else 2 * fills - 1
            places.append(role.place)
        if role.is_exchanged:
            count += 2 * at.refills(role.init_depth) - 1
    return count


@compiled
def _stalls(each: Work, home: Residence, moved: Traffic, far: float) -> tuple[float, float]:
    """Cycles that a warp waits for nearby loads, and for those that miss L1. The loads of one run
    of the innermost loop's body go out together, as far as there are registers for them."""
    runs, words = each.statement.trips / each.statement.copies, loaded_words(each, GLOBAL)
    batches = max(words / home.ahead * (1 + each.conditional), min(words, 1))
    requests, reads_local = 0.0, False
    for one in each.accesses:
        requests += one.requests * (one.space == GLOBAL and not one.writes)
        reads_local |= one.buffer in home.in_memory and not one.writes
    near = runs * batches * NEAR + runs * min(loaded_words(each, SHARED), 1) * NEAR
    near += runs * (NEAR + moved.local_misses * FROM_L2) * reads_local
    near += each.exchanges * NEAR / min(max(each.role.accumulators, 1), 8) / 2
    return near, min(runs * batches, requests * each.misses) * far


@compiled
def _add(made: Estimate, each: Work, device: Device) -> None:
    at, home, moved = each.statement, made.residence, made.traffic
    demand, waits, active, spilt = made.demand, made.waits, at.active.warps, _spills(each, home)
    requests, wavefronts = _requests(each, home)
    others = each.indexing + each.turns * LOOP_INSTRUCTIONS + requests + spilt
    total, copies, apart = each.arithmetic + 2 * each.products + others, 1.0, 1.0
    for loop in at.loops:
        copies *= loop.copies
        apart *= loop.copies if loop in at.body and not loop.reduces else 1
    demand.issue += active * total
    demand.arithmetic += active * each.arithmetic * (WARP / device.multiply_adds)
    demand.indexing += active * each.indexing * WARP / INTEGER_LANES
    per_product = TILE * TILE * TILE / device.tensor_multiply_adds
    demand.tensor_cores += active * each.products * per_product
    demand.wavefronts += active * (wavefronts + spilt)
    made.spills += active * spilt
    made.instructions += total / at.trips * copies

    far = FROM_L2 + (FROM_MEMORY - FROM_L2) * min(2 * moved.memory_bytes / moved.l2_bytes, 1)
    chained = max(ARITHMETIC / (apart if each.arithmetic < 2 * at.trips else at.copies), 1)
    near, distant = _stalls(each, home, moved, far)
    waits.path += max(each.arithmetic * chained + others, each.products * PRODUCT / apart)
    waits.path += each.turns * BRANCH + near + spilt * ARITHMETIC
    if each.asynchronous:
        fills, starts = at.refills(each.role.outer), at.refills(each.role.outer - 1)
        waits.pipeline = max(waits.pipeline, (fills - starts) * far / (each.role.buffers - 1))
        made.fill = max(made.fill, starts * far)
    elif each.role.buffer.scope == SHARED:
        waits.together += distant
    else:
        waits.path += distant


@compiled
def _wave(found: Estimate, count: int) -> float:
    """The cycles of a multiprocessor that runs so many blocks at once."""
    warps, waits = found.launch.warps, found.waits
    uneven = ceil_div(count * warps, SCHEDULERS) * SCHEDULERS / warps
    units = [each * (uneven if n < 4 else count) for n, each in enumerate(floats(found.demand))]
    busy = _overlapped(units + [waits.path, waits.pipeline, float(count * BLOCK_START)])
    others = busy - max(busy / count, min(waits.path, busy))
    return busy - others + math.sqrt(others * others + waits.together * waits.together)


@compiled
def estimate(kernel: Kernel, launch: Launch) -> Estimate:
    device, works = kernel.device, [work(role, launch.block) for role in launch.roles]
    home, barriers = residence(launch, works, device), _barriers(works)
    moved = traffic(kernel, launch, works, home)
    demand = Demand(launch.warps * (THREAD_INSTRUCTIONS + barriers))
    waits = Waits(ARITHMETIC * THREAD_INSTRUCTIONS, BLOCK_START + barriers * BARRIER)
    made = Estimate(launch, works, home, moved, demand, waits, barriers)
    for each in works:
        _add(made, each, device)
    blocks, units, rates = launch.blocks, device.multiprocessors, device.bytes_per_cycle
    each_has = ceil_div(blocks, units)
    l2_bytes = moved.l2_bytes + blocks * made.spills * WORD * WARP * moved.local_misses
    demand.l2 = max(l2_bytes / blocks / rates[1], l2_bytes / each_has / units / rates[2])
    demand.memory = moved.memory_bytes / each_has / units / rates[3]
    demand.issue *= max(math.sqrt(made.instructions / CACHED_INSTRUCTIONS), 1) / SCHEDULERS
    waits.together += made.fill
    made.cycles = made.instructions + each_has // home.blocks * _wave(made, home.blocks)
    made.cycles += _wave(made, each_has % home.blocks) if each_has % home.blocks else 0.0
    return made
