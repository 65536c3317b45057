"""The primitives that say where a stage is computed: attached to a loop, or inlined."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Var
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.expr import MAX_DEPTH, Expr, rewrite
from metaschedule.codegen.language.normal import applied, fold, substitute
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.stage import Attachment, Graph, Stage

MAX_INLINED_NODES = 20_000


def moved(graph: Graph, stage: Stage, place: Attachment | None) -> Graph:
    """Returns the graph with `stage` at `place`. The caller must then run `legality.check`."""
    name, definition, loops, relations, _, scope, init_before, settings = stage
    if place:
        legality.position_of(graph.stages[place.host], place.loop)
    if place and not place.after:
        action = f"compute {name} at a consumer"
        legality.require_own_axes(stage, action)
        # Folding a condition can leave a stage unread. It could then end up inside its own source.
        unread = not graph.wiring.readers[name] and name not in graph.outputs
        if unread and not graph.stages[place.host].definition.states:
            raise Illegal(f"cannot {action}: nothing reads it", name)
    return graph.with_stage(
        Stage(name, definition, loops, relations, place, scope, init_before, settings)
    )


def attach(graph: Graph, stage: Stage, place: Attachment | None) -> Graph:
    return legality.check(moved(graph, stage, place), stage.name)


def with_loads(definition: Definition, tensor: str, change: Callable[[Expr], Expr]) -> Definition:
    """`definition`, with `change` applied to each load of `tensor`."""

    def convert(node: Expr) -> Expr:
        return change(node) if node.op == "load" and node.value == tensor else fold(node)

    return replace(definition, term=rewrite(definition.term, convert))


@lru_cache(maxsize=1024)
def reading(definition: Definition, old: str, new: str) -> Definition:
    """`definition`, reading the tensor `new` in place of `old`."""
    return with_loads(definition, old, lambda load: Expr("load", load.dtype, load.args, new))


@lru_cache(maxsize=1024)
def _inlined(consumer: Definition, name: str, producer: Definition) -> Definition:
    loads = sum(read.tensor == name for read in consumer.reads)
    if loads * len(producer.nodes) + len(consumer.nodes) > MAX_INLINED_NODES:
        raise Illegal(f"cannot inline {name}: the limit is {MAX_INLINED_NODES} operations", name)
    if consumer.term.depth + producer.term.depth > MAX_DEPTH:
        raise Illegal(f"cannot inline {name}: the limit is {MAX_DEPTH} nested operations", name)
    values: dict[tuple[object, ...], Expr] = {}

    def value_at(load: Expr) -> Expr:
        key = tuple(arg.value if arg.op == "index" else object() for arg in load.args)
        if key not in values:
            values[key] = applied(producer.term, producer.axes, load.args)
        return values[key]

    result = with_loads(consumer, name, value_at)
    if not all(
        node.value.is_within_limits() for node in result.nodes if node.op in ("index", "test")
    ):
        raise Illegal(f"cannot inline {name}: its indices would grow too complex", name)
    return result


def _check_removable(graph: Graph, stage: Stage, action: str) -> None:
    if stage.name in graph.outputs:
        raise Illegal(f"cannot {action}: {stage.name} is an output, and must be stored", stage.name)
    if stage.definition.reducer:
        raise Illegal(f"cannot {action}: {stage.name} is a reduction", stage.name)
    legality.require_own_axes(stage, action)


def inline(graph: Graph, stage: Stage) -> Graph:
    _check_removable(graph, stage, f"inline {stage.name}")
    stages = dict(graph.stages)
    del stages[stage.name]
    for consumer in graph.consumers(stage.name):
        definition = _inlined(consumer.definition, stage.name, stage.definition)
        stages[consumer.name] = consumer._replace(definition=definition)
    return legality.check(graph.with_stages(stages), stage.name, *graph.wiring.readers[stage.name])


def reverse_inline(graph: Graph, stage: Stage) -> Graph:
    """Merges a consumer into its producer, which keeps its name and loops but takes its shape."""
    action = f"inline {stage.name} into its producer"
    refuse = legality.refusal(f"cannot {action}", stage.name)
    own = stage.definition
    producers = [graph.stages[name] for name in own.sources if name in graph.stages]
    if len(producers) != 1:
        raise refuse(f"it has {len(producers)} producers, and needs exactly one")
    producer = producers[0]
    _check_removable(graph, producer, action)
    legality.require_own_axes(stage, action)
    if own.reducer:
        raise refuse("it is a reduction")
    if len(graph.consumers(producer.name)) > 1:
        raise refuse(f"other stages read {producer.name} too")
    reads = [read.indices for read in own.reads if read.tensor == producer.name]
    matched = [(index - index.const).as_var() if index else None for index in reads[0]]
    if len(reads) > 1 or len(matched) != len(own.axes) or set(matched) != set(own.axes):
        raise refuse(f"it must read {producer.name} at one point, with each of its axes once")

    axes = [Var(producer.definition.axes[matched.index(a)].name, a.extent) for a in own.axes]
    renamed = {old: affine.of(new) for old, new in zip(own.axes, axes, strict=True)}
    term = substitute(_inlined(own, producer.name, producer.definition).term, renamed)
    where = tuple(condition.substitute(renamed) for condition in own.where)
    follows = producer.attachment is not None and producer.attachment.after
    merged = producer._replace(
        definition=Definition(tuple(axes), own.dtype, term, where=where),
        attachment=producer.attachment if follows else stage.computed_at,
        scope=stage.scope,
        settings=producer.settings._replace(
            alignments=stage.settings.alignments,
            separators=stage.settings.separators,
            rolls=stage.settings.rolls,
        ),
    )
    stages = {}
    for name, each in graph.stages.items():
        if name == stage.name:
            stages[merged.name] = merged
        elif stage.name in each.definition.sources:
            definition = reading(each.definition, stage.name, merged.name)
            stages[name] = each._replace(definition=definition)
        elif name != merged.name:
            stages[name] = each
    outputs = tuple(merged.name if name == stage.name else name for name in graph.outputs)
    return legality.check(Graph.of(graph.workload, stages, outputs), *stages)
