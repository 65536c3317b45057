"""The loops around a stage's statement, as one thread runs them once they are unrolled."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.cuda.plan import WARP, Role, vector_steps
from metaschedule.codegen.cuda.views import held_by
from metaschedule.codegen.lowering.unrolling import unrolled_copies
from metaschedule.codegen.schedule.stage import (
    BLOCKS,
    FRAGMENT,
    INTRINSICS,
    LDMATRIX,
    LOCAL,
    THREADS,
    UNROLL,
    VECTOR,
    VTHREAD,
)
from metaschedule.cost_model.features.cuda import warp

LANE, _PAIR, _HALF = Var("lane", WARP), Var("pair", 4), Var("half", 2)
_STORER = Var("storer", 1)  # of threads that hold the same result, one stores it
_HELD = held_by(affine.of(LANE), affine.of(_PAIR) * 2 + affine.of(_HALF))


class Level(NamedTuple):
    var: Var
    copies: int  # of the statement that it unrolls to
    depth: int  # how many of the schedule's loops are outside it
    reduces: bool = False

    @property
    def turns(self) -> int:
        """The iterations of the loop that is left after unrolling."""
        return -(-self.var.extent // self.copies)


class Statement:
    """The loops, threads and guards around one statement of a stage.

    `levels` are the loops that a thread runs in sequence, outermost first, with virtual threads
    among the last. With `result`, this is the statement that stores a reduction's result.
    """

    def __init__(self, role: Role, block: tuple[int, ...], result: bool = False) -> None:
        nest = role.nest
        self.block, self.outer = block, len(nest.outer)
        self.levels: list[Level] = []
        self.tile: list[Var] = []  # the data-parallel loops that are tensorized
        self.vector: Var | None = None
        bound, summed = list[tuple[Var, int]](), set[Var]()
        loops = [*nest.outer, *nest.loops]
        for depth, (var, loop) in enumerate(loops):
            own, kind = depth >= self.outer, loop.kind
            if not var.hi or kind == VTHREAD or kind in BLOCKS:
                continue
            if own and result and loop.reduces:
                summed.add(var)
            elif kind in THREADS:
                if own or role.around.get(kind) is var:
                    bound.append((var, THREADS.index(kind)))
            elif kind in INTRINSICS:
                self.tile += [var] * loop.spatial
            else:
                copies = (
                    unrolled_copies(var.extent, loop.unroll_factor or 0) if kind == UNROLL else 1
                )
                if kind == VECTOR:
                    step, few = vector_steps(nest.stage.definition.dtype, var.extent)
                    copies = var.extent if few else step
                self.vector = var if own and kind == VECTOR else None
                self.levels.append(Level(var, copies, depth, own and loop.reduces))
        at = len(self.levels) - (self.vector is not None and not role.intrinsic)
        self.levels[at:at] = [Level(var, var.extent, len(loops)) for var in role.virtual]
        self.in_tile: dict[Var, Affine] = {}
        stores = result or not nest.stage.definition.reducer
        if role.intrinsic:
            bound.append((LANE, 0))
            self.vector = None
            if role.intrinsic != LDMATRIX and stores:
                self.in_tile, self.vector = dict(zip(self.tile, _HELD, strict=False)), _HALF
                self.levels += [Level(var, var.extent, len(loops)) for var in (_PAIR, _HALF)]
        if stores and role.home.space not in (LOCAL, FRAGMENT):
            spread = {dim for _, dim in bound}
            bound += [(_STORER, dim) for dim, n in enumerate(block) if n > 1 and dim not in spread]
        self.bound = tuple(bound)
        self.unrolled = {each.var for each in self.levels if each.turns == 1}
        self.trips = math.prod([each.var.extent for each in self.levels])
        self.guards = self.at_run_time([g for g in nest.guards if summed.isdisjoint(g.vars)])
        self.guarded = {var for guard in self.guards for var in guard.vars}
        limits = [each for each in self.guards if max(each.terms.values()) < 0]
        self.active = warp.activity(tuple(limits), self.bound, block)
        # The body is what the innermost real loop holds.
        self.body: list[Level] = []
        for each in reversed(self.levels):
            self.body.append(each)
            if each.turns > 1:
                break
        self.copies = math.prod([each.copies for each in self.body])

    def at_run_time(self, tests: Iterable[Affine]) -> tuple[Affine, ...]:
        """The tests that unrolling does not decide, less the loops that cannot change them."""
        left = []
        for test in tests:
            test = test.substitute(self.in_tile) if self.in_tile else test
            for each in reversed(self.levels):
                if each.copies == 1 or each.var not in test.vars:
                    continue
                if (coarse := affine.without(test, each.var)) is test:
                    break
                test = coarse
            if test.lo < 0 and not self.unrolled.issuperset(test.vars):
                left.append(test)
        return tuple(left)

    def evaluations(self, variables: Collection[Var]) -> int:
        """How often a thread computes a value of these variables, if it is hoisted."""
        count, inside = 1, True
        for each in reversed(self.levels):
            used = each.var in variables
            if used or not inside:
                count *= each.var.extent
            inside = inside and not (used and each.turns > 1)
        return count
