"""The lowered program. Conditions are affine forms, which hold where they are at least 0.

A lowered `load` has its `Buffer` as its value. Its operands add up to the offset: an `index`, and
for a gather one more expression.

Two values make a `Store` do something else at its place. A `PREFETCH` asks the caches for it. A
`CALL` has an intrinsic write a tile there: its operands are loads of the first element of each
input, and its value is the intrinsic, with the strides of each input and of the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.expr import Expr, walk
from metaschedule.codegen.schedule.stage import UNROLL, VECTOR

ARGUMENT, SCRATCH, STACK, REGISTER = "argument", "scratch", "stack", "register"
STATIC = (UNROLL, VECTOR)  # kinds of loop that leave no loop in the code
HINTED = "hinted"  # a serial loop that LLVM is to unroll
PREFETCH, CALL = "prefetch", "call"


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: str
    size: int
    space: str
    private: bool = False  # each thread has its own

    @property
    def nbytes(self) -> int:
        return self.size * BYTES[self.dtype]


class Store(NamedTuple):
    buffer: Buffer
    offset: Affine
    value: Expr


class For(NamedTuple):
    """A loop over the iterations that meet `limits`. A vector loop fits one vector; none nest."""

    var: Var
    kind: str
    limits: tuple[Affine, ...]
    body: Block


class If(NamedTuple):
    tests: tuple[Affine, ...]
    body: Block
    otherwise: Block = ()


class Registers(NamedTuple):
    """The scope of a tile of accumulators, whose offsets are constants once loops are unrolled."""

    buffers: tuple[Buffer, ...]
    body: Block


Statement: TypeAlias = Store | For | If | Registers
Block: TypeAlias = tuple[Statement, ...]


class Packing(NamedTuple):
    """The precomputed part of a program, and the buffers that the packed block keeps."""

    constants: tuple[Buffer, ...]  # among the program's arguments
    results: tuple[Buffer, ...]
    copied: tuple[Buffer, ...]  # the constants that the rest reads as they are
    temporaries: tuple[Buffer, ...]
    body: Block

    @property
    def block(self) -> tuple[Buffer, ...]:
        return self.results + self.copied


class Program(NamedTuple):
    arguments: tuple[Buffer, ...]  # the inputs, then the outputs
    temporaries: tuple[Buffer, ...]
    body: Block
    packing: Packing | None = None  # if any input is constant
    gathers: bool = False  # whether any index is checked as it runs


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, outermost first."""
    for statement in block:
        yield statement
        if not isinstance(statement, Store):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def is_tested(loop: For) -> bool:
    """Whether any condition in the loop depends on its variable."""
    tests: list[Affine] = []
    for statement in statements((loop,)):
        if isinstance(statement, Store):
            tests += [node.value for node in walk(statement.value) if node.op == "test"]
        elif not isinstance(statement, Registers):
            tests += statement.limits if isinstance(statement, For) else statement.tests
    return any(loop.var in test.vars for test in tests)


def unrolled_size(block: Block, weight: Callable[[Expr], int] = lambda value: 1) -> int:
    """How many stores the code has once it is unrolled, each counted by its value's `weight`."""
    size = 0
    for statement in block:
        if isinstance(statement, Store):
            size += weight(statement.value)
        elif isinstance(statement, For) and statement.kind in (UNROLL, HINTED):
            size += statement.var.extent * unrolled_size(statement.body, weight)
        else:
            size += unrolled_size(statement.body, weight)
            size += unrolled_size(statement.otherwise, weight) if isinstance(statement, If) else 0
    return size
