"""Proves, when a workload is defined, that no read falls outside its tensor.

A read is safe if its index's range fits, or if a condition that it stands under bounds that very
index. Failing both, the points are enumerated, which is exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Var
from metaschedule.codegen.errors import InputError
from metaschedule.codegen.language.expr import Expr, axes_in, walk
from metaschedule.codegen.language.normal import conjuncts, negated, normalise
from metaschedule.codegen.language.reference import boxes, evaluate, whole_box
from metaschedule.codegen.language.tensor import Tensor, point_of

MAX_POINTS = 2**26
MAX_PATHS = 100_000


def _reads_data(root: Expr) -> bool:
    return any(node.op == "load" for node in walk(root))


def _facts(condition: Expr, holds: bool) -> list[Expr]:
    """What is known of the axes where `condition` has the value `holds`."""
    parts = conjuncts(condition if holds else negated(condition))
    return [part for part in parts if not _reads_data(part)]


def _guarded_loads(
    name: str, body: Expr, given: tuple[Expr, ...]
) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    seen: dict[tuple[int, int], object] = {}
    stack: list[tuple[Expr, tuple[Expr, ...]]] = [(body, given)]
    while stack:
        node, facts = stack.pop()
        if (id(node), id(facts)) in seen:
            continue
        seen[id(node), id(facts)] = facts
        if len(seen) > MAX_PATHS:
            raise InputError(f"{name} has over {MAX_PATHS} operations, counting each branch")
        if node.op == "load":
            yield node, facts
        if node.op == "select":
            stack.append((node.args[0], facts))
            for arg, holds in zip(node.args[1:], (True, False), strict=True):
                known = _facts(node.args[0], holds)
                stack.append((arg, (*facts, *known) if known else facts))
        else:
            stack.extend((arg, facts) for arg in node.args)


def _proved(tensor: Tensor, index: Expr, extent: int, facts: tuple[Expr, ...]) -> bool:
    axes = {axis: Var(axis.name, axis.extent) for axis in tensor.axes + tensor.reduce_axes}
    form = normalise(index, axes, {})
    if form.op != "index":
        return False
    tests = [each for fact in facts for each in conjuncts(normalise(fact, axes, {}))]
    known = [each.value for each in tests if each.op == "test"]
    needed = affine.undecided([form.value, affine.below(form.value, extent)])
    return all(any((need - fact).lo >= 0 for fact in known) for need in needed)


def _counterexample(index: Expr, extent: int, facts: tuple[Expr, ...]) -> str | None:
    axes = axes_in(index)
    relevant: dict[int, Expr] = {}
    for _ in facts:  # facts that share an axis with the index, directly or through each other
        for fact in facts:
            used = axes_in(fact)
            if not used or any(axis in axes for axis in used):
                relevant[id(fact)] = fact
                axes += [axis for axis in used if axis not in axes]
    if math.prod(axis.extent for axis in axes) > MAX_POINTS:
        return "it cannot be shown to stay inside; guard the index itself with if_then_else"
    for box in boxes(whole_box(axes), [axes]):
        with np.errstate(all="ignore"):
            values = evaluate(index, box, {})
            outside = (values < 0) | (values >= extent)
            for fact in relevant.values():
                outside = outside & evaluate(fact, box, {})
        if outside.any():
            point = np.unravel_index(outside.argmax(), outside.shape)
            at = ", ".join(f"{a.name}={box[a][n]}" for a, n in zip(axes, point, strict=True))
            value = np.broadcast_to(values, outside.shape)[point]
            return f"it is {value}" + (f" at {at}" if at else "")
    return None


def check_reads(tensor: Tensor, start: int = 0) -> None:
    """In a scan's cell, the first axis runs only from `start`."""
    assert tensor.body is not None
    given = (point_of(tensor.axes)[0] >= start,) if start else ()
    for load, facts in _guarded_loads(tensor.name, tensor.body, given):
        source = load.value
        for dim, (index, extent) in enumerate(zip(load.args, source.shape, strict=True)):
            if _reads_data(index) or _proved(tensor, index, extent, facts):
                continue
            if fault := _counterexample(index, extent, facts):
                raise InputError(
                    f"{tensor.name} reads {source.name} out of bounds: index {dim} must be in "
                    f"[0, {extent}), but {fault}"
                )
