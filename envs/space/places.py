"""Where a producer may be computed, and what each place would cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BYTES
from metaschedule.codegen.schedule.bounds import Nest, needed
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.schedule.stage import PARALLEL, SERIAL, Attachment
from metaschedule.envs.space.analysis import points
from metaschedule.envs.space.draft import Draft, Effect

ROOT, INLINE = "root", "inline"


class Place(NamedTuple):
    attachment: Attachment | None
    elements: int  # computed at a time
    recompute: float
    nbytes: int

    @property
    def effect(self) -> Effect:
        return Effect(footprint=self.nbytes, recompute=self.recompute)


def _label(host: Nest, position: int) -> str:
    """`"stage/loop"`. The parallel loop goes by its kind, which outlasts a change of tile sizes."""
    loop = host.stage.loops[position]
    return f"{host.stage.name}/{PARALLEL if loop.kind == PARALLEL else loop.name}"


def evaluations(draft: Draft, stage: str) -> int:
    """How many times the stage's expression would be evaluated if it were inlined."""
    return sum(
        consumer.definition.iterations
        for consumer in draft.schedule.graph.consumers(stage)
        for read in consumer.definition.reads
        if read.tensor == stage
    )


def can_inline(draft: Draft, stage: str) -> bool:
    graph = draft.schedule.graph
    return is_legal(placement.inline, graph, graph.stages[stage])


def _hosts(nest: Nest) -> dict[Nest, int]:
    """The nest and those around it, outermost first, each with how many of its loops count."""
    found, depth = {}, len(nest.vars)
    while True:
        found[nest] = depth
        if nest.host is None:
            return dict(reversed(found.items()))
        nest, depth = nest.host, nest.depth


@lru_cache(maxsize=1024)
def _places_by_host(
    stage: str, definition: Definition, consumers: tuple[Nest, ...]
) -> list[tuple[Attachment, dict[str, Place]]]:
    """For each host, its outermost loop, and its places that stand around all the consumers."""
    size, width = points(definition.axes), BYTES[definition.dtype]
    around = [{host.stage.name: n for host, n in _hosts(each).items()} for each in consumers]
    found, trips = list[tuple[Attachment, dict[str, Place]]](), 1
    for host in _hosts(consumers[-1]) if consumers else ():
        name, places = host.stage.name, dict[str, Place]()
        depth = min([each.get(name, 0) for each in around])
        if depth:
            found.append((Attachment(name, host.vars[0].name, False), places))
        for position, var in enumerate(host.vars[:depth]):
            if host.stage.loops[position].kind not in (SERIAL, PARALLEL):
                return found
            if var.extent > 1:
                trips *= var.extent
                outside = len(host.outer) + position + 1
                box = needed(stage, definition.shape, outside, consumers, False)
                count, at = math.prod(box.extents), Attachment(name, var.name, False)
                places[_label(host, position)] = Place(
                    at, count, trips * count / size, count * width
                )
    return found


def legal_places(draft: Draft, stage: str) -> dict[str, Place]:
    """The root, and each loop of several iterations that stands around all the consumers.

    Loops in or under a vectorized or unrolled loop are left out.
    """
    nests = draft.schedule.nests
    own = nests.graph.stages[stage]
    size = math.prod(own.definition.shape)
    places = {ROOT: Place(None, size, 1, size * BYTES[own.definition.dtype])}
    for outermost, more in _places_by_host(stage, own.definition, nests.consumers(stage)):
        if more and not is_legal(placement.attach, nests.graph, own, outermost):
            break
        places |= more
    return places


def places_of_copy(
    draft: Draft, tensor: str, nest: Nest, indices: Sequence[Affine], loops: Sequence[str]
) -> dict[str, Place]:
    """The root and the outermost `loops` of a reader, as places for a copy of what it reads."""
    shape, dtype = draft.schedule.graph.tensor_type(tensor)
    size, trips, width = math.prod(shape), 1, BYTES[dtype]
    places = {ROOT: Place(None, size, 1, size * width)}
    for loop in loops:
        position = nest.stage.position(loop)
        trips *= nest.vars[position].extent
        moving = set(nest.vars[position + 1 :])
        count = math.prod([min(at.span(moving), n) for at, n in zip(indices, shape, strict=True)])
        at = Attachment(nest.stage.name, loop, False)
        places[_label(nest, position)] = Place(at, count, trips * count / size, count * width)
    return places


def move(draft: Draft, stage: str, label: str, places: dict[str, Place]) -> None:
    if label == INLINE:
        draft.schedule[stage].compute_inline()
    elif at := places[label].attachment:
        draft.schedule[stage].compute_at(at.host, at.loop)


def appeal(draft: Draft, place: Place, size: int, work: float) -> float:
    """A sampling weight for computing `size` elements at `place`, amid `work` operations."""
    overhead = place.recompute * size * (1 + 32 / place.elements) / work
    spills = place.nbytes > draft.target.on_chip_bytes[1] / 2
    return (0.3 if spills else 1) / (1 + 4 * overhead) ** 4
