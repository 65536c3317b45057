"""The primitives that reshape one stage's loops. Each returns a new graph, or raises `Illegal`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from metaschedule.codegen.errors import fresh_name
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.legality import Illegal, position_of
from metaschedule.codegen.schedule.stage import (
    PARALLEL,
    SERIAL,
    UNROLL,
    VECTOR,
    Fuse,
    Graph,
    Loop,
    Split,
    Stage,
)

MAX_LOOPS = 96
_DONE = {PARALLEL: "parallel", VECTOR: "vectorized", UNROLL: "unrolled"}


def _plain_loop(stage: Stage, name: str, action: str) -> int:
    position = position_of(stage, name)
    kind = stage.loops[position].kind
    if kind != SERIAL:
        reason = f"cannot {action} {name} of {stage.name}: it is already {_DONE[kind]}"
        raise Illegal(reason, stage.name, name)
    return position


def _replace_loops(
    graph: Graph, stage: Stage, start: int, count: int, new: list[Loop], relation: Split | Fuse
) -> Graph:
    """What was attached to the old loops moves to the innermost new one."""
    old = [loop.name for loop in stage.loops[start : start + count]]
    loops = (*stage.loops[:start], *new, *stage.loops[start + count :])
    if len(loops) > MAX_LOOPS:
        raise Illegal(f"{stage.name} would have {len(loops)} loops; the limit is {MAX_LOOPS}")
    stages = dict(graph.stages)
    stages[stage.name] = Stage(
        stage.name,
        stage.definition,
        loops,
        stage.loop_names.union([loop.name for loop in new]),
        (*stage.relations, relation),
        stage.attachment,
        stage.scope,
        new[0].name if stage.init_before in old else stage.init_before,
    )
    moved = False
    for guest in graph.stages.values():
        place = guest.attachment
        if place and place.host == stage.name and place.loop in old:
            stages[guest.name] = guest._replace(attachment=place._replace(loop=new[-1].name))
            moved = True
    graph = graph.with_stages(stages)
    if moved and count > 1:
        legality.check(graph)
    return graph


@lru_cache(maxsize=4096)
def _pieces(loop: Loop, count: int, taken: frozenset[str]) -> tuple[tuple[str, ...], list[Loop]]:
    names = tuple([f"{loop.name}_{n}" for n in range(count)])
    while not taken.isdisjoint(names):
        names = tuple(f"{each}_" for each in names)
    return names, [Loop(each, loop.feeds, loop.spatial, loop.reduces) for each in names]


def split(
    graph: Graph, stage: Stage, name: str, extents: tuple[int, ...]
) -> tuple[Graph, tuple[str, ...]]:
    position = _plain_loop(stage, name, "split")
    names, new = _pieces(stage.loops[position], len(extents), stage.loop_names)
    return _replace_loops(graph, stage, position, 1, new, Split(name, names, extents)), names


def fuse(graph: Graph, stage: Stage, names: tuple[str, ...]) -> tuple[Graph, str]:
    positions = [_plain_loop(stage, name, "fuse") for name in names]
    start = positions[0] if positions else 0
    if positions != list(range(start, start + len(names))):
        reason = f"cannot fuse {', '.join(names)} of {stage.name}: they must be adjacent, in order"
        raise Illegal(reason, stage.name, names[0])
    if len(names) == 1:
        return graph, names[0]
    parts = stage.loops[start : start + len(names)]
    fused = Loop(
        fresh_name(".".join(names) or "unit", stage.loop_names),
        frozenset().union(*[part.feeds for part in parts]),
        any(part.spatial for part in parts) or not parts,
        any(part.reduces for part in parts),
    )
    relation = Fuse(names, fused.name)
    return _replace_loops(graph, stage, start, len(names), [fused], relation), fused.name


def reorder(graph: Graph, stage: Stage, names: Sequence[str]) -> Graph:
    where = {loop.name: position for position, loop in enumerate(stage.loops)}
    positions = [where[name] if name in where else position_of(stage, name) for name in names]
    if len(set(positions)) < len(positions):
        raise Illegal(f"cannot reorder {stage.name}: a loop is named twice", stage.name)
    loops = list(stage.loops)
    for slot, position in zip(sorted(positions), positions, strict=True):
        loops[slot] = stage.loops[position]
    graph = graph.with_stage(Stage(stage.name, stage.definition, tuple(loops), *stage[3:]))
    if stage.init_before or graph.guests(stage.name):
        legality.check(graph)
    return graph


def set_kind(graph: Graph, stage: Stage, name: str, kind: str, factor: int | None = None) -> Graph:
    action = "parallelize" if kind == PARALLEL else kind
    position = _plain_loop(stage, name, action)
    loop = stage.loops[position]
    if kind != UNROLL and not legality.independent(loop):
        legal = [e.name for e in stage.loops if legality.independent(e) and e.kind == SERIAL]
        raise Illegal(
            f"cannot {action} {name} of {stage.name}: it is a reduction loop, so its iterations "
            f"write the same element. Loops that can: {', '.join(legal) or 'none'}; "
            f"or first s.rfactor({stage.name!r}, {name!r})",
            stage.name,
            name,
        )
    changed = Loop(name, loop.feeds, loop.spatial, loop.reduces, kind, factor)
    loops = (*stage.loops[:position], changed, *stage.loops[position + 1 :])
    return graph.with_stage(Stage(stage.name, stage.definition, loops, *stage[3:]))


def decompose_reduction(graph: Graph, stage: Stage, name: str) -> Graph:
    position_of(stage, name)
    if stage.definition.reducer is None:
        raise Illegal(f"cannot decompose {stage.name}: it is no reduction", stage.name, name)
    graph = graph.with_stage(stage._replace(init_before=name))
    legality.check(graph)
    return graph
