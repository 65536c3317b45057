"""Builds the tree of loops, guards and stores from the inferred bounds.

Reading guide. A stage's loops become `Level`s: a loop of extent 1 has none, and one that is wider
than a vector, or unrolled by a factor, has two. Each guard limits the deepest level that it
mentions, and in a weaker form the levels outside, so that a tail costs no empty iterations.

A reduction always goes through registers. They are loaded as far out as the loops inside allow,
which is while those are reduction loops, or unrolled or vectorized:

    acc[tile] = identity if this is the first pass else C[tile]
    for k: acc[tile] += term
    C[tile] = acc[tile]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.errors import ScheduleError
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.dtypes import BYTES, identity
from metaschedule.codegen.language.expr import Expr, cast, const, rewrite
from metaschedule.codegen.lowering import tree
from metaschedule.codegen.lowering.tree import Block, Buffer, For, If, Program, Registers, Store
from metaschedule.codegen.lowering.values import combined, flat_load, load_from
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.bounds import Box, LoopNest, Nest, pitches, whole
from metaschedule.codegen.schedule.stage import (
    FRAGMENT,
    LOCAL,
    PARALLEL,
    PLAIN,
    SERIAL,
    UNROLL,
    VECTOR,
    Loop,
    Stage,
)
from metaschedule.codegen.target import Target

MAX_UNROLLED_STORES = 16384
MAX_ACCUMULATORS = 64
MAX_UNROLLED_VECTORS = 8  # a longer vectorized loop stays a loop, over vectors
MAX_FOLD = 128  # neighbours that are reduced as one vector
MAX_STACK_BYTES = 64 * 1024  # for all of a kernel's local buffers


class Level(NamedTuple):
    var: Var
    kind: str
    loop: Loop
    depth: int  # the position of `loop` in its stage


class View(NamedTuple):
    """A buffer that holds a box of a tensor, once for each lane if it is inside a vector loop."""

    buffer: Buffer
    box: Box
    strides: Sequence[int]
    lane: Var | None = None

    def offset(self, indices: Sequence[Affine]) -> Affine:
        local = [index - base for index, base in zip(indices, self.box.base, strict=True)]
        offset = affine.strided(local, self.strides)
        return offset * self.lane.extent + affine.of(self.lane) if self.lane else offset


def _without_quotient(test: Affine, var: Var) -> Affine:
    """`x // n + r >= 0` is `x + n*r >= 0`, which moves by a constant stride from lane to lane."""
    atoms = [atom for atom in test.terms if var in atom.vars]
    if len(atoms) == 1 and isinstance(part := atoms[0], Part) and part.is_quotient:
        k = test.terms[part]
        if abs(k) == 1:
            rest = test.plus(affine.of(part), -k) * part.by
            return _without_quotient(
                rest + part.arg if k > 0 else rest - part.arg + part.by - 1, var
            )
    return test


class _Program:
    """What the stages share: buffers, and the fate of the loops entered so far."""

    def __init__(self, nests: LoopNest, target: Target) -> None:
        self.nests = nests
        self.target = target
        self.values: dict[Var, Affine] = {}  # loops that became two levels
        self.lanes: dict[Var, Var] = {}  # loops that run in lanes, and the variable for those
        self.threaded: set[Var] = set()
        self.temporaries: list[Buffer] = []
        self.views: dict[str, View] = {}
        graph = nests.graph
        for name in (*graph.inputs, *graph.outputs):
            shape, dtype = graph.tensor_type(name)
            buffer = Buffer(dtype, math.prod(shape), tree.ARGUMENT)
            self.views[name] = View(buffer, whole(shape), pitches(shape)[1:])
        self.arguments = tuple(view.buffer for view in self.views.values())

    def allocate(self, dtype: str, box: Box, outer: Sequence[Var], stage: Stage | None) -> View:
        """For a stage's results, or else for its partial ones."""
        lane = next((self.lanes[var] for var in outer if var in self.lanes), None)
        size, *strides = pitches(box.extents, stage.settings.alignments if stage else ())
        size *= lane.extent if lane else 1
        used = sum(each.nbytes for each in self.temporaries if each.space == tree.STACK)
        fits = stage and stage.scope == LOCAL and used + size * BYTES[dtype] <= MAX_STACK_BYTES
        private = not self.threaded.isdisjoint(outer)
        self.temporaries.append(Buffer(dtype, size, tree.STACK if fits else tree.SCRATCH, private))
        base = tuple(each.substitute(self.values) for each in box.base)
        return View(self.temporaries[-1], Box(base, box.extents), strides, lane)

    def view(self, name: str) -> View:
        if name not in self.views:
            stage, (box, outer) = self.nests[name].stage, self.nests.storage(name)
            around = [var for var, _ in outer]
            self.views[name] = self.allocate(stage.definition.dtype, box, around, stage)
        return self.views[name]

    def flat_load(self, load: Expr) -> Expr:
        view = self.view(load.value)
        strides = [each * (view.lane.extent if view.lane else 1) for each in view.strides]
        return flat_load(load, view.buffer, view.offset, view.box.extents, strides)


class _Stage:
    def __init__(self, program: _Program, nest: Nest) -> None:
        self.program = program
        self.nest = nest
        self.definition = nest.stage.definition
        self.outer = [var for var, _ in nest.outer]
        self.lane = next((program.lanes[var] for var in self.outer if var in program.lanes), None)
        self.levels: list[Level] = []
        tails = self._make_levels()
        self.indices = [index.substitute(program.values) for index in nest.stored_at]
        guards = [guard.substitute(program.values) for guard in nest.guards] + tails
        self.guards = affine.undecided(map(self._for_lanes, guards))
        self.guests = [program.nests[g.name] for g in program.nests.graph.guests(nest.stage.name)]

    def _for_lanes(self, test: Affine) -> Affine:
        return _without_quotient(test, self.lane) if self.lane else test

    def _make_levels(self) -> list[Affine]:
        """Returns the guards that splitting loops in two has made necessary."""
        program, nest = self.program, self.nest
        loops = [(n, v, nest.stage.loops[n]) for n, v in enumerate(nest.vars) if v.extent > 1]
        vectors = [var for _, var, loop in loops if loop.kind == VECTOR]
        in_lanes = self.lane is not None
        in_threads = not program.threaded.isdisjoint(self.outer)
        tails = []
        for depth, var, loop in loops:
            kind, step = loop.kind, loop.unroll_factor or var.extent
            if kind == VECTOR and (in_lanes or var is not vectors[-1]):
                kind, step = UNROLL, MAX_UNROLLED_VECTORS
            elif kind == VECTOR:
                step = program.target.lanes(self.definition.dtype)
            elif kind == PARALLEL and (in_lanes or in_threads):
                kind = SERIAL
            elif kind == PARALLEL:
                program.threaded.add(var)
                in_threads = True
            inner = var
            if step < var.extent:
                outer, inner = Var(var.name, -(-var.extent // step)), Var(var.name, step)
                short = kind == VECTOR and outer.extent <= MAX_UNROLLED_VECTORS
                self.levels.append(Level(outer, UNROLL if short else SERIAL, loop, depth))
                program.values[var] = affine.of(outer) * step + affine.of(inner)
                tails.append(affine.below(program.values[var], var.extent))
            self.levels.append(Level(inner, kind, loop, depth))
            if kind == VECTOR:
                self.lane = program.lanes[var] = inner
                in_lanes = True
        return tails

    def _limits(
        self, level: Level, inside: Sequence[Level], absent: set[Var]
    ) -> tuple[Affine, ...]:
        deeper = {each.var for each in inside}
        limits = []
        for guard in self.guards:
            used = guard.vars
            if level.var in used and absent.isdisjoint(used):
                if deeper.isdisjoint(used):
                    limits.append(guard)
                elif level.kind not in tree.STATIC:
                    base, extent = guard.sweep(deeper)
                    limits.append(base + (extent - 1))
        return affine.undecided(limits)

    def _each_point(self, depth: int, body: Block) -> Block:
        """`body` under the data-parallel loops from `depth` on."""
        inside = [level for level in self.levels if level.depth >= depth]
        absent = {level.var for level in inside if not level.loop.spatial}
        levels = [level for level in inside if level.loop.spatial]
        for n in reversed(range(len(levels))):
            limits = self._limits(levels[n], levels[n + 1 :], absent)
            body = (For(levels[n].var, levels[n].kind, limits, body),)
        return body

    def _loops(self, start: int, stop: int, core: Callable[[], Block]) -> Block:
        """Loops `start` to `stop` around `core`, with the stages attached to them."""
        if start == stop:
            return core()
        before: Block = ()
        after: Block = ()
        for guest in self.guests:
            if guest.depth == start + 1 and guest.stage.attachment:
                block = _Stage(self.program, guest).lower()
                if guest.stage.attachment.after:
                    after += block
                else:
                    before += block
        body = (*before, *self._loops(start + 1, stop, core), *after)
        for n in reversed(range(len(self.levels))):
            level = self.levels[n]
            if level.depth == start:
                limits = self._limits(level, self.levels[n + 1 :], set())
                body = (For(level.var, level.kind, limits, body),)
        return body

    def _term(self) -> Expr:
        def convert(node: Expr) -> Expr:
            if node.op == "test":
                return normal.test(self._for_lanes(node.value))
            return self.program.flat_load(node) if node.op == "load" else node

        # In two steps: indices simplify best by the loops' true extents, which a split rounds up.
        term = normal.substitute(self.definition.term, self.nest.point)
        return rewrite(normal.substitute(term, self.program.values), convert)

    def lower(self) -> Block:
        view = self.program.view(self.nest.stage.name)
        if self.definition.reducer:
            body = self._reduction(self.definition.reducer, view)
        else:
            store = Store(view.buffer, view.offset(self.indices), self._term())
            body = self._loops(0, len(self.nest.vars), lambda: (store,))
        own = {level.var for level in self.levels}
        tests = tuple(guard for guard in self.guards if own.isdisjoint(guard.vars))
        return (If(tests, body),) if tests else body

    def _register_depth(self, least: int) -> int:
        """The loop in front of which the accumulators are loaded."""
        depth, count = len(self.nest.vars), 1
        for loop in reversed(range(least, depth)):
            for level in self.levels:
                if level.depth == loop and level.loop.spatial:
                    count *= level.var.extent if level.kind == UNROLL else 1
                    fixed = level.kind in tree.STATIC and not level.loop.reduces
                    if not fixed or count > MAX_ACCUMULATORS:
                        return depth
            if self.nest.stage.loops[loop].reduces:
                depth = loop
        return depth

    def _folds(self, term: Expr) -> bool:
        """Whether the innermost loop is a short unrolled reduction over neighbours in memory."""
        if self.lane or not self.levels or term.op != "load" or len(term.args) > 1:
            return False
        var, kind, loop, depth = self.levels[-1]
        return (
            kind == UNROLL
            and not loop.spatial
            and var.extent.bit_count() == 1
            and 4 <= var.extent <= MAX_FOLD
            and term.args[0].value.stride(var) == 1
            and not any(var in guard.vars for guard in self.guards)
            and not any(guest.depth > depth for guest in self.guests)
        )

    def _update(self, reducer: str, registers: Buffer, slot: Affine) -> Store:
        term = self._term()
        if self._folds(term):
            term = Expr("fold", term.dtype, (term,), (reducer, self.levels.pop().var))
        return Store(registers, slot, combined(reducer, load_from(registers, slot), term))

    def _reduction(self, reducer: str, result: View) -> Block:
        nest, stage = self.nest, self.nest.stage
        wide = self.definition.term.dtype
        start = const(identity(reducer, wide), wide)
        init_depth = nest.init_depth()
        first_depth = next(n for n, loop in enumerate(stage.loops) if loop.reduces)
        depth = self._register_depth(first_depth)
        passes = [e for e in self.levels if e.depth < depth and e.loop.reduces]
        # Under a loop that is both kinds, a point's first visit is not where the others are 0.
        separate = stage.init_before is not None or any(e.loop.spatial for e in passes)
        partial = result
        if wide != result.buffer.dtype and (passes or separate):
            around = [*self.outer, *nest.vars[:init_depth]]
            partial = self.program.allocate(wide, nest.box(init_depth), around, None)
        offset = partial.offset(self.indices)

        tile = [
            e.var for e in self.levels if e.depth >= depth and e.loop.spatial and e.kind == UNROLL
        ]
        extents = [var.extent for var in tile]
        slot = affine.flatten(map(affine.of, tile), extents)
        registers = Buffer(wide, math.prod(extents), tree.REGISTER)

        def in_registers() -> Block:
            fresh = self._each_point(depth, (Store(registers, slot, start),))
            resumed = self._each_point(
                depth, (Store(registers, slot, load_from(partial.buffer, offset)),)
            )
            fill = resumed if separate else fresh
            if passes and not separate:
                first = Affine({level.var: -1 for level in passes})
                fill = (If((first,), fresh, resumed),)
            update = self._update(reducer, registers, slot)
            work = self._loops(depth, len(nest.vars), lambda: (update,))
            value = cast(load_from(registers, slot), partial.buffer.dtype)
            drain = self._each_point(depth, (Store(partial.buffer, offset, value),))
            return (Registers(registers, (*fill, *work, *drain)),)

        def reduced() -> Block:
            body = self._loops(first_depth, depth, in_registers)
            if partial is result:
                return body
            value = cast(load_from(partial.buffer, offset), result.buffer.dtype)
            store = Store(result.buffer, result.offset(self.indices), value)
            return (*body, *self._each_point(first_depth, (store,)))

        def initialised() -> Block:
            init = self._each_point(init_depth, (Store(partial.buffer, offset, start),))
            return (*(init if separate else ()), *self._loops(init_depth, first_depth, reduced))

        return self._loops(0, init_depth, initialised)


def _require_for_cpu(stage: Stage, target: Target) -> None:
    uses = [e.kind for e in stage.loops if e.kind not in (SERIAL, PARALLEL, VECTOR, UNROLL)]
    uses += ["a fragment"] * (stage.scope == FRAGMENT)
    primitives = ("double_buffer", "env_threads", "set_store_predicate")
    settings = zip(primitives, stage.settings[1:], PLAIN[1:], strict=True)
    uses += [name for name, value, plain in settings if value != plain]
    if uses:
        raise ScheduleError(f"{stage.name} uses {uses[0]}, which needs a CUDA target, not {target}")


def build_tree(nests: LoopNest, target: Target) -> Program:
    for stage in nests.graph.stages.values():
        _require_for_cpu(stage, target)
    program = _Program(nests, target)
    nests.all()
    body: Block = ()
    for root in legality.root_order(nests.graph):
        body += _Stage(program, nests[root]).lower()
    if (size := tree.unrolled_size(body)) > MAX_UNROLLED_STORES:
        raise ScheduleError(
            f"the schedule unrolls to {size} statements, and the limit is {MAX_UNROLLED_STORES}; "
            "give unroll a factor"
        )
    return Program(program.arguments, tuple(program.temporaries), body)
