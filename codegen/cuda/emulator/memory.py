"""Memory that knows who has written and read each element, and since which barrier."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from metaschedule.codegen.errors import Error
from metaschedule.codegen.language.dtypes import Array

RACE, DIVERGENCE, UNWRITTEN_READ, OUT_OF_BOUNDS, MISALIGNED = (
    "race", "divergent barrier", "unwritten memory", "out of bounds", "misaligned",
)  # fmt: skip
IN_FLIGHT, UNWRITTEN, SETTLED = -3, -2, -1  # an element's state, unless a thread just wrote it
WIDEST = 16
MAX_LOGGED = 2**22  # reads that are kept before they are summed up for each element


class KernelFault(Error, RuntimeError):
    """What the emulator found wrong with a kernel. `kind` is one of the five above."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Fault(Exception):
    """The same, before `machine` adds where. `thread` is its number in the batch."""

    def __init__(self, kind: str, detail: str, thread: int) -> None:
        self.kind, self.detail, self.thread = kind, detail, thread


class Access(NamedTuple):
    """Several threads' use of `nbytes` each."""

    offsets: Array
    nbytes: int
    threads: Array  # their numbers in the batch
    blocks: Array  # and those of their blocks
    first_block: int  # the batch's first, in the grid

    def of(self, some: Array) -> Access:
        offsets, threads, blocks = self.offsets[some], self.threads[some], self.blocks[some]
        return self._replace(offsets=offsets, threads=threads, blocks=blocks)


class Memory:
    """A buffer with `copies`, one for each block or thread of a batch."""

    space = ""

    def __init__(self, name: str, nbytes: int, cell: int, copies: int = 1) -> None:
        self.name, self.nbytes, self.cell = name, nbytes, cell
        self.pitch = -(-nbytes // WIDEST) * WIDEST
        self.data = np.full(self.pitch * copies, 0xFF, np.uint8)
        self.state = np.full(self.data.size // cell, UNWRITTEN, np.int32)

    def _start(self, access: Access) -> Array | int:
        return 0

    def _refuse(self, kind: str, access: Access, bad: Array, detail: str) -> None:
        if bad.any():
            at = int(bad.reshape(len(bad), -1).any(axis=1).argmax())
            element = int(access.offsets[at]) // self.cell
            raise Fault(
                kind, detail.replace("{}", f"element {element} of {self.name}"), access.threads[at]
            )

    def _locate(self, access: Access) -> tuple[Array, Array, int]:
        """Each thread's row of the data and of the state, and the cells in a row of the state."""
        offsets, nbytes = access.offsets, access.nbytes
        if offsets.view(np.uint64).max() > self.nbytes - nbytes or nbytes > self.nbytes:
            outside = (offsets < 0) | (offsets > self.nbytes - nbytes)
            self._refuse(OUT_OF_BOUNDS, access, outside, f"{{}}, of {self.nbytes // self.cell}")
        if np.bitwise_or.reduce(offsets) % nbytes:
            self._refuse(MISALIGNED, access, offsets % nbytes != 0, f"{nbytes} bytes at {{}}")
        rows = (offsets + self._start(access)) >> (nbytes.bit_length() - 1)
        cells = rows if nbytes >= self.cell else rows // (self.cell // nbytes)
        return rows, cells, max(nbytes // self.cell, 1)

    def read(self, access: Access) -> Array:
        """A row of bytes for each thread."""
        rows, cells, count = self._locate(access)
        state = self.state.reshape(-1, count).take(cells, axis=0)
        if state.min() < SETTLED:
            self._refuse(RACE, access, state == IN_FLIGHT, "{} is read while a copy is in flight")
            self._refuse(UNWRITTEN_READ, access, state == UNWRITTEN, "{} is read before any write")
        self._note_read(access, cells, state)
        return self.data.reshape(-1, access.nbytes).take(rows, axis=0)

    def write(self, access: Access, data: Array) -> None:
        rows, cells, count = self._locate(access)
        self._note_write(access, cells, self.state.reshape(-1, count))
        self.data.reshape(-1, access.nbytes)[rows] = data

    def _note_read(self, access: Access, cells: Array, state: Array) -> None:
        pass

    def _note_write(self, access: Access, cells: Array, states: Array) -> None:
        states[cells] = SETTLED

    def _claim(self, access: Access, cells: Array, states: Array, writers: Array) -> None:
        states[cells] = writers
        self._refuse(RACE, access, states[cells] != writers, "two threads write {} at once")


class LocalMemory(Memory):
    space = "local"

    def _start(self, access: Access) -> Array:
        return access.threads * self.pitch


class SharedMemory(Memory):
    """Two threads race if they use an element with no barrier between, and either writes it."""

    space = "shared"

    def __init__(self, name: str, nbytes: int, cell: int, copies: int) -> None:
        super().__init__(name, nbytes, cell, copies)
        self._copies, self._written = copies, False
        self._log: list[tuple[Array, int, Array]] = []
        self._logged = 0
        self._readers: Array | None = None  # the least and the greatest, of each element

    def _start(self, access: Access) -> Array:
        return access.blocks * self.pitch

    def _sum_up(self) -> None:
        if self._log and self._readers is None:
            self._readers = np.empty((2, self.state.size), np.int64)
            self._readers[0], self._readers[1] = 2**62, -1
        for cells, count, threads in self._log:
            assert self._readers is not None
            for n in range(count):
                np.minimum.at(self._readers[0], cells * count + n, threads)
                np.maximum.at(self._readers[1], cells * count + n, threads)
        self._log, self._logged = [], 0

    def _note_read(self, access: Access, cells: Array, state: Array) -> None:
        if self._written and state.max() > SETTLED:
            others = (state > SETTLED) & (state != access.threads[:, None])
            self._refuse(RACE, access, others, "{} is read with no barrier since another's write")
        self._log.append((cells, state.shape[1], access.threads))
        self._logged += len(cells) + 32
        if self._logged > MAX_LOGGED:
            self._sum_up()

    def _note_write(self, access: Access, cells: Array, states: Array) -> None:
        writers, state = access.threads[:, None], states[cells]
        others = (state == IN_FLIGHT) | ((state > SETTLED) & (state != writers))
        self._refuse(RACE, access, others, "{} is written with no barrier since another's write")
        self._sum_up()
        if self._readers is not None:
            least, most = (each.reshape(states.shape)[cells] for each in self._readers)
            others = (least < writers) | (most > writers)
            self._refuse(RACE, access, others, "{} is written with no barrier since another's read")
        self._claim(access, cells, states, writers)
        self._written = True

    def start_copy(self, access: Access, data: Array) -> None:
        """Nothing may use the elements until `land` has been called for them."""
        self.write(access, data)
        _, cells, count = self._locate(access)
        self.state.reshape(-1, count)[cells] = IN_FLIGHT

    def land(self, access: Access) -> None:
        _, cells, count = self._locate(access)
        self.state.reshape(-1, count)[cells] = access.threads[:, None]
        self._written = True

    def pass_barrier(self, blocks: Array) -> None:
        if len(blocks) == self._copies:
            if self._written:
                np.minimum(self.state, SETTLED, out=self.state)
            self._log, self._logged, self._readers, self._written = [], 0, None, False
            return
        state = self.state.reshape(self._copies, -1)
        state[blocks] = np.minimum(state[blocks], SETTLED)
        self._sum_up()
        if self._readers is not None:
            readers = self._readers.reshape(2, self._copies, -1)
            readers[0, blocks], readers[1, blocks] = 2**62, -1


class GlobalMemory(Memory):
    """A write is seen by its own thread, by its block after a barrier, and by later launches."""

    space = "global"

    def __init__(self, name: str, nbytes: int, cell: int) -> None:
        super().__init__(name, nbytes, cell)
        self.is_input = False
        self._size, self._barriers = 1, np.zeros(0, np.int32)
        self._epochs: Array | None = None  # how many barriers each element's writer had passed

    def fill(self, array: Array) -> None:
        self.data[: self.nbytes] = array.reshape(-1).view(np.uint8)
        self.state[:], self.is_input = SETTLED, True

    def first_unwritten(self) -> int | None:
        missing = self.state[: self.nbytes // self.cell] == UNWRITTEN
        return int(missing.argmax()) if missing.any() else None

    def begin_batch(self, block_size: int, barriers: Array) -> None:
        """`barriers` counts those that each of its blocks has passed."""
        self._size, self._barriers = block_size, barriers

    def end_launch(self) -> None:
        if self._epochs is not None:
            np.minimum(self.state, SETTLED, out=self.state)
        self._epochs = None

    def _writers(self, access: Access) -> Array:
        return (access.threads + access.first_block * self._size)[:, None].astype(np.int32)

    def _require_seen(self, access: Access, cells: Array, state: Array, verb: str) -> None:
        if self._epochs is not None and state.max() > SETTLED:
            writers, epochs = self._writers(access), self._epochs.reshape(-1, state.shape[1])[cells]
            passed = epochs < self._barriers[access.blocks][:, None]
            seen = (state == writers) | (passed & (state // self._size == writers // self._size))
            detail = f"{{}} is {verb} with no barrier since another thread's write"
            self._refuse(RACE, access, (state > SETTLED) & ~seen, detail)

    def _note_read(self, access: Access, cells: Array, state: Array) -> None:
        self._require_seen(access, cells, state, "read")

    def _note_write(self, access: Access, cells: Array, states: Array) -> None:
        if self.is_input:
            self._refuse(OUT_OF_BOUNDS, access, cells >= 0, "{}, an input, is written")
        self._require_seen(access, cells, states[cells], "written")
        self._claim(access, cells, states, self._writers(access))
        if self._epochs is None:
            self._epochs = np.zeros(self.state.size, np.int32)
        self._epochs.reshape(states.shape)[cells] = self._barriers[access.blocks][:, None]
