"""The primitives that move, remove and add stages: the counterparts of `placement`, `caching` and
`layout`, for the uses that the compiled rules make of them."""

from __future__ import annotations

from metaschedule.codegen.compact import forms, terms
from metaschedule.codegen.compact.bounds import axis_values, extended
from metaschedule.codegen.compact.forms import ZERO, Form
from metaschedule.codegen.compact.graph import Graph, Loop, Relation, Stage, Step
from metaschedule.codegen.compact.legality import is_legal, reads_of
from metaschedule.codegen.compact.names import Name, join, numbered, numeral, word
from metaschedule.codegen.compact.terms import Definition, Node
from metaschedule.codegen.language.expr import MAX_DEPTH
from metaschedule.codegen.schedule.primitives.placement import MAX_INLINED_NODES
from metaschedule.common.native.marks import compiled, compiled_class, empty


@compiled
def _has_own_axes(stage: Stage) -> bool:
    return stage.definition.stored_at is None and stage.definition.states is None


@compiled
def can_attach(graph: Graph, stage: Stage, host: Stage, depth: int, after: bool) -> bool:
    """For a stage at the top level, inside the first `depth` loops of a host."""
    is_read = len(stage.readers) > 0 or host.definition.states is not None
    if not after and not (_has_own_axes(stage) and is_read):
        return False
    doubtful = graph.stages if graph.has_guests(stage) else [stage] + stage.readers
    stage.host, stage.depth, stage.after = host, depth, after
    legal = is_legal(graph, doubtful)
    stage.host, stage.depth, stage.after = None, 0, False
    return legal


@compiled
def attach(graph: Graph, stage: Stage, host: Stage, depth: int, after: bool) -> None:
    stage.host, stage.depth, stage.after, stage.nest = host, depth, after, None
    graph.changed()
    primitive = word("reverse_compute_at") if after else word("compute_at")
    graph.steps.append(
        Step(primitive, stage.name, [host.name, host.loops[depth - 1].name], empty(int))
    )


@compiled
def _inlined(reader: Stage, stage: Stage) -> Definition | None:
    """None if that would pass a limit."""
    consumer, producer = reader.definition, stage.definition
    size = len(reads_of(reader, stage)) * len(producer.nodes) + len(consumer.nodes)
    if size > MAX_INLINED_NODES or consumer.term.depth + producer.term.depth > MAX_DEPTH:
        return None
    done, keys, values = empty(Node), empty(int), empty(Node)
    for node in consumer.nodes:
        made = terms.rebuilt(node, done)
        if made.op == node.op and node.tensor and node.tensor.key == stage.name.key:
            indices = [arg.form for arg in made.args]
            key = terms.key_of(stage.name, indices)
            if key not in keys or [at for at in indices if at is None]:
                keys, values = [key] + keys, [terms.applied(producer, made.args)] + values
            made = values[keys.index(key)]
        done.append(made)
    result = consumer.redefined(done[-1])
    for node in result.nodes:
        if node.form and not node.form.is_tame:
            return None
    return result


@compiled
def _swap(graph: Graph, readers: list[Stage], definitions: list[Definition]) -> None:
    """Exchanges the readers' definitions for those in the list."""
    for n, reader in enumerate(readers):
        reader.definition, definitions[n] = definitions[n], reader.definition
    graph.rewire()


@compiled
def inlined(graph: Graph, stage: Stage) -> list[Definition] | None:
    """Its readers' definitions if a stage with no guests is inlined, or None if it may not be."""
    if stage.is_output or stage.definition.reducer or not _has_own_axes(stage):
        return None
    readers, stages, definitions = stage.readers, graph.stages, empty(Definition)
    for reader in readers:
        definition = _inlined(reader, stage)
        if not definition:
            return None
        definitions.append(definition)
    graph.stages = [each for each in stages if each is not stage]
    _swap(graph, readers, definitions)
    legal = is_legal(graph, graph.stages)
    graph.stages = stages
    _swap(graph, readers, definitions)
    return definitions if legal else None


@compiled
def inline(graph: Graph, stage: Stage, definitions: list[Definition]) -> None:
    """Takes what `inlined` has given."""
    graph.stages.pop(stage.rank)
    for reader in stage.readers:
        reader.nest = None
    _swap(graph, stage.readers, definitions)
    graph.changed()
    graph.steps.append(Step(word("compute_inline"), stage.name, empty(Name), empty(int)))


@compiled
def _unused_name(graph: Graph, name: Name) -> Name:
    number, made = 0, name
    while graph.table.get(made) or graph.program.tensors.get(made):
        number += 1
        made = numbered(name, number)
    return made


@compiled
def _new_stage(name: Name, definition: Definition) -> Stage:
    """With one serial loop for each axis."""
    rank, names = len(definition.shape), definition.names
    loops = [Loop(e, n, (n < rank) << n, n < rank, n >= rank) for n, e in enumerate(names)]
    return Stage(name, definition, loops, empty(Relation), [each.key for each in names])


@compiled
def _insert(graph: Graph, stage: Stage, rank: int, step: Step) -> Stage:
    graph.stages = graph.stages[:rank] + [stage] + graph.stages[rank:]
    graph.rewire()
    graph.changed()
    graph.steps.append(step)
    return stage


@compiled
def _axes(shape: list[int]) -> list[Form]:
    return [forms.axis(n, extent) for n, extent in enumerate(shape)]


@compiled
def _copying(
    source: Definition, names: list[Name], shape: list[int], term: Node, where: list[Form]
) -> Definition:
    return terms.defined(
        Definition(names, shape, empty(int), source.width, source.wide, term, where)
    )


@compiled
def cache_write(graph: Graph, stage: Stage) -> Stage:
    """For a stage at the top level, which becomes the cache. Returns the stage that copies."""
    own, name = stage.definition, stage.name
    stage.name = _unused_name(graph, join(name, word(".global")))
    term = terms.load(stage.name, _axes(own.shape))
    copy = _new_stage(name, _copying(own, own.names[: len(own.shape)], own.shape, term, own.where))
    copy.is_output, stage.is_output = stage.is_output, False
    return _insert(
        graph, copy, stage.rank + 1, Step(word("cache_write"), name, empty(Name), empty(int))
    )


@compiled
def _partial(stage: Stage, kept: Loop, place: int) -> Definition:
    """The definition of `rfactor`'s partial results, with the `kept` loop as the axis `place`."""
    own = stage.definition
    rank, extents = len(own.shape), extended(own.shape + own.reduce_shape, stage.relations)
    summed = [loop for loop in stage.loops if loop.reduces and loop.slot != kept.slot]
    values = [ZERO] * len(extents)
    for n in range(rank):
        values[n] = forms.axis(n + (n >= place), own.shape[n])
    values[kept.slot] = forms.axis(place, kept.extent)
    for n, loop in enumerate(summed):
        values[loop.slot] = forms.axis(rank + 1 + n, extents[loop.slot])
    overflows = axis_values(stage.relations, extents, values)
    term = terms.substituted(own, values)
    for each in forms.undecided([forms.below(values[slot], extents[slot]) for slot in overflows]):
        start = terms.summarised(Node(own.start, empty(Node)))
        choice = Node(terms.SELECT, [terms.test(each), term, start], terms.SELECT_COST)
        term = terms.folded(terms.summarised(choice))
    made = Definition(
        own.names[:place] + [kept.name] + own.names[place:rank] + [loop.name for loop in summed],
        own.shape[:place] + [kept.extent] + own.shape[place:],
        [extents[loop.slot] for loop in summed],
        own.wide,
        own.wide,
        term,
        [forms.substituted(each, values) for each in own.where],
    )
    if summed:
        made.reducer, made.combining, made.start = own.reducer, own.combining, own.start
    return terms.defined(made)


@compiled
def rfactor(graph: Graph, stage: Stage, kept: Loop, is_last: bool) -> Stage:
    """For a stage whose data-parallel loops are its axes. The partial results have the `kept` loop
    as their first axis, or as their last."""
    own, rank = stage.definition, len(stage.definition.shape)
    place = rank if is_last else 0
    partial = _new_stage(
        _unused_name(graph, join(stage.name, word(".rf"))), _partial(stage, kept, place)
    )
    partial.host, partial.depth, partial.after = stage.host, stage.depth, stage.after
    axes = _axes(own.shape)
    term = terms.load(partial.name, axes[:place] + [forms.axis(rank, kept.extent)] + axes[place:])
    stage.definition = terms.defined(Definition(
        own.names[:rank] + [kept.name], own.shape, [kept.extent], own.width, own.wide, term,
        own.where, own.reducer, own.combining, own.start, own.stored_shape, own.stored_at,
    ))  # fmt: skip
    summing, loops = Loop(kept.name, rank, 0, False, True), stage.loops
    stage.loops = [
        summing if e.reduces else e for e in loops if e.slot == kept.slot or not e.reduces
    ]
    for guest in graph.stages:  # a real schedule refuses those under the other reduction loops
        if guest.host is stage:
            guest.depth = min(guest.depth, len(stage.loops))
    stage.relations, stage.nest = empty(Relation), None
    if stage.after:
        stage.host, stage.depth, stage.after = None, 0, False
    step = Step(word("rfactor"), stage.name, [kept.name], [-1 if is_last else 0])
    return _insert(graph, partial, stage.rank, step)


@compiled_class
class Dimension:
    """One dimension of a new layout: an old one, or its quotient or remainder `by` a size."""

    old: int
    by: int = 0
    is_quotient: bool = False


@compiled
def _reading(reader: Definition, tensor: Name, copy: Name, forward: list[Form]) -> Definition:
    done = empty(Node)
    for node in reader.nodes:
        if node.tensor and node.tensor.key == tensor.key:
            point = [arg.form or ZERO for arg in node.args]
            done.append(terms.load(copy, [forms.substituted(each, point) for each in forward]))
        else:
            done.append(terms.rebuilt(node, done))
    return reader.redefined(done[-1])


@compiled
def pack(graph: Graph, tensor: Stage, reader: Stage, layout: list[Dimension]) -> Stage:
    """`cache_read` and then `transform_layout`, for a tensor that is read at affine indices."""
    old, forward, numbers = _axes(tensor.shape), empty(Form), empty(int)
    point, shape = [ZERO] * len(old), empty(int)
    for n, each in enumerate(layout):
        quotient, remainder = (
            forms.divided(old[each.old], each.by) if each.by else (ZERO, old[each.old])
        )
        forward.append(quotient if each.is_quotient else remainder)
        shape.append(forward[n].hi + 1)
        if shape[n] > 1:
            scale = each.by if each.is_quotient else 1
            point[each.old] = forms.axis(n, shape[n]).times(scale).add(point[each.old], 1)
        numbers = numbers + [each.old, each.by, int(each.is_quotient)]
    source = tensor.definition
    where = [forms.substituted(e, point) for e in source.where if source.stored_at is None]
    where = forms.undecided(
        where + [forms.below(at, tensor.shape[n]) for n, at in enumerate(point)]
    )
    names = [join(word("ax"), numeral(n)) for n in range(len(shape))]
    definition = _copying(source, names, shape, terms.load(tensor.name, point), where)
    copy = _new_stage(_unused_name(graph, join(tensor.name, word(".global"))), definition)
    reader.definition = _reading(reader.definition, tensor.name, copy.name, forward)
    reader.nest = None
    return _insert(
        graph, copy, reader.rank, Step(word("pack"), reader.name, [tensor.name], numbers)
    )
