"""The state of a schedule. All of it is immutable, so copies share everything."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.errors import fresh_name
from metaschedule.codegen.language.dtypes import accumulator_type
from metaschedule.codegen.language.expr import Axis, Expr, Reducer, cast, walk
from metaschedule.codegen.language.gathers import with_positions
from metaschedule.codegen.language.normal import normalise
from metaschedule.codegen.language.recurrence import states_of
from metaschedule.codegen.language.workload import Workload

if TYPE_CHECKING:
    from metaschedule.codegen.schedule.intrinsic import Intrinsic

SERIAL, PARALLEL, VECTOR, UNROLL = "serial", "parallel", "vectorize", "unroll"
BLOCKS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREADS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
VTHREAD = "vthread"
TAGS = (*BLOCKS, *THREADS, VTHREAD)  # the kinds of a bound loop
MMA, LDMATRIX, PER_LANE = INTRINSICS = ("mma", "ldmatrix", "per_lane")  # of a tensorized one
REPLACED = "tensorize"  # by the code of a user's intrinsic
GLOBAL, SHARED, LOCAL, FRAGMENT = SCOPES = ("global", "shared", "local", "fragment")


class Read(NamedTuple):
    tensor: str
    indices: tuple[Affine | None, ...]  # None where the index is not affine


class Scatter(NamedTuple):
    """Where each point is stored, for a stage whose axes are not those of its tensor."""

    shape: tuple[int, ...]
    indices: tuple[Affine, ...]


@dataclass(frozen=True, eq=False)
class Definition:
    """What a stage computes: `term` at each point of `axes`, reduced over `reduce_axes`."""

    axes: tuple[Var, ...]
    dtype: str
    term: Expr
    reducer: str | Reducer | None = None
    reduce_axes: tuple[Var, ...] = ()
    where: tuple[Affine, ...] = ()  # points that fail these are padding: never written or read
    scatter: Scatter | None = None
    states: tuple[str, ...] = ()  # of a scan: the names by which each field's past is read

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return self.scatter.shape if self.scatter else self.shape

    @cached_property
    def reduce_shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.reduce_axes)

    @cached_property
    def axis_names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes + self.reduce_axes)

    @cached_property
    def iterations(self) -> int:
        return math.prod(self.shape + self.reduce_shape)

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        return tuple(walk(self.term))

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        loads = (node for node in self.nodes if node.op == "load")
        found = (
            Read(load.value, tuple(arg.value if arg.op == "index" else None for arg in load.args))
            for load in loads
        )
        return tuple(dict.fromkeys(found))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(read.tensor for read in self.reads))

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(node.op for node in self.nodes)


class Pragma(NamedTuple):
    key: str
    value: int


class Prefetch(NamedTuple):
    tensor: str
    offset: int


class Loop(NamedTuple):
    name: str
    feeds: frozenset[str]  # the axes whose value depends on it
    spatial: bool  # it feeds a data-parallel axis
    reduces: bool  # it feeds a reduction axis
    kind: str = SERIAL
    unroll_factor: int | None = None  # on a serial loop, it is for LLVM to unroll
    pragmas: tuple[Pragma, ...] = ()
    prefetches: tuple[Prefetch, ...] = ()


class Loops(tuple[Loop, ...]):
    """A stage's loops, outermost first. Only `loops_of` makes them, so they compare by identity.

    They hold no extent, so schedules that differ only in their sizes share all work on them.
    """

    positions: dict[str, int]
    taken: frozenset[str]  # every name so far, so that none is used twice
    noted: bool  # whether any has a pragma or a prefetch
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__


@lru_cache(maxsize=8192)
def loops_of(loops: tuple[Loop, ...], taken: frozenset[str]) -> Loops:
    made = Loops(loops)
    made.positions = {loop.name: position for position, loop in enumerate(loops)}
    made.taken = taken.union(made.positions)
    made.noted = any(loop.pragmas or loop.prefetches for loop in loops)
    return made


class Split(NamedTuple):
    """`children` run outermost first. One of `extents` is 0: it is whatever covers the parent."""

    parent: str
    children: tuple[str, ...]
    extents: tuple[int, ...]


class Fuse(NamedTuple):
    parts: tuple[str, ...]
    fused: str


class Attachment(NamedTuple):
    host: str
    loop: str
    after: bool  # a consumer that follows its producer, rather than a producer that goes first


class Settings(NamedTuple):
    """What few stages have."""

    alignments: tuple[tuple[int, int, int], ...] = ()  # dimension, factor, offset
    buffers: int = 1  # more, if it is computed ahead of its loop
    threads: tuple[tuple[str, int], ...] = ()  # the extents that its kernel is launched with
    storers: tuple[tuple[str, int], ...] = ()  # of threads that hold one result, which stores it
    separators: tuple[int, ...] = ()  # the dimensions that start a run
    rolls: bool = False
    intrinsic: Intrinsic | None = None

    @property
    def is_padded(self) -> bool:
        return bool(self.alignments or self.separators)


PLAIN = Settings()


class Stage(NamedTuple):
    name: str
    definition: Definition
    loops: Loops
    relations: tuple[Split | Fuse, ...] = ()
    attachment: Attachment | None = None
    scope: str = "global"
    init_before: str | None = None  # the loop that a decomposed reduction is initialised before
    settings: Settings = PLAIN

    def position(self, loop: str) -> int:
        return self.loops.positions.get(loop, -1)

    def with_loops(self, loops: Loops) -> Stage:
        name, definition, _, relations, attachment, scope, init_before, settings = self
        return Stage(name, definition, loops, relations, attachment, scope, init_before, settings)

    @property
    def is_untouched(self) -> bool:
        """Whether its loops are still one serial loop for each axis."""
        serial = not self.relations and all(loop.kind == SERIAL for loop in self.loops)
        return serial and not self.loops.noted


@lru_cache(maxsize=1024)
def new_stage(
    name: str, definition: Definition, attachment: Attachment | None = None, scope: str = "global"
) -> Stage:
    """A stage with one serial loop for each axis."""
    loops = [Loop(a.name, frozenset([a.name]), True, False) for a in definition.axes]
    loops += [Loop(a.name, frozenset([a.name]), False, True) for a in definition.reduce_axes]
    return Stage(name, definition, loops_of(tuple(loops), frozenset()), (), attachment, scope)


class Wiring:
    """What each stage computes, and who reads each tensor. No change of loops or places alters it.
    Equal ones are one object."""

    def __init__(self, names: tuple[str, ...], definitions: tuple[Definition, ...]) -> None:
        self.definitions = dict(zip(names, definitions, strict=True))
        self.readers: dict[str, list[str]] = {name: [] for name in names}
        for name, definition in self.definitions.items():
            for source in definition.sources:
                self.readers.setdefault(source, []).append(name)


_wiring = lru_cache(maxsize=2048)(Wiring)


class Graph(NamedTuple):
    """The stages, each after those that it reads, and the names of those that are outputs."""

    workload: Workload
    stages: dict[str, Stage]
    outputs: tuple[str, ...]
    wiring: Wiring

    @staticmethod
    def of(workload: Workload, stages: dict[str, Stage], outputs: tuple[str, ...]) -> Graph:
        definitions = tuple([stage.definition for stage in stages.values()])
        return Graph(workload, stages, outputs, _wiring(tuple(stages), definitions))

    def with_stage(self, stage: Stage) -> Graph:
        """For a stage whose definition is unchanged."""
        workload, stages, outputs, wiring = self
        return Graph(workload, {**stages, stage.name: stage}, outputs, wiring)

    def with_settings(self, stage: Stage, **changes: Any) -> Graph:
        return self.with_stage(stage._replace(settings=stage.settings._replace(**changes)))

    def with_stages(self, stages: dict[str, Stage]) -> Graph:
        return Graph.of(self.workload, stages, self.outputs)

    def __hash__(self) -> int:
        return hash(tuple(self.stages.values()))

    def consumers(self, tensor: str) -> list[Stage]:
        return [self.stages[name] for name in self.wiring.readers.get(tensor, ())]

    def guests(self, host: str) -> list[Stage]:
        """The stages attached to a loop of `host`."""
        return [s for s in self.stages.values() if s.attachment and s.attachment.host == host]

    def scan_of(self, state: str) -> Stage | None:
        return next((e for e in self.stages.values() if state in e.definition.states), None)

    def tensor_type(self, tensor: str) -> tuple[tuple[int, ...], str]:
        """The shape and the dtype of a stage or an input."""
        if tensor in self.stages:
            definition = self.stages[tensor].definition
            return definition.stored_shape, definition.dtype
        source = self.workload.tensors[tensor]
        return source.shape, source.dtype

    @property
    def inputs(self) -> list[str]:
        return [self.workload.names[tensor] for tensor in self.workload.inputs]


@lru_cache(maxsize=1024)
def initial_graph(workload: Workload) -> Graph:
    stages, names = {}, workload.names
    cells = {tensor: cell for cell in workload.cells for tensor in cell.stages}
    for tensor in workload.stages:
        assert tensor.body is not None
        axes: dict[Axis, Var] = {}
        for axis in tensor.axes + tensor.reduce_axes:
            axes[axis] = Var(fresh_name(axis.name, (v.name for v in axes.values())), axis.extent)
        reducer = tensor.body.value[0] if tensor.reduce_axes else None
        term = with_positions(tensor.body.args[0] if reducer else tensor.body, names)
        term = normalise(term, axes, names)
        wide = accumulator_type(tensor.dtype)
        if reducer == "add" and term.op == "mul":  # as in NumPy, products are not rounded to half
            term = Expr("mul", wide, tuple(cast(factor, wide) for factor in term.args))
        cell, place = cells.get(tensor), None
        if cell:
            place = Attachment(names[cell.scan], cell.scan.axes[0].name, after=False)
        definition = Definition(
            tuple(axes[axis] for axis in tensor.axes),
            tensor.dtype,
            cast(term, wide) if reducer else term,
            reducer,
            tuple(axes[axis] for axis in tensor.reduce_axes),
            where=(affine.of(axes[tensor.axes[0]]) - cell.start,) if cell else (),
            states=tuple(names[each] for each in states_of([tensor])),
        )
        stages[names[tensor]] = new_stage(names[tensor], definition, place)
    return Graph.of(workload, stages, tuple(names[tensor] for tensor in workload.outputs))
