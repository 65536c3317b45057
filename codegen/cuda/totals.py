"""The totals of a long sum on a GPU; `lowering.summation` says which sums need them.

    for k:
        acc[slots] += term
        if a block ends here: total[slots] += acc[slots];  acc[slots] = identity
    acc[slots] = total[slots] + acc[slots]

The schedule's loops stay as they are, and so do their pipelines. A large tile's totals would take
the registers that its accumulators need. So they have two copies, which the blocks use in turn: an
array whose index is known only at run time stays in local memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine
from metaschedule.codegen.cuda.plan import MAX_LOCAL_BYTES, Role
from metaschedule.codegen.language.expr import Reducer, start_of
from metaschedule.codegen.lowering import summation
from metaschedule.codegen.lowering.tree import Block, Buffer
from metaschedule.codegen.lowering.values import Accumulator, load_from, writes
from metaschedule.codegen.schedule.stage import INTRINSICS, LOCAL, THREADS, Graph
from metaschedule.common.errors import ScheduleError

MAX_TOTALS_IN_REGISTERS = 8
ROUNDINGS_OF_A_PRODUCT = 2  # a tensor core adds 16 terms at once, and truncates their sum


class Totals(NamedTuple):
    """`ended` holds after those iterations of the loop at `depth` that end a block."""

    reducer: str | Reducer
    running: Accumulator
    total: Accumulator  # the first copy of the total that belongs to `running`
    copy: Affine  # the offset of the copy that the present block is added to
    depth: int
    ended: Affine

    def add_block(self) -> Block:
        """Adds one accumulator to its total, and empties it."""
        running, total = self.running, self.total._replace(slot=self.total.slot + self.copy)
        added = total.set_to(summation.with_block(self.reducer, total.value, running.value))
        nothing = start_of(self.reducer, running.value.dtype)
        return added + writes(running.buffers, running.slot, nothing)

    def finish(self) -> Block:
        """Leaves the whole sum in one accumulator."""
        running, total = self.running, self.total
        others = [load_from(total.buffers, total.slot + self.copy.hi)] * bool(self.copy.hi)
        steps = [
            write
            for part in (*others, running.value)
            for write in total.set_to(summation.with_block(self.reducer, total.value, part))
        ]
        return (*steps, *writes(running.buffers, running.slot, total.value))


def of(
    graph: Graph,
    role: Role,
    running: Accumulator,
    allocate: Callable[[str, str, int, str], list[Buffer]],
) -> Totals | None:
    """The totals of a stage's reduction, or None if a thread's share of it is short enough."""
    stage = role.nest.stage
    name, reducer, wide = stage.name, stage.definition.reducer, stage.definition.term.dtype
    serial = {
        depth: var
        for depth, (var, loop) in enumerate(role.nest.loops)
        if loop.reduces and var.hi and loop.kind not in THREADS + INTRINSICS
    }
    extents = [var.extent for var in serial.values()] + [
        ROUNDINGS_OF_A_PRODUCT if role.intrinsic else 1
    ]
    limit = summation.exceeded_limit(graph, stage.definition, math.prod(extents))
    if limit is None or reducer is None:
        return None
    position, most = limit.cut(extents)
    steps = 1 << (most.bit_length() - 1)  # a power of two, so that no division is needed
    outer = list(serial.values())[: position + 1]
    block, step = affine.position(outer).divmod(steps)
    dtype = limit.total_type(wide, steps * math.prod(extents[position + 1 :]), block.hi + 2)
    copies = 1 if role.accumulators <= MAX_TOTALS_IN_REGISTERS else 2
    buffers = allocate(f"{name}'s totals", dtype, copies * role.accumulators, LOCAL)
    if (nbytes := sum(each.nbytes for each in (*buffers, *running.buffers))) > MAX_LOCAL_BYTES:
        raise ScheduleError(
            f"the long sum {name} asks for {nbytes} bytes of local memory in a thread; "
            f"the limit is {MAX_LOCAL_BYTES}"
        )
    total = running._replace(buffers=buffers)
    if running.spares:
        total = total._replace(
            spares=allocate(f"{name}'s spare totals", dtype, running.spares[0].size, LOCAL)
        )
    copy = (block % copies) * role.accumulators
    return Totals(reducer, running, total, copy, list(serial)[position], step - (steps - 1))
