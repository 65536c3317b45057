"""The cycles of one launch.

Reading guide. A block needs so many cycles of each unit of its multiprocessor (`Demand`). Units
work side by side, so the busiest decides, softened by `_overlapped`. No block is quicker than one
warp's own path through its instructions and its waits. Where the whole block waits together, at a
barrier, only other blocks can fill the gap. Blocks run in waves, of as many as are resident.

The rates are the target's. The latencies are nominal: none was fitted to a device.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from metaschedule.codegen.cuda.plan import TILE, WARP, Launch
from metaschedule.codegen.schedule.stage import GLOBAL, LOCAL, SHARED
from metaschedule.codegen.target import CudaTarget
from metaschedule.cost_model.features.cuda.access import Buffer
from metaschedule.cost_model.features.cuda.residence import (
    SCHEDULERS,
    Residence,
    loaded_words,
    residence,
)
from metaschedule.cost_model.features.cuda.traffic import Traffic, traffic
from metaschedule.cost_model.features.cuda.warp import WORD
from metaschedule.cost_model.features.cuda.work import LOOP_INSTRUCTIONS, Work, work

# Cycles until a result can be used.
ARITHMETIC, BRANCH, PRODUCT, NEAR, FROM_L2, FROM_MEMORY = 4, 12, 32, 30, 280, 600
BARRIER, BLOCK_START = 30, 120
THREAD_INSTRUCTIONS = 10  # to find its place and its arguments
INTEGER_LANES = 64  # of a multiprocessor
CACHED_INSTRUCTIONS = 8192  # a kernel of more is fetched again as it runs


class Demand(NamedTuple):
    """The cycles that a block needs of each unit. The schedulers divide the first four."""

    issue: float
    arithmetic: float
    indexing: float
    tensor_cores: float
    wavefronts: float
    l2: float
    memory: float


class Waits(NamedTuple):
    """The cycles that one block would wait, if it ran alone."""

    path: float  # of one warp, which other warps can fill
    together: float  # of all its warps at once
    pipeline: float  # the least that its asynchronous copies take


class Estimate(NamedTuple):
    cycles: float
    launch: Launch
    works: tuple[Work, ...]
    residence: Residence
    traffic: Traffic
    demand: Demand  # of one block
    waits: Waits
    barriers: float  # that a block passes
    instructions: float  # in the code
    waves: float


def _overlapped(*cycles: float) -> float:
    """A soft maximum: a little more than the largest, and more so if others come close."""
    return math.sqrt(math.sqrt(sum([(each * each) * (each * each) for each in cycles])))


def _requests(each: Work, home: Residence) -> tuple[float, float]:
    """A warp's instructions that reach memory, and their wavefronts."""
    if each.asynchronous:  # one instruction, and the data passes once
        return each.accesses[0].requests, max(
            [e.requests * e.request.wavefronts for e in each.accesses]
        )
    count = wavefronts = each.exchanges
    for one in each.accesses:
        if one.space != LOCAL or one.buffer.name in home.in_memory:
            count += one.requests
            wavefronts += one.requests * one.request.wavefronts
    return count, wavefronts


def _spills(each: Work, home: Residence) -> float:
    """The loads and stores of accumulators that have no register."""
    updates = each.products * TILE * TILE / WARP or each.statement.trips
    return 2 * updates * min(home.spilled / max(each.role.accumulators or home.registers, 1), 1)


def _refills(each: Work, depth: int) -> int:
    """How often the loops outside `depth` come round."""
    return math.prod([e.var.extent for e in each.statement.levels if e.depth < depth])


def _barriers(launch: Launch, works: Sequence[Work], buffers: Mapping[str, Buffer]) -> float:
    """The barriers that a block passes.

    One follows each filling of a buffer, and one precedes the next, unless it is double-buffered.
    """
    places: dict[object, float] = {}
    for each in works:
        role, stage = each.role, each.role.nest.stage
        if role.home.space == SHARED:
            fills = _refills(each, buffers[stage.name].depth)
            places[stage.attachment] = fills if launch.buffers(role) > 1 else 2 * fills - 1
        if launch.exchanged(role):
            places[stage.name] = (
                2 * _refills(each, each.statement.outer + role.nest.init_depth()) - 1
            )
    return sum(places.values())


def _stalls(each: Work, home: Residence, moved: Traffic, misses: float, far: float) -> list[float]:
    """Cycles that a warp waits for nearby loads, and for those that miss L1. The loads of one run
    of the innermost loop's body go out together, as far as there are registers for them."""
    at, waits = each.statement, [0.0, 0.0]
    runs = at.trips / at.copies
    if words := loaded_words(each, GLOBAL):
        batches = max(words / home.ahead * (1 + each.conditional), min(words, 1))
        requests = sum([e.requests for e in each.accesses if e.space == GLOBAL and not e.writes])
        waits[0] += runs * batches * NEAR
        waits[1] += min(runs * batches, requests * misses) * far
    if words := loaded_words(each, SHARED):
        waits[0] += runs * min(words, 1) * NEAR
    if any(e.buffer.name in home.in_memory and not e.writes for e in each.accesses):
        waits[0] += runs * (NEAR + moved.local_misses * FROM_L2)
    waits[0] += each.exchanges * NEAR / min(max(each.role.accumulators, 1), 8) / 2
    return waits


def estimate(
    launch: Launch, buffers: Mapping[str, Buffer], target: CudaTarget, in_l2: bool
) -> Estimate:
    works = tuple([work(launch, role, buffers) for role in launch.roles.values()])
    home = residence(launch, works, target)
    moved = traffic(launch, works, home, target, in_l2)
    barriers = _barriers(launch, works, buffers)
    blocks, warps = launch.blocks, launch.warps
    far = FROM_L2 + (FROM_MEMORY - FROM_L2) * min(2 * moved.memory_bytes / moved.l2_bytes, 1)
    per_operation = WARP / target.multiply_adds
    per_product = TILE * TILE * TILE / target.tensor_multiply_adds

    issue = warps * (THREAD_INSTRUCTIONS + barriers)
    arithmetic = indexing = products = wavefronts = spills = code = pipeline = fill = 0.0
    path, together = float(ARITHMETIC * THREAD_INSTRUCTIONS), BLOCK_START + barriers * BARRIER
    for each, misses in zip(works, moved.misses, strict=True):
        at, (requests, fronts), spilt = each.statement, _requests(each, home), _spills(each, home)
        others = each.indexing + each.turns * LOOP_INSTRUCTIONS + requests + spilt
        total, active = each.arithmetic + 2 * each.products + others, at.active.warps
        issue += active * total
        arithmetic += active * each.arithmetic * per_operation
        indexing += active * each.indexing * WARP / INTEGER_LANES
        products += active * each.products * per_product
        wavefronts += active * (fronts + spilt)
        spills += active * spilt
        code += total / at.trips * math.prod([level.copies for level in at.levels])

        apart = math.prod([level.copies for level in at.body if not level.reduces])
        chained = max(ARITHMETIC / (apart if each.arithmetic < 2 * at.trips else at.copies), 1)
        near, distant = _stalls(each, home, moved, misses, far)
        path += max(each.arithmetic * chained + others, each.products * PRODUCT / apart)
        path += each.turns * BRANCH + near + spilt * ARITHMETIC
        if each.asynchronous:
            fills, lead = _refills(each, at.outer), launch.buffers(each.role) - 1
            starts = _refills(each, at.outer - 1)
            pipeline, fill = max(pipeline, (fills - starts) * far / lead), max(fill, starts * far)
        elif each.role.home.space == SHARED:
            together += distant
        else:
            path += distant

    each_has = -(-blocks // target.multiprocessors)
    l2_bytes = moved.l2_bytes + blocks * spills * WORD * WARP * moved.local_misses
    from_l2 = max(
        l2_bytes / blocks / target.bytes_per_cycle(1),
        l2_bytes / each_has / target.multiprocessors / target.bytes_per_cycle(2),
    )
    from_memory = moved.memory_bytes / each_has / target.multiprocessors / target.bytes_per_cycle(3)
    issue *= max(math.sqrt(code / CACHED_INSTRUCTIONS), 1) / SCHEDULERS
    demand = Demand(issue, arithmetic, indexing, products, wavefronts, from_l2, from_memory)
    waits = Waits(path, together + fill, pipeline)

    def wave(count: int) -> float:
        uneven = -(-count * warps // SCHEDULERS) * SCHEDULERS / warps
        units = [*[uneven * e for e in demand[:4]], *[count * e for e in demand[4:]]]
        busy = _overlapped(*units, waits.path, waits.pipeline, count * BLOCK_START)
        others = busy - max(busy / count, min(waits.path, busy))
        return busy - others + math.sqrt(others * others + waits.together * waits.together)

    full, rest = divmod(each_has, home.blocks)
    cycles = code + (full * wave(home.blocks) if full else 0) + (wave(rest) if rest else 0)
    waves = blocks / (home.blocks * target.multiprocessors)
    return Estimate(cycles, launch, works, home, moved, demand, waits, barriers, code, waves)
