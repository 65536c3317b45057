"""The rule that reduces each row across a group of a GPU's threads."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from metaschedule.codegen.cuda.plan import VECTOR_BYTES, WARP
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.state import adopt
from metaschedule.common.native.numbers import ceil_div, fill
from metaschedule.envs.space.analysis import gpu_of, points, strides
from metaschedule.envs.space.cuda.analysis import (
    POWERS,
    attach_reductions,
    by_merit,
    is_free,
)
from metaschedule.envs.space.draft import Asking, Decision, Draft, Effect
from metaschedule.workloads.compiling import Schedule

LAUNCH_STEPS = 4  # a launch takes about as long as this many loads, one after another


def reads_along_rows(draft: Draft, name: str) -> bool:
    """Whether the reduction's largest operand is contiguous along what it sums."""
    definition, typed = draft.definition(name), draft.schedule.graph.tensor_type
    reads = sorted(definition.reads, key=lambda e: math.prod(typed(e.tensor)[0]))
    summed = {axis for axis in definition.reduce_axes if axis.hi}
    steps = [strides(e.indices, typed(e.tensor)[0], summed) for e in reads if e[0] == reads[-1][0]]
    # A read that stays in place, such as that of a row's first element, says nothing.
    moving = [each for each in steps if each]
    return not reads or any(step in (-1, 1) for each in moving[-1:] for step in each.values())


class _Rows(NamedTuple):
    loop: str
    columns: list[str]  # the host's other loops
    members: list[str]  # the reductions that it took in


def _fuse_rows(s: Schedule, name: str) -> _Rows:
    """Fuses the loops over a stage's rows, and computes the reductions that it reads inside."""
    definition = s.graph.stages[name].definition
    axes = list(definition.axes)
    for tensor, indices in definition.reads if not definition.reducer else ():
        if is_free(s.graph, tensor) and s.graph.stages[tensor].definition.reducer:
            used = {var for index in indices if index for var in index.vars}
            axes = [axis for axis in axes if axis in used or not axis.hi]
            break
    rows = [axis.name for axis in axes]
    columns = [loop for loop in s[name].loops if loop not in rows]
    if [*rows, *columns] != s[name].loops:
        s[name].reorder(*rows, *columns)
    loop = s[name].fuse(*rows)
    return _Rows(loop, columns, attach_reductions(s, name, loop, points(axes), 1))


@dataclass(frozen=True)
class CrossThreadReduction:
    """Gives each row of a reduction to a group of a GPU's threads, and fuses its consumers.

    Every thread of the group ends with the result, so the same threads go on to the row's next
    reduction and to its elementwise work. A softmax or a layer norm becomes one launch.

    Args:
        thread_extents: The choices for the size of a group. With 1, a stage is left as it is.
    """

    thread_extents: tuple[int, ...] = POWERS

    def __call__(self, draft: Draft) -> Asking[None]:
        capacity = 1024 * gpu_of(draft, self).multiprocessors
        for name in draft.consumers_first():
            graph = draft.schedule.graph
            near = [e for e in (name, *draft.definition(name).sources) if is_free(graph, e)]
            if name in near and any(draft.definition(each).reducer for each in near):
                yield from self._schedule(draft, name, capacity)

    def _schedule(self, draft: Draft, name: str, capacity: int) -> Asking[None]:
        s, trial = draft.schedule, draft.schedule.copy()
        rows = _fuse_rows(trial, name)
        summing = rows.members + [name] * bool(draft.definition(name).reducer)
        if not summing:
            return
        extents = trial[name].extents
        lengths = {each: points(draft.definition(each).reduce_axes) for each in rows.members}
        lengths[name] = math.prod([extents[loop] for loop in rows.columns])
        count, longest = extents[rows.loop], max(lengths.values())
        along = reads_along_rows(draft, max(summing, key=lengths.__getitem__))

        def cost(lanes: int) -> float:
            """The rough time with groups of `lanes` threads, in loads that a thread waits for."""
            steps = sum(ceil_div(n, 4 * lanes) for n in lengths.values() if n > 1)
            crowd = count * lanes / capacity * (max(min(longest / 4, 8) / lanes, 1) if along else 1)
            exchange = len(summing) * (math.log2(lanes) / 10 + (lanes > WARP or not along) / 2)
            return (steps + exchange * (lanes > 1)) * max(crowd, 1) + LAUNCH_STEPS

        sizes = sorted({*self.thread_extents, *[longest] * (longest <= 3 * WARP)})
        costs = {n: cost(n) for n in sizes if n < 2 * longest and (along or n <= WARP)}
        if name not in summing and lengths[name] > 1:  # unfused, columns get their own threads
            spread = count * lengths.pop(name) / (4 * capacity)
            apart = min(map(cost, sizes)) + LAUNCH_STEPS * len(summing) + spread
            costs[1] = apart
        lanes = yield by_merit(
            f"{name}.lanes", "rfactor", costs or {1: 1}, name, longest,
            lambda n: Effect(vector_use=fill(longest, n), jobs=count * n / WARP), worst=2,
        )  # fmt: skip
        if lanes == 1:
            return
        groups = [n for n in POWERS if n == 1 or (n < 2 * count and n * lanes <= 512 and n <= WARP)]
        fewest = min(ceil_div(WARP, lanes) if along else 8, groups[-1])
        height = yield Decision(
            f"{name}.rows", "tile", [n for n in groups if n >= fewest], None, name, count,
            lambda n: Effect(jobs=ceil_div(count, n)),
        )  # fmt: skip
        itemsize = max(BYTES[draft.definition(each).dtype] for each in summing)
        most = VECTOR_BYTES // itemsize if along else 1
        widths = [
            n for n in POWERS if n == 1 or (n <= most and not longest % n and n * lanes <= longest)
        ]
        width = yield Decision(f"{name}.vector", "vector", widths, widths, name, longest)
        steps = ceil_div(longest, lanes * width)
        factors = [
            n for n in (1, 2, 4, 8) if n == 1 or (n < 2 * steps and n * width * lanes <= 8192)
        ]
        unroll = yield Decision(f"{name}.unroll", "unroll", factors, factors, name)

        adopt(s, trial)
        across, down = ("threadIdx.x", "threadIdx.y")[:: 1 if along else -1]
        block, row = s[name].split(rows.loop, height)
        s[name].bind(block, "blockIdx.x")
        s[name].bind(row, down)
        for each in (name, *rows.members):
            summed = [axis.name for axis in draft.definition(each).reduce_axes]
            if loops := rows.columns if each == name else summed:
                stage = s[each]
                outer, lane, inner = stage.split(stage.fuse(*loops), factors=[lanes, width])
                stage.bind(lane, across)
                (stage.unroll if summed else stage.vectorize)(inner)
                if unroll > 1:
                    stage.unroll(outer, unroll)
