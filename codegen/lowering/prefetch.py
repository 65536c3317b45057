"""Turns a prefetched box into one request for each of its cache lines."""

from __future__ import annotations

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Var
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.storage import Storage
from metaschedule.codegen.lowering.tree import Block, For, Store
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.codegen.schedule.primitives.prefetching import Fetch
from metaschedule.codegen.schedule.stage import SERIAL, UNROLL

MAX_UNROLLED_LINES = 32


def _repeated(var: Var, body: Block) -> Block:
    if not var.hi:
        return body
    few = var.extent * tree.unrolled_size(body) <= MAX_UNROLLED_LINES
    rolled = any(isinstance(each, For) and each.kind == SERIAL for each in body)
    return (For(var, UNROLL if few and not rolled else SERIAL, body),)


def requests(storage: Storage, fetch: Fetch, loop: Var) -> Block:
    """Returns the prefetches for a box, which is treated as rows of contiguous elements.

    A row may start anywhere in a cache line, so its last element is requested too, unless the next
    iteration of `loop` continues from there.
    """
    view, block = storage.view(fetch.tensor), list[tree.Statement]()
    stride = affine.strided(fetch.box.base, view.steps).stride(loop)
    for buffer in view.buffers:
        step, run, rows, at = LINE // BYTES[buffer.dtype], 1, list[Var](), list(fetch.box.base)
        for dim in reversed(range(len(at))):
            extent, pitch = fetch.box.extents[dim], view.steps[dim]
            if dim != view.box.ring and pitch < run + step:
                run += pitch * (extent - 1)
            elif extent > 1:
                rows.append(Var("row", extent))
                at[dim] += affine.of(rows[-1])
        start, line = storage.offset(fetch.tensor, at), Var("line", -(-run // step))
        request = Expr(tree.PREFETCH, buffer.dtype, value=fetch.writes)
        offset = start + affine.of(line) * (step * bool(line.hi))
        body = _repeated(line, (Store(buffer, offset, request),))
        if (run - 1) % step and stride != run:
            body += (Store(buffer, start + (run - 1), request),)
        for row in rows:
            body = _repeated(row, body)
        block += body
    return tuple(block)
