"""The bytes that a launch moves between L1 and L2, and between L2 and the device's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen.affine import Var
from metaschedule.codegen.cuda.plan import VECTOR_BYTES, Launch
from metaschedule.codegen.schedule.stage import BLOCKS, GLOBAL
from metaschedule.codegen.target import KIB, CudaTarget
from metaschedule.cost_model.features.cuda.access import Access
from metaschedule.cost_model.features.cuda.residence import Residence
from metaschedule.cost_model.features.cuda.reuse import fetched
from metaschedule.cost_model.features.cuda.warp import SECTOR
from metaschedule.cost_model.features.cuda.work import Work

L1_BYTES = 28 * KIB  # besides whatever part of shared memory is unused
USABLE = 0.5  # of a cache, for one tensor


class Traffic(NamedTuple):
    """The traffic of a whole launch."""

    l2_bytes: float
    memory_bytes: float
    misses: tuple[float, ...]  # for each stage, the share of the sectors it reads that L1 lacks
    local_misses: float  # and of those in local memory


def _through(
    each: Access, together: dict[Var, int], capacity: float, held: dict[str, float]
) -> float:
    """The bytes of an access that miss a cache. `held` is what earlier accesses left there."""
    at, name = each.statement, each.buffer.name
    together = together | {var: var.extent for var, _ in at.bound}
    loops = [level.var for level in at.levels]
    if at.tile and not at.in_tile:
        loops += at.tile
    nbytes, stays = fetched(each.offset, each.buffer.size, together, loops, capacity)
    found = held.get(name, 0) if stays else 0
    if stays:
        held[name] = max(found, nbytes)
    return max(nbytes - found, 0)


def _wave(launch: Launch, blocks: int) -> dict[Var, int]:
    """How far each loop over blocks runs, among the first that are started."""
    counts = {}
    for var, loop in sorted(launch.root.nest.loops, key=lambda each: each[1].kind):
        if loop.kind in BLOCKS:
            counts[var] = min(var.extent, blocks)
            blocks = -(-blocks // counts[var])
    return counts


def traffic(
    launch: Launch, works: Sequence[Work], home: Residence, target: CudaTarget, in_l2: bool
) -> Traffic:
    """Estimates the traffic. With `in_l2`, all tensors stay in L2 from one call to the next."""
    blocks, l2 = launch.blocks, target.l2_bytes
    sharing = min(home.blocks, -(-blocks // target.multiprocessors))
    l1 = (target.multiprocessor_shared_bytes + L1_BYTES) / sharing - home.shared_bytes
    wave = _wave(launch, sharing * target.multiprocessors)
    waves = blocks / math.prod(wave.values())
    local_misses = max(1 - l1 / max(home.local_bytes * launch.threads, 1), 0)
    in_l1, in_wave, sizes = dict[str, float](), dict[str, float](), dict[str, int]()
    l2_bytes, misses, from_memory = 0.0, [], dict[str, float]()
    for work in works:
        asked = missed = 0.0
        for each in work.accesses:
            name, nbytes = each.buffer.name, each.sectors * SECTOR
            if each.space != GLOBAL:
                l2_bytes += nbytes * local_misses * (name in home.in_memory)
                continue
            lacking = nbytes  # stores go through L1, and whole asynchronous vectors around it
            if not each.writes:
                if not (work.asynchronous and each.nbytes == VECTOR_BYTES):
                    lacking = min(_through(each, {}, USABLE * l1, in_l1), nbytes)
                asked, missed = asked + nbytes, missed + lacking
            l2_bytes += lacking
            if not in_l2:
                sizes[name] = each.buffer.home.size * each.buffer.size
                moved = min(_through(each, wave, USABLE * l2, in_wave) * waves, nbytes * blocks)
                from_memory[name] = from_memory.get(name, 0) + moved
        misses.append(missed / asked if asked else 0.0)
    memory_bytes = 0.0
    for name, moved in from_memory.items():
        staying = min(USABLE * l2 / 2 / sizes[name], 1)  # a small tensor outlasts the waves
        memory_bytes += min(moved, sizes[name]) + max(moved - sizes[name], 0) * (1 - staying)
    return Traffic(l2_bytes * blocks, memory_bytes, tuple(misses), local_misses)
