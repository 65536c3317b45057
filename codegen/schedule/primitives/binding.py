"""The primitives that only a GPU has.

Each checks what one stage can tell. What depends on other stages, on extents or on the target may
change with later primitives, so `cuda.plan` checks that when the schedule is built.
"""

from __future__ import annotations

from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.primitives.loops import plain_loop, tensorized, with_kind
from metaschedule.codegen.schedule.stage import LDMATRIX, MMA, THREADS, VTHREAD, Graph, Stage

MAX_BUFFERS = 8


def bind(graph: Graph, stage: Stage, name: str, tag: str) -> Graph:
    position = plain_loop(stage, name, "bind")
    loop = stage.loops[position]
    refuse = legality.refusal(f"cannot bind {name} of {stage.name} to {tag}", stage.name, name)
    if loop.reduces and (loop.spatial or tag not in THREADS):
        legal = [each.name for each in stage.loops if each.is_parallelizable]
        others = f"Loops that can be: {', '.join(legal) or 'none'}"
        if loop.spatial:
            raise refuse(f"it fuses a reduction loop with a data-parallel one. {others}")
        raise refuse(
            f"it is a reduction loop, so its iterations write the same element. {others}; or bind "
            f"it to a threadIdx, or first s.rfactor({stage.name!r}, {name!r})"
        )
    for other in stage.loops:
        if other.kind == tag != VTHREAD:
            raise refuse(f"{other.name} is bound to it already; fuse the two, and bind that")
    return graph.with_stage(stage.with_loops(with_kind(stage.loops, position, tag, None)))


def env_threads(graph: Graph, stage: Stage, tag: str, extent: int) -> Graph:
    threads = dict(stage.settings.threads) | {tag: extent}
    return graph.with_settings(stage, threads=tuple(threads.items()))


def set_store_predicate(graph: Graph, stage: Stage, tag: str, index: int) -> Graph:
    for loop in stage.loops:
        if loop.kind == tag and loop.spatial:
            reason = f"each {tag} has results of its own in {stage.name}, which would be lost"
            raise Illegal(f"cannot set the store predicate: {reason}", stage.name, loop.name)
    storers = dict(stage.settings.storers) | {tag: index}
    return graph.with_settings(stage, storers=tuple(storers.items()))


def double_buffer(graph: Graph, stage: Stage, buffers: int) -> Graph:
    if not stage.computed_at:
        reason = "it must first be computed at a loop of its consumer"
        raise Illegal(f"cannot double-buffer {stage.name}: {reason}", stage.name)
    if buffers > MAX_BUFFERS:
        raise Illegal(f"{stage.name} would have {buffers} buffers; the limit is {MAX_BUFFERS}")
    return graph.with_settings(stage, buffers=buffers)


def _uncast(node: Expr) -> Expr:
    return node.args[0] if node.op == "cast" and node.dtype == "float32" else node


def half_factors(definition: Definition) -> list[Expr]:
    """Returns the two loads if the stage sums float16 products in float32, and otherwise none."""
    product = _uncast(definition.term)
    factors = [_uncast(each) for each in product.args]
    halves = all(each.op == "load" and each.dtype == "float16" for each in factors)
    sums = definition.reducer == "add" and definition.term.dtype == "float32"
    return factors if sums and product.op == "mul" and halves else []


def tensorize(graph: Graph, stage: Stage, name: str, intrinsic: str) -> Graph:
    action = f"tensorize {name} of {stage.name} with {intrinsic}"
    refuse = legality.refusal(f"cannot {action}", stage.name, name)
    definition, start = stage.definition, legality.position_of(stage, name)
    inner = stage.loops[start:]
    kinds = sorted((loop.spatial, loop.reduces) for loop in inner)
    if intrinsic == MMA:
        if not half_factors(definition):
            raise refuse("it is not a sum of products of two float16 tensors")
        if kinds != [(False, True), (True, False), (True, False)]:
            raise refuse("from there inward it needs two data-parallel loops and a reduction loop")
    elif definition.reducer or len(inner) != 2:
        raise refuse("that takes the two innermost loops of a stage that is no reduction")
    elif intrinsic == LDMATRIX and (definition.term.op, definition.dtype) != ("load", "float16"):
        raise refuse("it is not a copy of a float16 tensor")
    return graph.with_stage(tensorized(stage, name, intrinsic))
