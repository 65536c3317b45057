"""The primitives that reshape one stage's loops: the counterpart of `primitives.loops`.

They check nothing, since only the compiled rules call them.
"""

from __future__ import annotations

from metaschedule.codegen.compact.graph import (
    PARALLEL,
    UNROLL,
    Graph,
    Loop,
    Nest,
    Relation,
    Stage,
    Step,
)
from metaschedule.codegen.compact.names import Name, join, numbered, numeral, word
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.common.native.numbers import ceil_div, product


@compiled_class
class Edit:
    """Changes to a stage's loops, which reach the graph only with `commit`."""

    stage: Stage
    loops: list[Loop]
    relations: list[Relation]
    taken: list[int]
    slots: int
    steps: list[Step]

    def _note(self, primitive: Name, loops: list[Loop], numbers: list[int]) -> None:
        self.steps.append(Step(primitive, self.stage.name, [e.name for e in loops], numbers))

    def position(self, slot: int) -> int:
        for n, loop in enumerate(self.loops):
            if loop.slot == slot:
                return n
        return -1

    def _new_loop(self, name: Name, like: list[Loop], extent: int) -> Loop:
        made = Loop(name, self.slots, 0, not like, False, extent=extent)
        for each in like:
            made.feeds, made.reduces = made.feeds | each.feeds, made.reduces or each.reduces
            made.spatial |= each.spatial
        self.taken.append(name.key)
        self.slots += 1
        return made

    def split_levels(self, loop: Loop, factors: list[int], primitive: Name) -> list[Loop]:
        """`factors` are the extents of all the new loops but the outermost."""
        names = [join(loop.name, join(word("_"), numeral(n))) for n in range(len(factors) + 1)]
        while [name for name in names if name.key in self.taken]:
            names = [join(name, word("_")) for name in names]
        extents = [ceil_div(loop.extent, product(factors))] + factors
        parts = [self._new_loop(name, [loop], extents[n]) for n, name in enumerate(names)]
        at = self.position(loop.slot)
        self.loops = self.loops[:at] + parts + self.loops[at + 1 :]
        self.relations.append(Relation(loop.slot, [part.slot for part in parts], [0] + factors))
        self._note(primitive, [loop], factors)
        return parts

    def split(self, loop: Loop, factor: int) -> tuple[Loop, Loop]:
        parts = self.split_levels(loop, [factor], word("split"))
        return parts[0], parts[1]

    def fuse(self, parts: list[Loop]) -> Loop:
        if len(parts) == 1:
            return parts[0]
        name, number = parts[0].name if parts else word("unit"), 0
        for part in parts[1:]:
            name = join(join(name, word(".")), part.name)
        while numbered(name, number).key in self.taken:
            number += 1
        fused = self._new_loop(numbered(name, number), parts, product([e.extent for e in parts]))
        at = self.position(parts[0].slot) if parts else 0
        self.loops = self.loops[:at] + [fused] + self.loops[at + len(parts) :]
        self.relations.append(Relation(fused.slot, [part.slot for part in parts], empty(int)))
        self._note(word("fuse"), parts, empty(int))
        return fused

    def arrange(self, order: list[Loop]) -> None:
        """Puts loops in `order`. The rest have one iteration, and go where they are in nobody's
        way: outermost, or next to the other reduction loops."""
        slots = [loop.slot for loop in order]
        rest = [loop for loop in self.loops if loop.slot not in slots]
        order, cut = [self.loops[self.position(slot)] for slot in slots], 0
        while cut < len(order) and not order[cut].reduces:
            cut += 1
        early, late = [e for e in rest if not e.reduces], [e for e in rest if e.reduces]
        order = early + order[:cut] + late + order[cut:]
        if [n for n, loop in enumerate(order) if loop is not self.loops[n]]:
            self.loops = order
            self._note(word("reorder"), order, empty(int))

    def mark(self, loop: Loop, kind: int, factor: int = 0) -> None:
        """Makes a loop parallel, vectorized or unrolled."""
        self.loops[self.position(loop.slot)] = Loop(
            loop.name, loop.slot, loop.feeds, loop.spatial, loop.reduces, kind, factor, loop.extent
        )
        other = word("parallel") if kind == PARALLEL else word("vectorize")
        self._note(
            word("unroll") if kind == UNROLL else other, [loop], [factor] if factor else empty(int)
        )

    def _moved(self, slot: int) -> int:
        """The position of the loop that has taken the place of this one."""
        for relation in self.relations[len(self.stage.relations) :]:
            if len(relation.factors) and relation.whole == slot:
                slot = relation.parts[-1]
            elif not relation.factors and slot in relation.parts:
                slot = relation.whole
        return self.position(slot)

    def commit(self, graph: Graph) -> None:
        stage = self.stage
        for guest in graph.stages:
            if guest.host is stage:
                guest.depth = self._moved(stage.loops[guest.depth - 1].slot) + 1
        stage.loops, stage.relations, stage.taken = self.loops, self.relations, self.taken
        stage.nest = None
        graph.version += 1
        for step in self.steps:
            graph.steps.append(step)


@compiled
def edit_of(nest: Nest) -> Edit:
    stage = nest.stage
    return Edit(stage, nest.own, stage.relations[:], stage.taken[:], len(nest.extents), empty(Step))
