"""Parses the PTX that LLVM writes into functions of basic blocks."""

from __future__ import annotations

import re
from typing import NamedTuple, TypeAlias

_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?)\{(.*?)^\}", re.S | re.M)
_COMMENT = re.compile(r"//.*|\.pragma .*")
_STATEMENT = re.compile(r"\s*(?:([$\w]+):|(\{)|(\})|([^;]+);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_WIDTHS = {"pred": 0, "b16": 2, "b32": 4, "b64": 8}
_COLLECTIVE = ("bar", "shfl", "mma", "ldmatrix")


class Address(NamedTuple):
    base: str
    offset: int


Operand: TypeAlias = "str | int | Address | tuple[str | int, ...]"


class Instruction(NamedTuple):
    words: tuple[str, ...]  # the opcode, cut at its dots
    operands: tuple[Operand, ...]
    predicate: str | None  # a register, with ! in front if it is negated
    text: str


class BasicBlock(NamedTuple):
    """Straight code, which may end with a branch or an instruction that threads run together.

    `following` is where threads go that do not branch. There is none after `ret`.
    """

    body: list[Instruction]
    last: Instruction | None
    target: int | None
    following: int | None

    @property
    def is_stop(self) -> bool:
        return self.last is not None and self.last.predicate is None


class Function(NamedTuple):
    parameters: list[str]
    block: tuple[int, ...] | None  # that it must be launched with
    widths: dict[str, int]  # bytes of each family of registers; 0 for predicates
    local: tuple[str, int] | None  # the symbol and the bytes of each thread's own memory
    blocks: list[BasicBlock]


def _scalar(text: str) -> str | int:
    if re.fullmatch(r"0[fFdDxX][0-9a-fA-F]+U?", text):  # floats are written as their bits
        return int(text[2:].removesuffix("U"), 16)
    return int(text.removesuffix("U")) if re.fullmatch(r"-?\d+U?", text) else text


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return tuple(_scalar(each.strip()) for each in text[1:-1].split(","))
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(base, int(offset or 0))
    return _scalar(text)


def _instruction(statement: str) -> Instruction:
    text = " ".join(statement.split())
    predicate, _, rest = text[1:].partition(" ") if text[0] == "@" else (None, "", text)
    opcode, _, operands = rest.partition(" ")
    parsed = tuple(map(_operand, _OPERAND.findall(operands)))
    return Instruction(tuple(opcode.split(".")), parsed, predicate, text)


def _function(parameters: str, header: str, body: str) -> Function:
    widths, local = dict[str, int](), None
    runs: list[tuple[list[Instruction], Instruction | None]] = []
    labels, pending = dict[object, int](), list[Instruction]()
    for label, _, _, statement in _STATEMENT.findall(body):
        if label:
            runs.append((pending, None))
            labels[label], pending = len(runs), []
        elif declared := re.match(r"\.reg \.(\w+)\s+([%\w]+)", statement):
            widths[declared[2]] = _WIDTHS[declared[1]]
        elif declared := re.match(r"\.local .*?(\w+)\[(\d+)\]", statement):
            local = declared[1], int(declared[2])
        elif statement:
            instruction = _instruction(statement)
            if instruction.words[0] in ("bra", "ret", *_COLLECTIVE):
                runs.append((pending, instruction))
                pending = []
            else:
                pending.append(instruction)
    blocks = []
    for number, (instructions, last) in enumerate(runs):
        op = last.words[0] if last else None
        target = labels[last.operands[0]] if last and op == "bra" else None
        if last and op in ("bra", "ret") and not last.predicate:
            blocks.append(BasicBlock(instructions, None, None, target))
        else:
            blocks.append(BasicBlock(instructions, last, target, number + 1))
    required = re.search(r"\.reqntid (\d+), (\d+), (\d+)", header)
    block = tuple(map(int, required.groups())) if required else None
    names = [each.split()[-1] for each in parameters.split(",") if each.strip()]
    return Function(names, block, widths, local, blocks)


def parse(text: str) -> dict[str, Function]:
    return {name: _function(*parts) for name, *parts in _ENTRY.findall(_COMMENT.sub("", text))}
