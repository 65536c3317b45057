"""A thread's registers, and how many blocks a multiprocessor holds at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen.cuda.plan import BLOCK_REGISTERS, WARP, Launch
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.stage import FRAGMENT, GLOBAL, LOCAL, SHARED
from metaschedule.codegen.target import KIB, CudaTarget
from metaschedule.cost_model.features.cuda.warp import WORD
from metaschedule.cost_model.features.cuda.work import Work, accumulators_of

SCHEDULERS = 4  # each has a quarter of the registers, and issues for its own warps
MOST_BLOCKS, REGISTER_UNIT, RESERVED_BYTES = 32, 8, KIB
# What ptxas uses if it has room, beyond a thread's buffers: fitted to the counts of `ptxas -v`.
BASE_REGISTERS, MOST_OPERANDS = 16, 40
EARLY, KEPT = 0.75, 0.35  # for each word of an unrolled body's loads, and for each of its indices
LEAST_AHEAD, MOST_AHEAD = 4, 96


class Residence(NamedTuple):
    registers: int
    spilled: int  # registers that a thread needs beyond those
    ahead: float  # registers for loads that are in flight
    in_memory: frozenset[str]  # the thread's own buffers that are indexed at run time
    local_bytes: int  # of those and of the spills
    shared_bytes: int
    blocks: int  # on one multiprocessor
    occupancy: float  # their share of the threads that it can hold


def loaded_words(work: Work, *spaces: str) -> float:
    """The registers that one run of the innermost loop's body loads into."""
    if work.asynchronous:
        return 0
    reads = [each for each in work.accesses if not each.writes and each.space in spaces]
    words = sum([each.requests * max(each.nbytes / WORD, 1) for each in reads])
    return words * work.statement.copies / work.statement.trips


def _buffers(launch: Launch, works: Sequence[Work]) -> tuple[frozenset[str], float, int]:
    """Which of a thread's buffers are in memory, the registers of the rest, and the bytes."""
    accesses = [each for work in works for each in work.accesses if each.space == LOCAL]
    in_memory = frozenset([each.buffer.name for each in accesses if each.indexed])
    held, nbytes = 0.0, 0
    for name, role in launch.roles.items():
        definition, words = role.nest.stage.definition, [0.0]
        sizes = [(accumulators_of(role), role.accumulators, BYTES[definition.term.dtype])]
        if role.home.space in (LOCAL, FRAGMENT):
            sizes.append((name, launch.elements(role), BYTES[definition.dtype]))
        for buffer, count, size in sizes:
            if buffer in in_memory:
                nbytes += count * size
            else:
                words.append(count * (size if role.intrinsic else max(size, WORD)) / WORD)
        held += max(words)  # a result takes the place of its accumulator
    return in_memory, held, nbytes


def residence(launch: Launch, works: Sequence[Work], target: CudaTarget) -> Residence:
    warps = launch.warps
    per_lane = BLOCK_REGISTERS // SCHEDULERS // WARP
    most = per_lane // -(-warps // SCHEDULERS) // REGISTER_UNIT * REGISTER_UNIT
    most = min(most, target.registers)
    in_memory, held, local_bytes = _buffers(launch, works)
    early = max([EARLY * loaded_words(work, GLOBAL) for work in works])
    for work in works:
        if not work.role.intrinsic:  # `ldmatrix` loads into the fragments
            early = max(early, min(loaded_words(work, SHARED), MOST_OPERANDS + held / 4))
    needed = BASE_REGISTERS + held
    registers = int(min(needed + early + KEPT * sum([work.indices for work in works]), most))
    spilled, ahead = int(max(needed - most, 0)), max(min(most - needed, MOST_AHEAD), LEAST_AHEAD)

    allotted = -(-registers // REGISTER_UNIT) * REGISTER_UNIT
    shared_bytes = launch.nbytes(SHARED)
    blocks = min(
        MOST_BLOCKS,
        target.resident_threads // (warps * WARP),
        per_lane // allotted * SCHEDULERS // warps,
        target.multiprocessor_shared_bytes // (shared_bytes + RESERVED_BYTES),
    )
    blocks = max(blocks, 1)
    occupancy = blocks * warps * WARP / target.resident_threads
    local_bytes += spilled * WORD
    return Residence(
        registers, spilled, ahead, in_memory, local_bytes, shared_bytes, blocks, occupancy
    )
