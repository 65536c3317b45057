"""Prefetches: which box of a tensor a loop asks for, ahead of its use."""

from __future__ import annotations

from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.bounds import Box, LoopNest, Nest, needed
from metaschedule.codegen.schedule.primitives import loops
from metaschedule.codegen.schedule.stage import REPLACED, VECTOR, Graph, Prefetch, Stage


class Fetch(NamedTuple):
    position: int  # of the loop
    tensor: str
    box: Box
    writes: bool


def prefetch(graph: Graph, stage: Stage, name: str, note: Prefetch) -> Graph:
    loop = stage.loops[legality.position_of(stage, name)]
    others = [each for each in loop.prefetches if each.tensor != note.tensor]
    return loops.with_loop(graph, stage, loop._replace(prefetches=(*others, note)))


def _fetch(nests: LoopNest, nest: Nest, position: int, note: Prefetch) -> Fetch:
    graph, name, (tensor, offset) = nests.graph, nest.stage.name, note
    var, depth = nest.vars[position], len(nest.outer) + position + 1
    refuse = legality.refusal(f"{var} of {name} cannot prefetch {tensor}", name, var.name)
    under = [nest] + [
        nests[each.name]
        for each in graph.stages.values()
        if legality.enclosing(graph, each).get(name, 0) > position
    ]
    reads = [read for each in under for read in each.reads]
    if tensor != name and not any(read.tensor == tensor for read in reads):
        used = dict.fromkeys([name, *[read.tensor for read in reads]])
        raise refuse(f"nothing in that loop reads it. It uses: {', '.join(used)}")
    if any(None in read.indices for read in reads if read.tensor == tensor):
        raise refuse("it is gathered, so where it is read is not known ahead")
    if tensor in graph.stages and len(nests.storage(tensor).outer) >= depth:
        raise refuse("its buffer lasts for only one iteration")
    around = (*nest.outer, *nest.loops)[:depth]
    if any(loop.kind in (VECTOR, REPLACED) for _, loop in around):
        raise refuse("it is in or under a vectorized or tensorized loop")
    if tensor == name:
        moving = set(nest.vars[position + 1 :])
        spans = [index.sweep(moving) for index in nest.stored_at]
        base, extents = tuple([start for start, _ in spans]), tuple([n for _, n in spans])
    else:
        box = needed(tensor, graph.tensor_type(tensor)[0], depth, tuple(under), False)
        base, extents = box.base, box.extents
    later = tuple([each.substitute({var: affine.of(var) + offset}) for each in base])
    return Fetch(position, tensor, Box(later, extents), tensor == name)


def fetches(nests: LoopNest, name: str) -> list[Fetch]:
    nest = nests[name]
    return [
        _fetch(nests, nest, position, note)
        for position, loop in enumerate(nest.stage.loops)
        for note in loop.prefetches
    ]
