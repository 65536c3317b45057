"""A user's intrinsic as a schedule holds it, and how it is matched with a stage's inner loops.

The two match if their expressions have the same operations, once the intrinsic's axes are paired
with the loops, and if there are strides under which its reads and its write are the stage's.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.errors import InputError, ScheduleError
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.expr import Expr, Reducer
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.bounds import LoopNest, Nest, pitches, whole
from metaschedule.codegen.schedule.legality import Illegal
from metaschedule.codegen.schedule.loops import plain_loop, with_kind
from metaschedule.codegen.schedule.stage import (
    REPLACED,
    VECTOR,
    Definition,
    Graph,
    Stage,
    initial_graph,
)

MAX_AXES, MAX_OPERATIONS, MAX_PAIRINGS = 6, 256, 1024
_COMMUTATIVE = ("add", "mul", "max", "min", "and", "or", "eq", "ne")
Offsets: TypeAlias = Callable[[str, Sequence[Affine]], Affine]  # of a tensor's element

# The digests of those that this program has made itself. A trace brings its intrinsics' code with
# it, and a file must never be enough to have code run.
trusted: set[str] = set()


@dataclass(frozen=True)
class Intrinsic:
    workload: Workload
    code: str
    name: str
    requires: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        stages = self.workload.stages
        if len(stages) != 1:
            raise InputError(f"the intrinsic {self.name} must be one stage, and has {len(stages)}")
        definition, sizes = self.definition, dict[int, int]()
        for node in definition.nodes:
            sizes[id(node)] = 1 + sum(sizes[id(arg)] for arg in node.args)
        if len(definition.axis_names) > MAX_AXES or max(sizes.values()) > MAX_OPERATIONS:
            raise InputError(
                f"an intrinsic may have {MAX_AXES} axes and {MAX_OPERATIONS} operations, and "
                f"{self.name} has more"
            )
        gathers = any(None in read.indices for read in definition.reads)
        if gathers or isinstance(definition.reducer, Reducer) or definition.states:
            raise InputError(f"the intrinsic {self.name} may not gather, scan or use a reducer")
        if definition.dtype != definition.term.dtype:
            raise InputError(f"{self.name} accumulates in float32, so cast its operands to that")
        for tensor in self.workload.inputs:
            if self.workload.names[tensor] not in definition.sources:
                raise InputError(f"the intrinsic {self.name} does not read its input {tensor.name}")

    @cached_property
    def definition(self) -> Definition:
        return next(iter(initial_graph(self.workload).stages.values())).definition

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.to_data()).encode()).hexdigest()[:32]

    def to_data(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "workload": self.workload.to_json(),
            "code": self.code,
            "requires": list(self.requires),
        }

    def __repr__(self) -> str:
        return f"<intrinsic {self.name}>"


def as_intrinsic(given: Intrinsic | dict[str, Any]) -> Intrinsic:
    match given:
        case Intrinsic():
            return given
        case {"name": str(name), "workload": str(text), "code": str(code), "requires": list(needs)}:
            return Intrinsic(Workload.from_json(text), code, name, tuple(map(str, needs)))
    raise ScheduleError("expected a TensorIntrinsic, or what a trace holds of one")


def tensorize(graph: Graph, stage: Stage, name: str, intrinsic: Intrinsic) -> Graph:
    loops = stage.loops
    for loop in stage.loops[legality.position_of(stage, name) :]:
        loops = with_kind(loops, plain_loop(stage, loop.name, "tensorize"), REPLACED, None)
    return graph.with_settings(stage.with_loops(loops), intrinsic=intrinsic)


class Operand(NamedTuple):
    tensor: str
    start: Affine
    strides: tuple[int, ...]  # of each of the intrinsic's dimensions but the last


class Match(NamedTuple):
    depth: int  # of the first loop that is replaced
    operands: list[Operand]  # the inputs, then the result
    whole: tuple[Affine, ...]  # the conditions that no guard cuts the tile


Pairs: TypeAlias = tuple[tuple[Expr, Expr], ...]


def _paired_loads(pattern: Expr, actual: Expr) -> Iterator[Pairs]:
    """Each way in which the two are the same but for their loads."""
    if (pattern.op, pattern.dtype) != (actual.op, actual.dtype):
        return
    if pattern.op == "load":
        yield from [((pattern, actual),)] if all(e.op == "index" for e in actual.args) else []
    elif repr(pattern.value) == repr(actual.value) and pattern.value == actual.value:
        for args in [actual.args, actual.args[::-1]][: 1 + (pattern.op in _COMMUTATIVE)]:
            ways = (
                itertools.islice(e, MAX_PAIRINGS) for e in map(_paired_loads, pattern.args, args)
            )
            yield from (sum(each, ()) for each in itertools.product(*ways))


def _operand(
    shape: tuple[int, ...], uses: Sequence[tuple[str, Sequence[Affine], Affine]], inner: list[Var]
) -> Operand | None:
    """Each use is a stage's tensor, the intrinsic's indices, and the offset that they stand for."""
    tensor, first, origin = uses[0]
    rows, wanted = [[0] * len(shape)], [0]
    for _, indices, offset in uses:
        rows += [[index.terms.get(var, 0) for index in indices] for var in inner]
        rows.append([index.const - zero.const for index, zero in zip(indices, first, strict=True)])
        wanted += [*[offset.terms.get(var, 0) for var in inner], offset.const - origin.const]
    strides: list[int] = []
    if shape:
        matrix = np.array(rows, float)
        solved = np.linalg.lstsq(matrix[:, :-1], np.array(wanted) - matrix[:, -1])[0]
        strides = [*map(round, solved.tolist()), 1]

    def start(indices: Sequence[Affine], offset: Affine) -> Affine:
        return sum((at * -n for at, n in zip(indices, strides, strict=True)), offset).recombined()

    found = start(first, origin)
    agree = all(name == tensor and start(at, offset) == found for name, at, offset in uses)
    fixed = set(inner).isdisjoint(found.vars)
    return Operand(tensor, found, tuple(strides[:-1])) if agree and fixed else None


def _operands(
    nest: Nest, intrinsic: Intrinsic, values: dict[Var, Affine], pairs: Pairs, offset_of: Offsets
) -> Iterator[tuple[str, Operand | None]]:
    workload, inner = intrinsic.workload, [var for each in values.values() for var in each.vars]
    for tensor in workload.inputs:
        uses = [
            (
                load.value,
                [e.value for e in own.args],
                offset_of(load.value, [e.value for e in load.args]),
            )
            for own, load in pairs
            if own.value == workload.names[tensor]
        ]
        yield workload.names[tensor], _operand(tensor.shape, uses, inner) if uses else None
    name, written = nest.stage.name, [values[axis] for axis in intrinsic.definition.axes]
    use = name, written, offset_of(name, nest.stored_at)
    yield workload.names[workload.outputs[0]], _operand(intrinsic.definition.shape, [use], inner)


def _pairings(nest: Nest, depth: int, pattern: Definition) -> Iterator[dict[Var, Affine]]:
    """Each way to give the intrinsic's axes the loops of their extents and kinds."""
    axes = pattern.axes + pattern.reduce_axes
    wanted = [(a.extent, a in pattern.axes, a in pattern.reduce_axes) for a in axes if a.hi]
    loops = [(var, loop) for var, loop in nest.loops[depth:] if var.hi]
    for order in itertools.permutations(loops) if len(loops) == len(wanted) else ():
        if [(var.extent, loop.spatial, loop.reduces) for var, loop in order] == wanted:
            taken = (affine.of(var) for var, _ in order)
            yield {axis: next(taken) if axis.hi else affine.ZERO for axis in axes}


def match(nests: LoopNest, name: str, offset_of: Offsets) -> Match:
    nest = nests[name]
    stage, intrinsic = nest.stage, nest.stage.settings.intrinsic
    assert intrinsic
    kinds = [loop.kind for loop in stage.loops]
    pattern, own, depth = intrinsic.definition, stage.definition, kinds.index(REPLACED)

    def refuse(reason: str) -> Illegal:
        loop = stage.loops[depth].name
        return Illegal(f"{intrinsic.name} cannot replace {loop} of {name}: {reason}", name, loop)

    if set(kinds[depth:]) != {REPLACED}:
        raise refuse("the tensorized loops must be the innermost")
    if any(loop.kind == VECTOR for _, loop in (*nest.outer, *nest.loops)):
        raise refuse("it is under a vectorized loop")
    if any(nests[guest.name].depth > depth for guest in nests.graph.guests(name)):
        raise refuse("a stage is attached inside it")
    if (own.reducer, own.dtype) != (pattern.reducer, pattern.dtype):
        theirs, ours = (f"{each.reducer or 'map'} of {each.dtype}" for each in (pattern, own))
        raise refuse(f"it is a {theirs}, and the stage a {ours}".replace(" a add ", " a sum "))
    inner = set(nest.vars[depth:])
    cuts = [guard.sweep(inner)[0] for guard in nest.guards if not inner.isdisjoint(guard.vars)]
    extents = ", ".join(f"{var} = {var.extent}" for var in nest.vars[depth:])
    axes = ", ".join(f"{a} = {a.extent}" for a in pattern.axes + pattern.reduce_axes)
    reason, term = (
        f"its axes are {axes}, and the loops {extents}",
        normal.substitute(own.term, nest.point),
    )
    for values in _pairings(nest, depth, pattern):
        if any(cut.hi < 0 for cut in cuts):
            raise refuse("every tile is cut short by a guard")
        reason = reason if "contiguous" in reason else "their expressions differ"
        ways = _paired_loads(normal.substitute(pattern.term, values), term)
        for pairs in itertools.islice(ways, MAX_PAIRINGS):
            found = list(_operands(nest, intrinsic, values, pairs, offset_of))
            if len(operands := [each for _, each in found if each]) == len(found):
                return Match(depth, operands, affine.undecided(cuts))
            lost = next(label for label, each in found if not each)
            reason = (
                f"what stands for its {lost} is not indexed as that is, with a contiguous last "
                "dimension; cache it, and transform its layout"
            )
    raise refuse(reason)


def check(nests: LoopNest, name: str) -> None:
    def offset_of(tensor: str, indices: Sequence[Affine]) -> Affine:
        stage = nests.graph.stages.get(tensor)
        box = nests.storage(tensor).box if stage else whole(nests.graph.tensor_type(tensor)[0])
        return affine.strided(box.local(indices), pitches(box.extents, stage)[1:])

    match(nests, name, offset_of)
