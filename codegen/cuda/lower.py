"""Builds each launch's tree from the plan.

Reading guide. Forms are built in the loops' own variables. A bound loop leaves no loop: at the end
its variable becomes the block's or the thread's index. Guards stand around single statements, and
`passes` moves them outward, expands the virtual threads and puts in the barriers.

A reduction always goes through accumulators of the thread's own:

    acc[slots] = identity;  for k: acc[slots] += term;  reduce across threads;  C[...] = acc[slots]

In a long sum, they are emptied into totals at the end of each block of terms; see `totals`.

A scan reads its state from its own buffer. The passes see that as another, which nothing writes,
since one barrier at the end of each step is all that it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.cuda import exchange, passes, plan, tensor_cores, totals
from metaschedule.codegen.cuda.plan import LANES, PER_LANE_OF_TILE, Launch, Role
from metaschedule.codegen.cuda.views import View
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.dtypes import fields
from metaschedule.codegen.language.expr import POSITION, Expr, Reducer, const, rewrite, start_of
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import HINTED, Block, Buffer, Call, Statement, Store
from metaschedule.codegen.lowering.unrolling import unrolled_copies
from metaschedule.codegen.lowering.values import Accumulator, combined, flat_load, lowered, writes
from metaschedule.codegen.schedule import scans
from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.schedule.primitives import pragmas
from metaschedule.codegen.schedule.stage import (
    BLOCKS,
    FRAGMENT,
    GLOBAL,
    INTRINSICS,
    LDMATRIX,
    LOCAL,
    SERIAL,
    SHARED,
    THREADS,
    UNROLL,
    VECTOR,
    VTHREAD,
)
from metaschedule.codegen.target import CudaTarget
from metaschedule.common.errors import ScheduleError


class Entry(NamedTuple):
    """One launch. `indices` are the variables for blockIdx and threadIdx, by tag."""

    indices: dict[str, Var]
    buffers: tuple[Buffer, ...]  # its shared and local ones
    body: Block
    gathers: bool  # whether any index is checked as it runs


class Program(NamedTuple):
    globals: tuple[Buffer, ...]  # the inputs, the outputs, then what launches leave for others
    names: dict[Buffer, str]
    entries: tuple[Entry, ...]


def _filled(buffers: Sequence[Buffer], value: Expr) -> Block:
    """Sets every element of a thread's own buffers, one for each field of `value`."""
    every = Var("slot", buffers[0].size)
    kind = UNROLL if every.extent <= 256 else SERIAL
    return tree.loop(every, kind, writes(buffers, affine.of(every), value))


class _Entry:
    """What the stages of a launch share."""

    def __init__(
        self, nests: LoopNest, launch: Launch, views: dict[str, View], names: dict[Buffer, str]
    ) -> None:
        self.nests, self.launch, self.views, self.names = nests, launch, views, names
        self.buffers: list[Buffer] = []
        extents = zip(BLOCKS + THREADS, launch.grid + launch.block, strict=True)
        self.indices = {tag: Var(tag, extent) for tag, extent in extents}
        self.forms = {t: affine.value_of(var) for t, var in self.indices.items()}
        for name, role in launch.roles.items():
            self.views[name] = self.views.get(name) or self._view(name, role)
        self.pasts: dict[Buffer, Buffer] = {}
        scan = launch.root.nest.stage
        view = self.views[scan.name]
        for state, buffer in zip(scan.definition.states, view.buffers, strict=False):
            past = replace(buffer)
            self.views[state], self.pasts[past] = view._replace(buffers=[past]), buffer

    def allocate(self, name: str, dtype: str, size: int, space: str) -> list[Buffer]:
        """Allocates a buffer for each field of `dtype`."""
        buffers = [Buffer(each, size, space) for each in fields(dtype)]
        self.names |= dict.fromkeys(buffers, name)
        self.buffers += buffers * (space != GLOBAL)
        return buffers

    def _view(self, name: str, role: Role) -> View:
        home, launch = role.home, self.launch
        space = LOCAL if home.space == FRAGMENT else home.space
        dtype = role.nest.stage.definition.dtype
        own = self.allocate(name, dtype, launch.elements(role), space)
        which = [*map(affine.of, home.virtual), *[self.forms[tag] for tag in home.threads]]
        counts = [*[var.extent for var in home.virtual], *map(launch.extent, home.threads)]
        if (buffers := launch.buffers(role)) > 1:
            step = role.nest.outer[-1][0]
            which, counts = [affine.of(step) % buffers, *which], [buffers, *counts]
        transposed = home.space == FRAGMENT and tensor_cores.is_transposed(self.nests, name)
        copy = affine.flatten(which, counts)
        return View(name, own, home, copy, self.forms[LANES], transposed)

    def _reading_own_buffer(self, statement: Statement) -> Block | None:
        def convert(node: Expr) -> Expr:
            moved = node.op == "load" and node.value in self.pasts
            return Expr("load", node.dtype, node.args, self.pasts[node.value]) if moved else node

        if not isinstance(statement, Store):
            return None
        return (statement._replace(value=rewrite(statement.value, convert)),)

    def lower(self) -> Entry:
        root = self.launch.root
        bound = {
            var: self.forms[loop.kind]
            for role in self.launch.roles.values()
            for var, loop in role.nest.loops
            if loop.kind in self.forms
        }
        body = passes.finished(tree.substituted(_Stage(self, root, (), bound).lower(), bound))
        body = tree.replaced(body, self._reading_own_buffer) if self.pasts else body
        gathers = any(POSITION in e.nest.stage.definition.ops for e in self.launch.roles.values())
        return Entry(self.indices, tuple(self.buffers), body, gathers)


class _Stage:
    def __init__(
        self, entry: _Entry, role: Role, inherited: Sequence[Affine], bound: dict[Var, Affine]
    ) -> None:
        self.entry, self.role, self.nest, self.bound = entry, role, role.nest, bound
        self.name, self.definition = role.nest.stage.name, role.nest.stage.definition
        self.view = entry.views[self.name]
        self.guards = (*inherited, *self.nest.guards)
        # What else keeps a thread from an iteration: that it has none, of a bound loop.
        self.ranges = {
            var: affine.below(entry.forms[loop.kind], var.extent)
            for var, loop in (*self.nest.outer, *self.nest.loops)
            if loop.kind in THREADS and var.hi
        }
        self.plain = sum(loop.kind not in INTRINSICS for loop in self.nest.stage.loops)
        self.slot = Var("slot", PER_LANE_OF_TILE)
        self.in_tile: dict[Var, Affine] = {}
        self.after_iteration: dict[int, Block] = {}  # by the position of the loop
        if role.intrinsic:
            lane, slot = entry.forms[LANES], affine.of(self.slot)
            self.in_tile = tensor_cores.distribution(role, entry.views, lane, slot)

    def _tests(self, absent: set[Var]) -> tuple[Affine, ...]:
        """The conditions for a statement that is outside the loops `absent`."""
        role, place = self.role, self.nest.stage.attachment
        present = {*role.own.values(), *[var for e in self.nest.region.base for var in e.vars]}
        present |= {*role.around.values()} if place and place.after else set()
        return (
            *[guard for guard in self.guards if absent.isdisjoint(guard.vars)],
            *[test for var, test in self.ranges.items() if var in present - absent],
        )

    def _is_storer(self) -> tuple[Affine, ...]:
        role, tests = self.role, list[Affine]()
        spread = {*role.around, *role.own, *[LANES] * bool(role.intrinsic)} - {*role.reduced}
        for tag in THREADS if self.view.buffers[0].space != LOCAL else ():
            if tag not in spread:
                miss = self.entry.forms[tag] - dict(self.nest.stage.settings.storers).get(tag, 0)
                tests += [miss, -miss]
        return tuple(tests)

    def _term(self) -> Expr:
        def convert(node: Expr) -> Expr:
            if node.op != "load":
                return node
            view = self.entry.views[node.value]
            if view.home.space == FRAGMENT and any(arg.op != "index" for arg in node.args):
                raise ScheduleError(f"{self.name} gathers from the fragment {node.value}")
            extents, strides = view.home.box.extents, view.home.strides
            return flat_load(node, view.buffers, view.offset, extents, strides)

        def past_only(node: Expr) -> Expr:
            """A box that is too large may reach steps of a scan that are not yet written."""
            root = self.entry.launch.root.nest
            if node.op != "load" or node.value not in root.stage.definition.states:
                return node
            now = root.point[root.stage.definition.axes[0]]
            is_past = normal.test(now - node.args[0].value - 1)
            return normal.fold(Expr("select", node.dtype, (is_past, node, const(0, node.dtype))))

        term = normal.substitute(self.definition.term, self.nest.point)
        term = rewrite(term, past_only) if self.entry.pasts else term
        return lowered(normal.substitute(term, self.in_tile), convert)

    def _result(self, value: Expr, tests: tuple[Affine, ...]) -> Block:
        """Stores a point, or in a tensorized stage the lane's eight."""
        at = [index.substitute(self.in_tile) for index in self.nest.stored_at]
        tests = tuple([test.substitute(self.in_tile) for test in (*tests, *self._is_storer())])
        body = tree.guarded(tests, writes(self.view.buffers, self.view.offset(at), value))
        if not self.in_tile:
            return body
        pair, half = Var("pair", PER_LANE_OF_TILE // 2), Var("half", 2)
        body = tree.substituted(body, {self.slot: affine.of(pair) * 2 + affine.of(half)})
        return tree.loop(pair, UNROLL, tree.loop(half, VECTOR, body))

    def _loop(self, depth: int, body: Block) -> Block:
        var, loop = self.nest.vars[depth], self.nest.stage.loops[depth]
        if not var.hi:
            return tree.substituted(body, {var: affine.ZERO}) if self._ahead(depth) else body
        if var in self.bound:
            return body
        kind, outer_kind = loop.kind, SERIAL
        step = unrolled_copies(var.extent, loop.unroll_factor or 0)
        if kind == SERIAL and loop.unroll_factor:
            kind = HINTED
        elif kind == VECTOR:
            step, few = plan.vector_steps(self.definition.dtype, var.extent)
            outer_kind = UNROLL if few else SERIAL
        if step >= var.extent:
            return tree.loop(var, kind, body)
        outer, inner = Var(var.name, -(-var.extent // step)), Var(var.name, step)
        value = affine.of(outer) * step + affine.value_of(inner)
        body = tree.guarded(
            (affine.below(value, var.extent),), tree.substituted(body, {var: value})
        )
        return tree.loop(outer, outer_kind, tree.loop(inner, kind, body) if inner.hi else body)

    def _guests(self, depth: int) -> list[Role]:
        guests = self.entry.nests.guests_at(self.name, depth)
        return [self.entry.launch.roles[nest.stage.name] for nest in guests]

    def _ahead(self, depth: int) -> list[Role]:
        return [role for role in self._guests(depth) if role.nest.stage.settings.buffers > 1]

    def _lower_guest(self, role: Role) -> Block:
        """Lowers an attached stage. A consumer takes its host's guards; a producer has its own."""
        inner, follows = set(self.nest.vars[role.nest.depth :]), not role.nest.stage.computed_at
        inherited = [guard for guard in self.guards if follows and inner.isdisjoint(guard.vars)]
        return _Stage(self.entry, role, inherited, self.bound).lower()

    def _loops(self, start: int, stop: int, core: Callable[[], Block]) -> Block:
        """Loops `start` to `stop` around `core`, with the stages attached to them."""
        if start >= stop:
            return core()
        before: Block = ()
        after: Block = ()
        for role in self._guests(start):
            if not role.nest.stage.computed_at:
                after += self._lower_guest(role)
            elif role.nest.stage.settings.buffers == 1:
                before += self._lower_guest(role)
        body = (*before, *self._loops(start + 1, stop, core), *self._end_of_step(start), *after)
        body += self.after_iteration.get(start, ())
        if ahead := self._ahead(start):
            first, each = self._pipeline(self.nest.vars[start], ahead)
            return (*first, *self._loop(start, (*each, *body)))
        return self._loop(start, body)

    def _end_of_step(self, depth: int) -> Block:
        """A scan's barrier, unless each thread reads only what it has written itself."""
        stage, graph = self.nest.stage, self.entry.nests.graph
        if not self.definition.states or depth != scans.time_loops(stage)[-1]:
            return ()
        shares = scans.coupled_axes(graph, stage) or scans.cell(graph, stage)
        return (Call(tree.BARRIER),) if shares and self.entry.launch.threads > 1 else ()

    def _pipeline(self, var: Var, roles: list[Role]) -> tuple[Block, Block]:
        """The prologue of a loop whose producers run ahead, and the start of its body.

        One barrier says both that this iteration's buffer is full and that the last one's is free.
        """
        fetch = tuple([each for role in roles for each in self._lower_guest(role)])
        lead = self.entry.launch.buffers(roles[0]) - 1
        filled = {e for role in roles for e in self.entry.views[role.nest.stage.name].buffers}
        shared = any(buffer.space == SHARED for buffer in filled)

        def step(at: Affine, ahead: bool) -> Block:
            def deferred(e: Statement) -> Block | None:
                if isinstance(e, Store) and e.buffer in filled and e.buffer.space == SHARED:
                    return (e._replace(deferred=True, ahead=ahead),)
                return None

            body = tree.replaced(tree.substituted(fetch, {var: at}), deferred)
            real = tree.guarded((affine.below(at, var.extent),), body)
            return (*real, *[Call(tree.COMMIT)] * shared)

        first = [each for n in range(lead) for each in step(affine.constant(n), False)]
        wait = (Call(tree.WAIT, in_flight=lead - 1), Call(tree.BARRIER)) * shared
        return tuple(first), (*wait, *step(affine.of(var) + lead, True))

    def lower(self) -> Block:
        if self.definition.reducer:
            return self._reduction(self.definition.reducer)
        return self._loops(
            0, self.plain, self._copy if self.role.intrinsic == LDMATRIX else self._map
        )

    def _map(self) -> Block:
        return self._result(self._term(), self._tests(set()))

    def _for_warp(self, call: Call) -> Block:
        tests = self._tests(set())
        if any(var in test.vars for test in tests for var in self.nest.vars[self.plain :]):
            raise ScheduleError(
                f"a tile of {self.name} may be partial, and {self.role.intrinsic} takes only whole "
                "ones; to_gemm pads a contraction to fit"
            )
        return tree.guarded(tests, (call,))

    def _copy(self) -> Block:
        return self._for_warp(
            tensor_cores.load_matrix(self.entry.launch, self.role, self.entry.views)
        )

    def _reduction(self, reducer: str | Reducer) -> Block:
        entry, role, nest = self.entry, self.role, self.nest
        wide, loops = self.definition.term.dtype, nest.stage.loops
        first = min(next(n for n, loop in enumerate(loops) if loop.reduces), self.plain)
        start = min(nest.init_depth(), first)
        sums = entry.allocate(f"{self.name}'s accumulators", wide, role.accumulators, LOCAL)
        slot = affine.position(role.slots)
        tile = slot * PER_LANE_OF_TILE
        place = Accumulator(sums, tile + affine.of(self.slot) if role.intrinsic else slot)
        if isinstance(reducer, Reducer):  # two for each virtual thread, since those take turns
            aside = affine.position(role.virtual) * 2
            spares = entry.allocate(f"{self.name}'s spares", wide, aside.hi + 2, LOCAL)
            place = place._replace(spares=spares, aside=aside)
        inner = [n for n in range(first, self.plain) if loops[n].spatial]

        def update() -> Block:
            if role.intrinsic:
                return self._for_warp(tensor_cores.multiply(role, entry.views, (sums[0], tile)))
            stores = place.set_to(combined(reducer, place.value, self._term()))
            return tree.guarded(self._tests(set()), stores)

        def each_point(body: Block) -> Block:
            for depth in reversed(inner):
                body = self._loop(depth, body)
            return body

        def each_slot(body: Block, inside: int = first) -> Block:
            body = tree.loop(self.slot, UNROLL, body) if role.intrinsic else body
            for depth in reversed(inner):
                if (var := nest.vars[depth]) in role.slots and depth > inside:
                    kind = loops[depth].kind
                    body = tree.loop(var, kind if kind in (SERIAL, VTHREAD) else UNROLL, body)
            return body

        blocks = totals.of(entry.nests.graph, role, place, entry.allocate)
        if blocks:
            self.after_iteration[blocks.depth] = tree.guarded(
                (blocks.ended,), each_slot(blocks.add_block(), blocks.depth)
            )

        def reduced() -> Block:
            body = self._loops(first, self.plain, update)
            body += each_slot(blocks.finish()) if blocks else ()
            if role.reduced:
                size, name = entry.launch.exchanged(role), f"{self.name}'s partial results"
                meeting = entry.allocate(name, wide, size, SHARED) if size else []
                body += exchange.all_reduce(
                    entry.launch, role, entry.forms, place, each_slot, meeting
                )
            summed = {var for var, loop in nest.loops if loop.reduces}
            return (*body, *each_point(self._result(place.value, self._tests(summed))))

        def initialised() -> Block:
            nothing = start_of(reducer, wide)
            fill = _filled(sums, nothing)
            fill += _filled(blocks.total.buffers, nothing) if blocks else ()
            return (*fill, *self._loops(start, first, reduced))

        return self._loops(0, start, initialised)


def lower(nests: LoopNest, target: CudaTarget) -> Program:
    nests = pragmas.applied(nests)
    graph, views, names = nests.graph, dict[str, View](), dict[Buffer, str]()
    labels = [graph.workload.names[t] for t in graph.workload.inputs + graph.workload.outputs]
    for name, label in zip((*graph.inputs, *graph.outputs), labels, strict=True):
        shape, dtype = graph.tensor_type(name)
        home = plan.argument_home(shape)
        buffer = Buffer(dtype, home.size, GLOBAL)
        views[name], names[buffer] = View(name, [buffer], home), label
    entries = []
    for launch in plan.launches(nests):
        plan.check_limits(launch, target)
        entries.append(_Entry(nests, launch, views, names).lower())
        advice = "give unroll a factor, or use fewer virtual threads"
        tree.require_compilable(launch.root.nest.stage.name, entries[-1].body, tree.STATIC, advice)
    return Program(tuple([b for b in names if b.space == GLOBAL]), names, tuple(entries))
