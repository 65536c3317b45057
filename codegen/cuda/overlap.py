"""Reorders a pipelined loop of tensor-core products, so that they go on while its warps wait.

    for step:                                 wait; barrier; load(0, 0)
        wait; barrier                         for step:
        copy(step + lead); commit                 for k:
        for k:                          →             load(step, k), unless k is 0
            load(step, k)                             a share of copy(step + lead)
            multiply                                  if k is the last: commit; wait; barrier
                                                      multiply
                                                  load(step + 1, 0)

The very last `load` is of an earlier step's tile, and no product uses it.
"""

from __future__ import annotations

from collections.abc import Iterator

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.cuda.tensor_cores import MATRIX_LOADS
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Block, Call, For, If, Statement, Store
from metaschedule.codegen.schedule.stage import LOCAL, MMA, SERIAL, UNROLL


def _iterations(loop: For) -> list[Block]:
    points = map(affine.constant, range(loop.var.extent))
    return [tree.substituted(loop.body, {loop.var: point}) for point in points]


def _unrolled(block: Block, tests: tuple[Affine, ...] = ()) -> Iterator[If]:
    """Each statement under a guard of its own, which ptxas turns into a predicate."""
    for each in block:
        if isinstance(each, If):
            yield from _unrolled(each.body, (*tests, *each.tests))
        elif isinstance(each, For) and each.kind == UNROLL:
            for body in _iterations(each):
                yield from _unrolled(body, tests)
        else:
            yield If(tests, (each,))


def _shares(copies: Block, count: int) -> list[Block]:
    """Cuts the copies into `count` shares, to go between the products.

    Single halves cannot be copied asynchronously, so such copies stay together.
    """
    pieces = list(_unrolled(copies))
    if not all(tree.is_vector(piece.body[0]) for piece in pieces):
        return [copies]
    cuts = [pieces[n * len(pieces) // count : (n + 1) * len(pieces) // count] for n in range(count)]
    return [tuple([each for piece in cut for each in tree.guarded(*piece[:2])]) for cut in cuts]


def _only(block: Block, *ops: str) -> bool:
    return bool(block) and all(
        each.kind == UNROLL if isinstance(each, For) else isinstance(each, Call) and each.op in ops
        for each in tree.statements(block)
    )


def _is_product(step: Block) -> bool:
    """Whether a step loads fragments and then multiplies, with nothing else and no guard."""
    loads, products = step[:-1], step[-1:]
    return _only(loads, *MATRIX_LOADS) and _only(products, MMA)


def _following(var: Var, loads: Block) -> Affine:
    """The next step. Past the last it must wrap, as the index of a reused buffer does by itself."""
    atoms = [atom for form in tree.forms(loads) for atom in form.terms if var in atom.vars]
    wraps = all(isinstance(e, Part) and not e.is_quotient for e in atoms)
    return affine.of(var) + 1 if wraps else (affine.of(var) + 1) % var.extent


def _fills_shared_tiles(block: Block) -> bool:
    leaves = [each for each in tree.statements(block) if not isinstance(each, For | If)]
    return all(isinstance(each, Store) and each.deferred for each in leaves)


def _is_private(statement: Statement) -> bool:
    """Whether a statement only moves values among a thread's own buffers."""
    calls = any(isinstance(each, Call) for each in tree.statements((statement,)))
    return not calls and all(buffer.space == LOCAL for buffer, _ in tree.accesses((statement,)))


def overlapped(loop: Statement) -> Block | None:
    """The reordered loop with its prologue, or None if it is not such a pipeline."""
    if not isinstance(loop, For) or loop.kind != SERIAL or Call(tree.COMMIT) not in loop.body[2:]:
        return None
    (wait, barrier), commit = loop.body[:2], Call(tree.COMMIT)
    if not isinstance(wait, Call) or wait.op != tree.WAIT or barrier != Call(tree.BARRIER):
        return None
    at = loop.body.index(commit)
    copies, work = loop.body[2:at], loop.body[at + 1 :]
    last = work[-1:] if work and _is_private(work[-1]) else ()  # a long sum's end of a block
    work = work[: len(work) - len(last)]
    inner = work[0] if len(work) == 1 else None
    steps = _iterations(inner) if isinstance(inner, For) and inner.kind == UNROLL else [work]
    if not (all(map(_is_product, steps)) and _fills_shared_tiles(copies)):
        return None
    # With two buffers, this step ends by waiting for its own copies, so they all start at once.
    shares = _shares(copies, max(len(steps) - 1, 1) if wait.in_flight else 1)
    body: list[Statement] = []
    for n, (*loads, products) in enumerate(steps):
        body += loads if n else ()
        body += shares[n] if n < len(shares) else ()
        body += (commit, wait, barrier, products) if n == len(steps) - 1 else (products,)
    first = steps[0][:-1]
    body += last
    body += tree.substituted(first, {loop.var: _following(loop.var, first)})
    start = tree.substituted(first, {loop.var: affine.ZERO})
    return (wait, barrier, *start, loop._replace(body=tuple(body)))
