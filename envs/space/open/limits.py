"""The limits that keep an open episode finite, and its kernel quick to compile.

None depends on bounds inference, so a move that leaves a loop alone cannot push it past a limit.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.tensor import MAX_ELEMENTS
from metaschedule.codegen.language.words import byte_product
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.lowering import tree, unrolling
from metaschedule.codegen.schedule.relations import root_extents
from metaschedule.codegen.schedule.stage import (
    SERIAL,
    UNROLL,
    VECTOR,
    VTHREAD,
    Graph,
    Loops,
    Split,
    Stage,
    initial_graph,
)
from metaschedule.codegen.target import Target

MAX_LOOPS = 32  # of a stage
MAX_USES = 32  # of a fused loop's variable, in the indices of its stage's axes
MAX_FUSED_TERMS = 1024  # those uses times the longest index, into which `rfactor` writes fusions
UNROLLED_STATEMENTS = 1024  # besides those of the plain loop nest,
STATEMENTS_PER_REDUCTION = 128  # or this many for each reduction,
STATEMENTS_PER_CONTRACTION = 512  # or this many for each contraction, whichever is most
OPERATIONS_PER_STATEMENT = 16  # a longer statement counts as several,
LANES_PER_STATEMENT = 16  # and so does a wider one, since each lane may need its own load
full_extents = lru_cache(maxsize=1024)(root_extents)


class Limits(NamedTuple):
    """What an open episode on one workload stays within."""

    moves: int
    stages: int
    elements: int  # of a stage's tensor
    statements: int  # once loops are unrolled


@lru_cache(maxsize=1024)
def limits_of(workload: Workload) -> Limits:
    definitions = initial_graph(workload).wiring.definitions.values()
    reductions = sum(bool(each.reducer) for each in definitions)
    reductions += 2 * sum(bool(byte_product(each)) for each in definitions)  # see `to_dot`
    sizes = [(4 if e in workload.inputs else 64) * math.prod(e.shape) for e in workload.names]
    tiles = STATEMENTS_PER_CONTRACTION * sum(bool(gemm_view(each)) for each in definitions)
    unrolled = max(UNROLLED_STATEMENTS, STATEMENTS_PER_REDUCTION * reductions, tiles)
    return Limits(
        moves=32 + 8 * len(definitions) + 40 * reductions,
        stages=len(definitions) + 4 * reductions + 4,
        elements=max(2**22, *sizes),
        statements=unrolled + sum(map(_weight, definitions)),
    )


@lru_cache(maxsize=1024)
def fusable_loops(stage: Stage) -> list[str]:
    """The loops that may be fused with the next one inside.

    Splitting a loop and fusing its pieces can double its name, its extent, and the size of the
    indices that are made of it. So a few dozen moves would be enough to exhaust the memory.
    """
    uses, extents = _uses(stage), full_extents(stage)
    most = min(MAX_USES, MAX_FUSED_TERMS // longest_index(stage.definition))
    return [
        outer.name
        for outer, inner in pairwise(stage.loops)
        if outer.kind == inner.kind == SERIAL
        and uses[outer.name] + uses[inner.name] <= most
        and extents[outer.name] * extents[inner.name] <= MAX_ELEMENTS
    ]


@lru_cache(maxsize=1024)
def longest_index(definition: Definition) -> int:
    """The most terms in any of its indices and conditions, and at least 1."""
    forms = [node.value for node in definition.nodes if node.op in ("index", "test")]
    return max([1, *[each.size for each in (*forms, *definition.where)]])


def _uses(stage: Stage) -> dict[str, int]:
    uses = dict.fromkeys(stage.definition.axis_names, 1)
    for relation in stage.relations:
        if isinstance(relation, Split):
            uses |= dict.fromkeys(relation.children, uses[relation.parent])
        else:
            uses[relation.fused] = sum([uses[part] for part in relation.parts]) or 1
    return uses


@lru_cache(maxsize=1024)
def _weight(definition: Definition) -> int:
    """Indices do not count, so a change of layout keeps the weight."""
    return -(-tree.operations(definition.term) // OPERATIONS_PER_STATEMENT) or 1


@lru_cache(maxsize=1024)
def _makes_copies(loops: Loops) -> bool:
    return any(loop.kind in (VECTOR, UNROLL, VTHREAD) for loop in loops)


@lru_cache(maxsize=1024)
def _copies(stage: Stage, in_lanes: bool, lanes: int) -> list[tuple[int, bool]]:
    """For each depth from 0, the most copies that the loops outside make of what is there, and
    whether that runs in a vector's lanes."""
    extents, found = full_extents(stage), [(1, in_lanes)]
    has_one_vector = not in_lanes and [loop.kind for loop in stage.loops].count(VECTOR) == 1
    for loop in stage.loops:
        extent, own = extents[loop.name], 1
        if loop.kind == VECTOR:  # inside another one, it is unrolled
            own = unrolling.most_vector_copies(extent, lanes if has_one_vector else 1)
            own *= -(-min(extent, lanes) // LANES_PER_STATEMENT)
        elif loop.kind in (UNROLL, VTHREAD):
            own = unrolling.unrolled_copies(extent, loop.unroll_factor or 0)
        found.append((found[-1][0] * own, found[-1][1] or loop.kind == VECTOR))
    return found


def statements(graph: Graph, target: Target) -> int:
    """The most statements that the schedule's code can have, once its loops are unrolled."""

    def at(stage: Stage, depth: int) -> tuple[int, bool]:
        outer, in_lanes = 1, False
        if place := stage.attachment:
            host = graph.stages[place.host]
            outer, in_lanes = at(host, host.position(place.loop) + 1)
        if not _makes_copies(stage.loops):
            return outer, in_lanes
        own, in_lanes = _copies(stage, in_lanes, target.lanes(stage.definition.dtype))[depth]
        return outer * own, in_lanes

    return sum([at(each, -1)[0] * _weight(each.definition) for each in graph.stages.values()])
