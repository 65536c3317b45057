"""The bytes that a launch moves between L1 and L2, and between L2 and the device's memory."""

from __future__ import annotations

from metaschedule.codegen.cuda.plan import VECTOR_BYTES
from metaschedule.codegen.target import KIB
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, product
from metaschedule.cost_model.features.cuda.access import Access
from metaschedule.cost_model.features.cuda.given import GLOBAL, SECTOR, Buffer, Kernel, Launch, Loop
from metaschedule.cost_model.features.cuda.residence import Residence
from metaschedule.cost_model.features.cuda.reuse import fetched
from metaschedule.cost_model.features.cuda.work import Work

L1_BYTES = 28 * KIB  # besides whatever part of shared memory is unused
USABLE = 0.5  # of a cache, for one tensor


@compiled_class
class Traffic:
    """The traffic of a whole launch."""

    local_misses: float  # the share of the sectors in local memory that L1 lacks
    l2_bytes: float = 0.0
    memory_bytes: float = 0.0


@compiled_class
class _Cache:
    together: list[Loop]  # the blocks that share it
    capacity: float
    buffers: list[Buffer]
    held: list[float]  # the bytes of each that earlier accesses have left there

    def missed(self, each: Access) -> float:
        """The bytes of an access that it lacks."""
        at, buffer = each.statement, each.buffer
        loops = at.loops if at.in_tile else at.loops + at.role.tile
        nbytes, stays = fetched(
            each.offset, buffer.size, self.together + at.bound, loops, self.capacity
        )
        if buffer not in self.buffers:
            self.buffers.append(buffer)
            self.held.append(0.0)
        if not stays:
            return nbytes
        n = self.buffers.index(buffer)
        found, self.held[n] = self.held[n], max(self.held[n], nbytes)
        return max(nbytes - found, 0)


@compiled
def _from_memory(launch: Launch, works: list[Work], l2_bytes: int, blocks: int) -> float:
    """The bytes that miss L2, if the launch runs in waves of so many blocks."""
    l2, moved, nbytes = (
        _Cache(empty(Loop), USABLE * l2_bytes, empty(Buffer), empty(float)),
        empty(float),
        0.0,
    )
    for loop in launch.grid:  # how far it runs, among the first blocks that are started
        l2.together.append(Loop(loop.level, min(loop.extent, blocks)))
        blocks = ceil_div(blocks, l2.together[-1].extent)
    waves = launch.blocks / product([each.extent for each in l2.together])
    for work in works:
        for each in work.accesses:
            if each.space == GLOBAL:
                missed = min(l2.missed(each) * waves, each.sectors * SECTOR * launch.blocks)
                moved = moved + [0.0] * (len(l2.buffers) - len(moved))
                moved[l2.buffers.index(each.buffer)] += missed
    for n, buffer in enumerate(l2.buffers):
        size = buffer.elements * buffer.size
        staying = min(l2.capacity / 2 / size, 1)  # a small tensor outlasts the waves
        nbytes += min(moved[n], size) + max(moved[n] - size, 0) * (1 - staying)
    return nbytes


@compiled
def traffic(kernel: Kernel, launch: Launch, works: list[Work], home: Residence) -> Traffic:
    """Estimates the traffic, and sets the `misses` of each work."""
    device = kernel.device
    sharing = min(home.blocks, ceil_div(launch.blocks, device.multiprocessors))
    room = (device.multiprocessor_shared_bytes + L1_BYTES) / sharing - launch.shared_bytes
    made = Traffic(max(1 - room / max(home.local_bytes * launch.threads, 1), 0))
    l1 = _Cache(empty(Loop), USABLE * room, empty(Buffer), empty(float))
    for work in works:
        asked = missed = 0.0
        for each in work.accesses:
            lacking = nbytes = each.sectors * SECTOR
            if each.space != GLOBAL:
                lacking = nbytes * made.local_misses * (each.buffer in home.in_memory)
            elif not each.writes:  # stores go through L1, and whole asynchronous vectors around it
                if not (work.asynchronous and each.nbytes == VECTOR_BYTES):
                    lacking = min(l1.missed(each), nbytes)
                asked, missed = asked + nbytes, missed + lacking
            made.l2_bytes += lacking
        work.misses = missed / asked if asked else 0.0
    made.l2_bytes *= launch.blocks
    if not kernel.in_l2:
        wave = sharing * device.multiprocessors
        made.memory_bytes = _from_memory(launch, works, device.l2_bytes, wave)
    return made
