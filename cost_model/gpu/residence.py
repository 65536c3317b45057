"""A thread's registers, and how many blocks a multiprocessor holds at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen.cuda.plan import BLOCK_REGISTERS, WARP, Launch
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.stage import FRAGMENT, GLOBAL, LOCAL, SHARED
from metaschedule.codegen.target import KIB, CudaTarget
from metaschedule.cost_model.gpu.warp import WORD
from metaschedule.cost_model.gpu.work import Work, accumulators_of

SCHEDULERS = 4  # each has a quarter of the registers, and issues for its own warps
MOST_BLOCKS, REGISTER_UNIT, RESERVED_BYTES = 32, 8, KIB
BASE_REGISTERS = 14
MOST_AHEAD = 32  # registers that ptxas spends on loading early, if it has them
MOST_KEPT = 48  # and on addresses and conditions that it would otherwise work out again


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
    words = sum([each.count * max(each.nbytes / WORD, 1) for each in reads])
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
    warps = -(-launch.threads // WARP)
    per_lane = BLOCK_REGISTERS // SCHEDULERS // WARP
    most = per_lane // -(-warps // SCHEDULERS) // REGISTER_UNIT * REGISTER_UNIT
    most = min(most, target.registers)
    in_memory, held, local_bytes = _buffers(launch, works)
    operands = max([
        sum([e.live * max(e.buffer.size // WORD, 1) for e in work.accesses if not e.writes])
        for work in works
    ])  # fmt: skip
    loaded = max([loaded_words(work, GLOBAL, SHARED) for work in works])
    kept = min(sum([work.indices for work in works]), MOST_KEPT)
    needed = BASE_REGISTERS + held + min(operands, loaded, MOST_AHEAD) / 2
    wanted = BASE_REGISTERS + held + min(operands, loaded, 2 * MOST_AHEAD) / 2
    wanted += min(loaded, MOST_AHEAD) + kept
    registers, spilled = int(min(wanted, most)), int(max(needed - most, 0))
    ahead = max(min(most - needed, MOST_AHEAD), 4)

    allotted = -(-registers // REGISTER_UNIT) * REGISTER_UNIT
    shared_bytes = launch.nbytes(SHARED)
    blocks = min(
        MOST_BLOCKS,
        target.resident_threads // (warps * WARP),
        per_lane // allotted * SCHEDULERS // warps,
        target.caches[0] // (shared_bytes + RESERVED_BYTES),
    )
    blocks = max(blocks, 1)
    occupancy = blocks * warps * WARP / target.resident_threads
    local_bytes += spilled * WORD
    return Residence(
        registers, spilled, ahead, in_memory, local_bytes, shared_bytes, blocks, occupancy
    )
