"""The primitives that add a stage: read and write caches, and partial reductions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.expr import Expr, start_of
from metaschedule.codegen.schedule import legality, relations, scans
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.primitives.placement import reading
from metaschedule.codegen.schedule.stage import (
    INTRINSICS,
    REPLACED,
    Fuse,
    Graph,
    Split,
    Stage,
    loops_of,
    new_stage,
)
from metaschedule.common.errors import fresh_name


def load_at(tensor: str, dtype: str, axes: Sequence[Var]) -> Expr:
    return Expr("load", dtype, tuple(normal.index(affine.of(axis)) for axis in axes), tensor)


def unused_name(graph: Graph, name: str) -> str:
    return fresh_name(name, [*graph.workload.names.values(), *graph.stages])


def _inserted(graph: Graph, new: Stage, changed: dict[str, Stage]) -> Graph:
    """The graph with `new` in front of the first of the `changed` stages."""
    stages: dict[str, Stage] = {}
    for name, stage in graph.stages.items():
        if name in changed:
            stages.setdefault(new.name, new)
        stages[name] = changed.get(name, stage)
    return legality.check(graph.with_stages(stages), new.name, *changed)


@lru_cache(maxsize=1024)
def _copy_of_input(tensor: str, shape: tuple[int, ...], dtype: str) -> Definition:
    axes = tuple(Var(f"ax{dim}", extent) for dim, extent in enumerate(shape))
    return Definition(axes, dtype, load_at(tensor, dtype, axes))


@lru_cache(maxsize=1024)
def _copy_of_stage(tensor: str, source: Definition) -> Definition:
    term = load_at(tensor, source.dtype, source.axes)
    return Definition(source.axes, source.dtype, term, where=source.where)


def cache_read(graph: Graph, tensor: str, scope: str, readers: list[Stage]) -> tuple[Graph, str]:
    if not readers:
        raise Illegal(f"cannot cache {tensor}: no reader is named")
    for reader in readers:
        if tensor not in reader.definition.sources:
            reads = ", ".join(reader.definition.sources) or "nothing"
            raise Illegal(f"cannot cache {tensor!r}: {reader.name} reads {reads}", reader.name)
    name = unused_name(graph, f"{tensor}.{scope}")
    if (source := graph.stages.get(tensor)) and not source.definition.scatter:
        cache = new_stage(
            name, _copy_of_stage(tensor, source.definition), source.computed_at, scope
        )
    else:
        place = scans.each_step(scan) if not source and (scan := graph.scan_of(tensor)) else None
        cache = new_stage(name, _copy_of_input(tensor, *graph.tensor_type(tensor)), place, scope)
    changed = {r.name: r._replace(definition=reading(r.definition, tensor, name)) for r in readers}
    return _inserted(graph, cache, changed), name


def cache_write(graph: Graph, stage: Stage, scope: str) -> tuple[Graph, str]:
    legality.require_own_axes(stage, f"cache the writes of {stage.name}")
    name = unused_name(graph, f"{stage.name}.{scope}")
    cache = stage._replace(name=name, scope=scope)
    definition = _copy_of_stage(name, stage.definition)
    copy = new_stage(stage.name, definition, stage.computed_at, stage.scope)
    for guest in graph.guests(stage.name):
        assert guest.attachment
        graph = graph.with_stage(guest._replace(attachment=guest.attachment._replace(host=name)))
    return _inserted(graph, cache, {stage.name: copy}), name


def _spatial_relations(stage: Stage) -> tuple[Split | Fuse, ...]:
    reducing = {axis.name for axis in stage.definition.reduce_axes}
    kept = []
    for relation in stage.relations:
        if isinstance(relation, Split) and relation.parent in reducing:
            reducing.update(relation.children)
        elif isinstance(relation, Fuse) and not reducing.isdisjoint(relation.parts):
            reducing.add(relation.fused)
        else:
            kept.append(relation)
    return tuple(kept)


@lru_cache(maxsize=512)
def _factored(stage: Stage, name: str, factor_axis: int, partial_name: str) -> tuple[Stage, Stage]:
    """Returns the stage of partial results, and the stage that combines them."""
    definition = stage.definition
    assert definition.reducer
    extents = relations.root_extents(stage)
    summed = {e.name: Var(e.name, extents[e.name]) for e in stage.loops if e.reduces}
    values = {loop.name: affine.ZERO for loop in stage.loops}
    values |= {each: affine.of(var) for each, var in summed.items()}
    in_range = relations.axis_values(stage.relations, extents, values)
    term = normal.substitute(definition.term, {a: values[a.name] for a in definition.reduce_axes})
    identity = start_of(definition.reducer, term.dtype)
    for condition in affine.undecided(in_range.values()):
        term = normal.fold(Expr("select", term.dtype, (normal.test(condition), term, identity)))

    kept, axes = summed.pop(name), list(definition.axes)
    axes.insert(factor_axis % (len(axes) + 1), kept)
    reducer = definition.reducer if summed else None
    others, result = tuple(summed.values()), load_at(partial_name, term.dtype, axes)
    partial = Definition(tuple(axes), term.dtype, term, reducer, others, definition.where)
    loops = tuple(
        loop._replace(feeds=frozenset([name])) if loop.name == name else loop
        for loop in stage.loops
        if loop.name not in summed
    )
    final = stage._replace(
        definition=replace(definition, term=result, reduce_axes=(kept,)),
        loops=loops_of(loops, stage.loops.taken),
        relations=_spatial_relations(stage),
        attachment=stage.computed_at,
        init_before=None,
    )
    return new_stage(partial_name, partial, stage.attachment), final


def rfactor(graph: Graph, stage: Stage, name: str, factor_axis: int) -> tuple[Graph, str]:
    position = legality.position_of(stage, name)
    rank = len(stage.definition.axes)
    refuse = legality.refusal(f"cannot rfactor {name} of {stage.name}", stage.name, name)
    reducing = [loop for loop in stage.loops if loop.reduces]
    if not stage.loops[position].reduces:
        legal = ", ".join(loop.name for loop in reducing) or "none"
        raise refuse(f"it is no reduction loop. Those that are: {legal}")
    if any(loop.spatial for loop in reducing):
        raise refuse("a reduction loop has been fused with a data-parallel one")
    if any(loop.kind in (*INTRINSICS, REPLACED) for loop in stage.loops):
        raise refuse("it has been tensorized")
    if not -rank - 1 <= factor_axis <= rank:
        raise refuse(f"factor_axis must be from {-rank - 1} to {rank}, got {factor_axis}")
    partial_name = unused_name(graph, f"{stage.name}.rf")
    partial, final = _factored(stage, name, factor_axis, partial_name)
    return _inserted(graph, partial, {stage.name: final}), partial_name
