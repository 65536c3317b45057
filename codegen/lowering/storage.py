"""Assigns each tensor its buffers on a CPU, and maps indices to offsets and to cache lines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language.dtypes import BYTES, fields
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Block, Buffer, For, Store
from metaschedule.codegen.lowering.values import flat_load
from metaschedule.codegen.schedule import precompute
from metaschedule.codegen.schedule.bounds import LINE, Box, LoopNest, pitches, whole
from metaschedule.codegen.schedule.primitives.prefetching import Fetch
from metaschedule.codegen.schedule.stage import LOCAL, SERIAL, UNROLL, Stage
from metaschedule.codegen.target import CpuTarget

MAX_STACK_BYTES = 64 * 1024  # for all of a kernel's local buffers
MAX_UNROLLED_LINES = 32  # of one prefetch


class View(NamedTuple):
    """A box of a tensor, with a buffer for each field. In a vector loop each lane has a copy."""

    buffers: tuple[Buffer, ...]
    box: Box
    strides: Sequence[int]
    lane: Var | None = None

    def offset(self, indices: Sequence[Affine]) -> Affine:
        offset = affine.strided(self.box.local(indices), self.strides)
        return offset * self.lane.extent + affine.of(self.lane) if self.lane else offset

    @property
    def steps(self) -> list[int]:
        """The elements between neighbours on each dimension."""
        return [each * (self.lane.extent if self.lane else 1) for each in self.strides]


class Storage:
    """The buffers and the lowered loop variables that all the stages of a program share."""

    def __init__(self, nests: LoopNest, target: CpuTarget) -> None:
        self.nests = nests
        self.target = target
        self.values: dict[Var, Affine] = {}  # loops that became two levels
        self.lanes: dict[Var, Var] = {}  # loops that run in lanes, and the variable for those
        self.threaded: set[Var] = set()
        self.temporaries: list[Buffer] = []
        self.views: dict[str, View] = {}
        graph = nests.graph
        for name in (*graph.inputs, *graph.outputs):
            shape, dtype = graph.tensor_type(name)
            buffer = Buffer(dtype, math.prod(shape), tree.ARGUMENT)
            self.views[name] = View((buffer,), whole(shape), pitches(shape)[1:])
        self.arguments = tuple(view.buffers[0] for view in self.views.values())

    def allocate(self, dtype: str, box: Box, outer: Sequence[Var], stage: Stage | None) -> View:
        """Allocates buffers for a stage's results, or for partial results if `stage` is None."""
        lane = next((self.lanes[var] for var in outer if var in self.lanes), None)
        size, *strides = pitches(box.extents, stage)
        size *= lane.extent if lane else 1
        private, count = not self.threaded.isdisjoint(outer), len(self.temporaries)
        for field in fields(dtype):
            used = sum(each.nbytes for each in self.temporaries if each.space == tree.STACK)
            fits = stage and stage.scope == LOCAL and used + size * BYTES[field] <= MAX_STACK_BYTES
            space = tree.STACK if fits else tree.SCRATCH
            self.temporaries.append(Buffer(field, size, space, private))
        base = tuple(each.substitute(self.values) for each in box.base)
        return View(tuple(self.temporaries[count:]), box._replace(base=base), strides, lane)

    def view(self, name: str) -> View:
        if name in self.views:
            return self.views[name]
        if scan := self.nests.graph.scan_of(name):
            view, field = self.view(scan.name), scan.definition.states.index(name)
            return view._replace(buffers=(view.buffers[field],))
        stage, (box, outer, _) = self.nests[name].stage, self.nests.storage(name)
        around = [var for var, _ in outer]
        self.views[name] = self.allocate(stage.definition.dtype, box, around, stage)
        return self.views[name]

    def packed(self) -> list[Buffer]:
        """The buffers that the packed block holds."""
        names = precompute.packed(self.nests.graph)
        return [buffer for name in names for buffer in self.view(name).buffers]

    def offset(self, tensor: str, indices: Sequence[Affine]) -> Affine:
        """Returns an element's offset, for indices in the schedule's loops before lowering."""
        return self.view(tensor).offset([index.substitute(self.values) for index in indices])

    def flat_load(self, load: Expr) -> Expr:
        view = self.view(load.value)
        return flat_load(load, view.buffers, view.offset, view.box.extents, view.steps)


def _repeated(var: Var, body: Block) -> Block:
    if not var.hi:
        return body
    few = var.extent * tree.unrolled_size(body) <= MAX_UNROLLED_LINES
    rolled = any(isinstance(each, For) and each.kind == SERIAL for each in body)
    return (For(var, UNROLL if few and not rolled else SERIAL, body),)


def prefetches(storage: Storage, fetch: Fetch, loop: Var) -> Block:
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
        offset = start + affine.value_of(line) * step
        body = _repeated(line, (Store(buffer, offset, request),))
        if (run - 1) % step and stride != run:
            body += (Store(buffer, start + (run - 1), request),)
        for row in rows:
            body = _repeated(row, body)
        block += body
    return tuple(block)
