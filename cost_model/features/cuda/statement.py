"""The loops around a stage's statement, as one thread runs them once they are unrolled."""

from __future__ import annotations

from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.forms import Form
from metaschedule.codegen.cuda.plan import WARP
from metaschedule.codegen.schedule.legality import MAX_NESTING
from metaschedule.common.native.marks import UNSET, compiled, compiled_class, empty
from metaschedule.common.native.numbers import add_in_order
from metaschedule.cost_model.features.cuda import given, warp
from metaschedule.cost_model.features.cuda.export import HELD
from metaschedule.cost_model.features.cuda.given import LDMATRIX, Loop, Role, decoded
from metaschedule.cost_model.features.cuda.warp import Activity

NO_LEVEL = -3


@compiled
def levels_in(terms: list[forms.Term], found: list[int]) -> list[int]:
    """Adds the levels of their variables to `found`."""
    for term in terms:
        if term.atom.arg:
            levels_in(term.atom.arg.terms, found)
        else:
            add_in_order(found, term.atom.innermost)
    return found


@compiled
def levels_of(tests: list[Form]) -> list[int]:
    found = empty(int)
    for test in tests:
        levels_in(test.terms, found)
    return found


@compiled
def count_among(terms: list[forms.Term], levels: list[int]) -> tuple[int, int]:
    """How many of their variables are among `levels`, and how many are not."""
    own, count = levels_in(terms, empty(int)), 0
    for level in own:
        count += level in levels
    return count, len(own) - count


@compiled_class
class Statement:
    """The loops, threads and guards around one statement of a stage."""

    role: Role
    block: list[int]
    loops: list[Loop]  # that a thread runs in sequence, with virtual threads among the last
    bound: list[Loop]
    vector: int  # a level
    in_tile: list[Form]  # the tile's row and column, if each lane runs over its own elements
    unrolled: list[int] = UNSET  # levels
    trips: float = 1.0
    copies: float = 1.0  # in the body
    body: list[Loop] = UNSET  # the innermost real loop and what it holds, innermost first
    guards: list[Form] = UNSET
    guarded: list[int] = UNSET  # levels
    active: Activity = UNSET

    def in_lane(self, form: Form) -> Form:
        return forms.substituted(form, self.in_tile) if self.in_tile else form

    def varies(self, terms: list[forms.Term]) -> bool:
        """Whether they are known only at run time."""
        return count_among(terms, self.unrolled)[1] > 0

    def at_run_time(self, tests: list[Form]) -> list[Form]:
        """The tests that unrolling does not decide, less the loops that cannot change them."""
        left = empty(Form)
        for each in tests:
            test = self.in_lane(each)
            for loop in self.loops[::-1]:
                if loop.copies == 1 or not test.uses(loop.level):
                    continue
                step = test.stride(loop.level)
                if step == forms.UNEVEN:
                    break
                coarse = forms.divided(test, abs(step) * loop.extent)[0]
                if coarse.uses(loop.level):
                    break
                test = coarse
            if test.lo < 0 and self.varies(test.terms):
                left.append(test)
        return left

    def evaluations(self, levels: list[int]) -> float:
        """How often a thread computes a value of these variables, if it is hoisted."""
        count, inside = 1.0, True
        for loop in self.loops[::-1]:
            used = loop.level in levels
            if used or not inside:
                count *= loop.extent
            inside = inside and not (used and loop.turns > 1)
        return count

    def refills(self, depth: int) -> float:
        """How often the loops outside `depth` come round."""
        count = 1.0
        for loop in self.loops:
            count *= loop.extent if loop.depth < depth else 1
        return count


@compiled
def _looped(role: Role, block: list[int], result: bool) -> Statement:
    loops = [each for each in role.in_sequence if not (result and each.reduces)]
    bound = [each for each in role.bound if not (result and each.reduces)]
    made = Statement(role, block, loops + role.virtual, bound, NO_LEVEL, empty(Form))
    stores = result or not role.expression.reduces
    if role.intrinsic:
        bound.append(Loop(given.LANE, WARP))
        if role.intrinsic != LDMATRIX and stores:
            made.loops.append(Loop(given.PAIR, 4, 4, MAX_NESTING))
            made.loops.append(Loop(given.HALF, 2, 2, MAX_NESTING))
            made.vector = given.HALF
            made.in_tile = decoded(HELD) if role.tile else made.in_tile
    elif len(loops) and loops[-1].is_vector:
        made.loops, made.vector = loops[:-1] + role.virtual + loops[-1:], loops[-1].level
    spread = [each.dim for each in bound]
    for dim in range(len(block) * (stores and role.buffer.scope < given.LOCAL)):
        if dim not in spread:  # of threads that hold the same result, one stores it
            bound.append(Loop(given.STORER, 1, dim=dim))
    return made


@compiled
def statement(role: Role, block: list[int], result: bool) -> Statement:
    """With `result`, it is the statement that stores a reduction's result."""
    at = _looped(role, block, result)
    at.unrolled, at.body = [each.level for each in at.loops if each.turns == 1], empty(Loop)
    for loop in at.loops[::-1]:
        at.trips *= loop.extent
        if not at.body or at.body[-1].turns == 1:
            at.body.append(loop)
            at.copies *= loop.copies
    every = role.in_sequence + role.bound + role.tensorized
    summed, guards, limits = (
        [e.level for e in every if result and e.reduces],
        empty(Form),
        empty(Form),
    )
    for guard in decoded(role.guards):
        if not count_among(guard.terms, summed)[0]:
            guards.append(guard)
    at.guards = at.at_run_time(guards)
    for guard in at.guards:
        if guard.hi == guard.const:  # it only falls
            limits.append(guard)
    at.guarded, at.active = levels_of(at.guards), warp.activity(limits, at.bound, block)
    return at
