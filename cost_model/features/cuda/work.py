"""What one warp does for one stage: its accesses, and its instructions of each kind."""

from __future__ import annotations

from metaschedule.codegen.compact import forms
from metaschedule.codegen.compact.forms import Form
from metaschedule.common.native.marks import compiled, compiled_class, empty
from metaschedule.cost_model.features.cuda.access import Access, access, offset_in, position
from metaschedule.cost_model.features.cuda.given import (
    FRAGMENT,
    GLOBAL,
    LDMATRIX,
    LOCAL,
    MMA,
    SHARED,
    WORD,
    Buffer,
    Loop,
    Role,
    decoded,
)
from metaschedule.cost_model.features.cuda.statement import (
    Statement,
    levels_in,
    levels_of,
    statement,
)
from metaschedule.cost_model.features.cuda.warp import Request

LOOP_INSTRUCTIONS = 3  # to count, compare and branch
DIVISION, SHIFT, COMPARISON = 5, 2, 2  # instructions, with those that put the operand together
QUARTER_ROWS = 8  # `ldmatrix` reads four quarters of a tile, with no bank conflict


@compiled_class
class Work:
    """The work of one stage. Counts are of one warp that takes part, over the whole launch."""

    role: Role
    statement: Statement
    accesses: list[Access]  # the write, the reads, then any of the accumulators
    arithmetic: float = 0.0
    products: float = 0.0  # of tiles, on the tensor cores
    indexing: float = 0.0  # integer instructions, for addresses and conditions
    indices: float = 0.0  # their results that are kept across the innermost real loop
    turns: float = 0.0  # of its own real loops
    exchanges: float = 0.0  # shuffles and partial results, of a reduction across threads
    conditional: bool = False  # its loads are under a branch
    asynchronous: bool = False
    accumulators: Buffer | None = None
    misses: float = 0.0  # the share of the sectors that it reads which L1 lacks; see `traffic`

    def add_index(self, at: Statement, levels: list[int], cost: int) -> None:
        """Counts an integer value that depends on these variables."""
        self.indexing += cost * at.evaluations(levels)
        last = at.body[-1] if at.body else None
        if at is self.statement and last and last.turns > 1 and last.level not in levels:
            kept = 1.0
            for loop in at.body:
                kept *= loop.copies if loop.level in levels else 1
            self.indices += kept

    def add_parts(self, at: Statement, form: Form, keys: list[int]) -> None:
        for term in form.terms:
            atom, arg = term.atom, term.atom.arg
            if arg and atom.key not in keys:
                keys.append(atom.key)
                if at.varies(arg.terms):
                    self.add_index(
                        at, levels_of([arg]), DIVISION if atom.by & (atom.by - 1) else SHIFT
                    )
                self.add_parts(at, arg, keys)

    def add_indexing(self, at: Statement, tests: list[Form]) -> None:
        """Counts the instructions for a statement's addresses and tests.

        The constant steps of unrolled loops cost nothing: they go into the instruction.
        """
        keys = empty(int)
        for test in tests:
            self.add_index(at, levels_of([test]), COMPARISON)
            self.add_parts(at, test, keys)
        for each in self.accesses:
            if each.indexed and each.statement is at:
                terms = [term for term in each.offset.terms if at.varies([term])]
                self.add_index(at, levels_in(terms, empty(int)), SHIFT)
                self.add_parts(at, each.offset, keys)


@compiled
def _at(point: list[Form], code: list[int]) -> list[Form]:
    return [forms.substituted(each, point) for each in decoded(code)]


@compiled
def _add_reads(made: Work, point: list[Form], tested: list[int]) -> None:
    role, at = made.role, made.statement
    for n, load in enumerate(role.expression.loads):
        buffer = role.sources[n]
        offset = offset_in(buffer, _at(point, load.indices), load.gathered, at)
        if role.intrinsic == LDMATRIX:
            read = Access(buffer, False, offset, at, True, QUARTER_ROWS, at.trips, Request(0, 4))
        else:
            read = access(buffer, offset, at, False, tested if load.selected else empty(int))
            if load.widened and role.intrinsic != MMA:
                made.arithmetic += read.requests * read.width
        made.accesses.append(read)


@compiled
def _add_reduction(made: Work, last: Statement) -> None:
    role, none = made.role, empty(int)
    made.add_indexing(last, last.guards)
    made.exchanges = last.trips * role.exchanges
    made.arithmetic = made.arithmetic + last.trips + made.exchanges  # a trip clears an accumulator
    scope, size = FRAGMENT if role.intrinsic else LOCAL, role.expression.wide
    buffer = Buffer(scope, size, role.accumulators, 0, none, none, none, empty(Loop), none)
    made.accumulators = buffer
    for writes in range(2):
        made.accesses.append(access(buffer, position(role.slots), made.statement, writes > 0, none))


@compiled
def work(role: Role, block: list[int]) -> Work:
    expression, point, at = role.expression, decoded(role.point), statement(role, block, False)
    last = statement(role, block, True) if expression.reduces else at
    tests = at.at_run_time(_at(point, expression.tests))
    offset = offset_in(role.buffer, _at(point, expression.stored_at), empty(int), last)
    made = Work(role, at, [access(role.buffer, offset, last, True, empty(int))])
    if role.intrinsic == MMA:
        made.products = at.trips
    else:
        made.arithmetic = expression.arithmetic * at.trips
    _add_reads(made, point, levels_of(tests))
    made.add_indexing(at, at.guards + tests)
    made.conditional = len(at.guards + tests) > 0
    made.indexing += at.evaluations(levels_of(at.guards + tests)) * made.conditional
    if expression.reduces:
        _add_reduction(made, last)
    write, source = made.accesses[0], made.accesses[-1]
    if role.buffers > 1 and expression.is_copy and write.space == SHARED and source.space == GLOBAL:
        made.asynchronous = min(write.nbytes, source.nbytes) >= WORD
    if made.asynchronous and source.width != write.width:  # one instruction does both
        write.width = source.width = min(write.width, source.width)
        write.requests = source.requests = at.trips / write.width
    trips = 1.0
    for loop in at.loops:
        if loop.turns > 1 and loop.depth >= role.outer:
            made.turns += trips * loop.turns
        trips *= loop.extent
    return made
