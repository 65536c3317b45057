"""The lowered program of either back end, and the walks over it.

Conditions are affine forms, which hold where they are at least 0. `Registers`, a loop's `limits`
and `otherwise` occur only on a CPU. A `Call` and a deferred `Store` occur only on a GPU.

A lowered `load` has its `Buffer` as its value. Its operands add up to the offset: an `index`, and
for a gather one more expression.

Two values make a `Store` do something else at its place. A `PREFETCH` asks the caches for it. A
`CALL` has an intrinsic write a tile there: its operands are loads of the first element of each
input, and its value is the intrinsic, with the strides of each input and of the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.expr import TRANSCENDENTAL, Expr, rewrite, walk
from metaschedule.codegen.schedule.stage import UNROLL, VECTOR
from metaschedule.common.errors import ScheduleError

ARGUMENT, SCRATCH, STACK, REGISTER = "argument", "scratch", "stack", "register"
STATIC = (UNROLL, VECTOR)  # kinds of loop that leave no loop in the code
HINTED = "hinted"  # a serial loop that LLVM is to unroll
PREFETCH, CALL = "prefetch", "call"
LDMATRIX_TRANSPOSED, BARRIER, COMMIT, WAIT = "ldmatrix.trans", "barrier", "commit", "wait"
MAX_UNROLLED_STORES = 16384
MAX_UNROLLED_OPERATIONS = 2**19
# Roughly how many instructions an operation expands to, where that is not 1.
_INSTRUCTIONS = dict.fromkeys((*TRANSCENDENTAL, "floordiv", "mod"), 32)
_INSTRUCTIONS |= {"sin": 128, "cos": 128, "pow": 128, "const": 0, "index": 0}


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
    """A write to a buffer.

    A `deferred` store need not land before the `WAIT` for its group. One that is `ahead` fills a
    buffer that nothing reads in this iteration.
    """

    buffer: Buffer
    offset: Affine
    value: Expr
    deferred: bool = False
    ahead: bool = False


class Call(NamedTuple):
    """A barrier, a step of a pipeline, or an instruction of a warp, which writes its first place.

    A `WAIT` is for all but the last `in_flight` groups of deferred stores.
    """

    op: str
    places: tuple[tuple[Buffer, Affine], ...] = ()
    in_flight: int = 0
    pairs: tuple[int, ...] = ()  # of a lane's elements, in the order that ldmatrix fills them


class For(NamedTuple):
    """A loop over the iterations that meet `limits`. On a CPU, a vector loop fits one vector."""

    var: Var
    kind: str
    body: Block
    limits: tuple[Affine, ...] = ()


class If(NamedTuple):
    tests: tuple[Affine, ...]
    body: Block
    otherwise: Block = ()


class Registers(NamedTuple):
    """The scope of a tile of accumulators, whose offsets are constants once loops are unrolled."""

    buffers: tuple[Buffer, ...]
    body: Block


Statement: TypeAlias = Store | Call | For | If | Registers
Block: TypeAlias = tuple[Statement, ...]
Change: TypeAlias = Callable[[Affine], Affine]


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


def guarded(tests: tuple[Affine, ...], body: Block) -> Block:
    tests = affine.undecided(tests)
    if not body or any(test.hi < 0 for test in tests):
        return ()
    return (If(tests, body),) if tests else body


def loop(var: Var, kind: str, body: Block) -> Block:
    return (For(var, kind, body),) if body else ()


def statements(block: Block) -> Iterator[Statement]:
    """Every statement, outermost first."""
    for statement in block:
        yield statement
        if not isinstance(statement, Store | Call):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def accesses(block: Block) -> Iterator[tuple[Buffer, bool]]:
    """Each buffer that is used, and whether that use writes it."""
    for statement in statements(block):
        if isinstance(statement, Store):
            yield statement.buffer, True
            yield from ((e.value, False) for e in walk(statement.value) if e.op == "load")
        elif isinstance(statement, Call):
            yield from ((buffer, not n) for n, (buffer, _) in enumerate(statement.places))


def conditions(block: Block) -> Iterator[Affine]:
    for each in statements(block):
        if isinstance(each, Store):
            yield from (node.value for node in walk(each.value) if node.op == "test")
        elif isinstance(each, For | If):
            yield from each.limits if isinstance(each, For) else each.tests


def forms(block: Block) -> Iterator[Affine]:
    """Every condition and every index."""
    yield from conditions(block)
    for each in statements(block):
        if isinstance(each, Store):
            yield each.offset
            yield from (node.value for node in walk(each.value) if node.op == "index")
        elif isinstance(each, Call):
            yield from (offset for _, offset in each.places)


def is_tested(loop: For) -> bool:
    """Whether any condition in the loop depends on its variable."""
    return any(loop.var in test.vars for test in conditions((loop,)))


def is_vector(statement: Statement) -> bool:
    """Whether it is a vectorized loop around one store."""
    if not isinstance(statement, For) or statement.kind != VECTOR:
        return False
    body = statement.body
    while len(body) == 1 and isinstance(body[0], If):
        body = body[0].body
    return len(body) == 1 and isinstance(body[0], Store)


def replaced(block: Block, replacement: Callable[[Statement], Block | None]) -> Block:
    """Replaces the outermost statements for which `replacement` gives a block."""
    result: list[Statement] = []
    for each in block:
        if (new := replacement(each)) is not None:
            result += new
            continue
        if isinstance(each, If):
            each = each._replace(otherwise=replaced(each.otherwise, replacement))
        if not isinstance(each, Store | Call):
            each = each._replace(body=replaced(each.body, replacement))
        result.append(each)
    return tuple(result)


def mapped(block: Block, test: Change, index: Change = lambda form: form) -> Block:
    """Returns `block` with its conditions and its indices changed, and dead code removed."""

    def convert(node: Expr) -> Expr:
        if node.op == "index":
            return node if (form := index(node.value)) is node.value else normal.index(form)
        return normal.test(test(node.value)) if node.op == "test" else normal.fold(node)

    result: list[Statement] = []
    for each in block:
        if isinstance(each, Store):
            value = rewrite(each.value, convert)
            result.append(each._replace(offset=index(each.offset), value=value))
        elif isinstance(each, Call):
            result.append(each._replace(places=tuple((b, index(at)) for b, at in each.places)))
        elif isinstance(each, Registers):
            body = mapped(each.body, test, index)
            if any(isinstance(e, Store) and e.buffer.space != REGISTER for e in statements(body)):
                result.append(each._replace(body=body))
        else:
            given = each.limits if isinstance(each, For) else each.tests
            tests = affine.undecided(map(test, given))
            body = () if any(e.hi < 0 for e in tests) else mapped(each.body, test, index)
            if isinstance(each, For):
                result += [For(each.var, each.kind, body, tests)] if body else []
            elif not tests:
                result += body
            elif (otherwise := mapped(each.otherwise, test, index)) or body:
                result.append(If(tests, body, otherwise))
    return tuple(result)


def substituted(block: Block, values: Mapping[Var, Affine]) -> Block:
    def change(form: Affine) -> Affine:
        return form.substitute(values).recombined()

    return mapped(block, change, change) if values else block


def unrolled_size(
    block: Block, unrolled: Sequence[str] = (UNROLL,), weight: Callable[[Expr], int] = lambda _: 1
) -> int:
    """Counts the statements once the `unrolled` kinds of loop are, a store by its `weight`."""
    size = 0
    for each in block:
        if isinstance(each, Store | Call):
            size += weight(each.value) if isinstance(each, Store) else 1
        elif isinstance(each, For) and each.kind in (*unrolled, HINTED):
            size += each.var.extent * unrolled_size(each.body, unrolled, weight)
        else:
            body = each.body + each.otherwise if isinstance(each, If) else each.body
            size += unrolled_size(body, unrolled, weight)
    return size


def operations(value: Expr) -> int:
    return sum([_INSTRUCTIONS.get(node.op, 1) for node in walk(value)])


def require_compilable(what: str, block: Block, unrolled: Sequence[str], advice: str) -> None:
    """Checks the size of one loop nest's unrolled code, before anything is unrolled."""
    for size, limit, unit in (
        (unrolled_size(block, unrolled), MAX_UNROLLED_STORES, "statements"),
        (unrolled_size(block, unrolled, operations), MAX_UNROLLED_OPERATIONS, "operations"),
    ):
        if size > limit:
            raise ScheduleError(
                f"{what} unrolls to {size} {unit}, and the limit is {limit}; {advice}"
            )
