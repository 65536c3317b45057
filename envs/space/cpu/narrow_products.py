"""The rules that prepare products of narrow types for their instructions. They ask nothing."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.dtypes import BYTE_TYPES
from metaschedule.codegen.language.words import WORD, byte_product
from metaschedule.codegen.schedule.legality import Illegal, is_legal
from metaschedule.codegen.schedule.precompute import precomputed
from metaschedule.codegen.schedule.primitives import narrow_types
from metaschedule.codegen.schedule.primitives.placement import inline
from metaschedule.codegen.schedule.stage import Graph
from metaschedule.envs.space.draft import Draft

MIN_USES = 16  # of each element, below which converting it in the product costs less than a copy


def _work(graph: Graph) -> tuple[int, int]:
    """The steps of the sums and the words in one call, and the size of all its expressions."""
    known = precomputed(graph)
    stages = [own for name, own in graph.wiring.definitions.items() if name not in known]
    steps = sum(own.iterations for own in stages if own.reducer or WORD in own.ops)
    return steps, sum(len(own.nodes) for own in stages)


def _best_kind(graph: Graph, stage: str, kinds: tuple[str, ...]) -> str | None:
    """Of these kinds, the one with which `to_dot` leaves the least work, if it saves any."""
    works: dict[str | None, tuple[int, int]] = {None: _work(graph)}
    for kind in kinds:
        with suppress(Illegal):
            works[kind] = _work(narrow_types.to_dot(graph, graph.stages[stage], kind)[0])
    return min(works, key=works.__getitem__)


def _down_to_bytes(graph: Graph, stage: str) -> tuple[Graph, list[str]] | None:
    """Inlines the wide stages that only `stage` reads, until it is a product of bytes.

    Returns that graph and their names, or None if it never becomes one.
    """
    inlined = list[str]()
    while not byte_product(own := graph.stages[stage].definition):
        wide = [
            each
            for each in map(graph.stages.get, own.sources)
            if each and each.definition.dtype not in BYTE_TYPES
            if graph.wiring.readers[each.name] == [stage] and is_legal(inline, graph, each)
        ]
        if not wide:
            return None
        graph = inline(graph, wide[0])
        inlined.append(wide[0].name)
    return graph, inlined


@dataclass(frozen=True)
class UseDotProducts:
    """Computes each sum of products of 8-bit integers with the target's dot-product instructions.

    It sees through stages that widen, centre or pad the bytes, and leaves a sum alone if making the
    words would be more work than they save. It comes before `AutoInline`, which merges the new
    stages with their neighbours.
    """

    def __call__(self, draft: Draft) -> None:
        s = draft.schedule
        if not any(tensor.dtype in BYTE_TYPES for tensor in s.workload.names):
            return
        for name in [each for each in draft.consumers_first() if gemm_view(draft.definition(each))]:
            found = _down_to_bytes(s.graph, name)
            if found and (kind := _best_kind(found[0], name, draft.target.dot_kinds)):
                for source in found[1]:
                    s[source].compute_inline()
                s.to_dot(name, kind)


@dataclass(frozen=True)
class WidenOperands:
    """Converts a contraction's float16 operands to float32 once, if it uses each element often.

    An operand that is used only a few times, as the weights are for one row, stays float16, since
    reading it takes longer than converting it. The rule comes before `AutoInline`.
    """

    def __call__(self, draft: Draft) -> None:
        for name in draft.consumers_first():
            own = draft.definition(name)
            for source in own.sources if gemm_view(own) else ():
                shape, dtype = draft.schedule.graph.tensor_type(source)
                is_reused = own.iterations >= MIN_USES * math.prod(shape)
                if dtype == "float16" and is_reused and narrow_types.widened_type(own, source):
                    draft.schedule.widen(source, name)
