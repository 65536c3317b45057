"""Moves threads through a function's basic blocks.

Threads at the earliest block go first, so those that branch apart meet again. At a barrier or an
instruction of a warp they wait, until all of their block or warp has come to that very one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.cuda.emulator import operations, warps
from metaschedule.codegen.cuda.emulator.memory import (
    DIVERGENCE,
    Fault,
    GlobalMemory,
    KernelFault,
    LocalMemory,
    Memory,
    SharedMemory,
)
from metaschedule.codegen.cuda.emulator.ptx import Function, Instruction
from metaschedule.codegen.cuda.emulator.threads import (
    TYPES,
    Batch,
    Operands,
    Step,
    Threads,
    address_of,
)
from metaschedule.codegen.language.dtypes import Array

BATCH_THREADS, BATCH_BYTES = 16384, 2**28


class SharedTile(NamedTuple):
    """The part of dynamic shared memory that may be reached through a symbol."""

    symbol: str
    name: str
    start: int
    nbytes: int
    itemsize: int


def _coordinates(numbers: Array, extents: Sequence[int]) -> tuple[Array, ...]:
    return np.unravel_index(numbers, extents[::-1])[::-1]


class _Launch:
    def __init__(
        self, function: Function, grid: Sequence[int], block: Sequence[int],
        arguments: Sequence[GlobalMemory], tiles: Sequence[SharedTile],
    ) -> None:  # fmt: skip
        self.function, self.grid, self.block = function, grid, block
        self.arguments, self.tiles, self.size = arguments, tiles, math.prod(block)
        names = [
            *function.parameters,
            *[tile.symbol for tile in tiles],
            *(function.local or ())[:1],
        ]
        operands = Operands(function, {name: address_of(n) for n, name in enumerate(names)})
        self.bodies = [
            [(operations.step_of(each, operands), each) for each in basic.body]
            for basic in function.blocks
        ]
        self.tests, self.together = {}, dict[int, Step | None]()
        for number, basic in enumerate(function.blocks):
            if basic.last and basic.last.predicate:
                self.tests[number] = operands.source(basic.last.predicate, TYPES["pred"])
            elif basic.last:
                is_barrier = basic.last.words[0].startswith("bar")
                self.together[number] = None if is_barrier else warps.step_of(basic.last, operands)
        moves = (each for basic in function.blocks for each in basic.body)
        own = [e.words for e in moves if e.words[0] in ("ld", "st") and "param" not in e.words]
        self.local_cell = min([TYPES[words[-1]].itemsize for words in own], default=1)

    def _batch(self, first: int, count: int, barriers: Array) -> Batch:
        size = count * self.size
        blocks, threads = np.divmod(np.arange(size), self.size)
        registers = {
            f"%{name}.{letter}": values.astype(np.uint32)
            for name, numbers, extents in (
                ("tid", threads, self.block),
                ("ctaid", blocks + first, self.grid),
            )
            for letter, values in zip("xyz", _coordinates(numbers, extents), strict=True)
        }
        for memory in self.arguments:
            memory.begin_batch(self.size, barriers)
        memories: list[tuple[Memory, int]] = [(memory, 0) for memory in self.arguments]
        memories += [
            (SharedMemory(e.name, e.nbytes, e.itemsize, count), e.start) for e in self.tiles
        ]
        if local := self.function.local:
            memories.append((LocalMemory("local memory", local[1], self.local_cell, size), 0))
        placed = [(memory, address_of(n) + start) for n, (memory, start) in enumerate(memories)]
        return Batch(size, self.size, first, registers, placed, np.zeros(size, np.int64))

    def _fault(self, fault: Fault, t: Threads, instruction: Instruction) -> KernelFault:
        block, thread = divmod(int(fault.thread), self.size)
        where = [
            tuple(map(int, _coordinates(np.array(number), extents)))
            for number, extents in ((thread, self.block), (block + t.batch.first_block, self.grid))
        ]
        detail = f"{fault.detail}; thread {where[0]} of block {where[1]}, at `{instruction.text}`"
        return KernelFault(fault.kind, detail)

    def _complete(self, t: Threads, is_barrier: bool) -> Array:
        """Which of the threads have all their block, or all their warp, with them."""
        groups, sizes = t.blocks, np.array(self.size)
        if not is_barrier:
            thread = t.numbers % self.size
            groups = t.numbers - thread % warps.LANES
            sizes = np.minimum(self.size - groups % self.size, warps.LANES)
        return np.asarray(np.bincount(groups)[groups] == sizes)

    def run(self, first: int, count: int) -> None:
        barriers = np.zeros(count, np.int32)
        batch = self._batch(first, count, barriers)
        everyone = Threads(batch, np.arange(batch.size))
        shared = [memory for memory, _ in batch.memories if isinstance(memory, SharedMemory)]
        ready, waiting = {0: everyone}, dict[int, Threads]()

        def send(table: dict[int, Threads], number: int | None, t: Threads) -> None:
            if number is not None and len(t.numbers):
                if number in table:
                    both = np.concatenate([table[number].numbers, t.numbers])
                    t = (
                        everyone
                        if len(both) == batch.size
                        else Threads(batch, np.sort(both, stable=True))
                    )
                table[number] = t

        while ready:
            t = ready.pop(number := min(ready))
            basic = self.function.blocks[number]
            instruction = basic.last
            try:
                for step, instruction in self.bodies[number]:  # noqa: B007
                    step(t)
                if number in self.together:
                    instruction, collective = basic.last, self.together[number]
                    if not t.is_all:
                        send(waiting, number, t)
                        t = waiting.pop(number)
                        if not (complete := self._complete(t, collective is None)).all():
                            send(waiting, number, t.where(~complete))
                            t = t.where(complete)
                    if len(t.numbers) and collective:
                        collective(t)
                    elif len(t.numbers):
                        blocks = t.blocks[:: self.size]
                        barriers[blocks] += 1
                        for memory in shared:
                            memory.pass_barrier(blocks)
            except Fault as fault:
                assert instruction
                raise self._fault(fault, t, instruction) from None
            if number not in self.tests:
                send(ready, basic.following, t)
            elif 0 < (taken := np.count_nonzero(holds := self.tests[number](t))) < holds.size:
                send(ready, basic.target, t.where(holds))
                send(ready, basic.following, t.where(~holds))
            else:
                send(ready, basic.target if taken else basic.following, t)
        for number, t in waiting.items():
            instruction, whose = (
                self.function.blocks[number].last,
                "warp" if self.together[number] else "block",
            )
            assert instruction
            fault = Fault(DIVERGENCE, f"only some threads of the {whose} get here", t.numbers[0])
            raise self._fault(fault, t, instruction)


def launch(
    function: Function,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[GlobalMemory],
    tiles: Sequence[SharedTile],
) -> None:
    prepared, blocks = _Launch(function, grid, block, arguments, tiles), math.prod(grid)
    each_thread = 8 * function.registers + 5 * (function.local or ("", 0))[1]
    each_block = prepared.size * each_thread + 20 * sum(tile.nbytes for tile in tiles)
    count = max(min(BATCH_THREADS // prepared.size, BATCH_BYTES // (each_block + 1)), 1)
    with np.errstate(all="ignore"):
        for first in range(0, blocks, count):
            prepared.run(first, min(count, blocks - first))
    for memory in arguments:
        memory.end_launch()
