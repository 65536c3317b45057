"""The postprocessor that finishes `ParallelizeVectorizeUnroll`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from metaschedule.codegen.schedule.legality import enclosing
from metaschedule.codegen.schedule.stage import SERIAL, THREADS, UNROLL, VECTOR, VTHREAD
from metaschedule.envs.space.analysis import accesses, contiguous
from metaschedule.envs.space.draft import Draft, Plan


def _hosting(draft: Draft, name: str) -> set[str]:
    """The loops of a stage that have another stage attached."""
    return {
        guest.attachment.loop for guest in draft.schedule.graph.guests(name) if guest.attachment
    }


def _vector_run(draft: Draft, name: str, extents: dict[str, int], limit: int) -> list[str]:
    """The innermost loops, as far out as they are independent, contiguous and within `limit`."""
    hosting, found, run, total, last = _hosting(draft, name), None, list[str](), 1, None
    stage = draft.schedule.graph.stages[name]
    for loop in reversed(stage.loops):
        extent = extents[loop.name]
        if not loop.is_parallelizable or loop.name in hosting:
            break
        if extent > 1:
            if total * extent > limit:
                break
            found = found or accesses(draft, name)
            if last is None:
                even = all(each.strides.get(loop.name, 0) in (0, 1) for each in found)
            else:
                even = contiguous(found, loop.name, last, extents[last])
            if not even:
                break
            total, last = total * extent, loop.name
        run.insert(0, loop.name)
    return run[[extents[loop] > 1 for loop in run].index(True) :] if total > 1 else []


def parallel_run(
    draft: Draft, name: str, extents: dict[str, int], jobs: float = math.inf
) -> list[str]:
    """The outermost loops, until they give `jobs` or one has a stage attached."""
    run, total, hosting = [], 1, _hosting(draft, name)
    for loop in draft.schedule.graph.stages[name].loops:
        if not loop.is_parallelizable or total >= jobs:
            break
        run.append(loop.name)
        total *= extents[loop.name]
        if loop.name in hosting:
            break
    return run if total > 1 else []


def _unroll(draft: Draft, name: str, extents: dict[str, int], limit: int) -> None:
    """Unrolls loops from the inside out, as long as that makes at most `limit` statements."""
    graph, hosting = draft.schedule.graph, _hosting(draft, name)
    stage = graph.stages[name]
    steps = math.prod([extents[loop.name] for loop in stage.loops if loop.kind == VTHREAD])
    for host, depth in enclosing(graph, stage).items():
        for loop in graph.stages[host].loops[:depth]:
            steps *= draft.schedule[host].extents[loop.name] if loop.kind == VTHREAD else 1
    for loop in reversed(stage.loops):
        if loop.kind in (VECTOR, *THREADS) or extents[loop.name] == 1:
            continue
        steps *= extents[loop.name]
        if steps > limit or loop.name in hosting or loop.kind not in (SERIAL, UNROLL):
            break
        if loop.kind == SERIAL:
            draft.schedule[name].unroll(loop.name)


def _apply(draft: Draft, name: str, plan: Plan) -> None:
    stage = draft.schedule[name]
    extents = stage.extents

    def fuse(run: list[str]) -> str:
        fused = stage.fuse(*run)
        extents[fused] = math.prod([extents[loop] for loop in run])
        return fused

    if run := _vector_run(draft, name, extents, plan.vector_extent):
        stage.vectorize(fuse(run))
    is_root = not draft.schedule.graph.stages[name].attachment
    if is_root and (run := parallel_run(draft, name, extents, plan.jobs)):
        stage.parallel(fuse(run))
    _unroll(draft, name, extents, plan.unroll_steps)


@dataclass(frozen=True)
class RewriteParallelVectorizeUnroll:
    """Vectorizes, parallelizes and unrolls each stage, as its entry in `draft.plans` says."""

    def __call__(self, draft: Draft) -> None:
        for name in draft.consumers_first():
            if name in draft.plans:
                _apply(draft, name, draft.plans[name])
