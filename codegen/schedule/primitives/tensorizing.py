"""Matches a user's intrinsic with a stage's inner loops.

Reading guide. `match` tries each way to pair the intrinsic's axes with the loops (`_pairings`), and
each way to pair the loads of the two expressions (`_paired_loads`). A pairing matches if every
operand has strides under which the intrinsic's accesses are the stage's (`_operand`).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language import normal
from metaschedule.codegen.language.definition import Definition
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.schedule import legality
from metaschedule.codegen.schedule.bounds import LoopNest, Nest, pitches, whole
from metaschedule.codegen.schedule.intrinsic import Intrinsic
from metaschedule.codegen.schedule.primitives.loops import tensorized
from metaschedule.codegen.schedule.stage import REPLACED, VECTOR, Graph, Stage

MAX_PAIRINGS = 1024
_COMMUTATIVE = ("add", "mul", "max", "min", "and", "or", "eq", "ne")
Offsets: TypeAlias = Callable[[str, Sequence[Affine]], Affine]  # a tensor's indices to an offset


def tensorize(graph: Graph, stage: Stage, name: str, intrinsic: Intrinsic) -> Graph:
    return graph.with_settings(tensorized(stage, name, REPLACED), intrinsic=intrinsic)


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
    """Yields each pairing of loads under which the two expressions are otherwise identical."""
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
    """Solves for an operand's start and strides, or returns None if there are none that fit.

    Each of `uses` is a tensor of the stage, the intrinsic's indices, and the offset they reach.
    """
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


def _indices(load: Expr) -> list[Affine]:
    return [arg.value for arg in load.args]


def _operands(
    nest: Nest, intrinsic: Intrinsic, values: dict[Var, Affine], pairs: Pairs, offset_of: Offsets
) -> Iterator[tuple[str, Operand | None]]:
    workload, inner = intrinsic.workload, [var for each in values.values() for var in each.vars]
    for tensor in workload.inputs:
        uses = [
            (load.value, _indices(own), offset_of(load.value, _indices(load)))
            for own, load in pairs
            if own.value == workload.names[tensor]
        ]
        yield workload.names[tensor], _operand(tensor.shape, uses, inner) if uses else None
    name, written = nest.stage.name, [values[axis] for axis in intrinsic.definition.axes]
    use = name, written, offset_of(name, nest.stored_at)
    yield workload.names[workload.outputs[0]], _operand(intrinsic.definition.shape, [use], inner)


def _pairings(nest: Nest, depth: int, pattern: Definition) -> Iterator[dict[Var, Affine]]:
    """Yields each assignment of the loops to intrinsic axes of the same extent and kind."""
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
    first = stage.loops[depth].name
    refuse = legality.refusal(f"{intrinsic.name} cannot replace {first} of {name}", name, first)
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
    reason = f"its axes are {axes}, and the loops {extents}"
    term = normal.substitute(own.term, nest.point)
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
