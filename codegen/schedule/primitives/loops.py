"""The primitives that reshape one stage's loops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.legality import MAX_LOOPS, Illegal, position_of
from metaschedule.codegen.schedule.stage import (
    INTRINSICS,
    PARALLEL,
    REPLACED,
    SERIAL,
    TAGS,
    UNROLL,
    VECTOR,
    Fuse,
    Graph,
    Loop,
    Loops,
    Split,
    Stage,
    loops_of,
)
from metaschedule.common.errors import fresh_name

MAX_RELATIONS = 256
_KIND_WORDS = {PARALLEL: "parallel", VECTOR: "vectorized", UNROLL: "unrolled"}
_KIND_WORDS |= {tag: f"bound to {tag}" for tag in TAGS}
_KIND_WORDS |= dict.fromkeys((*INTRINSICS, REPLACED), "tensorized")


def plain_loop(stage: Stage, name: str, action: str) -> int:
    """Returns the position of a loop. Raises `Illegal` unless the loop is still serial."""
    position = position_of(stage, name)
    kind = stage.loops[position].kind
    if kind != SERIAL:
        reason = f"cannot {action} {name} of {stage.name}: it is already {_KIND_WORDS[kind]}"
        raise Illegal(reason, stage.name, name)
    return position


def _replace_loops(
    graph: Graph, stage: Stage, loops: Loops, old: tuple[str, ...], new: tuple[str, ...],
    relation: Split | Fuse,
) -> Graph:  # fmt: skip
    """Applies a split or a fusion. Guests of the `old` loops move to the last `new` one."""
    name, definition, _, relations, attachment, scope, init_before, settings = stage
    if len(loops) > MAX_LOOPS:
        raise Illegal(f"{name} would have {len(loops)} loops; the limit is {MAX_LOOPS}")
    if len(relations) >= MAX_RELATIONS:
        raise Illegal(f"{name} is at its limit of {MAX_RELATIONS} splits and fusions")
    init_before = new[0] if init_before in old else init_before
    relations = (*relations, relation)
    graph = graph.with_stage(
        Stage(name, definition, loops, relations, attachment, scope, init_before, settings)
    )
    moved = False
    for guest in graph.stages.values():
        place = guest.attachment
        if place and place.host == name and place.loop in old:
            graph = graph.with_stage(guest._replace(attachment=place._replace(loop=new[-1])))
            moved = True
    legality.check_nesting(graph)
    if moved and len(old) > 1:
        legality.check(graph, name)
    return graph


@lru_cache(maxsize=1024)
def _split(loops: Loops, position: int, count: int) -> tuple[Loops, tuple[str, ...]]:
    loop = loops[position]
    names = tuple([f"{loop.name}_{n}" for n in range(count)])
    while not loops.taken.isdisjoint(names):
        names = tuple(f"{each}_" for each in names)
    pieces = [Loop(e, loop.feeds, loop.spatial, loop.reduces, is_time=loop.is_time) for e in names]
    pieces[0] = pieces[0]._replace(pragmas=loop.pragmas)
    pieces[-1] = pieces[-1]._replace(prefetches=loop.prefetches)
    return loops_of((*loops[:position], *pieces, *loops[position + 1 :]), loops.taken), names


def split(
    graph: Graph, stage: Stage, name: str, extents: tuple[int, ...]
) -> tuple[Graph, tuple[str, ...]]:
    loops, names = _split(stage.loops, plain_loop(stage, name, "split"), len(extents))
    return _replace_loops(graph, stage, loops, (name,), names, Split(name, names, extents)), names


@lru_cache(maxsize=1024)
def _fused(loops: Loops, start: int, count: int) -> Loops:
    parts = loops[start : start + count]
    fused = Loop(
        fresh_name(".".join(part.name for part in parts) or "unit", loops.taken),
        frozenset().union(*[part.feeds for part in parts]),
        any(part.spatial for part in parts) or not parts,
        any(part.reduces for part in parts),
        pragmas=tuple({each.key: each for part in parts for each in part.pragmas}.values()),
        prefetches=tuple(dict.fromkeys(each for part in parts for each in part.prefetches)),
        is_time=any(part.is_time for part in parts),
    )
    return loops_of((*loops[:start], fused, *loops[start + count :]), loops.taken)


def fuse(graph: Graph, stage: Stage, names: tuple[str, ...]) -> tuple[Graph, str]:
    positions = [plain_loop(stage, name, "fuse") for name in names]
    if len(names) == 1:
        return graph, names[0]
    start = positions[0] if positions else 0
    if positions != list(range(start, start + len(names))):
        reason = f"cannot fuse {', '.join(names)} of {stage.name}: they must be adjacent, in order"
        raise Illegal(reason, stage.name, names[0])
    loops = _fused(stage.loops, start, len(names))
    fused = loops[start].name
    return _replace_loops(graph, stage, loops, names, (fused,), Fuse(names, fused)), fused


@lru_cache(maxsize=1024)
def _reordered(loops: Loops, positions: tuple[int, ...]) -> Loops:
    order = list(loops)
    for slot, position in zip(sorted(positions), positions, strict=True):
        order[slot] = loops[position]
    return loops_of(tuple(order), loops.taken)


def reorder(graph: Graph, stage: Stage, names: Sequence[str]) -> Graph:
    positions = tuple([position_of(stage, name) for name in names])
    if len(set(positions)) < len(positions):
        raise Illegal(f"cannot reorder {stage.name}: a loop is named twice", stage.name)
    graph = graph.with_stage(stage.with_loops(_reordered(stage.loops, positions)))
    if stage.init_before or graph.guests(stage.name):
        legality.check(graph, stage.name)
    return graph


@lru_cache(maxsize=2048)
def with_kind(loops: Loops, position: int, kind: str, factor: int | None) -> Loops:
    changed = loops[position]._replace(kind=kind, unroll_factor=factor)
    return loops_of((*loops[:position], changed, *loops[position + 1 :]), loops.taken)


def with_loop(graph: Graph, stage: Stage, changed: Loop) -> Graph:
    loops = tuple([changed if each.name == changed.name else each for each in stage.loops])
    return graph.with_stage(stage.with_loops(loops_of(loops, stage.loops.taken)))


def tensorized(stage: Stage, name: str, kind: str) -> Stage:
    """Returns `stage` with `kind` on the loop `name` and on all the loops inside it."""
    loops = stage.loops
    for loop in stage.loops[position_of(stage, name) :]:
        loops = with_kind(loops, plain_loop(stage, loop.name, "tensorize"), kind, None)
    return stage.with_loops(loops)


def set_kind(graph: Graph, stage: Stage, name: str, kind: str, factor: int | None = None) -> Graph:
    action = "parallelize" if kind == PARALLEL else kind
    position = plain_loop(stage, name, action)
    if kind != UNROLL and stage.loops[position].reduces:
        legal = [loop.name for loop in stage.loops if loop.is_parallelizable]
        raise Illegal(
            f"cannot {action} {name} of {stage.name}: it is a reduction loop, so its iterations "
            f"write the same element. Loops that can: {', '.join(legal) or 'none'}; "
            f"or first s.rfactor({stage.name!r}, {name!r})",
            stage.name,
            name,
        )
    return graph.with_stage(stage.with_loops(with_kind(stage.loops, position, kind, factor)))


def decompose_reduction(graph: Graph, stage: Stage, name: str) -> Graph:
    position_of(stage, name)
    if stage.definition.reducer is None:
        raise Illegal(f"cannot decompose {stage.name}: it is no reduction", stage.name, name)
    legality.check_initialisation(stage, name)
    return graph.with_stage(stage._replace(init_before=name))
