"""The pragma `stream_constants`: fetches the next panel of weights while this one is in use.

Cold weights come from memory when a tile first reads them, and the tiles that reuse them leave the
memory idle. A hardware prefetcher sees only the first. So the next panel's cache lines are shared
out evenly among all the iterations that use this one:

    for panel: for tile in range(7): for k:    →    for panel: for tile in range(7): for k:
      ... W[panel, k, :]                              prefetch a seventh of a row of W[panel + 1]

Reading guide. The loops around a load are cut into `_Digit`s, each of which moves the load by a
constant stride, or else reuses what it reads. A fused loop has several. `_panel` picks the reusing
digit at which a panel starts, and `_prefetches` walks the next panel in step with the digits.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.expr import Expr, walk
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Block, Buffer, For, Store
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.codegen.schedule.stage import VECTOR

LEAST_BYTES = 16 * 1024  # a smaller constant is not worth streaming
MOST_LINES = 8  # that one iteration asks for
MOST_STEPS = 1024  # of a fused loop, that are tried to find one of its digits


class _Digit(NamedTuple):
    var: Var  # its loop
    value: Affine
    extent: int
    stride: int  # 0 if its iterations read the same elements


class _Load(NamedTuple):
    buffer: Buffer
    offset: Affine
    loops: tuple[For, ...]  # outermost first


def _loads(block: Block, buffers: Collection[Buffer], loops: tuple[For, ...]) -> Iterator[_Load]:
    for each in block:
        if isinstance(each, Store):
            for node in walk(each.value):
                if node.op == "load" and node.value in buffers and len(node.args) == 1:
                    yield _Load(node.value, node.args[0].value, loops)
        elif not isinstance(each, tree.Call):
            yield from _loads(
                each.body, buffers, (*loops, each) if isinstance(each, For) else loops
            )


def _digits(offset: Affine, var: Var) -> list[_Digit]:
    """The digits of one loop, outermost first."""
    if (stride := offset.stride(var)) is not None:
        return [_Digit(var, affine.of(var), var.extent, stride)]
    alone = offset.substitute({each: affine.ZERO for each in offset.vars if each is not var})
    digits, unit = list[_Digit](), 1

    def moved(steps: int) -> int:
        return alone.substitute({var: affine.constant(steps * unit)}).const - start

    start = alone.substitute({var: affine.ZERO}).const
    while (left := -(-var.extent // unit)) > 1:
        stride, tried = moved(1), range(2, min(left, MOST_STEPS))
        extent = next((n for n in tried if moved(n) != n * stride), left)
        digits.insert(0, _Digit(var, affine.of(var) // unit % extent, extent, stride))
        unit *= extent
    return digits


def _position(digits: Sequence[_Digit]) -> Affine:
    return affine.flatten([each.value for each in digits], [each.extent for each in digits])


def _count(digits: Sequence[_Digit]) -> int:
    return math.prod(each.extent for each in digits)


def _panel(digits: Sequence[_Digit], step: int, most: int) -> int | None:
    """The outermost reusing digit under a moving one whose panel has at most `most` elements.

    If none is that small, it is the innermost. One iteration of all `digits` reads `step` elements.
    """
    starts = [n for n in range(1, len(digits)) if digits[n - 1].stride and not digits[n].stride]
    fitting = (n for n in starts if step * _count([e for e in digits[n:] if e.stride]) <= most)
    return next(fitting, starts[-1] if starts else None)


def _next_panel(outer: Sequence[_Digit]) -> Affine:
    """Where the next panel starts. After the last one, that is the memory that follows."""
    moving = {n: each for n, each in enumerate(outer) if each.stride}
    extents = {n: each.extent for n, each in moving.items()}
    values = affine.unflatten(_position([*moving.values()]) + 1, extents)
    return affine.strided([values[n] for n in moving], [each.stride for each in moving.values()])


def _prefetches(load: _Load, cache_bytes: int) -> tuple[For, Block] | None:
    """Returns a loop, and the prefetches that each of its iterations should start with."""
    buffer, offset, loops = load
    depth = max((n + 1 for n, loop in enumerate(loops) if loop.kind not in tree.STATIC), default=0)
    if any(loop.kind == VECTOR for loop in loops[:depth]):
        return None
    unrolled = {loop.var for loop in loops[depth:]}
    step = math.prod(var.extent for var in unrolled if var in offset.vars)
    digits = [digit for loop in loops[:depth] for digit in _digits(offset, loop.var)]
    first = _panel(digits, step, cache_bytes // BYTES[buffer.dtype])
    if first is None or offset.span(unrolled) > 2 * step or any(e.stride < 0 for e in digits):
        return None
    # A panel is rows of `run` neighbouring elements, each of which is fetched in `pace`'s steps.
    run, rows = step, list[_Digit]()
    for each in sorted(digits[first:], key=lambda each: each.stride):
        if each.stride > run:
            rows.append(each)
        elif each.stride:
            run = max(run, each.stride * each.extent)
    pace, line = [each for each in digits[first:] if each not in rows], LINE // BYTES[buffer.dtype]
    for site in dict.fromkeys(each.var for each in digits[first:]):  # the outermost that will do
        known = [*digits[first : max(n for n, e in enumerate(digits) if e.var is site) + 1]]
        steps = [each for each in known if each in pace]
        share = -(-run // _count(steps))
        if share <= MOST_LINES * line and all(each in known for each in rows):
            break
    fixed = offset.substitute({loop.var: affine.ZERO for loop in loops})
    at = fixed + _next_panel(digits[:first])
    at += affine.strided([each.value for each in rows], [each.stride for each in rows])
    at += _position(steps[:-1]) * run // _count(steps[:-1]) + steps[-1].value * share
    request = Expr(tree.PREFETCH, buffer.dtype, value=False)
    starts = range(0, min(share, MOST_LINES * line), line)
    (loop,) = (each for each in loops if each.var is site)
    return loop, tuple(Store(buffer, at + n, request) for n in starts)


def streaming(block: Block, constants: Collection[Buffer], cache_bytes: int) -> Block:
    """Adds prefetches of `constants` to `block`. A panel should be no larger than `cache_bytes`."""
    large = [each for each in constants if each.nbytes >= LEAST_BYTES]
    added: dict[int, dict[Buffer, Block]] = {}  # by the id of a loop; others have its variable too
    for load in _loads(block, large, ()):
        if found := _prefetches(load, cache_bytes):
            added.setdefault(id(found[0]), {}).setdefault(load.buffer, found[1])

    def with_prefetches(statement: tree.Statement) -> Block | None:
        if not isinstance(statement, For) or id(statement) not in added:
            return None
        first = [each for own in added[id(statement)].values() for each in own]
        return (statement._replace(body=(*first, *tree.replaced(statement.body, with_prefetches))),)

    return tree.replaced(block, with_prefetches)
