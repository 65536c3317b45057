"""The rule that inlines elementwise stages."""

from __future__ import annotations

from dataclasses import dataclass

from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.schedule.legality import is_legal
from metaschedule.codegen.schedule.primitives import placement
from metaschedule.codegen.schedule.stage import GLOBAL
from metaschedule.envs.space.analysis import can_inline, evaluations, is_packed, points
from metaschedule.envs.space.draft import Draft


def _injective_and_ordered(definition: Definition) -> tuple[bool, bool]:
    """Whether every read is injective, and whether each takes the axes in the stage's order.

    A read is injective if each index is a constant, or an axis that no other index of it uses.
    """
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
    """Inlines elementwise stages. It asks for no decision, and its defaults are the strict form.

    A stage that is attached, or is not in global memory, has been placed on purpose and stays. So
    does arithmetic on constants, which runs ahead of time, unless all its consumers do too.

    Args:
        into_producer: Folds a stage into its producer, if it is not inlined into its consumers.
        into_consumer: Inlines a stage into its consumers.
        inline_const_tensor: Always inlines a stage that reads no tensor.
        disallow_if_then_else: Keeps a stage that has a condition.
        require_injective: Keeps a stage unless each index that it reads at is a constant, or an
            axis that no other index of that read uses.
        require_ordered: Keeps a stage unless each read takes the axes in the stage's own order.
        disallow_op: Keeps a stage that uses any of these operations.
        disallow_recompute: Keeps a stage if inlining it would repeat its arithmetic.
        disallow_growth: Keeps a stage if inlining it would multiply a consumer's reads.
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
