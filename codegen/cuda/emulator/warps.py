"""The instructions that a warp runs as one. Each is given all the lanes that a warp has."""

from __future__ import annotations

import numpy as np

from metaschedule.codegen.cuda.emulator.memory import DIVERGENCE, Fault
from metaschedule.codegen.cuda.emulator.ptx import Instruction, Operand
from metaschedule.codegen.cuda.emulator.threads import TYPES, Operands, Step, Threads, gathered
from metaschedule.codegen.language.dtypes import Array

LANES = 32
_U32, _F32 = TYPES["u32"], TYPES["f32"]
# Where each lane's elements are in the matrices of mma.m16n8k16, as (row, column).
_GROUP, _THREAD = np.divmod(np.arange(LANES)[:, None], 4)
_EIGHT, _FOUR = np.arange(8), np.arange(4)
_IN_A = _GROUP + 8 * np.isin(_EIGHT, (2, 3, 6, 7)), 2 * _THREAD + _EIGHT % 2 + 8 * (_EIGHT >= 4)
_IN_B = 2 * _THREAD + _FOUR % 2 + 8 * (_FOUR >= 2), _GROUP + 0 * _FOUR
_IN_C = _GROUP + 8 * (_FOUR >= 2), 2 * _THREAD + _FOUR % 2


def _registers(operand: Operand) -> tuple[Operand, ...]:
    assert isinstance(operand, tuple)
    return operand


def _require_full(t: Threads) -> None:
    if t.batch.block_size % LANES:
        raise Fault(
            DIVERGENCE, "it needs all 32 lanes, and the block's last warp has fewer", t.numbers[-1]
        )


def _shuffle(instruction: Instruction, operands: Operands) -> Step:
    result, *rest = instruction.operands
    value, by, _, members = (operands.source(each, _U32) for each in rest)
    sink, mode = operands.sink(result, _U32), instruction.words[2]
    if mode not in ("bfly", "down") or rest[2] != LANES - 1:
        raise NotImplementedError(f"the emulator lacks the instruction {instruction.text}")

    def step(t: Threads) -> None:
        size = t.batch.block_size
        thread = t.numbers % size
        lane = thread % LANES
        present = np.minimum(size - (thread - lane), LANES)
        if (wrong := members(t) != (1 << present) - 1).any():
            raise Fault(DIVERGENCE, "its mask is not that of the warp's lanes", t.numbers[wrong][0])
        source = lane ^ by(t) if mode == "bfly" else lane + by(t)
        source = np.where(source < LANES, source, lane)
        values = np.broadcast_to(value(t), lane.shape)
        taken = values.take(np.arange(len(lane)) + source - lane, mode="clip")
        sink(t, np.where(source < present, taken, np.uint32(0x7FDEAD7F)))  # else it is undefined

    return step


def _load_matrix(instruction: Instruction, operands: Operands) -> Step:
    """Lanes 8n to 8n + 7 point at the rows of matrix n. Each lane gets two neighbours of each."""
    sinks = [operands.sink(each, _U32) for each in _registers(instruction.operands[0])]
    address = operands.source(instruction.operands[1], TYPES["s64"])

    def step(t: Threads) -> None:
        _require_full(t)
        matrices = t.load(address(t), 16, "shared").view(np.uint16).reshape(-1, 4, 8, 8)
        if "trans" in instruction.words:
            matrices = matrices.swapaxes(2, 3)
        for n, sink in enumerate(sinks):
            sink(t, matrices[:, n].copy().reshape(-1).view(_U32))

    return step


def _multiply(instruction: Instruction, operands: Operands) -> Step:
    if ".".join(instruction.words[3:]) != "m16n8k16.row.col.f32.f16.f16.f32":
        raise NotImplementedError(f"the emulator lacks the instruction {instruction.text}")
    result, *rest = map(_registers, instruction.operands)
    sinks = [operands.sink(each, _F32) for each in result]
    sources = [[operands.source(each, _U32) for each in part] for part in rest]

    def matrix(t: Threads, which: int, dtype: str, places: tuple[Array, Array]) -> Array:
        values = gathered(t, sources[which]).view(dtype).reshape(-1, *places[0].shape)
        whole = np.empty((len(values), 16, values.shape[2] * 2), _F32)
        whole[:, *places] = values
        return whole

    def step(t: Threads) -> None:
        _require_full(t)
        a, b = matrix(t, 0, "float16", _IN_A), matrix(t, 1, "float16", _IN_B)
        total = (a @ b + matrix(t, 2, "float32", _IN_C))[:, *_IN_C]
        for n, sink in enumerate(sinks):
            sink(t, total[:, :, n].flatten())

    return step


def step_of(instruction: Instruction, operands: Operands) -> Step:
    makers = {"shfl": _shuffle, "ldmatrix": _load_matrix, "mma": _multiply}
    return makers[instruction.words[0]](instruction, operands)
