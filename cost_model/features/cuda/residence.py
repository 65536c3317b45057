"""A thread's registers, and how many blocks a multiprocessor holds at once."""

from __future__ import annotations

from metaschedule.codegen.cuda.plan import BLOCK_REGISTERS, WARP
from metaschedule.codegen.target import KIB
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div
from metaschedule.cost_model.features.cuda.given import (
    GLOBAL,
    LOCAL,
    SHARED,
    WORD,
    Buffer,
    Device,
    Launch,
)
from metaschedule.cost_model.features.cuda.work import Work

SCHEDULERS = 4  # each has a quarter of the registers, and issues for its own warps
MOST_BLOCKS, REGISTER_UNIT, RESERVED_BYTES = 32, 8, KIB
# What ptxas uses if it has room, beyond a thread's buffers: fitted to the counts of `ptxas -v`.
BASE_REGISTERS, MOST_OPERANDS = 16, 40
EARLY, KEPT = 0.75, 0.35  # for each word of an unrolled body's loads, and for each of its indices
LEAST_AHEAD, MOST_AHEAD = 4, 96


@compiled_class
class Residence:
    in_memory: list[Buffer]  # the thread's own buffers that are indexed at run time
    local_bytes: int = 0  # of those and of the spills
    registers: int = 0
    spilled: int = 0  # registers that a thread needs beyond those
    ahead: float = 0.0  # registers for loads that are in flight
    blocks: int = 0  # on one multiprocessor

    def holds(self, buffer: Buffer | None, count: int, is_packed: bool) -> float:
        """The registers that a buffer takes. If it is in memory, its bytes are counted instead."""
        if buffer is None or buffer.scope < LOCAL:
            return 0.0
        if buffer in self.in_memory:
            self.local_bytes += count * buffer.size
            return 0.0
        return count * (buffer.size if is_packed else max(buffer.size, WORD)) / WORD


@compiled
def loaded_words(work: Work, space: int) -> float:
    """The registers that one run of the innermost loop's body loads into."""
    words = 0.0
    for each in work.accesses:
        if each.space == space and not (each.writes or work.asynchronous):
            words += each.requests * max(each.nbytes / WORD, 1)
    return words * work.statement.copies / work.statement.trips


@compiled
def residence(launch: Launch, works: list[Work], device: Device) -> Residence:
    made, held, early, indices = Residence(empty(Buffer)), 0.0, 0.0, 0.0
    for work in works:
        for each in work.accesses:
            if each.space == LOCAL and each.indexed:
                made.in_memory.append(each.buffer)
    for work in works:  # a result takes the place of its accumulator
        role, is_packed = work.role, work.role.intrinsic != 0
        sums = made.holds(work.accumulators, role.accumulators, is_packed)
        held += max(sums, made.holds(role.buffer, role.elements, is_packed))
    for work in works:
        early, indices = max(early, EARLY * loaded_words(work, GLOBAL)), indices + work.indices
        if not work.role.intrinsic:  # `ldmatrix` loads into the fragments
            early = max(early, min(loaded_words(work, SHARED), MOST_OPERANDS + held / 4))
    warps, per_lane = launch.warps, BLOCK_REGISTERS // SCHEDULERS // WARP
    most = per_lane // ceil_div(warps, SCHEDULERS) // REGISTER_UNIT * REGISTER_UNIT
    most, needed = min(most, device.registers), BASE_REGISTERS + held
    made.registers = int(min(needed + early + KEPT * indices, most))
    made.spilled = int(max(needed - most, 0))
    made.ahead = max(min(most - needed, MOST_AHEAD), LEAST_AHEAD)
    made.local_bytes += made.spilled * WORD

    allotted = ceil_div(made.registers, REGISTER_UNIT) * REGISTER_UNIT
    blocks = min(MOST_BLOCKS, device.resident_threads // (warps * WARP))
    blocks = min(blocks, per_lane // allotted * SCHEDULERS // warps)
    blocks = min(
        blocks, device.multiprocessor_shared_bytes // (launch.shared_bytes + RESERVED_BYTES)
    )
    made.blocks = max(blocks, 1)
    return made
