"""The instructions that each thread runs on its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from metaschedule.codegen.cuda.emulator.memory import SharedMemory
from metaschedule.codegen.cuda.emulator.ptx import Address, Instruction, Operand
from metaschedule.codegen.cuda.emulator.threads import (
    BITS,
    TYPES,
    Operands,
    Step,
    Threads,
    gathered,
)
from metaschedule.codegen.language.dtypes import Array

Type = np.dtype[Any]
U32, PRED = TYPES["u32"], TYPES["pred"]
_SPACES = ("global", "shared", "local")
_ROUNDINGS = {"rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil, "rni": np.rint}
_COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater,
    "hs": np.greater_equal,
}  # fmt: skip


def _doubled(dtype: Type) -> Type:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _fused(a: Array, b: Array, c: Array) -> Array:
    """In twice the precision, so it rounds twice, which shows only in the rarest ties."""
    if a.dtype.itemsize < 8:
        return (a.astype(np.float64) * b + c).astype(a.dtype)
    a1, b1 = ((x.view(np.int64) & -(2**27)).view(x.dtype) for x in (a, b))
    a2, b2, product = a - a1, b - b1, a * b
    total = product + c
    part = total - product
    lost = (
        (product - (total - part)) + (c - part) + (a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2)
    )
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _high_half(a: Array, b: Array) -> Array:
    wide = object if a.dtype.itemsize == 8 else _doubled(a.dtype)
    return np.asarray(a.astype(wide) * b.astype(wide) >> 8 * a.dtype.itemsize).astype(a.dtype)


def _quotient(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _shifted(left: bool, a: Array, by: Array) -> Array:
    count = np.minimum(by, 8 * a.dtype.itemsize).astype(a.dtype)  # NumPy too saturates from there
    return np.asarray(a << count if left else a >> count)


def _field(a: Array, start: Array, length: Array) -> Array:
    bits = 8 * a.dtype.itemsize
    at_top = _shifted(True, a, bits - np.minimum(start + length, bits))
    return _shifted(False, at_top, bits - np.minimum(length, bits - start))


def _inserted(a: Array, into: Array, start: Array, length: Array) -> Array:
    mask = _shifted(True, ~_shifted(True, ~np.zeros((), a.dtype), length), start)
    return np.asarray(into & ~mask | _shifted(True, a, start) & mask)


def _joined(low: Array, high: Array) -> Array:
    return np.asarray(high.astype(np.uint64) << 32 | low)


def _permuted(a: Array, b: Array, selector: Array) -> Array:
    both, result = _joined(a, b), np.zeros((), np.uint64)
    for n in range(4):
        pick = selector >> 4 * n
        byte = both >> 8 * (pick & 7) & 0xFF
        result = result | np.where(pick & 8, (byte >> 7) * 0xFF, byte) << 8 * n
    return result.astype(U32)


def _funnel(words: Sequence[str], a: Array, b: Array, by: Array) -> Array:
    count = by & 31 if "wrap" in words else np.minimum(by, 32)
    return np.asarray(_joined(a, b) >> (32 - count if "l" in words else count)).astype(U32)


def _compared(how: str, a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return np.asarray(_COMPARISONS[how](a, b))
    unordered = np.isnan(a) | np.isnan(b)
    if how in ("nan", "num"):
        return np.asarray(unordered == (how == "nan"))
    return np.where(unordered, how.endswith("u"), _COMPARISONS[how[:2]](a, b))


def _extreme(greatest: bool, passes_nan: bool, a: Array, b: Array) -> Array:
    """A negative zero is less than a positive one."""
    pick = (np.fmin, np.fmax, np.minimum, np.maximum)[greatest + 2 * passes_nan]
    if a.dtype.kind != "f":
        return np.asarray(pick(a, b))
    return np.where(a == b, np.where(np.signbit(a) == greatest, b, a), pick(a, b))


def _as_half(a: Array) -> Array:
    return a.astype(np.float16).view(np.uint16).astype(U32)


def _converted(words: Sequence[str], to: Type, a: Array) -> Array:
    for word in words:
        a = _ROUNDINGS[word](a) if word in _ROUNDINGS else a
    if a.dtype.kind != "f" or to.kind == "f":
        return a.astype(to)
    limits, a = np.iinfo(to), np.nan_to_num(a.astype(np.float64))
    whole = np.where(a <= limits.min, limits.min, a).astype(to)
    return np.where(a >= limits.max, np.array(limits.max, to), whole)


_PLAIN: dict[str, Callable[..., Any]] = {
    "mov": np.array, "cvta": np.array, "add": np.add, "sub": np.subtract, "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c, "fma": _fused, "div": _quotient, "rem": np.fmod,
    "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "rcp": np.reciprocal, "not": np.invert,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "prmt": _permuted,
    "copysign": lambda sign, size: np.copysign(size, sign),
}  # fmt: skip
_KNOWN = {
    *TYPES, *_SPACES, *_ROUNDINGS, "rn", "lo", "hi", "wide", "to", "NaN", "l", "r", "wrap", "clamp",
}  # fmt: skip


def _meaning(words: Sequence[str]) -> tuple[Callable[..., Any], Type, Sequence[Type]]:
    """What an instruction computes, its result's type, and those of its operands."""
    op, dtype = words[0], TYPES.get(words[-1], U32)
    same = [dtype] * 3
    if op == "setp" and len(words) == 3 and words[-1] in TYPES:
        return partial(_compared, words[1]), PRED, same
    if words[1:] == ("rn", "f16x2", "f32"):  # the first operand is the high half
        return lambda a, b: _as_half(a) << 16 | _as_half(b), U32, same
    if not _KNOWN.issuperset(words[1:]):
        raise KeyError(op)
    if "wide" in words:
        wide = _doubled(dtype)
        return lambda a, b, c=0: a.astype(wide) * b.astype(wide) + c, wide, (dtype, dtype, wide)
    if "hi" in words:
        return lambda a, b, c=0: _high_half(a, b) + c, dtype, same
    match op:
        case "cvt":
            return partial(_converted, words, TYPES[words[-2]]), TYPES[words[-2]], same
        case "selp":
            return lambda a, b, test: np.where(test, a, b), dtype, (dtype, dtype, PRED)
        case "shl" | "shr":
            return partial(_shifted, op == "shl"), dtype, (dtype, U32)
        case "bfe":
            return _field, dtype, (dtype, U32, U32)
        case "bfi":
            return _inserted, dtype, (dtype, dtype, U32, U32)
        case "shf":
            return partial(_funnel, words), dtype, same
        case "min" | "max":
            return partial(_extreme, op == "max", "NaN" in words), dtype, same
    return _PLAIN[op], dtype, same


def _computing(instruction: Instruction, operands: Operands) -> Step:
    function, dtype, types = _meaning(instruction.words)
    result, *rest = instruction.operands
    sink, sources = operands.sink(result, dtype), list(map(operands.source, rest, types))
    if len(sources) == 2:
        a, b = sources
        return lambda t: sink(t, function(a(t), b(t)))
    return lambda t: sink(t, function(*[source(t) for source in sources]))


def _listed(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def _transfer(instruction: Instruction, operands: Operands) -> Step:
    words, dtype = instruction.words, TYPES[instruction.words[-1]]
    loads, space = words[0] == "ld", next((word for word in words if word in _SPACES), None)
    registers, place = instruction.operands[:: 1 if loads else -1]
    if "param" in words and isinstance(place, Address):
        pointer, sink = operands.source(place.base, dtype), operands.sink(registers, dtype)
        return lambda t: sink(t, pointer(t))
    address, nbytes = operands.source(place, TYPES["s64"]), len(_listed(registers)) * dtype.itemsize
    sinks = [operands.sink(each, dtype) for each in _listed(registers) if loads]
    sources = [operands.source(e, BITS[dtype.itemsize]) for e in _listed(registers) if not loads]

    def load(t: Threads) -> None:
        data = t.load(address(t), nbytes, space).view(dtype)
        for sink, column in zip(sinks, np.ascontiguousarray(data.T), strict=True):
            sink(t, column)

    def store(t: Threads) -> None:
        data = gathered(t, sources).view(np.uint8)
        for memory, access, part in t.accesses(address(t), nbytes, space):
            memory.write(access, data[part])

    return load if loads else store


def _asynchronous(instruction: Instruction, operands: Operands) -> Step:
    def commit(t: Threads) -> None:
        t.batch.groups[t.numbers] += 1

    def wait(t: Threads) -> None:
        batch, left = t.batch, []
        done = np.zeros_like(batch.groups)
        done[t.numbers] = batch.groups[t.numbers] - instruction.operands[0]
        for memory, access, groups in batch.copies:
            landed = groups < done[access.threads]
            if landed.any():
                memory.land(access.of(landed))
            if not landed.all():
                left.append((memory, access.of(~landed), groups[~landed]))
        batch.copies = left

    if instruction.words[2] in ("commit_group", "wait_group"):
        return commit if instruction.words[2] == "commit_group" else wait
    to, source = (operands.source(each, TYPES["s64"]) for each in instruction.operands[:2])
    nbytes, given = (
        int(str(instruction.operands[2])),
        operands.source(instruction.operands[-1], U32),
    )

    def copy(t: Threads) -> None:
        """With a size of 0 it reads nothing, and gives zeros."""
        data = np.zeros((len(t.numbers), nbytes), np.uint8)
        sizes = np.broadcast_to(given(t), t.numbers.shape)
        if (sizes % nbytes).any():
            raise NotImplementedError(f"the emulator lacks partial copies: {instruction.text}")
        if (real := sizes > 0).any():
            data[real] = t.where(real).load(source(t)[real], nbytes, "global")
        for memory, access, part in t.accesses(to(t), nbytes, "shared"):
            assert isinstance(memory, SharedMemory)
            memory.start_copy(access, data[part])
            t.batch.copies.append((memory, access, t.batch.groups[access.threads]))

    return copy


def step_of(instruction: Instruction, operands: Operands) -> Step:
    makers = {"ld": _transfer, "st": _transfer, "cp": _asynchronous}
    try:
        step = makers.get(instruction.words[0], _computing)(instruction, operands)
    except KeyError:
        raise NotImplementedError(
            f"the emulator lacks the instruction {instruction.text}"
        ) from None
    if instruction.predicate is None:
        return step
    holds = operands.source(instruction.predicate, PRED)
    return lambda t: step(t.where(holds(t))) if holds(t).any() else None
