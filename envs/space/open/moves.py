"""The primitives of the open space: which arguments each is offered, and what it then does."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias

from metaschedule.codegen import affine
from metaschedule.codegen.language.tensor import MAX_RANK
from metaschedule.codegen.language.words import byte_product
from metaschedule.codegen.lowering.unrolling import MAX_UNROLLED_VECTORS
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.index_map import Index, IndexMap
from metaschedule.codegen.schedule.primitives import layout, loops, narrow_types
from metaschedule.codegen.schedule.stage import (
    GLOBAL,
    LOCAL,
    SERIAL,
    SHARED,
    TAGS,
    UNROLL,
    VECTOR,
    Stage,
)
from metaschedule.codegen.target import Target
from metaschedule.envs.space.draft import Choice
from metaschedule.envs.space.open import limits
from metaschedule.envs.space.open.limits import full_extents
from metaschedule.workloads.compiling import Schedule

Move: TypeAlias = tuple[Any, ...]
Options: TypeAlias = Sequence[Choice]
STOP = "stop"
INDIFFERENT = ("factor", "axis", "scope")  # arguments whose options are all legal, or else none is


class State:
    """A schedule, with the facts about it that decide which moves are worth trying."""

    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule, self.target = schedule, target
        self.graph = graph = schedule.graph
        self.limits = limits.limits_of(schedule.workload)
        self.statements = limits.statements(graph, target)
        self.has_room_for_stage = len(graph.stages) < self.limits.stages
        self.scopes = (GLOBAL,) if target.backend == "cpu" else (GLOBAL, SHARED, LOCAL)
        places = [stage.attachment for stage in graph.stages.values() if stage.attachment]
        self.hosts = {place.host for place in places}
        self.has_followers = any(place.after for place in places)
        nesting = sum([len(each.loops) + 1 for each in graph.stages.values() if each.attachment])
        # Otherwise any primitive may break a rule of a scan, or the limit on nesting.
        self.is_simple = not schedule.workload.cells and nesting < legality.MAX_NESTING // 2

    def may_grow(self, factor: int) -> bool:
        return self.statements * factor <= self.limits.statements


@lru_cache(maxsize=1024)
def _serial(stage: Stage) -> list[str]:
    """The loops that are still serial, but for those that can never have a second iteration."""
    extents = full_extents(stage)
    return [e.name for e in stage.loops if e.kind == SERIAL and extents[e.name] > 1]


@lru_cache(maxsize=1024)
def _independent(stage: Stage) -> list[str]:
    extents = full_extents(stage)
    return [e.name for e in stage.loops if e.is_parallelizable and extents[e.name] > 1]


def _has_room_for_loop(stage: Stage) -> bool:
    return len(stage.loops) < limits.MAX_LOOPS and len(stage.relations) < loops.MAX_RELATIONS


def moved(items: Sequence[Any], source: int, place: int) -> list[Any]:
    """`items`, with the one at `source` taken out and put in again at `place`."""
    found = list(items)
    found.insert(place, found.pop(source))
    return found


class Primitive(ABC):
    """One kind of move.

    Attributes:
        kind: That of its decisions.
        arguments: The names of its arguments after the stage.
    """

    kind: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]] = ("loop",)

    def accepts(self, state: State, stage: Stage) -> bool:
        """Whether it is worth offering on this stage."""
        return True

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        """The values of the argument after those `given`, among which are all the legal ones.

        Those of a `"factor"` are a range.
        """
        return ()

    def is_sure(self, state: State, stage: Stage) -> bool:
        """Whether, in a simple state, every option leads to a legal move, so none need be tried."""
        return False

    @abstractmethod
    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object: ...


class Split(Primitive):
    """Splits a loop. The inner one has `factor` iterations."""

    kind, arguments = "axis", ("loop", "factor")

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        if given:
            return range(1, full_extents(stage)[given[0]] + 1)
        return [loop.name for loop in stage.loops if loop.kind == SERIAL]

    def accepts(self, state: State, stage: Stage) -> bool:
        return _has_room_for_loop(stage)

    def is_sure(self, state: State, stage: Stage) -> bool:
        return True

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object:
        return schedule[stage].split(*given)


class Reorder(Primitive):
    """Moves a loop to the place of another, which makes way in the direction that it came from."""

    kind, arguments = "order", ("loop", "to")

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        return [name for name in stage.loops.positions if name not in given]

    def accepts(self, state: State, stage: Stage) -> bool:
        return len(stage.loops) > 1

    def is_sure(self, state: State, stage: Stage) -> bool:
        return stage.name not in state.hosts

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        names = schedule[stage].loops
        source, place = map(names.index, given)
        changed = slice(min(source, place), max(source, place) + 1)
        schedule[stage].reorder(*moved(names, source, place)[changed])


class Fuse(Primitive):
    """Fuses a loop with the next one inside it."""

    kind = "fusion"

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        return limits.fusable_loops(stage)

    def accepts(self, state: State, stage: Stage) -> bool:
        return len(stage.relations) < loops.MAX_RELATIONS

    def is_sure(self, state: State, stage: Stage) -> bool:
        return stage.name not in state.hosts

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object:
        names = schedule[stage].loops
        return schedule[stage].fuse(*names[names.index(*given) :][:2])


class AddUnitLoop(Primitive):
    """Puts a loop of one iteration around a stage's loops, at which others can be attached."""

    kind, arguments = "fusion", ()

    def accepts(self, state: State, stage: Stage) -> bool:
        return _has_room_for_loop(stage) and all(loop.feeds for loop in stage.loops)

    def is_sure(self, state: State, stage: Stage) -> bool:
        return True

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object:
        return schedule[stage].fuse()


class Vectorize(Primitive):
    """Runs a loop in vector lanes."""

    kind = "vector"

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        return _independent(stage)

    def is_sure(self, state: State, stage: Stage) -> bool:
        if stage.name in state.hosts:
            return False
        others = any(loop.kind == VECTOR for loop in stage.loops)  # which would then be unrolled
        wide = -(-state.target.lanes(stage.definition.dtype) // limits.LANES_PER_STATEMENT)
        return state.may_grow(wide * MAX_UNROLLED_VECTORS ** (1 + others))

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        schedule[stage].vectorize(*given)


class Parallel(Primitive):
    """Shares a loop among a CPU's threads."""

    kind = "parallel"

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        return _independent(stage)

    def is_sure(self, state: State, stage: Stage) -> bool:
        return True

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        schedule[stage].parallel(*given)


class Unroll(Primitive):
    """Makes `factor` copies of a loop's body."""

    kind, arguments = "unroll", ("loop", "factor")

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        if not given:
            return _serial(stage)
        extent = full_extents(stage)[given[0]]
        if not state.may_grow(extent):
            twice = loops.set_kind(state.graph, stage, given[0], UNROLL, 2)
            body = limits.statements(twice, state.target) - state.statements
            extent = min(extent, 1 + (state.limits.statements - state.statements) // body)
        return range(2, extent + 1)

    def is_sure(self, state: State, stage: Stage) -> bool:
        return state.may_grow(2)

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        loop, factor = given
        is_whole = factor == full_extents(schedule.graph.stages[stage])[loop]
        schedule[stage].unroll(loop, None if is_whole else factor)


class Cache(Primitive):
    """Copies a tensor that the stage reads, or its own results, through a new stage."""

    kind, arguments = "pack", ("tensor", "scope")

    def accepts(self, state: State, stage: Stage) -> bool:
        return state.has_room_for_stage

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        return state.scopes if given else (*stage.definition.sources, stage.name)

    def is_sure(self, state: State, stage: Stage) -> bool:
        return not state.has_followers and state.may_grow(2)

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object:
        tensor, scope = given
        if tensor == stage:
            return schedule.cache_write(stage, scope)
        return schedule.cache_read(tensor, scope, stage)


class Pack(Primitive):
    """Changes the layout of a stage's buffer, before its loops are scheduled.

    One axis is cut into blocks of `factor`. The axis over the blocks moves to the place of `to`,
    and the one within a block becomes the last. With a factor of 1, the axis only moves.
    """

    kind, arguments = "pack", ("loop", "factor", "to")

    def accepts(self, state: State, stage: Stage) -> bool:
        graph = state.graph
        return (
            len(stage.definition.axes) > 1
            and stage.name not in graph.outputs
            and stage.attachment == stage.computed_at  # a follower could lose its host's tiles
            and legality.is_legal(layout.require_free_layout, graph, stage)
            and all(
                limits.longest_index(each.definition) <= affine.MAX_SIZE
                for each in (stage, *graph.consumers(stage.name))
            )
        )

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        own = stage.definition
        axes = own.axis_names[: len(own.axes)]
        if len(given) == 2:
            return [axis for axis in axes if given[1] > 1 or axis != given[0]]
        if given:
            may_cut = len(own.axis_names) < min(2 * MAX_RANK, limits.MAX_LOOPS)
            may_cut &= 2 * math.prod(own.shape) <= state.limits.elements
            return range(1, (full_extents(stage)[given[0]] if may_cut else 1) + 1)
        return axes

    def is_sure(self, state: State, stage: Stage) -> bool:
        return True

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object:
        (axis, factor, to), own = given, schedule.graph.stages[stage].definition
        source, rank = own.axis_names.index(axis), len(own.axes)
        indices: list[Index] = [("axis", n) for n in range(rank)]
        if factor > 1:
            indices.append(("mod", indices[source], factor))
            indices[source] = "floordiv", indices[source], factor
        order = moved(indices, source, own.axis_names.index(to))
        return schedule[stage].transform_layout(IndexMap(rank, tuple(order)))


class RFactor(Primitive):
    """Keeps a partial result for each step of a reduction loop, along a new axis at `axis`."""

    kind, arguments = "rfactor", ("loop", "axis")

    def accepts(self, state: State, stage: Stage) -> bool:
        """The new stage could not read a producer that is computed inside this one."""
        own = stage.definition
        return (
            bool(own.reducer)
            and state.has_room_for_stage
            and not any(loop.spatial and loop.reduces for loop in stage.loops)
            and not any(
                each.computed_at and each.name in own.sources
                for each in state.graph.guests(stage.name)
            )
        )

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        own = stage.definition
        if given:
            return list(range(len(own.axes) + 1))
        most, extents = state.limits.elements // math.prod(own.shape), full_extents(stage)
        return [loop.name for loop in stage.loops if loop.reduces and extents[loop.name] <= most]

    def is_sure(self, state: State, stage: Stage) -> bool:
        is_alone = stage.name not in state.hosts and stage.attachment == stage.computed_at
        return is_alone and state.may_grow(4)

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object:
        return schedule.rfactor(stage, *given)


class ToDot(Primitive):
    """Turns a sum of products of bytes into the dot products of one of the target's kinds."""

    kind, arguments = "pack", ("kind",)

    def accepts(self, state: State, stage: Stage) -> bool:
        return state.has_room_for_stage and byte_product(stage.definition) is not None

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        return state.target.dot_kinds

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object:
        return schedule.to_dot(stage, *given)


class Widen(Primitive):
    """Converts a tensor that the stage uses in a wider type, through a new stage."""

    kind, arguments = "pack", ("tensor",)

    def accepts(self, state: State, stage: Stage) -> bool:
        return state.has_room_for_stage and "cast" in stage.definition.ops

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        own = stage.definition
        return [each for each in own.sources if narrow_types.widened_type(own, each)]

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> object:
        return schedule.widen(given[0], stage)


class Inline(Primitive):
    """Substitutes a stage into its consumers."""

    kind, arguments = "location", ()

    def accepts(self, state: State, stage: Stage) -> bool:
        return not stage.definition.reducer and stage.name not in state.graph.outputs

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        schedule[stage].compute_inline()


def _other_loops(stage: Stage, host: Stage, after: bool, depth: int | None = None) -> list[str]:
    return [e.name for e in host.loops[:depth] if (host.name, e.name, after) != stage.attachment]


class ComputeAt(Primitive):
    """Computes a producer inside a loop of `host`."""

    kind, arguments = "location", ("host", "loop")

    def accepts(self, state: State, stage: Stage) -> bool:
        return stage.name not in state.graph.outputs

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        graph = state.graph
        around = [
            {each.name: len(each.loops), **legality.enclosing(graph, each)}
            for each in graph.consumers(stage.name)
        ]
        if given:
            depth = min(each[given[0]] for each in around)
            return _other_loops(stage, graph.stages[given[0]], False, depth)
        return [
            name
            for name, host in graph.stages.items()
            if around
            and all(name in each for each in around)
            and stage.name not in (name, *legality.enclosing(graph, host))
        ]

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        schedule[stage].compute_at(*given)


class ReverseComputeAt(Primitive):
    """Computes a consumer inside a loop of its producer `host`."""

    kind, arguments = "location", ("host", "loop")

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        stages = state.graph.stages
        if not given:
            sources = stage.definition.sources
            return [name for name in sources if name in stages and not stages[name].computed_at]
        host = stages[given[0]]
        depth = next((n for n, loop in enumerate(host.loops) if loop.reduces), None)
        return _other_loops(stage, host, True, depth)

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        schedule[stage].reverse_compute_at(*given)


class Bind(Primitive):
    """Gives a loop to a GPU's blocks, threads or virtual threads."""

    kind, arguments = "parallel", ("loop", "tag")

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        return TAGS if given else _serial(stage)

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        schedule[stage].bind(*given)


class Scope(Primitive):
    """Chooses the GPU's memory that holds a stage's buffer."""

    kind, arguments = "location", ("scope",)

    def accepts(self, state: State, stage: Stage) -> bool:
        return stage.name not in state.graph.outputs

    def options(self, state: State, stage: Stage, *given: Any) -> Options:
        return [scope for scope in state.scopes if scope != stage.scope]

    def is_sure(self, state: State, stage: Stage) -> bool:
        return True

    def apply(self, schedule: Schedule, stage: str, /, *given: Any) -> None:
        schedule[stage].set_scope(*given)


# Those that are legal most often come first, so that their action numbers seldom change.
PRIMITIVES: dict[str, Primitive] = {
    "reorder": Reorder(), "split": Split(), "unroll": Unroll(), "vectorize": Vectorize(),
    "parallel": Parallel(), "bind": Bind(), "fuse": Fuse(), "cache": Cache(), "rfactor": RFactor(),
    "add_unit_loop": AddUnitLoop(),
    "compute_at": ComputeAt(), "inline": Inline(), "reverse_compute_at": ReverseComputeAt(),
    "pack": Pack(), "set_scope": Scope(), "to_dot": ToDot(), "widen": Widen(),
}  # fmt: skip
OFFERED = {
    "cpu": [name for name in PRIMITIVES if name not in ("bind", "set_scope")],
    "cuda": [name for name in PRIMITIVES if name not in ("parallel", "to_dot", "widen")],
}
