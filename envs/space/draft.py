"""What a rule works with.

A rule is any callable that takes a `Draft` and applies primitives to `draft.schedule`. To leave a
choice to the search, it is a generator, and yields a `Decision`:

    def unroll_innermost(draft):
        stage = draft.schedule["C"]
        factor = yield Decision("C.unroll", "unroll", (1, 2, 4, 8))
        stage.unroll(stage.loops[-1], factor)

The same answers must always give the same schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.target import Target
from metaschedule.common.errors import Error
from metaschedule.workloads.compiling import Schedule

T = TypeVar("T")
Choice: TypeAlias = int | str

TILE_KINDS = ("tile", "vector", "registers", "reduction_tile")
LOCATION_KINDS = ("location", "pack", "fusion")
KINDS = (*TILE_KINDS, *LOCATION_KINDS, "unroll", "parallel", "rfactor", "axis", "order")


class Effect(NamedTuple):
    """What a choice would mean, for a policy to read. 0 stands for "does not apply"."""

    footprint: float = 0  # bytes
    vector_use: float = 0  # the share of lanes at work
    accumulators: float = 0  # vector registers
    recompute: float = 0  # how many times each element is computed or copied
    jobs: float = 0  # iterations of the parallel loop


class Decision(NamedTuple):
    """A question to the search. Its answer is stored under `name`, which is asked only once."""

    name: str
    kind: str  # one of KINDS, or any other word
    choices: Sequence[Any]  # integers or strings
    weights: Sequence[float] | None = None  # how often sampling takes each; equal by default
    stage: str | None = None
    extent: int = 0  # of the loop that an integer choice is a part of
    effect: Callable[[Any], Effect] | None = None
    group: str | None = None  # tile sizes whose product is bounded together

    def __repr__(self) -> str:
        return f"Decision(name={self.name!r}, kind={self.kind!r}, choices={tuple(self.choices)})"


Asking: TypeAlias = Generator[Decision, Any, T]


class Tiling(NamedTuple):
    """What a tiled stage's register tile is, for the rules that follow."""

    label: str  # what its decisions are named after: the stage, before any cache_write
    outer: tuple[str, ...]  # the loops outside it
    vector: str | None = None  # its vector loop
    rows: tuple[str, ...] = ()  # its unrolled loops


class Plan(NamedTuple):
    """Limits that `RewriteParallelVectorizeUnroll` will apply to a stage. 0 turns one off."""

    jobs: int
    vector_extent: int
    unroll_steps: int


class Fetch(NamedTuple):
    """How `RewriteCooperativeFetch` will fill a shared tile."""

    width: int  # of a thread's vectors
    unroll: int = 0  # the factor of its loop over them


@dataclass
class Draft:
    """A schedule in the making, with what one rule leaves for another."""

    schedule: Schedule
    target: Target
    tilings: dict[str, Tiling] = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)
    lane_partials: set[str] = field(default_factory=set)  # their last axis is a vector's lanes
    packs: set[str] = field(default_factory=set)  # copies of operands, already in their place
    combiners: set[str] = field(default_factory=set)  # they only add up partial results
    fetches: dict[str, Fetch] = field(default_factory=dict)
    intrinsics: dict[str, tuple[str, str]] = field(default_factory=dict)  # a loop, and its own

    def definition(self, stage: str) -> Definition:
        return self.schedule.graph.stages[stage].definition

    def consumers_first(self) -> list[str]:
        return self.schedule.stages[::-1]


class Rejected(Error):
    """Raised by a postprocessor or a rule to give a candidate the status "rejected"."""


Rule: TypeAlias = Callable[[Draft], Asking[None] | None]
Postprocessor: TypeAlias = Callable[[Draft], None]
