"""Inputs on which a wrong kernel gives other results than a right one.

They start signed, never zero, and on a grid so coarse that sums of their products are exact in any
order. But a NaN matches any mistake, and so does a result that is clipped or masked. So other
ranges are tried, for all the inputs and then for each: a variance must be positive, a mask 0 or 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language.dtypes import FLOATS, Array
from metaschedule.codegen.language.expr import Expr, walk
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload

Move = Callable[[Array], Array]
DULL = 0.8  # the share of an output that may be its two commonest values; a ReLU's is a half
SAMPLE = 4096  # elements of an output, from which that is judged
MOST_TRIES, TRIED_BYTES, TRIED_FLOPS = 32, 2**29, 2**32  # for all the runs with one input moved
_FOR_ALL: Sequence[Move] = (
    np.abs,
    lambda x: np.abs(x) / 4,
    lambda x: np.abs(x) + 2,
    lambda x: x / 64,
)
_FOR_FLOATS: Sequence[Move] = (np.abs, lambda x: x / 64, lambda x: x > -1, lambda x: np.abs(x) + 2)
_FOR_INTEGERS: Sequence[Move] = (lambda x: x % 4 > 0,)


class Attempt(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]
    lost: int  # elements that could be anything


def terms_of(node: Expr) -> int:
    return math.prod(axis.extent for axis in node.value[1]) if node.op == "reduce" else 1


def _uncast(node: Expr) -> Expr:
    return _uncast(node.args[0]) if node.op == "cast" else node


def _drawn(workload: Workload, rng: np.random.Generator) -> list[Array]:
    nodes = [
        node for stage in workload.stages if stage.body is not None for node in walk(stage.body)
    ]
    terms = max(map(terms_of, nodes))
    gathered: dict[Tensor, int] = {}  # the extent that an input of indices points into
    for load in (node for node in nodes if node.op == "load"):
        for index, extent in zip(load.args, load.value.shape, strict=True):
            gathered |= {node.value: extent for node in walk(index) if node.op == "load"}
    sought: dict[Tensor, Any] = {}  # the number that an input is tested for, as a flag is for 0
    for test in (node for node in nodes if node.op in ("eq", "ne")):
        sides = {each.op: each.value for each in map(_uncast, test.args)}
        if sides.keys() == {"load", "const"}:
            sought[sides["load"]] = sides["const"]

    def draw(tensor: Tensor) -> Any:
        if tensor.dtype not in FLOATS:
            low, high = (-1, gathered[tensor]) if tensor in gathered else (-100, 100)
            high = 255 if tensor.dtype == "uint8" and tensor not in gathered else high
            limits = np.iinfo(tensor.dtype)
            values = rng.integers(max(low, limits.min), min(high, limits.max) + 1, tensor.shape)
            if limits.min <= sought.get(tensor, math.nan) <= limits.max and values.size > 1:
                values[rng.random(tensor.shape) < 1 / 3] = sought[tensor]
            return values
        finest = 4 if tensor.dtype == "float16" else 8
        levels = 2 ** min(max((23 - terms.bit_length()) // 2, 1), finest)
        least = levels // 2 if terms > 4096 else 0  # in a long sum, no one term may be negligible
        steps = rng.integers(least - levels, levels - least, tensor.shape, np.int16)
        return np.where(steps >= 0, steps + least + 1, steps - least) * np.float32(2 / levels)

    return [np.asarray(draw(tensor)).astype(tensor.dtype) for tensor in workload.inputs]


def _dullness(output: Array) -> float:
    """By how much more than is usual it repeats two values, as far as a tolerance can tell."""
    if output.dtype.kind != "f":
        return 0.0
    places = np.random.default_rng(0).choice(output.size, min(output.size, SAMPLE), replace=False)
    values = np.nan_to_num(output.flat[places].astype(np.float64), posinf=0, neginf=0)
    levels = np.round(values / (np.abs(values).max() or 1) * 1e5)
    counts = np.sort(np.unique(levels, return_counts=True)[1])
    return max(float((counts[-2:] - 1).sum()) / values.size - DULL, 0.0)


def _blindness(attempt: Attempt) -> tuple[int, float]:
    return attempt.lost, max(map(_dullness, attempt.outputs))


def _moved(move: Move, array: Array) -> Array:
    return np.asarray(move(array)).astype(array.dtype)


def _one_at_a_time(
    workload: Workload, best: Attempt, attempt: Callable[[list[Array]], Attempt]
) -> Attempt:
    """Keeps each move that helps. Small inputs go first, since those set scales and masks."""
    order = sorted(range(len(best.inputs)), key=lambda n: best.inputs[n].size)
    kinds = [_FOR_FLOATS if tensor.dtype in FLOATS else _FOR_INTEGERS for tensor in workload.inputs]
    moves = ((n, e) for turn in range(len(_FOR_FLOATS)) for n in order for e in kinds[n][turn:][:1])
    tries = TRIED_BYTES // workload.reference_bytes, TRIED_FLOPS // max(workload.flops, 1)
    for n, move in islice(moves, min(MOST_TRIES, *tries)):
        if not any(_blindness(best)):
            break
        inputs = [_moved(move, each) if m == n else each for m, each in enumerate(best.inputs)]
        best = min(best, attempt(inputs), key=_blindness)
    return best


def telling_inputs(
    workload: Workload, rng: np.random.Generator, attempt: Callable[[list[Array]], Attempt]
) -> Attempt:
    """The best of some attempts. Most workloads need one."""
    first = best = attempt(_drawn(workload, rng))
    for move in _FOR_ALL:
        if best.lost:
            inputs = [_moved(move, x) if x.dtype.kind == "f" else x for x in first.inputs]
            best = min(best, attempt(inputs), key=lambda each: each.lost)
    if any(_blindness(best)) and not workload.cells:  # a scan's reference is too slow
        best = min(best, _one_at_a_time(workload, first, attempt), key=_blindness)
    return best
