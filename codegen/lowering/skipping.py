"""The pragma `skip_padding`: leaves out the multiply-adds of a padded border.

    for k0: for k1: for c: for x in unroll(7):    →    for k0 in the image: for k1: for c:
      acc[x] += pad[y + k0, x + k1, c] * w[...]          for x in unroll(7), in the image: ...

Each condition becomes a limit of the innermost loop that it mentions. A serial loop then simply has
fewer iterations, and `peel` gives an unrolled one a shorter version for each edge.
"""

from __future__ import annotations

from collections.abc import Sequence

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Block, For


def skipping(work: Block, inside: Sequence[Affine], lane: Var | None) -> Block:
    """Returns `work`, the loops around one update of registers, less what fails a test `inside`.

    A test is not used if it differs between the lanes of a vector, or if it would put branches into
    the innermost loop that is not unrolled.
    """
    statements = list(tree.statements(work))
    loops = [each for each in statements if isinstance(each, For)]
    if not inside or len(statements) > len(loops) + 1:  # another stage is computed there
        return work
    rolled = [loop.var for loop in loops if loop.kind not in tree.STATIC][-1:]
    limits: dict[Var | None, list[Affine]] = {}
    for test in affine.undecided(inside):
        mentioned = [loop.var for loop in loops if loop.var in test.vars]
        if lane not in test.vars and set(rolled).isdisjoint(mentioned[:-1]):
            limits.setdefault(mentioned[-1] if mentioned else None, []).append(test)
    used = {test for tests in limits.values() for test in tests}

    def limited(statement: tree.Statement) -> Block | None:
        if not isinstance(statement, For):
            return None
        own = (*statement.limits, *limits.get(statement.var, ()))
        return (statement._replace(body=tree.replaced(statement.body, limited), limits=own),)

    unmasked = tree.mapped(work, lambda test: affine.ZERO if test in used else test)
    return tree.guarded(tuple(limits.get(None, ())), tree.replaced(unmasked, limited))
