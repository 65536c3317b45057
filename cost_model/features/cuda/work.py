"""What one warp does for one stage: its accesses, and its instructions of each kind."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Part
from metaschedule.codegen.compact.export import compact_definition
from metaschedule.codegen.cuda.plan import WARP, Home, Launch, Role
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.dtypes import BYTES, INDEX
from metaschedule.codegen.language.expr import walk
from metaschedule.codegen.schedule.bounds import whole
from metaschedule.codegen.schedule.stage import FRAGMENT, GLOBAL, LDMATRIX, LOCAL, MMA, SHARED
from metaschedule.cost_model.features.cuda.access import (
    Access,
    Buffer,
    access,
    matrix_load,
    offset_in,
)
from metaschedule.cost_model.features.cuda.statement import Statement
from metaschedule.cost_model.features.cuda.warp import WORD

LOOP_INSTRUCTIONS = 3  # to count, compare and branch
DIVISION, SHIFT, COMPARISON = 5, 2, 2  # instructions, with those that put the operand together


class Work(NamedTuple):
    """The work of one stage. Counts are of one warp that takes part, over the whole launch."""

    role: Role
    statement: Statement
    accesses: tuple[Access, ...]  # the write, the reads, then any of the accumulators
    arithmetic: float
    products: float  # of tiles, on the tensor cores
    indexing: float  # integer instructions, for addresses and conditions
    indices: float  # their results that are kept across the innermost real loop
    turns: float  # of its own real loops
    exchanges: float  # shuffles and partial results, of a reduction across threads
    conditional: bool  # its loads are under a branch
    asynchronous: bool


class _Term(NamedTuple):
    arithmetic: float
    widened: frozenset[str]  # the tensors that are converted once for each load, not for each use
    tests: tuple[Affine, ...]
    selected: frozenset[str]  # the tensors that are read on one side of a condition
    is_copy: bool  # of one element, or else of zero


@lru_cache(maxsize=1024)
def _term(definition: Definition) -> _Term:
    nodes, term = definition.nodes, definition.term
    converted = [e.args[0] for e in nodes if e.op == "cast" and e.dtype != INDEX]
    casts = [each.value for each in converted if each.op == "load"]
    if term.op == "select" and term.args[2].op == "const" and not term.args[2].value:
        term = term.args[1]
    is_copy = term.op == "load" and len(definition.reads) == 1 and not definition.reducer
    wide = 2 if BYTES[definition.term.dtype] > WORD else 1
    arithmetic = 0 if is_copy else (compact_definition(definition).instructions - len(casts)) * wide
    tests = tuple([node.value for node in nodes if node.op == "test"])
    sides = [side for node in nodes if node.op == "select" for side in node.args[1:]]
    selected = [each.value for side in sides for each in walk(side) if each.op == "load"]
    return _Term(arithmetic, frozenset(casts), tests, frozenset(selected), is_copy)


def _parts(forms: Iterable[Affine], found: dict[Part, None]) -> dict[Part, None]:
    for form in forms:
        for atom in form.terms:
            if isinstance(atom, Part) and atom not in found:
                found[atom] = None
                _parts([atom.arg], found)
    return found


def _indexing(
    at: Statement, accesses: Iterable[Access], tests: tuple[Affine, ...]
) -> tuple[float, float]:
    """The integer instructions for addresses and tests, and how many of their results are kept.

    The constant steps of unrolled loops cost nothing: they go into the instruction.
    """
    offsets = [each.offset for each in accesses if each.indexed and each.statement is at]
    values = [(test.vars, COMPARISON) for test in tests]
    for part in _parts([*offsets, *tests], {}):
        if not at.unrolled.issuperset(part.vars):
            values.append((part.vars, DIVISION if part.by & (part.by - 1) else SHIFT))
    for offset in offsets:
        terms = [atom for atom in offset.terms if not at.unrolled.issuperset(atom.vars)]
        values.append((tuple([var for atom in terms for var in atom.vars]), SHIFT))
    rolled = {each.var: each.copies for each in at.levels if each.turns > 1}
    count = kept = 0.0
    for variables, cost in values:
        times = at.evaluations(variables)
        count += cost * times
        if rolled and at.body[-1].var not in variables:
            kept += math.prod([each.copies for each in at.body if each.var in variables])
    return count, kept


def _turns(at: Statement) -> float:
    total, trips = 0, 1
    for each in at.levels:
        if each.turns > 1 and each.depth >= at.outer:
            total += trips * each.turns
        trips *= each.var.extent
    return total


def _accumulators(role: Role, at: Statement) -> list[Access]:
    definition = role.nest.stage.definition
    slot = affine.position(role.slots)
    home = Home(FRAGMENT if role.intrinsic else LOCAL, whole(()), role.accumulators, ())
    buffer = Buffer(accumulators_of(role), home, BYTES[definition.term.dtype])
    read = access(buffer, slot, at, False)
    return [read, read._replace(writes=True)]


def accumulators_of(role: Role) -> str:
    return f"{role.nest.stage.name}'s accumulators"


def work(launch: Launch, role: Role, buffers: Mapping[str, Buffer]) -> Work:
    nest, definition = role.nest, role.nest.stage.definition
    term, at = _term(definition), Statement(role, launch.block)
    last = Statement(role, launch.block, result=True) if definition.reducer else at
    tests = at.at_run_time([test.substitute(nest.point) for test in term.tests])
    tested = {var for test in tests for var in test.vars}
    own = buffers[nest.stage.name]
    accesses = [access(own, offset_in(own, nest.stored_at, last), last, True)]
    arithmetic = term.arithmetic * at.trips if role.intrinsic != MMA else 0.0
    for tensor, indices in nest.reads:
        offset = offset_in(buffer := buffers[tensor], indices, at)
        if role.intrinsic == LDMATRIX:
            accesses.append(matrix_load(buffer, offset, at))
            continue
        read = access(buffer, offset, at, False, tested if tensor in term.selected else ())
        accesses.append(read)
        if tensor in term.widened and role.intrinsic != MMA:
            arithmetic += read.requests * read.width
    indexing, indices_kept = _indexing(at, accesses, (*at.guards, *tests))
    if conditional := bool(tests or at.guards):
        indexing += at.evaluations([*at.guarded, *tested])
    exchanges = 0.0
    if definition.reducer:
        indexing += _indexing(last, accesses, last.guards)[0]
        arithmetic += last.trips  # to clear the accumulators
        accesses += _accumulators(role, at)
        if role.reduced:
            size, neighbours = launch.group(role)
            shuffles = (min(size, WARP) - 1).bit_length() * neighbours
            exchanges = last.trips * (shuffles + launch.partials(role) + (not neighbours))
    write, source = accesses[0], accesses[-1]
    asynchronous = (
        launch.buffers(role) > 1
        and term.is_copy
        and (write.space, source.space) == (SHARED, GLOBAL)
        and min(write.nbytes, source.nbytes) >= WORD
    )
    if asynchronous and source.width != write.width:  # one instruction does both
        narrow = min(write.width, source.width)
        accesses = [e._replace(width=narrow, requests=at.trips / narrow) for e in accesses]
    products = at.trips if role.intrinsic == MMA else 0
    return Work(
        role, at, tuple(accesses), arithmetic + exchanges, products, indexing, indices_kept,
        _turns(at), exchanges, conditional, asynchronous,
    )  # fmt: skip
