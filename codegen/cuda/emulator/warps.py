"""The instructions that a warp runs as one, for many warps at a time."""

from __future__ import annotations

import numpy as np

from metaschedule.codegen.cuda.emulator.memory import DIVERGENCE, STAGED, Fault
from metaschedule.codegen.cuda.emulator.ptx import Instruction, Operand
from metaschedule.codegen.language.dtypes import Array

LANES = 32
UNDEFINED = np.uint32(0x7FDEAD7F)
# Where each lane's elements are in the matrices of mma.m16n8k16, as (row, column).
_GROUP, _THREAD = np.divmod(np.arange(LANES)[:, None], 4)
_EIGHT, _FOUR = np.arange(8), np.arange(4)
_IN_A = _GROUP + 8 * np.isin(_EIGHT, (2, 3, 6, 7)), 2 * _THREAD + _EIGHT % 2 + 8 * (_EIGHT >= 4)
_IN_B = 2 * _THREAD + _FOUR % 2 + 8 * (_FOUR >= 2), _GROUP + 0 * _FOUR
_IN_C = _GROUP + 8 * (_FOUR >= 2), 2 * _THREAD + _FOUR % 2


class Warps:
    """Threads of a batch, by their `numbers`: all the lanes that their warps have, in order."""

    def __init__(self, rows: Array, slots: dict[str, int], numbers: Array, block_size: int) -> None:
        self.halves, self.slots = rows.view(np.uint32), slots
        self.numbers, self.block_size = numbers, block_size

    def _get(self, operand: Operand) -> Array:
        """A column for each 32-bit register."""
        if isinstance(operand, tuple):
            return np.hstack([self._get(each) for each in operand])
        if isinstance(operand, int):
            return np.full((len(self.numbers), 1), operand % 2**32, np.uint32)
        return np.asarray(self.halves[self.numbers, 2 * self.slots[operand]][:, None])

    def _put(self, operand: Operand, columns: Array) -> None:
        names = operand if isinstance(operand, tuple) else (operand,)
        self.halves[self.numbers[:, None], [2 * self.slots[str(name)] for name in names]] = columns

    def _shuffle(self, instruction: Instruction) -> Fault | None:
        values, by, _, members = [self._get(each)[:, 0] for each in instruction.operands[1:]]
        thread = self.numbers % self.block_size
        lane = thread % LANES
        present = np.minimum(self.block_size - (thread - lane), LANES)
        if (wrong := members != (1 << present) - 1).any():
            return Fault(DIVERGENCE, "its mask is not the warp's lanes", self.numbers[wrong][0])
        source = lane ^ by if instruction.words[2] == "bfly" else lane + by
        source = np.where(source < LANES, source, lane)
        taken = values.take(np.arange(len(lane)) + source - lane, mode="clip")
        self._put(instruction.operands[0], np.where(source < present, taken, UNDEFINED)[:, None])
        return None

    def _load_matrix(self, instruction: Instruction) -> None:
        """Lanes 8n to 8n + 7 have read the rows of matrix n. Each gets two neighbours of each."""
        rows = self.halves[self.numbers, 2 * STAGED : 2 * STAGED + 4]
        matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
        if "trans" in instruction.words:
            matrices = matrices.swapaxes(2, 3)
        pairs = matrices.copy().view(np.uint32).reshape(-1, 4, LANES)
        self._put(instruction.operands[0], pairs.swapaxes(1, 2).reshape(-1, 4))

    def _matrix(self, operand: Operand, dtype: str, places: tuple[Array, Array]) -> Array:
        values = self._get(operand).view(dtype).reshape(-1, *places[0].shape)
        whole = np.empty((len(values), 16, 2 * values.shape[2]), np.float32)
        whole[:, *places] = values
        return whole

    def _multiply(self, instruction: Instruction) -> None:
        result, a, b, c = instruction.operands
        with np.errstate(all="ignore"):
            product = self._matrix(a, "float16", _IN_A) @ self._matrix(b, "float16", _IN_B)
            total = product + self._matrix(c, "float32", _IN_C)
        self._put(result, total[:, *_IN_C].reshape(-1, 4).view(np.uint32))

    def run(self, instruction: Instruction) -> Fault | None:
        name = ".".join(instruction.words).replace(".trans", "")
        if name in ("shfl.sync.bfly.b32", "shfl.sync.down.b32") and instruction.operands[3] == 31:
            return self._shuffle(instruction)
        if self.block_size % LANES:
            return Fault(DIVERGENCE, "it needs 32 lanes, and a warp has fewer", self.numbers[-1])
        if name == "ldmatrix.sync.aligned.m8n8.x4.shared.b16":
            self._load_matrix(instruction)
        elif name == "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32":
            self._multiply(instruction)
        else:
            raise NotImplementedError(f"the emulator lacks `{instruction.text}`")
        return None
