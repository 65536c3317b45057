"""Removes conditions from unrolled and vectorized tiles, by giving a tile several versions.

Reading guide. A guard inside a tile is `scale * outer + inner >= 0`, where `outer` is fixed for the
tile and `inner` varies over it. It always holds for a large `outer`, and never for a small one. In
between there is usually one value, the *tail*. So `_tails` puts one branch in front of the tile,
which picks the full version, with no guard, or the tail's version, which is simply shorter.

`_interior` makes two versions for the conditions of `if_then_else`: the interior, where all hold,
and the border. A condition that is not peeled is still correct, as a branch or a mask.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.expr import walk
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Block, For, If, Registers, Statement, Store
from metaschedule.codegen.schedule.stage import SERIAL, UNROLL, VECTOR

MAX_TAILS = 2  # values of one `outer` that get a version each
MAX_CODE = 3000  # unrolled stores in all the versions of one tile
RARE, MAX_RARE_CODE = 8, 32  # a tail after this many full tiles is unrolled this far at most
MAX_LEVELS = 4  # conditions peeled one inside another


class Context(NamedTuple):
    bound: frozenset[Var] = frozenset()
    facts: tuple[Affine, ...] = ()
    lane: Var | None = None
    holds_registers: bool = False


def _outer_part(test: Affine, bound: frozenset[Var]) -> tuple[Affine, int]:
    """Returns the terms of `test` that are fixed for the tile, as a form and its common factor."""
    terms = {atom: k for atom, k in test.terms.items() if bound.issuperset(atom.vars)}
    scale = math.gcd(*terms.values())
    return Affine({atom: k // scale for atom, k in terms.items()}), scale


def _assuming(block: Block, bound: frozenset[Var], outer: Affine, lo: int, hi: int) -> Block:
    opposite = -outer

    def change(test: Affine) -> Affine:
        part, scale = _outer_part(test, bound)
        if part not in (outer, opposite):
            return test
        inner = test.plus(part, -scale)
        least, most = (lo, hi) if part == outer else (-hi, -lo)
        if least == most or inner.lo + scale * least >= 0:
            return inner + scale * least
        return inner + scale * most if inner.hi + scale * most < 0 else test

    return tree.mapped(block, change)


def _guards(block: Block, context: Context) -> Iterator[tuple[Affine, Affine, int]]:
    """Yields (guard, outer, scale) for each guard that only unrolled and vector loops vary."""
    loops = [each for each in tree.statements(block) if isinstance(each, For)]
    static = {loop.var for loop in loops if loop.kind in tree.STATIC}
    for loop in loops:
        for guard in loop.limits if loop.kind in tree.STATIC else ():
            outer, scale = _outer_part(guard, context.bound)
            if scale and static.issuperset(guard.plus(outer, -scale).vars):
                yield guard, outer, scale


def _range(outer: Affine, context: Context) -> tuple[int, int]:
    lo, hi = outer.lo, outer.hi
    for fact in context.facts:
        if fact.terms == outer.terms:
            lo = max(lo, -fact.const)
        elif fact.terms == (-outer).terms:
            hi = min(hi, fact.const)
    return lo, hi


def _rolled(block: Block, slots: frozenset[Var] | None = None) -> Block:
    """Turns long unrolled reductions back into loops, to keep the code of a rare tail small."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Registers):
            stores = (each for each in tree.statements(statement.body) if isinstance(each, Store))
            own = (each.offset for each in stores if each.buffer.space == tree.REGISTER)
            inner = frozenset(var for offset in own for var in offset.vars)
            statement = statement._replace(body=_rolled(statement.body, inner))
        elif isinstance(statement, For) and slots is not None:
            statement = statement._replace(body=_rolled(statement.body, slots))
            long = statement.kind == UNROLL and tree.unrolled_size((statement,)) > MAX_RARE_CODE
            if long and statement.var not in slots:
                statement = statement._replace(kind=SERIAL)
        result.append(statement)
    return tuple(result)


def _tails(block: Block, context: Context, code: int, levels: int, full: bool) -> Block:
    size = tree.unrolled_size(block)
    for guard, outer, scale in _guards(block, context) if levels else ():
        inner = guard.plus(outer, -scale)
        lo, hi = _range(outer, context)
        always = max(-(inner.lo // scale), lo)  # the least `outer` at which it always holds
        sometimes = max(-(inner.hi // scale), lo)
        tails = range(sometimes, min(always, hi + 1))
        if len(tails) > MAX_TAILS:
            tails = range(0)
        cases = [(always, hi)] * (always <= hi) + [(n, n) for n in reversed(tails)]
        if not cases or (len(cases) > 1 and size * len(cases) > code):
            continue
        rest = cases[-1][0] - 1
        result = _assuming(block, context.bound, outer, lo, rest) if rest >= lo else None
        for least, most in reversed(cases):
            version = _assuming(block, context.bound, outer, least, most)
            if least < always and hi - lo >= RARE:
                version = _rolled(version)
            version = _tails(
                version, context, code // len(cases), levels - 1, full and least == always
            )
            result = version if result is None else (If((outer - least,), version, result),)
        return result or ()
    return _interior(block, context) if full and 2 * size <= code else _within(block, context)


def _interior(block: Block, context: Context) -> Block:
    """Two versions, if some conditions of `if_then_else` can hold all over the tile."""
    moving = {each.var for each in tree.statements(block) if isinstance(each, For)}
    needs: dict[Affine, Affine] = {}
    for store in tree.statements(block):
        for node in walk(store.value) if isinstance(store, Store) else ():
            for each in normal.conjuncts(node.args[0]) if node.op == "select" else ():
                if each.op == "test" and context.lane not in each.value.vars:
                    least = each.value.sweep(moving)[0]
                    if least.hi >= 0:
                        needs[each.value] = least
    tightest: dict[Affine, int] = {}
    for need in affine.undecided(needs.values()):
        terms = Affine(need.terms)
        tightest[terms] = min(tightest.get(terms, need.const), need.const)
    if not tightest or any(tightest.get(-e, math.inf) + n < 0 for e, n in tightest.items()):
        return _within(block, context)
    inside = tree.mapped(block, lambda test: affine.ZERO if test in needs else test)
    tests = tuple(terms + const for terms, const in tightest.items())
    return (If(tests, _within(inside, context), _within(block, context)),)


def _within(block: Block, context: Context, in_tile: bool = True) -> Block:
    """Peels the tiles inside the statements of `block`. Each real loop starts a new tile."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For):
            lane = statement.var if statement.kind == VECTOR else context.lane
            bound = context.bound if lane is statement.var else context.bound | {statement.var}
            inner = Context(
                bound, (*context.facts, *statement.limits), lane, context.holds_registers
            )
            body = _block(statement.body, inner, in_tile and statement.kind in tree.STATIC)
            statement = statement._replace(body=body)
        elif isinstance(statement, If):
            inner = context._replace(facts=(*context.facts, *statement.tests))
            body = _block(statement.body, inner, in_tile)
            statement = If(statement.tests, body, _block(statement.otherwise, context, in_tile))
        elif isinstance(statement, Registers):
            inner = context._replace(holds_registers=True)
            statement = statement._replace(body=_block(statement.body, inner, in_tile))
        result.append(statement)
    return tuple(result)


def _block(block: Block, context: Context, in_tile: bool) -> Block:
    result: list[Statement] = []
    for each in block:
        starts = isinstance(each, Registers) or (isinstance(each, For) and each.kind in tree.STATIC)
        if starts and not in_tile:
            result += _tails((each,), context, MAX_CODE, MAX_LEVELS, full=True)
        elif not in_tile and context.holds_registers and any(_guards((each,), context)):
            # A guard on an outer reduction loop: its versions stand outside the inner ones.
            result += _tails((each,), context, MAX_CODE, MAX_LEVELS, full=False)
        else:
            result += _within((each,), context, in_tile)
    return tuple(result)


def peel(block: Block) -> Block:
    return _block(block, Context(), in_tile=False)
