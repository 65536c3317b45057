"""Where a producer may be computed, and what each place would cost."""

from __future__ import annotations

from metaschedule.codegen.compact import forms, primitives
from metaschedule.codegen.compact.bounds import consumers_of, needed
from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.graph import PARALLEL, SERIAL, Graph, Loop, Nest, Stage
from metaschedule.codegen.compact.legality import loops_around, reads_of
from metaschedule.codegen.compact.names import Name, join, word
from metaschedule.codegen.compact.terms import Definition
from metaschedule.common.native.marks import cast, compiled, compiled_class
from metaschedule.common.native.numbers import product
from metaschedule.envs.space.cpu.compiled.play import (
    LOCATION,
    Option,
    Play,
    Question,
    ask,
    question_on,
    recall,
)


@compiled_class
class Place:
    """The root, a loop of a `host`, or inside the readers' expressions."""

    label: Name
    elements: int  # computed at a time
    recompute: float
    nbytes: int
    host: Stage | None = None
    depth: int = 0
    inlined: list[Definition] | None = None

    def offer(self, question: Question, weight: float) -> None:
        option = question.offer_label(self.label, weight, cast(int, self))
        option.footprint, option.recompute = self.nbytes, self.recompute


@compiled
def _root(tensor: Stage, shape: list[int]) -> Place:
    return Place(word("root"), product(shape), 1.0, product(shape) * tensor.definition.width)


@compiled
def _add_loop(places: list[Place], host: Nest, loop: Loop, trips: float, elements: int) -> None:
    """The label is `"stage/loop"`. The parallel loop goes by its kind, which outlasts a change of
    tile sizes."""
    root, name = places[0], word("parallel") if loop.kind == PARALLEL else loop.name
    place = Place(
        join(join(host.stage.name, word("/")), name),
        elements,
        trips * elements / root.elements,
        root.nbytes // root.elements * elements,
        host.stage,
        loop.level - host.first + 1,
    )
    for n, each in enumerate(places):
        if each.label.key == place.label.key:
            places[n] = place
            return
    places.append(place)


@compiled
def legal_places(graph: Graph, stage: Stage) -> list[Place]:
    """The root, and each loop of several iterations that stands around all the consumers.

    Loops in or under a vectorized or unrolled loop are left out.
    """
    places, consumers = [_root(stage, stage.definition.shape)], consumers_of(graph, stage)
    hosts, trips = consumers[-1:], 1.0
    while len(hosts) and hosts[0].host:
        hosts = [hosts[0].host] + hosts
    for host in hosts:
        depth, is_checked = len(host.stage.loops), False
        for each in stage.readers:
            depth = depth if each is host.stage else min(depth, loops_around(each, host.stage))
        for loop in host.own[:depth]:
            if loop.kind not in (SERIAL, PARALLEL):
                return places
            if loop.extent > 1:
                if not is_checked and not primitives.can_attach(graph, stage, host.stage, 1, False):
                    return places
                trips, is_checked = trips * loop.extent, True
                box = needed(stage, loop.level + 1, consumers)
                _add_loop(places, host, loop, trips, product(box.extents))
    return places


@compiled
def all_places(graph: Graph, stage: Stage) -> list[Place]:
    places, inlined = legal_places(graph, stage), primitives.inlined(graph, stage)
    if inlined is not None:
        evaluations = 0.0
        for reader in stage.readers:
            evaluations += float(reader.definition.iterations) * len(reads_of(reader, stage))
        places.append(
            Place(word("inline"), 1, evaluations / places[0].elements, 0, inlined=inlined)
        )
    return places


@compiled
def places_of_copy(
    tensor: Stage, nest: Nest, indices: list[Form], loops: list[Loop]
) -> list[Place]:
    """The root, the loops around a reader and its outermost `loops`, as places for a copy of what
    it reads."""
    places, trips = [_root(tensor, tensor.shape)], 1.0
    for loop in [each for each in nest.loops[: nest.first] if each.extent > 1] + loops:
        if loop.kind not in (SERIAL, PARALLEL):
            break
        trips, elements, host = trips * loop.extent, 1, nest
        while host.host and loop.level < host.first:
            host = host.host
        for dim, at in enumerate(indices):
            elements *= min(forms.swept(at, loop.level + 1)[1], tensor.shape[dim])
        _add_loop(places, host, loop, trips, elements)
    return places


@compiled
def move(graph: Graph, stage: Stage, answer: Option) -> bool:
    """Puts a stage in the place that was offered. Returns whether it is still a stage."""
    place = cast(Place, answer.value)
    if place.inlined is not None:
        primitives.inline(graph, stage, place.inlined)
    elif place.host:
        primitives.attach(graph, stage, place.host, place.depth, False)
    return place.inlined is None


@compiled
def is_movable(play: Play, stage: Stage) -> bool:
    is_fixed = stage.is_output or stage.host is not None or play.notes.tiling(stage) is not None
    return not is_fixed and not play.graph.has_guests(stage)


@compiled
def _any_place_question(graph: Graph, stage: Stage) -> Question:
    question = question_on(stage, word(".location"), LOCATION)
    question.is_weighted = False
    for place in all_places(graph, stage):
        place.offer(question, 1.0)
    return question


@compiled
def place_anywhere(play: Play, stage: Stage) -> None:
    """The rule `RandomComputeLocation`."""
    if is_movable(play, stage):
        move(play.graph, stage, recall(play) or ask(play, _any_place_question(play.graph, stage)))
