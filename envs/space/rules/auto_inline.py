"""Inlines elementwise stages. It asks nothing."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.schedule.stage import GLOBAL
from metaschedule.envs.space.analysis import points
from metaschedule.envs.space.constants import is_packed
from metaschedule.envs.space.draft import Draft
from metaschedule.envs.space.places import can_inline, evaluations


def _injective_and_ordered(definition: Definition) -> tuple[bool, bool]:
    """Injective: each index is a constant, or one axis that no other index of the read uses."""
    injective = ordered = True
    for read in definition.reads:
        moving = [index for index in read.indices if index is None or index.terms]
        axes = [index and (index - index.const).as_var() for index in moving]
        positions = [definition.axes.index(axis) for axis in axes if axis in definition.axes]
        injective &= len(set(positions)) == len(axes)
        ordered &= len(positions) == len(axes) and positions == sorted(positions)
    return injective, ordered


@dataclass(frozen=True)
class AutoInline:
    """The defaults are the strict form. `disallow_recompute` leaves a stage alone if inlining it
    would repeat arithmetic, and `disallow_growth` if it would multiply a consumer's reads.

    A stage that is attached, or not global, has been placed on purpose, and stays. So does
    arithmetic on constants, which runs ahead of time, unless its consumers all do.
    """

    into_producer: bool = False
    into_consumer: bool = True
    inline_const_tensor: bool = True
    disallow_if_then_else: bool = True
    require_injective: bool = True
    require_ordered: bool = True
    disallow_op: tuple[str, ...] = ("exp",)
    disallow_recompute: bool = False
    disallow_growth: bool = False

    def __call__(self, draft: Draft) -> None:
        for name in draft.consumers_first():
            graph = draft.schedule.graph
            stage = graph.stages.get(name)
            if not stage or stage.definition.reducer or stage.attachment or stage.scope != GLOBAL:
                continue
            constant = self.inline_const_tensor and not draft.definition(name).reads
            if not constant and not self._allows(draft, name):
                continue
            if (constant or self.into_consumer) and can_inline(draft, name):
                draft.schedule[name].compute_inline()
            elif self.into_producer and is_legal(
                placement.reverse_inline, graph, graph.stages[name]
            ):
                draft.schedule[name].reverse_compute_inline()

    def _allows(self, draft: Draft, name: str) -> bool:
        definition = draft.definition(name)
        if not definition.ops.isdisjoint(self.disallow_op):
            return False
        if definition.term.op != "load" and is_packed(draft, name):
            return False
        if self.disallow_if_then_else and "select" in definition.ops:
            return False
        guarded = self.disallow_recompute and definition.term.op != "load"
        if guarded and evaluations(draft, name) > points(definition.axes):
            return False
        if self.disallow_growth and len(definition.reads) > 1:
            for consumer in draft.schedule.graph.consumers(name):
                if sum(read.tensor == name for read in consumer.definition.reads) > 1:
                    return False
        if not self.require_injective and not self.require_ordered:
            return True
        injective, ordered = _injective_and_ordered(definition)
        return (injective or not self.require_injective) and (ordered or not self.require_ordered)
