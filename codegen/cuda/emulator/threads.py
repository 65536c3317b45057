"""The registers and the memory of a batch of blocks, as some of its threads see them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from metaschedule.codegen.cuda.emulator.memory import (
    OUT_OF_BOUNDS,
    Access,
    Fault,
    Memory,
    SharedMemory,
)
from metaschedule.codegen.cuda.emulator.ptx import Address, Function, Operand
from metaschedule.codegen.language.dtypes import Array

SPACING = 44  # buffers are 2^44 bytes apart, so that no stray address falls in another
TYPES: dict[str, np.dtype[Any]] = {"pred": np.dtype(bool)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
BITS = {0: TYPES["pred"]} | {size: TYPES[f"b{8 * size}"] for size in (1, 2, 4, 8)}


def address_of(number: int) -> int:
    return (2 * number + 1) << (SPACING - 1)


@dataclass
class Batch:
    size: int
    block_size: int
    first_block: int
    registers: dict[str, Array]
    memories: list[tuple[Memory, int]]  # each with the address of its first byte
    groups: Array  # of asynchronous copies, that each thread has committed
    copies: list[tuple[SharedMemory, Access, Array]] = field(default_factory=list)  # with groups


class Threads:
    """Those that are at one place in the code, by their numbers in the batch, in order."""

    def __init__(self, batch: Batch, numbers: Array) -> None:
        self.batch, self.numbers = batch, numbers
        self.blocks = numbers // batch.block_size
        self.is_all = len(numbers) == batch.size

    def where(self, holds: Array) -> Threads:
        return Threads(self.batch, self.numbers[holds])

    def get(self, name: str, width: int) -> Array:
        values = self.batch.registers.get(name)
        if values is None:
            values = self.batch.registers[name] = ~np.zeros(self.batch.size, BITS[width])
        return values if self.is_all else values[self.numbers]

    def put(self, name: str, width: int, values: Array) -> None:
        """Takes over `values`."""
        if self.is_all and values.ndim:
            self.batch.registers[name] = values
            return
        if name not in self.batch.registers:
            self.batch.registers[name] = ~np.zeros(self.batch.size, BITS[width])
        self.batch.registers[name][self.numbers] = values

    def accesses(
        self, addresses: Array, nbytes: int, space: str | None
    ) -> Iterator[tuple[Memory, Access, Array | slice]]:
        """For each buffer that the addresses point into: it, its use, and which threads use it."""
        batch, which = self.batch, addresses >> SPACING
        same = len(which) == 1 or which.min() == which.max()
        for number in which[:1] if same else np.unique(which):
            part = slice(None) if same else np.flatnonzero(which == number)
            known = 0 <= number < len(batch.memories)
            if not known or space not in (None, batch.memories[number][0].space):
                detail = f"the address is in no buffer of {space or 'any'} memory"
                raise Fault(OUT_OF_BOUNDS, detail, self.numbers[part][0])
            memory, start = batch.memories[number]
            threads, blocks = self.numbers[part], self.blocks[part]
            access = Access(addresses[part] - start, nbytes, threads, blocks, batch.first_block)
            yield memory, access, part

    def load(self, addresses: Array, nbytes: int, space: str | None) -> Array:
        data = np.empty((len(addresses), nbytes), np.uint8)
        for memory, access, part in self.accesses(addresses, nbytes, space):
            if isinstance(part, slice):
                return memory.read(access)
            data[part] = memory.read(access)
        return data


Source: TypeAlias = Callable[[Threads], Array]
Sink: TypeAlias = Callable[[Threads, Array], None]
Step: TypeAlias = Callable[[Threads], None]


class Operands:
    """Makes the functions that read and write a function's operands."""

    def __init__(self, function: Function, symbols: dict[str, int]) -> None:
        self.widths, self.symbols = function.widths, symbols

    def _width(self, name: str) -> int:
        if name.startswith(("%tid", "%ctaid")):
            return 4
        return self.widths[name] if name in self.widths else self.widths[name.rstrip("0123456789")]

    def source(self, operand: Operand, dtype: np.dtype[Any]) -> Source:
        """A register that is wider than the type gives its low bits."""
        if isinstance(operand, Address):
            base, offset = self.source(operand.base, TYPES["s64"]), operand.offset
            return lambda t: np.broadcast_to(base(t) + offset, t.numbers.shape)
        if isinstance(operand, tuple):
            parts = [self.source(each, BITS[dtype.itemsize // len(operand)]) for each in operand]
            return lambda t: gathered(t, parts).view(dtype)[:, 0]
        name, bits = self.symbols.get(str(operand), operand), BITS[dtype.itemsize]
        if isinstance(name, int):
            value = np.array(name % 2 ** (8 * dtype.itemsize), bits)
            value = value.astype(bool) if dtype.kind == "b" else value.view(dtype)
            return lambda t: value
        if name.startswith("!"):
            negated = self.source(name[1:], dtype)
            return lambda t: ~negated(t)
        width = self._width(name)
        if width > dtype.itemsize:
            return lambda t: t.get(name, width).astype(bits).view(dtype)
        return lambda t: t.get(name, width).view(dtype)

    def sink(self, operand: Operand, dtype: np.dtype[Any]) -> Sink:
        """A register that is wider than the type is filled by the type's sign."""
        if isinstance(operand, tuple):
            part = BITS[dtype.itemsize // len(operand)]
            sinks = [self.sink(each, part) for each in operand]

            def unpack(t: Threads, values: Array) -> None:
                whole = np.array(np.broadcast_to(values, t.numbers.shape))
                for sink, column in zip(
                    sinks, whole.view(part).reshape(len(whole), -1).T, strict=True
                ):
                    sink(t, column)

            return unpack
        if operand == "_":
            return lambda t, values: None
        name, width = str(operand), self._width(str(operand))
        bits = BITS[width]
        if width > dtype.itemsize:
            plain = dtype if dtype.kind == "i" else BITS[dtype.itemsize]
            return lambda t, values: t.put(name, width, values.view(plain).astype(bits))
        return lambda t, values: t.put(name, width, values.view(bits))


def gathered(t: Threads, sources: list[Source]) -> Array:
    """A row for each thread, with a column for each source."""
    columns = [source(t) for source in sources]
    table = np.empty((len(t.numbers), len(columns)), columns[0].dtype)
    for n, column in enumerate(columns):
        table[:, n] = column
    return table
