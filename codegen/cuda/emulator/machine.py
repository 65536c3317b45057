"""Runs a launch, a batch of blocks at a time.

Each thread runs alone up to its next stop. There it waits, until all of its block (at a barrier)
or of its warp has come to that very one. Races are found from who used what, not from timing, so
the order in which threads run hides none.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.cpu import machine as native
from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.cuda.emulator import memory
from metaschedule.codegen.cuda.emulator.memory import READY, STOP, Fault, GlobalMemory, Memory
from metaschedule.codegen.cuda.emulator.operations import TYPES
from metaschedule.codegen.cuda.emulator.ptx import Function
from metaschedule.codegen.cuda.emulator.translation import SPECIAL, translate
from metaschedule.codegen.cuda.emulator.warps import LANES, Warps
from metaschedule.codegen.language.dtypes import Array

BATCH_THREADS, BATCH_BYTES = 4096, 2**25
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class SharedTile(NamedTuple):
    """The part of dynamic shared memory that may be reached through a symbol."""

    symbol: str
    name: str
    start: int
    nbytes: int
    itemsize: int


@cache
def _runtime() -> Any:
    text = (resources.files(__package__) / "access.ll").read_text("utf-8")
    return native.load(native.compile_ir(text, host()), "run")


@lru_cache(maxsize=16)
def _compiled(ir: str) -> Any:
    return native.load(native.compile_ir(ir, host(), quickly=True), "thread")


def _coordinates(numbers: Any, extents: Sequence[int]) -> tuple[Any, ...]:
    return np.unravel_index(numbers, extents[::-1])[::-1]


class _Launch:
    def __init__(
        self, function: Function, grid: Sequence[int], block: Sequence[int],
        arguments: Sequence[GlobalMemory], tiles: Sequence[SharedTile],
    ) -> None:  # fmt: skip
        self.function, self.grid, self.block = function, grid, block
        self.arguments, self.tiles, self.size = arguments, tiles, math.prod(block)
        symbol, self.local_bytes = function.local or ("", 0)
        names = [*function.parameters, *[tile.symbol for tile in tiles], symbol]
        self.code = translate(function, {e: memory.address_of(n) for n, e in enumerate(names)})
        self.mapped = _compiled(self.code.ir)
        self.row_words = memory.FIRST_REGISTER + len(self.code.slots)
        moves = (e.words for basic in function.blocks for e in basic.body)
        types = [TYPES[words[-1]] for words in moves if words[0] == "st"]
        self.local_itemsize = min([each.bits // 8 for each in types], default=1)

    def blocks_at_once(self) -> int:
        parts = [(tile.nbytes, tile.itemsize) for tile in self.tiles]
        parts.append((self.size * self.local_bytes, self.local_itemsize))
        nbytes = sum(size + size // item * memory.CELL_BYTES for size, item in parts)
        nbytes += 8 * self.row_words * self.size
        return max(min(BATCH_THREADS // self.size, BATCH_BYTES // nbytes), 1)

    def _rows(self, first: int, count: int) -> Array:
        """The first state of each thread of a batch. Registers have every bit set, which is NaN."""
        numbers = np.arange(count * self.size)
        blocks, threads = np.divmod(numbers, self.size)
        rows = np.full((len(numbers), self.row_words), -1, np.int64)
        ids = numbers + first * self.size
        rows[:, STOP], rows[:, [READY, memory.EPOCH]] = memory.START, 1
        rows[:, memory.ID], rows[:, memory.LEADER] = ids, ids - threads
        rows[:, memory.NUMBER], rows[:, memory.BLOCK] = numbers, blocks
        rows[:, [memory.COMMITTED, memory.LANDED, memory.LANDED_AT_BARRIER]] = 0
        indices = *_coordinates(threads, self.block), *_coordinates(blocks + first, self.grid)
        for name, values in zip(SPECIAL, indices, strict=True):
            rows[:, self.code.slots[name]] = values
        return rows

    def _complete(self, numbers: Array, is_barrier: bool) -> Array:
        """The waiting threads whose whole block, or whole warp, has come to the same stop."""
        thread = numbers % self.size
        rank = thread if is_barrier else thread % LANES
        sizes = self.size if is_barrier else np.minimum(self.size - (thread - rank), LANES)
        return np.asarray(numbers[np.bincount(numbers - rank)[numbers - rank] == sizes])

    def _release(self, rows: Array) -> Fault | None:
        """Lets go the threads whose wait is over."""
        stops, stuck = rows[:, STOP].copy(), None
        together = stops.min() == stops.max()
        for stop in stops[:1] if together else np.unique(stops):
            if stop != memory.FINISHED and (last := self.function.blocks[stop].last):
                is_barrier, waiting = last.words[0] == "bar", np.flatnonzero(stops == stop)
                numbers = waiting if together else self._complete(waiting, is_barrier)
                rows[numbers, READY] = 1
                if not len(numbers):
                    detail = f"only some of the {'block' if is_barrier else 'warp'} gets here"
                    stuck = Fault(memory.DIVERGENCE, detail, waiting[0], text=last.text)
                elif is_barrier:
                    rows[numbers, memory.EPOCH] += 1
                    rows[numbers, memory.LANDED_AT_BARRIER] = rows[numbers, memory.LANDED]
                elif fault := Warps(rows, self.code.slots, numbers, self.size).run(last):
                    return fault._replace(text=last.text)
        return None if rows[:, READY].any() else stuck

    def run(self, first: int, count: int) -> None:
        rows, memories = self._rows(first, count), list[Memory](self.arguments)
        for _, name, start, nbytes, itemsize in self.tiles:
            memories.append(Memory(name, nbytes, itemsize, "shared", count, start))
        local = self.local_bytes, self.local_itemsize, "local", len(rows)
        context = memory.Context(
            [*memories, Memory("local memory", *local)], self.size, self.row_words
        )
        run, fault = _Run(_runtime()["run"]), None
        arguments = self.mapped["thread"], rows.ctypes.data, len(rows), context.words.ctypes.data
        while not fault and rows[:, READY].any():
            run(*arguments)
            fault = self._release(rows)
        if not fault:  # a barrier that only some reach goes first, as the cause of what follows
            if not (fault := context.fault()):
                return
            fault = fault._replace(text=self.code.lines[fault.line])
        block, thread = divmod(int(fault.thread), self.size)
        where = [
            tuple(map(int, _coordinates(*each)))
            for each in ((thread, self.block), (block + first, self.grid))
        ]
        detail = f"{fault.detail}; thread {where[0]} of block {where[1]}, at `{fault.text}`"
        raise memory.KernelFault(fault.kind, detail)


def launch(
    function: Function,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[GlobalMemory],
    tiles: Sequence[SharedTile],
) -> None:
    prepared, blocks = _Launch(function, grid, block, arguments, tiles), math.prod(grid)
    count = prepared.blocks_at_once()
    for first in range(0, blocks, count):
        prepared.run(first, min(count, blocks - first))
    for each in arguments:
        each.end_launch()
