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
    """What a choice would mean, for a policy to read. 0 stands for "does not apply".

    Attributes:
        footprint: The bytes that the tile, block or buffer would touch.
        vector_use: The share of a vector's lanes that would do work.
        accumulators: The vector registers that would hold results.
        recompute: How many times each element would be computed or copied.
        jobs: The iterations of the parallel loop.
    """

    footprint: float = 0
    vector_use: float = 0
    accumulators: float = 0
    recompute: float = 0
    jobs: float = 0


@dataclass(frozen=True)
class Effects:
    """A decision's `effect`, as a table with the fields of an `Effect` for each choice."""

    choices: Sequence[Any]
    rows: Sequence[Sequence[float]]

    def __call__(self, choice: Any) -> Effect:
        return Effect(*self.rows[self.choices.index(choice)])


class Decision(NamedTuple):
    """A question that a rule asks the search.

    Attributes:
        name: The key of its answer in a candidate's `decisions`. It may be asked only once.
        kind: One of `KINDS`, which an observation tells apart, or any other word.
        choices: The possible answers, which are integers or strings.
        weights: How often sampling takes each choice. By default they are equal.
        stage: The stage that it is about.
        extent: That of the loop of which an integer choice is a part.
        effect: Gives the `Effect` of a choice.
        group: A name that tile sizes share if their product is bounded.
        neutral: The choice that stands in for the answer in an environment's `partial` schedule,
            until the answer is given. By default it is `"root"` or `"none"` if that is a choice,
            or else the smallest integer, or else the first choice.
        size: Gives the number that a choice stands for if it is a string, such as the extent of
            the loop that it names. An observation shows that as the choice's value.
        move: In the open space, the parts of the move that have been chosen so far: its primitive,
            its stage and its first arguments.
        omitted: The choice that `Space.replay` takes if the decisions do not name this one, as
            those do that were stored before a rule asked it.
    """

    name: str
    kind: str
    choices: Sequence[Any]
    weights: Sequence[float] | None = None
    stage: str | None = None
    extent: int = 0
    effect: Callable[[Any], Effect] | None = None
    group: str | None = None
    neutral: Choice | None = None
    size: Callable[[Any], int] | None = None
    move: tuple[Choice, ...] = ()
    omitted: Choice | None = None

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
    """How `RewriteCooperativeFetch` will fill a shared tile.

    Attributes:
        width: The elements in each of a thread's vector loads.
        unroll: The factor by which its loop over those is unrolled, or 0.
    """

    width: int
    unroll: int = 0


@dataclass
class Draft:
    """A schedule in the making, with what one rule leaves for another.

    Attributes:
        schedule: What a rule applies its primitives to.
        target: What the schedule is for.
        tilings: The stages that a rule has tiled. Later rules leave their loops alone.
        plans: The limits that `RewriteParallelVectorizeUnroll` will apply to each stage.
        lane_partials: The stages of partial results whose last axis is a vector's lanes.
        packs: The copies of operands, which are already in their place.
        combiners: The stages that only add up partial results.
        fetches: How each shared tile will be filled.
        intrinsics: For each stage that will be tensorized, the loop and its intrinsic.
    """

    schedule: Schedule
    target: Target
    tilings: dict[str, Tiling] = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)
    lane_partials: set[str] = field(default_factory=set)
    packs: set[str] = field(default_factory=set)
    combiners: set[str] = field(default_factory=set)
    fetches: dict[str, Fetch] = field(default_factory=dict)
    intrinsics: dict[str, tuple[str, str]] = field(default_factory=dict)

    def definition(self, stage: str) -> Definition:
        """Returns what a stage computes, with its axes and its reads."""
        return self.schedule.graph.stages[stage].definition

    def consumers_first(self) -> list[str]:
        """Returns the names of the stages, each before those that it reads."""
        return self.schedule.stages[::-1]


class Rejected(Error):
    """Raised by a postprocessor or a rule to give a candidate the status "rejected"."""


Rule: TypeAlias = Callable[[Draft], Asking[None] | None]
Postprocessor: TypeAlias = Callable[[Draft], None]
