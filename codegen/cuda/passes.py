"""The passes over a launch's tree, which `finished` runs in order."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.cuda.overlap import overlapped
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Block, Call, For, If, Statement, Store
from metaschedule.codegen.schedule.stage import LOCAL, UNROLL, VTHREAD


def _expanded(loop: Statement) -> Block | None:
    """Expands a loop over virtual threads: each statement that varies with it runs for each."""
    if not isinstance(loop, For) or loop.kind != VTHREAD:
        return None

    def in_turns(each: Statement) -> Block | None:
        if not any(loop.var in form.vars for form in tree.forms((each,))):
            return (each,)
        # A guard that varies with the virtual thread stands around one statement.
        guards = isinstance(each, If) and any(loop.var in test.vars for test in each.tests)
        single = guards or tree.is_vector(each) or isinstance(each, Store | Call)
        return (For(loop.var, UNROLL, (each,)),) if single else None

    return tree.replaced(tree.replaced(loop.body, in_turns), _expanded)


def _hoisted(loop: Statement) -> Block | None:
    """Moves out of a loop each guard that is all of its body and does not vary with it."""
    if not isinstance(loop, For):
        return None
    var, kind, body = loop.var, loop.kind, tree.replaced(loop.body, _hoisted)
    if kind in tree.STATIC and tree.is_tested(For(var, kind, body)):
        body = tree.mapped(body, partial(affine.without, var=var))
    if len(body) != 1 or not isinstance(guard := body[0], If):
        return tree.loop(var, kind, body)
    varying = tuple([test for test in guard.tests if var in test.vars])
    inner = tree.loop(var, kind, tree.guarded(varying, guard.body))
    return tree.guarded(tuple([test for test in guard.tests if test not in varying]), inner)


Uses = frozenset[tuple[tree.Buffer, bool]]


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
        waits = isinstance(statement, Call) and statement.op == tree.BARRIER
        return _Synced((statement,), frozenset(uses), frozenset(uses), waits)
    body, head, tail, waits = _synced(statement.body)
    if isinstance(statement, If):
        return _Synced((If(statement.tests, body),), head, tail, False)
    if _clash(tail, head):
        body, head, waits = (Call(tree.BARRIER), *body), frozenset(), True
    return _Synced((statement._replace(body=body),), head, tail, waits)


def _synced(block: Block) -> _Synced:
    """Puts a barrier between each write and read, in either order, of a buffer threads share."""
    result: list[Statement] = []
    head, tail, waits = Uses(), Uses(), False
    for each in map(_synced_statement, block):
        if _clash(tail, each.head):
            result.append(Call(tree.BARRIER))
            tail, waits = Uses(), True
        result += each.block
        head |= Uses() if waits else each.head
        tail = each.tail if each.waits else tail | each.tail
        waits |= each.waits
    return _Synced(tuple(result), head, tail, waits)


def finished(block: Block) -> Block:
    for rewriting in (_expanded, _hoisted, overlapped):
        block = tree.replaced(block, rewriting)
    return _synced(block).block
