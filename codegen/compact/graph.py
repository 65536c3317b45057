"""The state of a compact schedule. Unlike a `Schedule`'s, it is changed in place."""

from __future__ import annotations

from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.compact.names import Name
from metaschedule.codegen.compact.terms import Definition, Read
from metaschedule.common.native.marks import UNSET, blanks, compiled, compiled_class, empty

SERIAL, PARALLEL, VECTOR, UNROLL, OTHER_KIND = range(5)


@compiled_class
class Rates:
    """A target's `expected_rates`."""

    hertz: float
    multiply_adds: float
    fill_bytes: list[float]  # that each cache fetches in a cycle
    launch_cycles: float
    speed: float  # of its arithmetic, over the nominal one


@compiled_class
class Machine:
    """A CPU target. The rules use its nominal figures, so they ask the same on like machines."""

    vector_bytes: int
    registers: int
    cores: int
    vector_pipes: int
    caches: list[int]
    bytes_per_cycle: list[float]  # from L1, L2, the last level and memory
    rates: Rates

    def lanes(self, definition: Definition) -> int:
        return self.vector_bytes // definition.wide


@compiled_class
class Loop:
    name: Name
    slot: int  # counts the stage's axes, and then the loops that its relations make
    feeds: int  # a bit for each data-parallel axis whose value depends on it
    spatial: bool
    reduces: bool
    kind: int = SERIAL
    unroll_factor: int = 0
    extent: int = 0  # these two are known in a `Nest`
    level: int = -1


@compiled_class
class Relation:
    """A split of the slot `whole` into `parts`, or, with no `factors`, a fusion the other way."""

    whole: int
    parts: list[int]
    factors: list[int]  # one is 0: it is whatever covers the whole


@compiled_class
class Box:
    base: list[Form]
    extents: list[int]


@compiled_class
class Window:
    """What the features need of a rolling buffer, as `Schedule.nests` has worked it out."""

    share: float
    guards: int
    box: Box
    depth: int


@compiled_class
class Stage:
    """A stage, or one of a workload's other tensors, which has no loops and is not `scheduled`."""

    name: Name
    definition: Definition
    loops: list[Loop]
    relations: list[Relation]
    taken: list[int]  # the keys of all the names that its loops have had
    host: Stage | None = None
    depth: int = 0  # how many of the host's loops stand around it
    after: bool = False  # it follows its host, rather than goes first
    is_output: bool = False
    init_depth: int = -1  # how many loops stand outside a decomposed initialisation
    window: Window | None = None
    scheduled: bool = True
    is_ahead: bool = False  # it is a constant, or runs ahead of time
    rank: int = 0  # `Graph.rewire` sets these: its place in the graph, and its neighbours
    sources: list[Stage] = UNSET
    readers: list[Stage] = UNSET
    nest: Nest | None = None  # its bounds, as of the graph's version `seen`
    seen: int = -1

    @property
    def shape(self) -> list[int]:
        """That in which it is stored."""
        definition = self.definition
        return definition.shape if definition.stored_shape is None else definition.stored_shape

    @property
    def root(self) -> Stage:
        stage = self
        while stage.host:
            stage = stage.host
        return stage

    @property
    def leads(self) -> bool:
        """Whether it is a producer inside a consumer's loop."""
        return self.host is not None and not self.after

    def copy(self) -> Stage:
        return Stage(
            self.name, self.definition, self.loops, self.relations, self.taken, self.host,
            self.depth, self.after, self.is_output, self.init_depth, self.window, rank=self.rank,
        )  # fmt: skip


@compiled_class
class Nest:
    """A stage's loops, with their extents, in their place."""

    stage: Stage
    definition: Definition  # the stage's, when this was worked out
    region: Box
    host: Nest | None
    consumers: list[Nest]  # from which an attached producer's region follows
    first: int  # the level of its own outermost loop
    loops: list[Loop]  # by level, so those of its hosts come first
    extents: list[int]  # by slot
    point: list[Form]  # each axis, and then each of the reduction's
    overflows: list[int]  # the slots that a split does not divide
    values: list[Form]  # by slot
    reads: list[Read]

    @property
    def own(self) -> list[Loop]:
        return self.loops[self.first :]


@compiled_class
class Step:
    """A primitive that has been applied; `export.replay` says what its arguments are."""

    primitive: Name
    stage: Name
    names: list[Name]
    numbers: list[int]


@compiled_class
class Table:
    """Tensors by name."""

    slots: list[Stage | None]

    def position(self, name: Name) -> int:
        n = name.key & (len(self.slots) - 1)
        found = self.slots[n]
        while found and found.name.key != name.key:
            n = (n + 1) & (len(self.slots) - 1)
            found = self.slots[n]
        return n

    def get(self, name: Name) -> Stage | None:
        return self.slots[self.position(name)]


@compiled
def table_of(stages: list[Stage]) -> Table:
    size = 4
    while size < 2 * len(stages):
        size *= 2
    made = Table(blanks(Stage, size))
    for stage in stages:
        made.slots[made.position(stage.name)] = stage
    return made


@compiled_class
class Program:
    """What all the schedules of a workload on a target share."""

    machine: Machine
    tensors: Table  # all of the workload's
    has_constants: bool
    roofline_seconds: float


@compiled_class
class Graph:
    program: Program
    stages: list[Stage]  # each after those that it reads
    steps: list[Step] = UNSET
    table: Table = UNSET
    version: int = 0  # counts the changes

    def tensor(self, name: Name) -> Stage:
        found = self.table.get(name) or self.program.tensors.get(name)
        assert found
        return found

    def rewire(self) -> None:
        """After a change of definitions, or of the list of stages."""
        self.table = table_of(self.stages)
        for rank, stage in enumerate(self.stages):
            stage.rank, stage.readers = rank, empty(Stage)
            stage.sources = [self.tensor(name) for name in stage.definition.sources]
            for source in stage.sources:
                if source.scheduled:
                    source.readers.append(stage)

    def changed(self) -> None:
        self.version += 1
        if self.program.has_constants:
            self._find_ahead()

    def _holds_state(self, root: Stage, tensor: Stage) -> bool:
        for stage in self.stages:
            states = stage.definition.states
            if states is not None and tensor.name.key in states and stage.root is root:
                return True
        return False

    def _waits(self, stage: Stage) -> bool:
        """Whether the stage keeps its nest from running ahead of time."""
        for source in stage.sources:
            inside = source.scheduled and source.root is stage.root
            inside |= not source.scheduled and self._holds_state(stage.root, source)
            if not inside and not source.is_ahead:
                return True
        return stage.is_output

    def _find_ahead(self) -> None:
        for stage in self.stages:
            stage.is_ahead = True
        settled = False
        while not settled:
            settled = True
            for stage in self.stages:
                if stage.is_ahead and (not stage.root.is_ahead or self._waits(stage)):
                    stage.is_ahead = stage.root.is_ahead = settled = False

    def copy(self) -> Graph:
        """One that may be changed, with no steps yet. An exported graph is used only for this."""
        made = Graph(self.program, [stage.copy() for stage in self.stages], empty(Step))
        for stage in made.stages:
            stage.host = made.stages[stage.host.rank] if stage.host else None
        made.rewire()
        made.changed()
        return made

    def has_guests(self, host: Stage) -> bool:
        for stage in self.stages:
            if stage.host is host:
                return True
        return False
