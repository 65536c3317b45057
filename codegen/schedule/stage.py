"""The state of a schedule. All of it is immutable, so copies share everything.

Reading guide. A `Graph` holds one `Stage` for each computed tensor. A stage has a `Definition`
(what it computes), its `Loops`, the splits and fusions that made them, and an optional
`Attachment`. The loops have no extents; `bounds` infers those.

A *root* is a stage at the top level. Any other stage is a *guest*, attached to a loop of its
*host*. A guest is either a producer (`compute_at`), or a *follower*, which consumes the host's
finished tiles (`reverse_compute_at`).
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from metaschedule.codegen.language.definition import Definition, definitions_of
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.intrinsic import Intrinsic

SERIAL, PARALLEL, VECTOR, UNROLL = "serial", "parallel", "vectorize", "unroll"
BLOCKS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREADS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
VTHREAD = "vthread"
TAGS = (*BLOCKS, *THREADS, VTHREAD)  # the kinds of a bound loop
MMA, LDMATRIX, PER_LANE = INTRINSICS = ("mma", "ldmatrix", "per_lane")  # tensorized GPU loops
REPLACED = "tensorize"  # the kind of a loop that a user's intrinsic replaces
GLOBAL, SHARED, LOCAL, FRAGMENT = SCOPES = ("global", "shared", "local", "fragment")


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
    unroll_factor: int | None = None  # on a serial loop, a hint for LLVM's unroller
    pragmas: tuple[Pragma, ...] = ()
    prefetches: tuple[Prefetch, ...] = ()
    is_time: bool = False  # it feeds the time axis of a scan

    @property
    def is_parallelizable(self) -> bool:
        """Whether the loop is still serial, and no iteration of it depends on another.

        Only a reduction and a scan carry a dependence: a stage writes each point once, attached
        consumers follow those writes, and a buffer under the loop is private to an iteration.
        """
        return self.kind == SERIAL and not (self.reduces or self.is_time)


class Loops(tuple[Loop, ...]):
    """A stage's loops, outermost first.

    They hold no extents, so schedules that differ only in tile sizes share all work on them.
    """

    positions: dict[str, int]
    taken: frozenset[str]  # all past and present loop names, so that none is reused
    noted: bool  # whether any loop has a pragma or a prefetch
    _hash: int

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loops) and self.taken == other.taken and super().__eq__(other)

    __ne__ = object.__ne__


def loops_of(loops: tuple[Loop, ...], taken: frozenset[str]) -> Loops:
    made = Loops(loops)
    made.positions = {loop.name: position for position, loop in enumerate(loops)}
    made.taken = taken if taken.issuperset(made.positions) else taken.union(made.positions)
    made.noted = any(loop.pragmas or loop.prefetches for loop in loops)
    made._hash = hash(loops)
    return made


class Split(NamedTuple):
    """A split into `children`, outermost first. The one extent that is 0 is left to be inferred."""

    parent: str
    children: tuple[str, ...]
    extents: tuple[int, ...]


class Fuse(NamedTuple):
    parts: tuple[str, ...]
    fused: str


class Attachment(NamedTuple):
    host: str
    loop: str
    after: bool  # true for a follower, and false for a producer


class Settings(NamedTuple):
    """Optional settings of a stage: alignment, buffering, launch extents and the like."""

    alignments: tuple[tuple[int, int, int], ...] = ()  # dimension, factor, offset
    buffers: int = 1  # more than 1 after `double_buffer`
    threads: tuple[tuple[str, int], ...] = ()  # launch extents by tag, from `env_threads`
    storers: tuple[tuple[str, int], ...] = ()  # the thread index that stores a result, by tag
    separators: tuple[int, ...] = ()  # the dimensions that start a separated row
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
        return tuple.__new__(Stage, (*self[:2], loops, *self[3:]))

    def redefined(self, definition: Definition) -> Stage:
        """Returns the stage with another definition, and one plain loop for each of its axes."""
        plain = new_stage(self.name, definition, self.attachment, self.scope)
        return plain._replace(settings=self.settings)

    @property
    def computed_at(self) -> Attachment | None:
        """The stage's attachment, if it is a producer inside a loop of its consumer."""
        return self.attachment if self.attachment and not self.attachment.after else None

    @property
    def is_untouched(self) -> bool:
        """Whether its loops are still one serial loop for each axis."""
        serial = not self.relations and all(loop.kind == SERIAL for loop in self.loops)
        return serial and not self.loops.noted


@lru_cache(maxsize=256)
def _plain_loops(names: tuple[str, ...], rank: int, is_scan: bool) -> Loops:
    loops = [Loop(name, frozenset([name]), n < rank, n >= rank) for n, name in enumerate(names)]
    if is_scan:
        loops[0] = loops[0]._replace(is_time=True)
    return loops_of(tuple(loops), frozenset())


def new_stage(
    name: str, definition: Definition, attachment: Attachment | None = None, scope: str = "global"
) -> Stage:
    """A stage with one serial loop for each axis."""
    loops = _plain_loops(definition.axis_names, len(definition.axes), bool(definition.states))
    return Stage(name, definition, loops, (), attachment, scope)


class Wiring(NamedTuple):
    """Each stage's definition and each tensor's readers. Loops and attachments do not affect it."""

    definitions: dict[str, Definition]
    readers: dict[str, list[str]]

    def __hash__(self) -> int:
        return hash(tuple(self.definitions.values()))


class Graph(NamedTuple):
    """The stages, each after those that it reads, and the names of those that are outputs."""

    workload: Workload
    stages: dict[str, Stage]
    outputs: tuple[str, ...]
    wiring: Wiring

    @staticmethod
    def of(workload: Workload, stages: dict[str, Stage], outputs: tuple[str, ...]) -> Graph:
        definitions = {name: stage.definition for name, stage in stages.items()}
        readers: dict[str, list[str]] = {name: [] for name in stages}
        for name, definition in definitions.items():
            for source in definition.sources:
                readers.setdefault(source, []).append(name)
        return Graph(workload, stages, outputs, Wiring(definitions, readers))

    def with_stage(self, stage: Stage) -> Graph:
        """Replaces one stage. Its definition must be unchanged, since the wiring is reused."""
        workload, stages, outputs, wiring = self
        return tuple.__new__(Graph, (workload, {**stages, stage.name: stage}, outputs, wiring))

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
    """Returns the graph before any primitive. Only the stages of a scan's cell are attached."""
    names, places = workload.names, dict[str, Attachment]()
    for cell in workload.cells:
        each_step = Attachment(names[cell.scan], cell.scan.axes[0].name, after=False)
        places |= {names[tensor]: each_step for tensor in cell.stages}
    stages = {
        name: new_stage(name, definition, places.get(name))
        for name, definition in definitions_of(workload).items()
    }
    return Graph.of(workload, stages, tuple(names[tensor] for tensor in workload.outputs))
