"""Turns a PTX function into a host function that runs one thread up to its next stop.

A stop is a barrier, an instruction of the warp, or the end. Registers that outlive a basic block
are words of the thread's row. Every load and store gets its address from `access.ll`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from metaschedule.codegen.cuda.emulator import memory
from metaschedule.codegen.cuda.emulator.operations import PRED, TYPES, U32, U64, Operation, Type
from metaschedule.codegen.cuda.emulator.ptx import (
    Address,
    BasicBlock,
    Function,
    Instruction,
    Operand,
)

SPECIAL = [f"%{name}.{letter}" for name in ("tid", "ctaid") for letter in "xyz"]
_READ, _WRITE, _COPY, _NOTHING, _ATOMIC = range(5)


class Translation(NamedTuple):
    ir: str
    slots: dict[str, int]  # of the registers in a thread's row
    lines: list[str]  # the instructions, as faults number them


def _listed(operand: Operand) -> tuple[Operand, ...]:
    if isinstance(operand, Address):
        return (operand.base,)
    return operand if isinstance(operand, tuple) else (operand,)


def _lasting(function: Function) -> Iterator[str]:
    """The registers that a basic block may read before it has written them, and those of stops."""
    for basic in function.blocks:
        written: set[Operand] = set()
        for each in basic.body:
            results = 0 if each.words[0] in ("st", "cp") else 1
            used = [name for operand in each.operands[results:] for name in _listed(operand)]
            yield from (e for e in used if isinstance(e, str) and e not in written)
            written.update(*map(_listed, each.operands[:results]))
        if last := basic.last:
            names = [last.predicate, *[name for each in last.operands for name in _listed(each)]]
            yield from (name.lstrip("!") for name in names if isinstance(name, str))


class _Translator:
    def __init__(self, function: Function, symbols: dict[str, int]) -> None:
        self.function, self.symbols = function, symbols
        names = dict.fromkeys([*SPECIAL, *[e for e in _lasting(function) if e not in symbols]])
        self.slots = {name: memory.FIRST_REGISTER + n for n, name in enumerate(names)}
        self.declarations: dict[str, None] = {}
        self.text: list[str] = []
        self.lines: list[str] = []
        self.values: dict[str, str] = {}  # of registers, as integers, within a basic block

    def write(self, instruction: str) -> str:
        self.text.append(f"%v{len(self.text)} = {instruction}")
        return f"%v{len(self.text) - 1}"

    def _word(self, slot: int) -> str:
        return self.write(f"getelementptr i64, ptr %thread, i64 {slot}")

    def _bits(self, name: str) -> int:
        widths = self.function.widths
        width = 4 if name in SPECIAL else widths.get(name) or widths[name.rstrip("0123456789")]
        return 8 * width or 1

    def read(self, operand: Operand, dtype: Type) -> str:
        """A register that is wider than the type gives its low bits."""
        integer, name = dtype.integer, self.symbols.get(str(operand), operand)
        if isinstance(name, Address):
            return self.write(f"add i64 {self.read(name.base, U64)}, {name.offset}")
        if isinstance(name, tuple):
            part, value = Type("b", dtype.bits // len(name)), "0"
            for n, each in enumerate(name):
                wide = self.write(f"zext {part} {self.read(each, part)} to {integer}")
                placed = self.write(f"shl {integer} {wide}, {n * part.bits}")
                value = self.write(f"or {integer} {value}, {placed}")
        elif isinstance(name, int):
            value = str(name % 2**dtype.bits)
        elif name.startswith("!"):
            value = self.write(f"xor i1 {self.read(name[1:], PRED)}, true")
        else:
            bits = self._bits(name)
            if name not in self.values:
                self.values[name] = self.write(f"load i{bits}, ptr {self._word(self.slots[name])}")
            value = self.values[name]
            if bits > dtype.bits:
                value = self.write(f"trunc i{bits} {value} to {integer}")
        return self.write(f"bitcast {integer} {value} to {dtype}") if dtype.kind == "f" else value

    def assign(self, operand: Operand, value: str, dtype: Type) -> None:
        """A register that is wider than the type is filled by the type's sign."""
        integer = dtype.integer
        if dtype.kind == "f":
            value = self.write(f"bitcast {dtype} {value} to {integer}")
        if isinstance(operand, tuple):
            part = Type("b", dtype.bits // len(operand))
            for n, each in enumerate(operand):
                shifted = self.write(f"lshr {integer} {value}, {n * part.bits}")
                self.assign(each, self.write(f"trunc {integer} {shifted} to {part}"), part)
        elif operand != "_":
            name, bits = str(operand), self._bits(str(operand))
            if bits > dtype.bits:
                how = "sext" if dtype.kind == "s" else "zext"
                value = self.write(f"{how} {integer} {value} to i{bits}")
            self.values[name] = value
            if name in self.slots:
                self.text.append(f"store i{bits} {value}, ptr {self._word(self.slots[name])}")

    def _access(self, place: Operand, nbytes: int, space: str | None, mode: object) -> str:
        spaces = memory.SPACES[space] if space else memory.ANY_SPACE
        numbers = self.read(place, U64), nbytes, spaces, mode, len(self.lines) - 1
        arguments = ", ".join(f"i64 {each}" for each in numbers)
        return self.write(f"call ptr %access(ptr %thread, ptr %context, {arguments})")

    def _transfer(self, instruction: Instruction) -> None:
        words, dtype = instruction.words, TYPES[instruction.words[-1]]
        loads, space = words[0] == "ld", next((e for e in words if e in memory.SPACES), None)
        registers, place = instruction.operands[:: 1 if loads else -1]
        if "param" in words:
            self.assign(registers, self.read(place, U64), U64)
            return
        nbytes = len(_listed(registers)) * dtype.bits // 8
        mode = _READ if loads else _ATOMIC if "relaxed" in words else _WRITE
        start = self._access(place, nbytes, space, mode)
        for n, each in enumerate(_listed(registers)):
            at = self.write(f"getelementptr {dtype}, ptr {start}, i64 {n}") if n else start
            if loads:
                self.assign(each, self.write(f"load {dtype}, ptr {at}, align 1"), dtype)
            else:
                self.text.append(f"store {dtype} {self.read(each, dtype)}, ptr {at}, align 1")

    def _move(self, source: str, to: str, nbytes: int) -> None:
        kind = f"[{nbytes // 4} x i32]"
        self.text.append(f"store {kind} {self.write(f'load {kind}, ptr {source}')}, ptr {to}")

    def _asynchronous(self, instruction: Instruction) -> None:
        """A copy's data moves at once, but nothing may use it until its group has landed."""
        action, operands = instruction.words[2], instruction.operands
        if action in ("commit_group", "wait_group"):
            committed = self.write(f"load i64, ptr {self._word(memory.COMMITTED)}")
            if action == "commit_group":
                slot, value = memory.COMMITTED, self.write(f"add i64 {committed}, 1")
            else:
                slot, value = memory.LANDED, self.write(f"sub i64 {committed}, {operands[0]}")
                before = self.write(f"load i64, ptr {self._word(slot)}")
                later = self.write(f"icmp sgt i64 {value}, {before}")
                value = self.write(f"select i1 {later}, i64 {value}, i64 {before}")
            self.text.append(f"store i64 {value}, ptr {self._word(slot)}")
            return
        nbytes = int(str(operands[2]))  # the compiler asks for all of them, or none and zeros
        real = self.write(f"icmp ne i32 {self.read(operands[-1], U32)}, 0")
        mode = self.write(f"select i1 {real}, i64 {_READ}, i64 {_NOTHING}")
        source = self._access(operands[1], nbytes, "global", mode)
        self._move(source, self._access(operands[0], nbytes, "shared", _COPY), nbytes)

    def _instruction(self, instruction: Instruction) -> None:
        op, operands = instruction.words[0], instruction.operands
        self.lines.append(instruction.text)
        if instruction.predicate:
            raise KeyError(op)
        if op in ("ld", "st"):
            self._transfer(instruction)
        elif op == "cp":
            self._asynchronous(instruction)
        else:
            operation = Operation(
                instruction.words,
                self.write,
                lambda n, t: self.read(operands[n + 1], t),
                self.declarations,
            )
            self.assign(operands[0], *operation.result())

    def block(self, number: int, basic: BasicBlock) -> None:
        self.values = {}
        self.text.append(f"b{number}:")
        for each in basic.body:
            try:
                self._instruction(each)
            except KeyError:
                raise NotImplementedError(f"the emulator lacks `{each.text}`") from None
        target, following = (
            "end" if n is None else f"b{n}" for n in (basic.target, basic.following)
        )
        if basic.last is None:
            self.text.append(f"br label %{following}")
        elif basic.last.predicate:
            holds = self.read(basic.last.predicate, PRED)
            self.text.append(f"br i1 {holds}, label %{target}, label %{following}")
        else:
            if basic.last.words[0] == "ldmatrix":
                self.lines.append(basic.last.text)
                row = self._access(basic.last.operands[1], 16, "shared", _READ)
                self._move(row, self._word(memory.STAGED), 16)
            self.text.append(f"ret i64 {number}")


def translate(function: Function, symbols: dict[str, int]) -> Translation:
    """`symbols` gives the addresses of the parameters and of shared and local memory."""
    translator = _Translator(function, symbols)
    for number, basic in enumerate(function.blocks):
        translator.block(number, basic)
    stops = [(n, e.following) for n, e in enumerate(function.blocks) if e.is_stop]
    cases = " ".join(f"i64 {number}, label %b{following}" for number, following in stops)
    text = [
        "define i64 @thread(ptr %thread, ptr %context, ptr %access) {",
        "%stop = load i64, ptr %thread",
        f"switch i64 %stop, label %b0 [{cases}]",
        *translator.text,
        f"end:\nret i64 {memory.FINISHED}\n}}",
        *translator.declarations,
    ]
    return Translation("\n".join(text), translator.slots, translator.lines)
