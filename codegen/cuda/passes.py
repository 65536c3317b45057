"""The passes over a launch's tree, which `finished` runs in order."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Var
from metaschedule.codegen.cuda import tree
from metaschedule.codegen.cuda.overlap import overlapped
from metaschedule.codegen.cuda.tree import BARRIER, Block, Call, For, If, Statement, Store
from metaschedule.codegen.lowering.tree import STATIC, Buffer
from metaschedule.codegen.schedule.stage import LOCAL, UNROLL, VTHREAD


def _in_turns(var: Var, block: Block) -> Block:
    """Repeats each statement for each virtual thread, unless it is the same for all of them."""
    result: list[Statement] = []
    for each in block:
        if not any(var in form.vars for form in tree.forms((each,))):
            result.append(each)
        elif tree.is_vector(each) or isinstance(each, Store | Call):
            result.append(For(var, UNROLL, (each,)))
        elif isinstance(each, If) and any(var in test.vars for test in each.tests):
            result.append(For(var, UNROLL, (each,)))  # such a guard stands around one statement
        else:
            result.append(each._replace(body=_in_turns(var, each.body)))
    return tuple(result)


def _expanded(loop: For) -> Block | None:
    """The body of a loop over virtual threads, once it and any inside it are expanded."""
    if loop.kind != VTHREAD:
        return None
    return tree.with_loops_replaced(_in_turns(loop.var, loop.body), _expanded)


def hoist_guards(block: Block) -> Block:
    """Moves out of a loop each guard that is all of its body and does not vary with it."""
    result: list[Statement] = []
    for each in block:
        if not isinstance(each, For | If):
            result.append(each)
            continue
        body = hoist_guards(each.body)
        if isinstance(each, If):
            result.append(If(each.tests, body))
            continue
        if each.kind in STATIC and any(each.var in t.vars for t in tree.forms(body, "test")):
            body = tree.mapped(body, lambda form: form, partial(affine.without, var=each.var))
        if len(body) == 1 and isinstance(guard := body[0], If):
            varying = tuple([test for test in guard.tests if each.var in test.vars])
            inner = tree.loop(each.var, each.kind, tree.guarded(varying, guard.body))
            result += tree.guarded(tuple([t for t in guard.tests if t not in varying]), inner)
        else:
            result += tree.loop(each.var, each.kind, body)
    return tuple(result)


Uses = frozenset[tuple[Buffer, bool]]


class _Synced(NamedTuple):
    block: Block
    head: Uses  # what is used before its first barrier
    tail: Uses  # and after its last
    waits: bool  # whether it is sure to pass a barrier


def _clash(earlier: Uses, later: Uses) -> bool:
    """One stage writes a buffer, each element from one thread, so only a read can clash."""
    return any((buffer, not writes) in earlier for buffer, writes in later)


def _synced_statement(statement: Statement) -> _Synced:
    if isinstance(statement, Store | Call):
        uses = {use for use in tree.accesses((statement,)) if use[0].space != LOCAL}
        if isinstance(statement, Store) and statement.ahead:
            uses.discard((statement.buffer, True))
        waits = isinstance(statement, Call) and statement.op == BARRIER
        return _Synced((statement,), frozenset(uses), frozenset(uses), waits)
    body, head, tail, waits = _synced(statement.body)
    if isinstance(statement, If):
        return _Synced((If(statement.tests, body),), head, tail, False)
    if _clash(tail, head):
        body, head, waits = (Call(BARRIER), *body), frozenset(), True
    return _Synced((statement._replace(body=body),), head, tail, waits)


def _synced(block: Block) -> _Synced:
    result: list[Statement] = []
    head, tail, waits = Uses(), Uses(), False
    for each in map(_synced_statement, block):
        if _clash(tail, each.head):
            result.append(Call(BARRIER))
            tail, waits = Uses(), True
        result += each.block
        head |= Uses() if waits else each.head
        tail = each.tail if each.waits else tail | each.tail
        waits |= each.waits
    return _Synced(tuple(result), head, tail, waits)


def insert_barriers(block: Block) -> Block:
    """Puts a barrier between each write and read, in either order, of a buffer threads share."""
    return _synced(block).block


def finished(block: Block) -> Block:
    block = hoist_guards(tree.with_loops_replaced(block, _expanded))
    return insert_barriers(tree.with_loops_replaced(block, overlapped))
