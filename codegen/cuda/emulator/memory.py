"""The tables that `access.ll` works on, and what its faults mean.

Each element of a buffer has a cell: the epoch of its last write (0 for none), the writer (-1 for
an earlier launch), the group of the copy that wrote it, the epoch of its last read, and the reader
(-1 for several). A block's epoch counts its barriers, from 1. Two threads race if they use an
element in one epoch, or from different blocks, and either writes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import Error

RACE, DIVERGENCE, UNWRITTEN, OUT_OF_BOUNDS, MISALIGNED = (
    "race", "divergent barrier", "unwritten memory", "out of bounds", "misaligned",
)  # fmt: skip
_FAULTS = (
    (OUT_OF_BOUNDS, "the address is in no buffer of that space"),
    (OUT_OF_BOUNDS, "element {element} of {name}, which has {size}"),
    (MISALIGNED, "a vector at element {element} of {name}"),
    (OUT_OF_BOUNDS, "element {element} of {name}, an input, is written"),
    (UNWRITTEN, "element {element} of {name} is read before any write"),
    (RACE, "element {element} of {name} is used while a copy to it is in flight"),
    (RACE, "element {element} of {name} is used with no barrier since another thread's write"),
    (RACE, "element {element} of {name} is written with no barrier since another thread's read"),
)
# The first words of a thread's row. Its registers follow.
STOP, READY, ID, NUMBER, BLOCK, LEADER, EPOCH, COMMITTED, LANDED, LANDED_AT_BARRIER = range(10)
STAGED, FIRST_REGISTER = 10, 12  # the 16 bytes that a lane has read for ldmatrix
START, FINISHED = -1, -2  # where a thread has stopped, if not at the end of a basic block
SPACES = {"global": 1, "shared": 2, "local": 4}
ANY_SPACE, CELL_BYTES, WIDEST = 7, 20, 16
SPACING = 44  # buffers are 2^44 bytes apart, so that no stray address falls in another
_HEADER = 10


class KernelFault(Error, RuntimeError):
    """A fault that `Kernel.emulate` found in a CUDA kernel.

    Attributes:
        kind: `"race"`, `"divergent barrier"`, `"unwritten memory"`, `"out of bounds"` or
            `"misaligned"`.
        detail: Where it happened: the buffer, the thread and the instruction.
    """

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Fault(NamedTuple):
    kind: str
    detail: str
    thread: int  # its number in the batch
    line: int = -1  # the instruction's number, where its `text` is not known yet
    text: str = ""


def address_of(number: int) -> int:
    return (2 * number + 1) << (SPACING - 1)


class Memory:
    """A buffer with `copies`, one for each block or thread of a batch."""

    def __init__(
        self, name: str, nbytes: int, itemsize: int, space: str, copies: int, start: int = 0
    ) -> None:
        self.name, self.nbytes, self.itemsize = name, nbytes, itemsize
        self.space, self.start, self.is_input = space, start, False
        self.pitch = -(-nbytes // WIDEST) * WIDEST
        self.data = np.full(self.pitch * copies, 0xFF, np.uint8)
        self.cells = np.zeros((self.data.size // itemsize, CELL_BYTES // 4), np.int32)


class GlobalMemory(Memory):
    def __init__(self, name: str, nbytes: int, itemsize: int) -> None:
        super().__init__(name, nbytes, itemsize, "global", 1)

    def fill(self, array: Array) -> None:
        self.data[: self.nbytes], self.is_input = array.reshape(-1).view(np.uint8), True

    def first_unwritten(self) -> int | None:
        missing = self.cells[: self.nbytes // self.itemsize, 0] == 0
        return int(missing.argmax()) if missing.any() else None

    def end_launch(self) -> None:
        if not self.is_input:
            self.cells[:, 1:] = -1, 0, 0, 0


class Context:
    """What the threads of a batch share: the first fault, and the buffers."""

    def __init__(self, memories: Sequence[Memory], block_size: int, row_words: int) -> None:
        self.memories = memories
        rows = [
            (
                address_of(n) + each.start, each.nbytes, each.data.ctypes.data,
                0 if each.is_input else each.cells.ctypes.data, each.itemsize.bit_length() - 1,
                each.pitch * (each.space == "shared"), each.pitch * (each.space == "local"),
                SPACES[each.space],
            )
            for n, each in enumerate(memories)
        ]  # fmt: skip
        self.words = np.zeros(_HEADER + 8 * len(rows), np.int64)
        self.words[5:8] = len(rows), block_size, row_words
        self.words[_HEADER:] = [word for row in rows for word in row]

    def fault(self) -> Fault | None:
        number, line, thread, which, address = self.words[:5].tolist()
        if not number:
            return None
        kind, detail = _FAULTS[number - 1]
        if number > 1:
            memory = self.memories[which]
            element = (address - address_of(which) - memory.start) // memory.itemsize
            size = memory.nbytes // memory.itemsize
            detail = detail.format(element=element, name=memory.name, size=size)
        return Fault(kind, detail, thread, line)
