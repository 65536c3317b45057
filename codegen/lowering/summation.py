"""Keeps long float32 sums accurate, by adding them up in blocks.

Each addition to a running sum may be off by 2⁻²⁴ of that sum. When the terms have one sign, these
errors can all lean one way, and after 2²⁴ equal terms the sum stops growing altogether. So no
accumulator takes more than a limited number of roundings. A longer sum is cut into blocks, each of
which starts from zero and is then added to a total. The total is float64 if the blocks are many.

The limits keep a sum of like-signed terms within 1e-4, which is 1,677 roundings, even if `rfactor`
has made three stages of it. A back end decides where the blocks end and where the totals live.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.expr import Expr, Reducer, cast, in_float64, merged, walk
from metaschedule.codegen.schedule.stage import Graph

MAX_ROUNDINGS = 1280
MAX_ROUNDINGS_OF_PARTIAL_SUMS = 192  # in a stage that adds up the sums of another stage
HALF_PRECISION_FACTOR = 4  # a float16 result is itself rounded by 8,192 times as much


def _adds_float32(definition: Definition) -> bool:
    reducer = definition.reducer
    if isinstance(reducer, Reducer):
        return any(e.op in ("add", "sub") and e.dtype == "float32" for e in walk(reducer.combine))
    return reducer == "add" and definition.term.dtype == "float32"


class Limit(NamedTuple):
    """How many roundings a reduction may make one after another, in its blocks and its total."""

    roundings: int

    @property
    def block(self) -> int:
        """The roundings of one block. The rest are left for a float32 total."""
        return self.roundings * 4 // 5

    def cut(self, extents: Sequence[int]) -> tuple[int, int]:
        """Where blocks end, among reduction loops that are listed outermost first.

        Returns the position of a loop, and how many of its iterations one block can hold with all
        the loops inside it.
        """
        position = len(extents) - 1
        while position and math.prod(extents[position:]) <= self.block:
            position -= 1
        return position, self.block // math.prod(extents[position + 1 :])

    def total_type(self, dtype: str, block: int, blocks: int) -> str:
        """The type in which to add up `blocks` blocks, each of `block` roundings in `dtype`."""
        return dtype if block + blocks <= self.roundings else dtype.replace("float32", "float64")


def exceeded_limit(graph: Graph, definition: Definition, roundings: int) -> Limit | None:
    """Returns the reduction's limit if `roundings` in one accumulator exceed it, or else None."""
    if roundings <= MAX_ROUNDINGS_OF_PARTIAL_SUMS or not _adds_float32(definition):
        return None
    source = graph.stages.get(definition.term.value) if definition.term.op == "load" else None
    combines = source is not None and _adds_float32(source.definition)
    allowed = MAX_ROUNDINGS_OF_PARTIAL_SUMS if combines else MAX_ROUNDINGS
    allowed *= HALF_PRECISION_FACTOR if definition.dtype == "float16" else 1
    return Limit(allowed) if roundings > allowed else None


def with_block(reducer: str | Reducer, total: Expr, block: Expr) -> Expr:
    """Returns `total` combined with the result of one more block, in the type of `total`."""
    if isinstance(reducer, Reducer) and total.dtype != block.dtype:
        reducer = Reducer(reducer.name, in_float64(reducer.identity), in_float64(reducer.combine))
    return merged(reducer, total, cast(block, total.dtype))
