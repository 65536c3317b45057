"""Which threads run each stage, and where each buffer lives. Lowering, masks and features ask here.

Reading guide. Each stage at the top level is one launch, with the stages attached to it. Every
thread of a block runs all of that tree, so control flow is uniform at each barrier, and only
statements are guarded. A buffer that outlives the launch is global. Any other is

- private to a thread, if no loop under it shares its points among threads. Threads that the stage
  is not spread over each compute it again, and after a cross-thread reduction all hold the result;
- or else shared, with a copy for each thread of the bound loops around it. A producer whose scope
  is "shared" needs just one: its region is that of all those threads together.

Of threads that hold the same result for a shared or global buffer, one stores it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from metaschedule.codegen.affine import Var
from metaschedule.codegen.cuda import steps
from metaschedule.codegen.language.dtypes import BYTES, fields
from metaschedule.codegen.lowering.unrolling import unrolls_vectors
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.bounds import Box, LoopNest, Nest, pitches, whole
from metaschedule.codegen.schedule.stage import (
    BLOCKS,
    FRAGMENT,
    GLOBAL,
    INTRINSICS,
    LOCAL,
    PARALLEL,
    SERIAL,
    SHARED,
    THREADS,
    UNROLL,
    VTHREAD,
)
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.errors import ScheduleError

WARP, TILE, PER_LANE_OF_TILE = 32, 16, 8  # a fragment's tile is 16 × 16, spread over a warp
MAX_THREADS, MAX_BLOCK, MAX_GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)
MAX_LOCAL_BYTES = 512 * 1024
BLOCK_REGISTERS = 65536
VECTOR_BYTES = 16  # the widest access, on which shared buffers start
LANES = THREADS[0]  # a tensorized stage's warps lie along this


class Home(NamedTuple):
    """Where a stage's buffer lives, and how it is laid out.

    It has a copy of `size` elements for each virtual thread in `virtual`, for each thread along
    the tags in `threads`, and for each step of a pipeline. A fragment's `size` is one lane's.
    """

    space: str  # a scope
    box: Box
    size: int
    strides: tuple[int, ...]
    virtual: tuple[Var, ...] = ()
    threads: tuple[str, ...] = ()


class Role(NamedTuple):
    """The part that one stage has in a launch: which threads run it, and where its buffer is."""

    nest: Nest
    around: dict[str, Var]  # the thread loops that it runs under, by tag
    own: dict[str, Var]  # and those among its own loops
    reduced: tuple[str, ...]  # the tags that it reduces across
    virtual: tuple[Var, ...]  # the virtual threads, outside and its own, that it varies with
    intrinsic: str | None
    home: Home
    slots: tuple[Var, ...]  # of a reduction: the loops for which it has separate accumulators

    @property
    def accumulators(self) -> int:
        """How many partial results one thread holds."""
        if not self.nest.stage.definition.reducer:
            return 0
        return math.prod([var.extent for var in self.slots]) * (
            PER_LANE_OF_TILE if self.intrinsic else 1
        )


@dataclass(eq=False, slots=True)
class Launch:
    """One kernel launch: a top-level stage, the stages attached to it, and its grid and block."""

    roles: dict[str, Role]  # hosts before their guests
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int = 0  # of a block
    local_bytes: int = 0  # of a thread, with its fragments

    @property
    def root(self) -> Role:
        return next(iter(self.roles.values()))

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def warps(self) -> int:
        return -(-self.threads // WARP)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    def extent(self, tag: str) -> int:
        return self.block[THREADS.index(tag)]

    def buffers(self, role: Role) -> int:
        """The depth of a stage's pipeline. Stages that run ahead at one loop share the deepest."""
        stage = role.nest.stage
        if stage.settings.buffers == 1:
            return 1
        stages = (each.nest.stage for each in self.roles.values())
        return max([e.settings.buffers for e in stages if e.attachment == stage.attachment])

    def elements(self, role: Role) -> int:
        home = role.home
        copies = [var.extent for var in home.virtual] + [self.extent(t) for t in home.threads]
        return home.size * math.prod(copies) * self.buffers(role)

    def group(self, role: Role) -> tuple[int, bool]:
        """How many threads reduce together, and whether they are neighbours."""
        spread = [tag for tag in THREADS if self.extent(tag) > 1]
        size = math.prod([self.extent(tag) for tag in role.reduced])
        return size, set(spread[: len(role.reduced)]) == set(role.reduced)

    def partials(self, role: Role) -> int:
        """How many partial results of each accumulator go through shared memory, in a group."""
        size, neighbours = self.group(role)
        if not neighbours:
            return size
        if not WARP % size:
            return 0
        return max((start % WARP + size - 1) // WARP + 1 for start in range(0, self.threads, size))

    def exchanged(self, role: Role) -> int:
        """How many partial results go through shared memory, for all of a block's accumulators."""
        if not role.reduced:
            return 0
        return role.accumulators * self.partials(role) * self.threads // self.group(role)[0]

    def __post_init__(self) -> None:
        for role in self.roles.values():
            definition, space = role.nest.stage.definition, role.home.space
            elements = self.elements(role) if space != GLOBAL else 0
            for own in fields(definition.dtype) if elements else ():
                if space == SHARED:
                    self.shared_bytes += aligned(elements * BYTES[own])
                else:
                    self.local_bytes += elements * BYTES[own]
            for wide in fields(definition.term.dtype) if definition.reducer else ():
                self.shared_bytes += aligned(self.exchanged(role) * BYTES[wide])
                self.local_bytes += role.accumulators * BYTES[wide]


def aligned(nbytes: int) -> int:
    return -(-nbytes // VECTOR_BYTES) * VECTOR_BYTES


def vector_steps(dtype: str, extent: int) -> tuple[int, bool]:
    """The lanes of a vectorized loop's vectors, and whether they are few enough to unroll."""
    step = math.gcd(VECTOR_BYTES // BYTES[dtype], extent)
    return step, unrolls_vectors(extent, step)


def argument_home(shape: tuple[int, ...]) -> Home:
    size, *strides = pitches(shape)
    return Home(GLOBAL, whole(shape), size, tuple(strides))


def _intrinsic(nest: Nest) -> str | None:
    stage = nest.stage
    marked = [(var, loop) for var, loop in nest.loops if loop.kind in INTRINSICS]
    if not marked:
        return None
    if marked != nest.loops[-len(marked) :] or len({loop.kind for _, loop in marked}) > 1:
        raise ScheduleError(f"the tensorized loops of {stage.name} must be its innermost")
    for var, loop in marked:
        if var.extent != TILE:
            raise ScheduleError(
                f"{loop.kind} needs loops of {TILE} iterations, and {var} of {stage.name} has "
                f"{var.extent}; to_gemm pads a contraction to fit"
            )
    return marked[0][1].kind


def _home(nests: LoopNest, nest: Nest, around: dict[str, Var], virtual: tuple[Var, ...]) -> Home:
    stage, name, scope = nest.stage, nest.stage.name, nest.stage.scope
    box, outer, is_whole = nests.storage(name)
    size, *strides = pitches(box.extents, stage, VECTOR_BYTES)
    if stage.definition.states and scope != GLOBAL:
        raise ScheduleError(f"{name} is a scan, so on a GPU its scope must be global")
    if is_whole or stage.definition.states:
        if scope != GLOBAL:
            raise ScheduleError(
                f"{name} is in {scope} memory, but is read by another launch: compute it at its "
                "consumer, or have its consumer follow it"
            )
        return Home(GLOBAL, box, size, tuple(strides))
    outside = {var for var, _ in outer}
    copies = tuple([var for var in virtual if var in outside])
    inside = [loop for var, loop in nest.loops if var not in outside and var.hi and loop.spatial]
    spread = [loop for loop in inside if loop.kind in THREADS]
    tensorized = [loop for loop in inside if loop.kind in INTRINSICS]
    if scope in (LOCAL, FRAGMENT) and (apart := spread + tensorized * (scope == LOCAL)):
        raise ScheduleError(
            f"{name} is in {scope} memory, which other threads cannot read, but its loop "
            f'{apart[0].name} is spread over threads: make it "shared", or attach further in'
        )
    if scope == FRAGMENT:
        if not tensorized or stage.settings.is_padded or "," in stage.definition.dtype:
            raise ScheduleError(
                f"{name} is a fragment, so it must be tensorized, of one value, and not padded"
            )
        if len(box.extents) < 2 or any(extent % TILE for extent in box.extents[-2:]):
            raise ScheduleError(f"the fragment {name} is {box.extents}, not tiles of 16 × 16")
        return Home(FRAGMENT, box, size // WARP, tuple(strides), copies)
    if scope != SHARED and not spread and not tensorized:
        return Home(LOCAL, box, size, tuple(strides), copies)
    own = [e.kind for var, e in nest.loops if var in outside and e.kind in THREADS and var.hi]
    return Home(SHARED, box, size, tuple(strides), copies, (*around, *own))


def _role(nests: LoopNest, nest: Nest, host: Role | None) -> Role:
    stage, around, virtual = nest.stage, dict[str, Var](), tuple[Var, ...]()
    if host and stage.attachment:
        outside = {var for var, _ in nest.outer}
        virtual = tuple([var for var in host.virtual if var in outside])
        if stage.attachment.after or stage.scope != SHARED:
            around = host.around | {tag: var for tag, var in host.own.items() if var in outside}
        if not stage.attachment.after:
            used = {var for base in nest.region.base for var in base.vars}
            loops = nest.outer
            virtual = tuple([var for var, e in loops if e.kind == VTHREAD and var in used])
        _check_place(nest, host)
    if stage.settings.intrinsic:
        raise ScheduleError(f"{stage.name} uses a TensorIntrinsic, which needs a CPU target")
    if stage.loops.noted and any(loop.prefetches for loop in stage.loops):
        raise ScheduleError(f"{stage.name} prefetches, which needs a CPU target; see double_buffer")
    intrinsic = _intrinsic(nest)
    own, reduced, slots = dict[str, Var](), [], []
    start = nest.init_depth() if stage.definition.reducer else len(nest.vars)
    for depth, (var, loop) in enumerate(nest.loops):
        if loop.kind == PARALLEL:
            raise ScheduleError(f"{var} of {stage.name} is parallel; on a GPU, bind it instead")
        if loop.spatial and loop.reduces:
            raise ScheduleError(
                f"{var} of {stage.name} fuses a reduction loop with a data-parallel one, which a "
                "GPU's accumulators cannot follow"
            )
        if loop.kind in BLOCKS and host:
            raise ScheduleError(
                f"{var} of {stage.name} is bound to {loop.kind}, but only a stage at the top level "
                "has blocks of its own"
            )
        if loop.kind in THREADS and var.hi:
            own[loop.kind] = var
            reduced += [loop.kind] * loop.reduces
        elif loop.kind == VTHREAD and var.hi:
            virtual += (var,)
        elif depth >= start and loop.spatial and var.hi and loop.kind not in BLOCKS + INTRINSICS:
            slots.append(var)
    for tag in [*own, *[LANES] * bool(intrinsic)]:
        if tag in around or (intrinsic and tag == LANES and tag in own):
            taken = (around | own)[tag] if intrinsic else around[tag]
            raise ScheduleError(
                f"{stage.name} needs {tag}, but runs inside {taken}, which is bound to it already. "
                'Only a producer in "shared" memory may use those threads again'
            )
    home = _home(nests, nest, around, virtual)
    return Role(nest, around, own, tuple(reduced), virtual, intrinsic, home, (*virtual, *slots))


def _check_place(nest: Nest, host: Role) -> None:
    stage, (_, loop) = nest.stage, nest.outer[-1]
    assert stage.attachment
    if loop.kind in INTRINSICS:
        raise ScheduleError(f"{stage.name} is attached inside the tensorized loop {loop.name}")
    for var, inner in host.nest.loops[nest.depth :] if stage.attachment.after else ():
        if inner.kind in BLOCKS and var.hi:
            raise ScheduleError(
                f"{stage.name} follows {host.nest.stage.name} outside {var}, which is bound to "
                f"{inner.kind}, and blocks cannot wait for each other"
            )


def _check_settings(nests: LoopNest, launch: Launch, role: Role) -> None:
    stage = role.nest.stage
    if stage.settings.buffers > 1:
        place = stage.attachment
        if not place or place.after or role.nest.outer[-1][1].kind not in (SERIAL, UNROLL):
            raise ScheduleError(
                f"{stage.name} is double-buffered, so it must be computed at a serial or unrolled "
                "loop of its consumer"
            )
        inside = [e.nest for e in launch.roles.values() if stage.name in e.nest.lineage()]
        for source in (name for each in inside for name in each.stage.definition.sources):
            if source in launch.roles and nests[source].stage.attachment == place and (
                source != stage.name
            ):  # fmt: skip
                raise ScheduleError(
                    f"{stage.name} cannot be computed ahead of {source}, which it needs, and which "
                    "is computed at the same loop"
                )
    for tag, index in stage.settings.storers:
        spread = tag in role.around or (tag in role.own and tag not in role.reduced)
        if spread or (role.intrinsic and tag == LANES) or role.home.space in (LOCAL, FRAGMENT):
            raise ScheduleError(
                f"{stage.name} has a store predicate on {tag}, but each of those threads needs to "
                "store results of its own"
            )
        if index >= launch.extent(tag):
            raise ScheduleError(
                f"{stage.name} is stored by {tag} {index}, but there are {launch.extent(tag)}"
            )


def _launch(nests: LoopNest, root: str) -> Launch:
    if nests[root].stage.definition.states:
        steps.check(nests, root)
    roles = {root: _role(nests, nests[root], None)}
    queue = [root]
    for host in queue:
        for guest in nests.graph.guests(host):
            roles[guest.name] = _role(nests, nests[guest.name], roles[host])
            queue.append(guest.name)
    bound = {loop.kind: var.extent for var, loop in nests[root].loops}
    block = dict.fromkeys(THREADS, 1)
    fixed: list[tuple[str, int, str]] = []
    for name, role in roles.items():
        fixed += [(tag, extent, name) for tag, extent in role.nest.stage.settings.threads]
        fixed += [(LANES, WARP, name)] * bool(role.intrinsic)
        for tag, var in role.own.items():
            block[tag] = max(block[tag], var.extent)
    for tag, extent, _ in fixed:
        block[tag] = max(block[tag], extent)
    for tag, extent, name in fixed:
        if block[tag] != extent:
            raise ScheduleError(f"{name} needs {extent} of {tag}, but its launch has {block[tag]}")
    launch = Launch(roles, tuple([bound.get(tag, 1) for tag in BLOCKS]), tuple(block.values()))
    for role in roles.values():
        _check_settings(nests, launch, role)
    return launch


def launches(nests: LoopNest) -> list[Launch]:
    """The launches in the order in which they run. Raises `ScheduleError` if no GPU could."""
    if launches not in nests.memo:
        nests.all()
        nests.memo[launches] = [_launch(nests, root) for root in legality.root_order(nests.graph)]
    found: list[Launch] = nests.memo[launches]
    return found


def check_limits(launch: Launch, target: CudaTarget) -> None:
    amounts = [
        (launch.threads, MAX_THREADS, "threads in a block"),
        *zip(launch.block, MAX_BLOCK, [f"threads on {tag}" for tag in THREADS], strict=True),
        *zip(launch.grid, MAX_GRID, [f"blocks on {tag}" for tag in BLOCKS], strict=True),
        (launch.shared_bytes, target.shared_bytes, "bytes of shared memory in a block"),
        (launch.local_bytes, MAX_LOCAL_BYTES, "bytes of local memory in a thread"),
    ]
    for asked, limit, what in amounts:
        if asked > limit:
            name = launch.root.nest.stage.name
            raise ScheduleError(f"{name} asks for {asked} {what}; the limit on {target} is {limit}")
