"""A lowered launch: what each thread runs. Loads and conditions are as in `lowering.tree`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.expr import Expr, rewrite, walk
from metaschedule.codegen.lowering.tree import HINTED, STATIC, Buffer
from metaschedule.codegen.lowering.values import Buffers, writes
from metaschedule.codegen.schedule.stage import SERIAL, UNROLL, VECTOR

LDMATRIX_TRANSPOSED, BARRIER, COMMIT, WAIT = "ldmatrix.trans", "barrier", "commit", "wait"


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
    var: Var
    kind: str
    body: Block


class If(NamedTuple):
    tests: tuple[Affine, ...]
    body: Block


Statement: TypeAlias = Store | Call | For | If
Block: TypeAlias = tuple[Statement, ...]


class Entry(NamedTuple):
    """One launch. `indices` are the variables for blockIdx and threadIdx, by tag."""

    stage: str
    indices: dict[str, Var]
    buffers: tuple[Buffer, ...]  # its shared and local ones
    body: Block
    gathers: bool  # whether any index is checked as it runs


class Program(NamedTuple):
    globals: tuple[Buffer, ...]  # the inputs, the outputs, then what launches leave for others
    names: dict[Buffer, str]
    entries: tuple[Entry, ...]


def guarded(tests: tuple[Affine, ...], body: Block) -> Block:
    tests = affine.undecided(tests)
    if not body or any(test.hi < 0 for test in tests):
        return ()
    return (If(tests, body),) if tests else body


def loop(var: Var, kind: str, body: Block) -> Block:
    return (For(var, kind, body),) if body else ()


def filled(buffers: Buffers, value: Expr) -> Block:
    """Sets every element of a thread's own buffers, one for each field of `value`."""
    every = Var("slot", buffers[0].size)
    body = stores(writes(buffers, affine.of(every), value))
    return loop(every, UNROLL if every.extent <= 256 else SERIAL, body)


def statements(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)


def accesses(block: Block) -> Iterator[tuple[Buffer, bool]]:
    """Each buffer that is used, and whether that use writes it."""
    for statement in statements(block):
        if isinstance(statement, Store):
            yield statement.buffer, True
            yield from ((e.value, False) for e in walk(statement.value) if e.op == "load")
        elif isinstance(statement, Call):
            yield from ((buffer, not n) for n, (buffer, _) in enumerate(statement.places))


def forms(block: Block, only: str | None = None) -> Iterator[Affine]:
    """Every index and condition, or `only` the "test"s."""
    for statement in statements(block):
        if isinstance(statement, If):
            yield from statement.tests
        elif isinstance(statement, Store):
            wanted = (only,) if only else ("index", "test")
            yield from (node.value for node in walk(statement.value) if node.op in wanted)
            yield from () if only else (statement.offset,)
        elif isinstance(statement, Call) and not only:
            yield from (offset for _, offset in statement.places)


def mapped(
    block: Block, index: Callable[[Affine], Affine], test: Callable[[Affine], Affine]
) -> Block:
    """`block` with its forms changed, less whatever can then not run."""

    def convert(node: Expr) -> Expr:
        if node.op == "index":
            return normal.index(index(node.value))
        return normal.test(test(node.value)) if node.op == "test" else normal.fold(node)

    result: list[Statement] = []
    for each in block:
        if isinstance(each, Store):
            value = rewrite(each.value, convert)
            result.append(each._replace(offset=index(each.offset), value=value))
        elif isinstance(each, Call):
            result.append(each._replace(places=tuple((b, index(at)) for b, at in each.places)))
        elif isinstance(each, For):
            result += loop(each.var, each.kind, mapped(each.body, index, test))
        else:
            result += guarded(tuple(map(test, each.tests)), mapped(each.body, index, test))
    return tuple(result)


def substituted(block: Block, values: Mapping[Var, Affine]) -> Block:
    def change(form: Affine) -> Affine:
        return form.substitute(values).recombined()

    return mapped(block, change, change) if values else block


def reading(block: Block, buffers: Mapping[Buffer, Buffer]) -> Block:
    """`block`, with its loads of some buffers from others."""

    def convert(node: Expr) -> Expr:
        moved = node.op == "load" and node.value in buffers
        return Expr("load", node.dtype, node.args, buffers[node.value]) if moved else node

    result: list[Statement] = []
    for each in block:
        if isinstance(each, Store):
            each = each._replace(value=rewrite(each.value, convert))
        elif not isinstance(each, Call):
            each = each._replace(body=reading(each.body, buffers))
        result.append(each)
    return tuple(result)


def with_loops_replaced(block: Block, replacement: Callable[[For], Block | None]) -> Block:
    """Replaces the outermost loops for which `replacement` gives a block."""
    result: list[Statement] = []
    for each in block:
        if isinstance(each, For) and (new := replacement(each)) is not None:
            result += new
        elif isinstance(each, For | If):
            result.append(each._replace(body=with_loops_replaced(each.body, replacement)))
        else:
            result.append(each)
    return tuple(result)


def stores(given: Iterable[tuple[Buffer, Affine, Expr]]) -> Block:
    return tuple([Store(*each) for each in given])


def unrolled_size(block: Block, weight: Callable[[Expr], int] = lambda value: 1) -> int:
    """How many statements the code has once it is unrolled, a store by its value's `weight`."""
    size = 0
    for each in block:
        if isinstance(each, For | If):
            copies = (
                each.var.extent if isinstance(each, For) and each.kind in (*STATIC, HINTED) else 1
            )
            size += copies * unrolled_size(each.body, weight)
        else:
            size += weight(each.value) if isinstance(each, Store) else 1
    return size


def is_vector(statement: Statement) -> bool:
    """Whether it is a vectorized loop around one store."""
    if not isinstance(statement, For) or statement.kind != VECTOR:
        return False
    body = statement.body
    while len(body) == 1 and isinstance(body[0], If):
        body = body[0].body
    return len(body) == 1 and isinstance(body[0], Store)
