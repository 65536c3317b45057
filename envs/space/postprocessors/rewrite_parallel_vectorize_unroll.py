"""The postprocessor that finishes `ParallelizeVectorizeUnroll`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.codegen.schedule.stage import SERIAL, THREADS, UNROLL, VECTOR, VTHREAD
from metaschedule.envs.space.analysis import accesses, contiguous
from metaschedule.envs.space.draft import Draft, Plan


def _hosting(draft: Draft, name: str) -> set[str]:
    """The loops of a stage that have another stage attached."""
    return {
        guest.attachment.loop for guest in draft.schedule.graph.guests(name) if guest.attachment
    }


def _vector_run(draft: Draft, name: str, limit: int) -> list[str]:
    """The innermost loops, as far out as they are independent, contiguous and within `limit`."""
    extents, hosting = draft.schedule[name].extents, _hosting(draft, name)
    found, run, total, last = accesses(draft, name), list[str](), 1, None
    stage = draft.schedule.graph.stages[name]
    for loop in reversed(stage.loops):
        extent = extents[loop.name]
        if not loop.is_parallelizable or loop.name in hosting:
            break
        if extent > 1:
            if last is None:
                even = all(each.strides.get(loop.name, 0) in (0, 1) for each in found)
            else:
                even = contiguous(found, loop.name, last, extents[last])
            if not even or total * extent > limit:
                break
            total, last = total * extent, loop.name
        run.insert(0, loop.name)
    return run[[extents[loop] > 1 for loop in run].index(True) :] if total > 1 else []


def parallel_run(draft: Draft, name: str, jobs: float = math.inf) -> list[str]:
    """The outermost loops, until they give `jobs` or one has a stage attached."""
    extents, hosting = draft.schedule[name].extents, _hosting(draft, name)
    run, total, stage = [], 1, draft.schedule.graph.stages[name]
    for loop in stage.loops:
        if not loop.is_parallelizable or total >= jobs:
            break
        run.append(loop.name)
        total *= extents[loop.name]
        if loop.name in hosting:
            break
    return run if total > 1 else []


def _unroll(draft: Draft, name: str, limit: int) -> None:
    """Unrolls loops from the inside out, as long as that makes at most `limit` statements."""
    nest = draft.schedule.nests[name]
    extents, hosting = draft.schedule[name].extents, _hosting(draft, name)
    steps = math.prod([var.extent for var, e in (*nest.outer, *nest.loops) if e.kind == VTHREAD])
    for loop in reversed(draft.schedule.graph.stages[name].loops):
        if loop.kind in (VECTOR, *THREADS) or extents[loop.name] == 1:
            continue
        steps *= extents[loop.name]
        if steps > limit or loop.name in hosting or loop.kind not in (SERIAL, UNROLL):
            break
        if loop.kind == SERIAL:
            draft.schedule[name].unroll(loop.name)


def _apply(draft: Draft, name: str, plan: Plan) -> None:
    stage = draft.schedule[name]
    if run := _vector_run(draft, name, plan.vector_extent):
        stage.vectorize(stage.fuse(*run))
    is_root = not draft.schedule.graph.stages[name].attachment
    if is_root and (run := parallel_run(draft, name, plan.jobs)):
        stage.parallel(stage.fuse(*run))
    _unroll(draft, name, plan.unroll_steps)


@dataclass(frozen=True)
class RewriteParallelVectorizeUnroll:
    """Vectorizes, parallelizes and unrolls each stage, as its entry in `draft.plans` says."""

    def __call__(self, draft: Draft) -> None:
        for name in draft.consumers_first():
            if name in draft.plans:
                _apply(draft, name, draft.plans[name])
