"""Builds the tree of loops, guards and stores from the inferred bounds.

Reading guide. `build_tree` lowers each root with a `_Stage`, which lowers its guests in turn. A
stage's loops become `Level`s: a loop of extent 1 has none, and one that is wider than a vector, or
unrolled by a factor, has two. Each guard limits the deepest level that it mentions, and in a weaker
form the levels outside, so that a tail costs no empty iterations.

A reduction always accumulates in registers. They are loaded as far out as possible, which is for as
long as the loops inside are reduction loops, or unrolled or vectorized. A *pass* is one iteration
of the reduction loops that remain outside:

    acc[tile] = identity if this is the first pass else C[tile]
    for k: acc[tile] += term
    C[tile] = acc[tile]

In a sum that is too long for that to be accurate (see `summation`), each pass is one block:

    acc[tile] = identity
    for k: acc[tile] += term
    total[tile] = acc[tile] if this is the first pass else total[tile] + acc[tile]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.dtypes import fields
from metaschedule.codegen.language.expr import POSITION, Expr, Reducer, start_of
from metaschedule.codegen.lowering import summation, tree, unrolling
from metaschedule.codegen.lowering.skipping import skipping
from metaschedule.codegen.lowering.storage import Storage, View, prefetches
from metaschedule.codegen.lowering.streaming import streaming
from metaschedule.codegen.lowering.tree import Block, Buffer, For, If, Program, Registers
from metaschedule.codegen.lowering.values import Accumulator, combined, load_from, lowered, writes
from metaschedule.codegen.schedule import legality, padding, precompute
from metaschedule.codegen.schedule.bounds import LoopNest, Nest
from metaschedule.codegen.schedule.primitives import pragmas, prefetching, tensorizing
from metaschedule.codegen.schedule.stage import (
    FRAGMENT,
    PARALLEL,
    REPLACED,
    SERIAL,
    UNROLL,
    VECTOR,
    Loop,
    Stage,
)
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import ScheduleError


class Level(NamedTuple):
    var: Var
    kind: str
    loop: Loop
    depth: int  # the position of `loop` in its stage


def _without_quotient(test: Affine, var: Var) -> Affine:
    """Rewrites `x // n + r >= 0` as `x + n*r >= 0`, which has a constant stride in `var`."""
    atoms = [atom for atom in test.terms if var in atom.vars]
    if len(atoms) == 1 and isinstance(part := atoms[0], Part) and part.is_quotient:
        k = test.terms[part]
        if abs(k) == 1:
            rest = test.plus(affine.of(part), -k) * part.by
            return _without_quotient(
                rest + part.arg if k > 0 else rest - part.arg + part.by - 1, var
            )
    return test


def _spares(dtype: str) -> list[Buffer]:
    """Returns registers that hold all the new fields of a record before any is overwritten."""
    return [Buffer(each, 1, tree.REGISTER) for each in fields(dtype) if "," in dtype]


class _Stage:
    def __init__(self, program: Storage, nest: Nest) -> None:
        self.program = program
        self.nest = nest
        self.definition = nest.stage.definition
        self.outer = [var for var, _ in nest.outer]
        self.lane = next((program.lanes[var] for var in self.outer if var in program.lanes), None)
        self.levels: list[Level] = []
        self.block_levels: list[Level] = []  # these enclose the registers, whatever their depth
        tails = self._make_levels()
        self.register_depth = 0
        self.total_type: str | None = None  # of a sum that is added up in blocks
        if self.definition.reducer and not nest.stage.settings.intrinsic:
            tails = self._plan_registers(tails)
        self.indices = [index.substitute(program.values) for index in nest.stored_at]
        guards = [guard.substitute(program.values) for guard in nest.guards] + tails
        self.guards = affine.undecided(map(self._for_lanes, guards))
        self.guests = [program.nests[g.name] for g in program.nests.graph.guests(nest.stage.name)]
        self.fetches = prefetching.fetches(program.nests, nest.stage.name)

    def _for_lanes(self, test: Affine) -> Affine:
        return _without_quotient(test, self.lane) if self.lane else test

    def _make_levels(self) -> list[Affine]:
        """Fills `levels`, and returns the guards for the loops that became two levels."""
        program, nest = self.program, self.nest
        loops = [(n, v, nest.stage.loops[n]) for n, v in enumerate(nest.vars) if v.extent > 1]
        vectors = [var for _, var, loop in loops if loop.kind == VECTOR]
        in_lanes = self.lane is not None
        in_threads = not program.threaded.isdisjoint(self.outer)
        tails = []
        for depth, var, loop in loops:
            kind = loop.kind
            step = unrolling.unrolled_copies(var.extent, loop.unroll_factor or 0)
            if kind == VECTOR and (in_lanes or var is not vectors[-1]):
                kind, step = UNROLL, unrolling.MAX_UNROLLED_VECTORS
            elif kind == VECTOR:
                step = program.target.lanes(self.definition.dtype)
            elif kind == SERIAL and loop.unroll_factor:
                kind = tree.HINTED
            elif kind == REPLACED or (kind == PARALLEL and (in_lanes or in_threads)):
                kind = SERIAL
            elif kind == PARALLEL:
                program.threaded.add(var)
                in_threads = True
            inner = var
            if step < var.extent:
                outer, inner = Var(var.name, -(-var.extent // step)), Var(var.name, step)
                short = kind == VECTOR and unrolling.unrolls_vectors(var.extent, step)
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
        """Wraps `body` in the data-parallel loops from `depth` inward."""
        inside = [level for level in self.levels if level.depth >= depth]
        absent = {level.var for level in inside if not level.loop.spatial}
        levels = [level for level in inside if level.loop.spatial]
        for n in reversed(range(len(levels))):
            limits = self._limits(levels[n], levels[n + 1 :], absent)
            body = (For(levels[n].var, levels[n].kind, body, limits),)
        return body

    def _loops(self, start: int, stop: int, core: Callable[[], Block]) -> Block:
        """Wraps `core()` in the loops from `start` to `stop`, with their guests and prefetches."""
        if start == stop:
            return core()
        before: Block = ()
        after: Block = ()
        for fetch in self.fetches:
            if fetch.position == start:
                before += prefetches(self.program, fetch, self.nest.vars[start])
        for guest in self.program.nests.guests_at(self.nest.stage.name, start):
            if guest.stage.computed_at:
                before += _Stage(self.program, guest).lower()
            else:
                after += _Stage(self.program, guest).lower()
        body = (*before, *self._loops(start + 1, stop, core), *after)
        own = [e for e in self.levels if e.depth == start and e not in self.block_levels]
        return self._streamed(start, self._under(own, body))

    def _streamed(self, depth: int, loop: Block) -> Block:
        """Adds the prefetches that the loop's pragma asks for, unless it is under a vector loop."""
        nest, program = self.nest, self.program
        if (pragmas.STREAM_CONSTANTS, 1) not in nest.stage.loops[depth].pragmas:
            return loop
        if any(each.kind == VECTOR for _, each in (*nest.outer, *nest.loops[:depth])):
            return loop
        return streaming(loop, program.packed(), program.target.caches[1] // 2)

    def _inside_border(self) -> list[Affine]:
        """The conditions without which a term is zero, if such terms are to be skipped."""
        nest, program = self.nest, self.program
        options = dict(each for _, loop in (*nest.outer, *nest.loops) for each in loop.pragmas)
        if not options.get(pragmas.SKIP_PADDING):
            return []
        tests = padding.inside_border(program.nests.graph, nest.stage.name)
        return [each.substitute(nest.point).substitute(program.values) for each in tests]

    def _under(self, levels: Sequence[Level], body: Block) -> Block:
        for n in reversed(range(len(self.levels))):
            if (level := self.levels[n]) in levels:
                limits = self._limits(level, self.levels[n + 1 :], set())
                body = (For(level.var, level.kind, body, limits),)
        return body

    def _term(self) -> Expr:
        def convert(node: Expr) -> Expr:
            if node.op == "test":
                return normal.test(self._for_lanes(node.value))
            return self.program.flat_load(node) if node.op == "load" else node

        # In two steps: indices simplify best by the loops' true extents, which a split rounds up.
        term = normal.substitute(self.definition.term, self.nest.point)
        return lowered(normal.substitute(term, self.program.values), convert)

    def lower(self) -> Block:
        view = self.program.view(self.nest.stage.name)
        if self.nest.stage.settings.intrinsic:
            body = self._tensorized(view)
        elif self.definition.reducer:
            body = self._reduction(self.definition.reducer, view)
        else:
            stores = writes(view.buffers, view.offset(self.indices), self._term())
            body = self._loops(0, len(self.nest.vars), lambda: stores)
        own = {level.var for level in self.levels}
        tests = tuple(guard for guard in self.guards if own.isdisjoint(guard.vars))
        return (If(tests, body),) if tests else body

    def _tensorized(self, view: View) -> Block:
        """A call for each whole tile, and plain loops for one that a guard cuts short."""
        nest, program, reducer = self.nest, self.program, self.definition.reducer
        depth, operands, whole = tensorizing.match(program.nests, nest.stage.name, program.offset)
        offset, value = view.offset(self.indices), self._term()
        inputs = [load_from(program.view(e.tensor).buffers, e.start) for e in operands[:-1]]
        callee = nest.stage.settings.intrinsic, tuple([each.strides for each in operands])
        call = Expr(tree.CALL, value.dtype, tuple(inputs), callee)
        tile: Block = writes(view.buffers, operands[-1].start, call)
        if reducer:
            value = combined(reducer, load_from(view.buffers, offset), value)
        if whole:
            plain = self._loops(depth, len(nest.vars), lambda: writes(view.buffers, offset, value))
            tile = (If(tuple([test.substitute(program.values) for test in whole]), tile, plain),)
        if not reducer:
            return self._loops(0, depth, lambda: tile)
        start, identity = min(nest.init_depth(), depth), start_of(reducer, value.dtype)
        init = self._each_point(start, writes(view.buffers, offset, identity))
        return self._loops(0, start, lambda: (*init, *self._loops(start, depth, lambda: tile)))

    def _register_depth(self, least: int) -> int:
        """Returns the position of the loop in front of which the accumulators are loaded."""
        depth, count = len(self.nest.vars), 1
        for loop in reversed(range(least, depth)):
            for level in self.levels:
                if level.depth == loop and level.loop.spatial:
                    count *= level.var.extent if level.kind == UNROLL else 1
                    fixed = level.kind in tree.STATIC and not level.loop.reduces
                    if not unrolling.holds_accumulators(fixed, count):
                        return depth
            if self.nest.stage.loops[loop].reduces:
                depth = loop
        return depth

    def _plan_registers(self, tails: list[Affine]) -> list[Affine]:
        """Decides where the accumulators are loaded, and whether the sum needs blocks.

        Returns `tails`, with the guard that splitting a loop into blocks may add.
        """
        first = next(n for n, loop in enumerate(self.nest.stage.loops) if loop.reduces)
        self.register_depth = self._register_depth(first)
        summed = [level for level in self.levels if level.loop.reduces]
        terms = math.prod([level.var.extent for level in summed])
        limit = summation.exceeded_limit(self.program.nests.graph, self.definition, terms)
        if limit is None:
            return tails
        held = [level for level in summed if level.depth >= self.register_depth]
        if math.prod([level.var.extent for level in held]) > limit.block:
            position, steps = limit.cut([level.var.extent for level in held])
            self.register_depth = held[position].depth
            self.block_levels = [e for e in held[:position] if e.depth == self.register_depth]
            tails = self._split_into_blocks(held[position], steps, tails)
        blocks = math.prod([level.var.extent for level in self._passes()])
        block = math.prod([e.var.extent for e in self.levels if e.loop.reduces]) // blocks
        self.total_type = limit.total_type(self.definition.term.dtype, block, blocks)
        return tails

    def _split_into_blocks(self, level: Level, most: int, tails: list[Affine]) -> list[Affine]:
        """Splits `level` into runs of at most `most` iterations, evenly if that can be done."""
        var, values = level.var, self.program.values
        if most == 1:
            self.block_levels.append(level)
            return tails
        steps = next((n for n in range(most, max(most // 4, 1), -1) if not var.extent % n), most)
        outer, inner = Var(var.name, -(-var.extent // steps)), Var(var.name, steps)
        position, value = self.levels.index(level), affine.of(outer) * steps + affine.of(inner)
        self.block_levels.append(level._replace(var=outer, kind=SERIAL))
        self.levels[position : position + 1] = self.block_levels[-1], level._replace(var=inner)
        whole = self.nest.vars[level.depth]
        values[whole] = values.get(whole, affine.of(whole)).substitute({var: value})
        return [*[tail.substitute({var: value}) for tail in tails], affine.below(value, var.extent)]

    def _passes(self) -> list[Level]:
        """The reduction's levels outside the registers."""
        outside = [e for e in self.levels if e.depth < self.register_depth and e.loop.reduces]
        return outside + self.block_levels

    def _folds(self, term: Expr) -> bool:
        """Whether the innermost loop is a short unrolled reduction over neighbours in memory."""
        if self.lane or not self.levels or term.op != "load" or len(term.args) > 1:
            return False
        var, kind, loop, depth = self.levels[-1]
        return (
            kind == UNROLL
            and not loop.spatial
            and unrolling.folds(var.extent)
            and term.args[0].value.stride(var) == 1
            and not any(var in guard.vars for guard in self.guards)
            and not any(guest.depth > depth for guest in self.guests)
            and not any(fetch.position >= depth for fetch in self.fetches)
        )

    def _update(self, reducer: str | Reducer, total: Accumulator) -> Block:
        term = self._term()
        if isinstance(reducer, str) and self._folds(term):
            term = Expr("fold", term.dtype, (term,), (reducer, self.levels.pop().var))
        return total.set_to(combined(reducer, total.value, term))

    def _reduction(self, reducer: str | Reducer, result: View) -> Block:
        nest, stage = self.nest, self.nest.stage
        wide = self.definition.term.dtype
        start = start_of(reducer, wide)
        init_depth = nest.init_depth()
        first_depth = next(n for n, loop in enumerate(stage.loops) if loop.reduces)
        depth, passes, kept = self.register_depth, self._passes(), self.total_type or wide
        # A loop that is both spatial and reducing hides the first pass, so initialise separately.
        separate = stage.init_before is not None or any(e.loop.spatial for e in passes)
        partial = result
        if kept != self.definition.dtype and (passes or separate):
            around = [*self.outer, *nest.vars[:init_depth]]
            partial = self.program.allocate(kept, nest.box(init_depth), around, None)
        offset = partial.offset(self.indices)

        tile = [
            e.var for e in self.levels if e.depth >= depth and e.loop.spatial and e.kind == UNROLL
        ]
        slot, count = affine.position(tile), math.prod([var.extent for var in tile])
        registers = [Buffer(each, count, tree.REGISTER) for each in fields(wide)]
        running = Accumulator(registers, slot, _spares(wide))
        total = Accumulator(partial.buffers, offset, _spares(kept) if self.total_type else [])

        def by_pass(first: Block, later: Block) -> Block:
            """Runs `first` over the tile in the first pass, and `later` in the other passes."""
            once, again = self._each_point(depth, first), self._each_point(depth, later)
            if passes and not separate:
                return (If((Affine({level.var: -1 for level in passes}),), once, again),)
            return again if separate else once

        def in_registers() -> Block:
            fresh = writes(registers, slot, start)
            stored = writes(total.buffers, offset, running.value)
            if self.total_type:
                fill = self._each_point(depth, fresh)
                added = summation.with_block(reducer, total.value, running.value)
                drain = by_pass(stored, total.set_to(added))
            else:
                fill = by_pass(fresh, writes(registers, slot, total.value))
                drain = self._each_point(depth, stored)
            update = self._update(reducer, running)
            work = self._loops(depth, len(nest.vars), lambda: update)
            work = skipping(work, self._inside_border(), self.lane)
            held = Registers((*registers, *running.spares, *total.spares), (*fill, *work, *drain))
            return self._under(self.block_levels, (held,))

        def reduced() -> Block:
            body = self._loops(first_depth, depth, in_registers)
            if partial is result:
                return body
            stores = writes(result.buffers, result.offset(self.indices), total.value)
            return (*body, *self._each_point(first_depth, stores))

        def initialised() -> Block:
            init = self._each_point(init_depth, writes(partial.buffers, offset, start))
            return (*(init if separate else ()), *self._loops(init_depth, first_depth, reduced))

        return self._loops(0, init_depth, initialised)


def _require_for_cpu(stage: Stage, target: CpuTarget) -> None:
    kinds, settings = (SERIAL, PARALLEL, VECTOR, UNROLL, REPLACED), stage.settings
    uses = [loop.kind for loop in stage.loops if loop.kind not in kinds]
    uses += ["a fragment"] * (stage.scope == FRAGMENT) + ["double_buffer"] * (settings.buffers > 1)
    uses += ["env_threads"] * len(settings.threads)
    uses += ["set_store_predicate"] * len(settings.storers)
    if uses:
        raise ScheduleError(f"{stage.name} uses {uses[0]}, which needs a CUDA target, not {target}")


def _nests(program: Storage, roots: Sequence[str]) -> tuple[tuple[Buffer, ...], Block]:
    """Lowers `roots`. Returns the temporaries that they allocate, and their code."""
    count, body = len(program.temporaries), list[tree.Statement]()
    for root in roots:
        nest = _Stage(program, program.nests[root]).lower()
        tree.require_compilable(root, nest, (UNROLL,), "give unroll a factor")
        body += nest
    return tuple(program.temporaries[count:]), tuple(body)


def _packing(program: Storage, roots: Sequence[str]) -> tree.Packing:
    graph, (temporaries, body) = program.nests.graph, _nests(program, roots)
    pairs = zip(program.arguments, graph.workload.inputs, strict=False)
    kept = program.packed()
    return tree.Packing(
        tuple(buffer for buffer, tensor in pairs if tensor.constant),
        tuple(each for each in kept if each.space != tree.ARGUMENT),
        tuple(each for each in kept if each.space == tree.ARGUMENT),
        tuple(each for each in temporaries if each not in kept),
        body,
    )


def build_tree(nests: LoopNest, target: CpuTarget) -> Program:
    for stage in nests.graph.stages.values():
        _require_for_cpu(stage, target)
    program = Storage(nests, target)
    nests.all()
    known, roots = precompute.precomputed(nests.graph), legality.root_order(nests.graph)
    packing = _packing(program, [each for each in roots if each in known]) if known else None
    temporaries, body = _nests(program, [each for each in roots if each not in known])
    gathers = any(POSITION in stage.definition.ops for stage in nests.graph.stages.values())
    return Program(program.arguments, temporaries, body, packing, gathers)
