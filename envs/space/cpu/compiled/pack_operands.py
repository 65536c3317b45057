"""Copies a tiled stage's operands into the order in which its register tile reads them."""

from __future__ import annotations

import math

from metaschedule.codegen.compact import forms, primitives
from metaschedule.codegen.compact.bounds import nest_of
from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.graph import Loop, Machine, Nest, Stage
from metaschedule.codegen.compact.names import Name, join, word
from metaschedule.codegen.compact.primitives import Dimension
from metaschedule.common.native.marks import cast, compiled, compiled_class, empty
from metaschedule.common.native.numbers import total
from metaschedule.envs.space.cpu.compiled.accesses import access_at, only_read, panel_dimension
from metaschedule.envs.space.cpu.compiled.places import Place, move, places_of_copy
from metaschedule.envs.space.cpu.compiled.play import (
    ORDER,
    PACK,
    Play,
    Question,
    Tiling,
    ask,
    question_on,
    recall,
)

MIN_REUSE = 3  # uses of each copied element, below which a contiguous operand is not worth copying


@compiled
def _loops(nest: Nest, names: list[Name]) -> list[Loop]:
    found, own = empty(Loop), nest.own
    for name in names:
        for loop in own:
            if loop.name.key == name.key:
                found.append(loop)
    return found


@compiled
def _appeal(machine: Machine, place: Place, size: int, work: int) -> float:
    """A sampling weight for copying `size` elements at a place, amid `work` operations."""
    overhead = place.recompute * size * (1 + 32 / place.elements) / work
    return (0.3 if place.nbytes > machine.caches[1] / 2 else 1) / math.pow(1 + 4 * overhead, 4.0)


@compiled_class
class Operand:
    """A read that the register tile could take from panels, `loop` wide along dimension `dim`."""

    nest: Nest
    tiling: Tiling
    tensor: Stage
    indices: list[Form]
    loop: Loop
    dim: int
    gathers: bool  # as it is stored, its lanes are not neighbours
    streams: bool  # as it is stored, each row of the tile reads whole cache lines

    def _question(self, topic: Name, kind: int) -> Question:
        question = question_on(self.nest.stage, topic, kind)
        question.name = join(join(self.tiling.label, topic), self.tensor.name)
        return question

    def places(self) -> list[Place]:
        return places_of_copy(
            self.tensor, self.nest, self.indices, _loops(self.nest, self.tiling.outer)
        )

    def most_copies(self, size: int) -> float:
        return self.nest.definition.iterations / (
            size * (MIN_REUSE / 2 if self.gathers else MIN_REUSE)
        )

    def place_question(
        self, machine: Machine, everywhere: list[Place], found: list[Place]
    ) -> Question:
        root, question = everywhere[0], self._question(word(".pack."), PACK)
        weights = [
            _appeal(machine, e, root.elements, self.nest.definition.iterations) for e in found
        ]
        unpacked = 0.3
        if self.gathers:
            unpacked = 0.02 * total(weights)
        elif self.streams or root.nbytes < machine.caches[0]:
            unpacked = 5 * total(weights) + 0.5
        question.offer_label(word("none"), unpacked)
        for n, place in enumerate(found):
            place.offer(question, weights[n])
        return question

    def ahead_question(self) -> Question:
        """That costs a call nothing, so no place in the loops could be better, nor a gather."""
        question = self._question(word(".pack."), PACK)
        question.has_effects = False
        if not self.gathers:
            question.offer_label(word("none"), 0.03)
        question.offer_label(word("root"), 1.0, 1)
        return question

    def layout_question(self) -> Question:
        question = self._question(word(".layout."), ORDER)
        question.has_effects = False
        question.offer_label(word("panels"), 1.0, 0)
        question.offer_label(word("blocks"), 2.0, 1)
        return question

    def cut(self) -> Dimension | None:
        """The dimension that the reduction's outer loop moves through, a whole block at a time."""
        for loop in [each for each in _loops(self.nest, self.tiling.outer) if each.reduces][:1]:
            for dim, index in enumerate(self.indices):
                size = index.stride(loop.level)
                if dim != self.dim and size > 1:
                    rest = index.plus(forms.variable(loop.level, loop.extent), -size)
                    if rest.lo >= 0 and rest.hi < size:
                        return Dimension(dim, size, True)
        return None

    def layout(self, cut: Dimension | None) -> list[Dimension]:
        """Dimensions that the reduction walks go inside the panel, in the order of its loops. With
        a `cut`, all the panels of one of its blocks come before those of the next."""
        inside, summed = empty(int), [loop for loop in self.nest.own if loop.reduces]
        for loop in summed[::-1]:
            walked = [dim for dim, at in enumerate(self.indices) if at.uses(loop.level)]
            inside = [dim for dim in walked if dim != self.dim and dim not in inside] + inside
        outside = [
            Dimension(d) for d in range(len(self.indices)) if d != self.dim and d not in inside
        ]
        if cut:
            outside.append(cut)
        outside.append(Dimension(self.dim, self.loop.extent, True))
        panel = [Dimension(dim, cut.by if cut and dim == cut.old else 0) for dim in inside]
        return outside + panel + [Dimension(self.dim, self.loop.extent)]


@compiled
def _packable(nest: Nest, tiling: Tiling, tensor: Stage) -> Operand | None:
    """None if the operand cannot be cut into panels, or is read in their order already."""
    indices, names = only_read(nest, tensor), tiling.rows[::-1]
    for loop in _loops(nest, [tiling.vector] + names if tiling.vector else names):
        if not [at for at in indices if at.uses(loop.level)]:
            continue
        access, dim, step = (
            access_at(tensor, indices, len(nest.loops)),
            panel_dimension(indices, loop),
            0,
        )
        for each in nest.own:
            step = access.along(each) if each.reduces and access.along(each) else step
        in_lanes = tiling.vector is not None and loop.name.key == tiling.vector.key
        gathers = in_lanes and access.along(loop) != 1
        if dim < 0 or (not gathers and step in (0, loop.extent)):
            return None
        return Operand(
            nest, tiling, tensor, indices, loop, dim, gathers, step == 1 and not in_lanes
        )
    return None


@compiled
def _copy(play: Play, operand: Operand, cut: Dimension | None) -> Stage:
    copy = primitives.pack(play.graph, operand.tensor, operand.nest.stage, operand.layout(cut))
    play.note(play.notes.packs, word("packs"), copy)
    return copy


@compiled
def _pack(play: Play, operand: Operand) -> None:
    answer = recall(play)
    if not answer:
        everywhere = operand.places()
        found = [
            e for e in everywhere if e.recompute <= operand.most_copies(everywhere[0].elements)
        ]
        if not found or operand.tensor.host or operand.nest.stage.after:
            return
        answer = ask(play, operand.place_question(play.machine, everywhere, found))
    if answer.value:
        move(play.graph, _copy(play, operand, None), answer)


@compiled
def _pack_ahead(play: Play, operand: Operand) -> None:
    if (recall(play) or ask(play, operand.ahead_question())).value:
        cut = operand.cut()
        if cut and not (recall(play) or ask(play, operand.layout_question())).value:
            cut = None
        _copy(play, operand, cut)


@compiled
def pack_operands(play: Play, stage: Stage) -> None:
    """The rule `PackOperands`. Each operand has a phase."""
    tiling = play.notes.tiling(stage)
    if not tiling or stage.is_ahead or stage.name.key in play.notes.lane_partials:
        return
    if not play.work:  # packing one operand changes nothing for another
        play.work = cast(int, nest_of(play.graph, stage))
    nest = cast(Nest, play.work)
    for name in nest.definition.sources[play.phase :]:
        operand = _packable(nest, tiling, play.graph.tensor(name))
        if operand and operand.tensor.is_ahead:
            _pack_ahead(play, operand)
        elif operand:
            _pack(play, operand)
        play.settle()
