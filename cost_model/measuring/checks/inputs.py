"""Inputs on which a wrong kernel gives other results than a right one.

They start signed, never zero, and on a grid so coarse that sums of their products are exact in any
order. But a NaN matches any mistake, and so does a result that is clipped or masked. So other
ranges are tried, for all the inputs and then for each: a variance must be positive, a mask 0 or 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from metaschedule.codegen.language.dtypes import FLOATS, Array
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.cost_model.measuring.checks.terms import loads_in, nodes_of, terms_of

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
_INDEX_SCALES = (1.0, 0.499, 1 / 8, 1 / 32, 1 / 256, 1 / 4096, 0.0)


class Attempt(NamedTuple):
    """One choice of inputs, with the reference's results on them."""

    inputs: list[Array]
    outputs: list[Array]
    lost: int  # output elements that check nothing: they are not finite, or have no bound
    out_of_range: bool  # whether a gather's index is
    tolerances: list[Any]  # empty unless they were needed to count `lost`


def _uncast(node: Expr) -> Expr:
    return _uncast(node.args[0]) if node.op == "cast" else node


def _line(index: Expr, depth: int = 4) -> tuple[int, int]:
    """Approximates an index as `slope * loaded value + offset`, and returns the two."""
    index = _uncast(index)
    if not depth or index.dtype in FLOATS or index.op not in ("const", "add", "sub", "mul"):
        return int(bool(loads_in(index))), 0
    if index.op == "const":
        return 0, int(index.value)
    (a, b), (c, d) = (_line(each, depth - 1) for each in index.args)
    if index.op == "mul":
        return a * d + b * c, b * d
    return (a + c, b + d) if index.op == "add" else (a - c, b - d)


def _index_ranges(workload: Workload) -> dict[Tensor, tuple[int, int]]:
    """The least and the greatest value to draw for each input that a gather's index reads."""
    ranges: dict[Tensor, tuple[int, int]] = {}
    for stage in reversed(workload.stages):
        assert stage.body is not None
        uses = [(stage.body, *ranges[stage])] if stage in ranges else []
        for load in loads_in(stage.body):
            uses += [(e, -n, n - 1) for e, n in zip(load.args, load.value.shape, strict=True)]
        for index, low, high in uses:
            slope, offset = _line(index)
            first, last = sorted(int((end - offset) / (slope or 1)) for end in (low, high))
            for source in (load.value for load in loads_in(index)):
                known = ranges.get(source, (first, last))
                ranges[source] = max(known[0], first), min(known[1], last)
    return {tensor: ranges[tensor] for tensor in workload.inputs if tensor in ranges}


def _drawn(workload: Workload, rng: np.random.Generator) -> list[Array]:
    nodes = list(nodes_of(workload.stages))
    terms = max(map(terms_of, nodes))
    gathered = _index_ranges(workload)
    sought: dict[Tensor, Any] = {}  # the number that an input is tested for, as a flag is for 0
    for test in (node for node in nodes if node.op in ("eq", "ne")):
        sides = {each.op: each.value for each in map(_uncast, test.args)}
        if sides.keys() == {"load", "const"}:
            sought[sides["load"]] = sides["const"]

    def draw(tensor: Tensor) -> Any:
        if tensor.dtype not in FLOATS:
            limits = np.iinfo(tensor.dtype)
            ends = gathered.get(tensor, (-100, 255 if tensor.dtype == "uint8" else 100))
            low, high = sorted(min(max(each, limits.min), limits.max) for each in ends)
            values = rng.integers(low, high + 1, tensor.shape)
            if limits.min <= sought.get(tensor, math.nan) <= limits.max and values.size > 1:
                values[rng.random(tensor.shape) < 1 / 3] = sought[tensor]
            return values
        finest = 4 if tensor.dtype == "float16" else 8
        levels = 2 ** min(max((23 - terms.bit_length()) // 2, 1), finest)
        # In a long sum no term may be negligible; nor may all be equal, or their roundings add up.
        least = levels // 2 if terms > 4096 and levels > 2 else 0
        steps = rng.integers(least - levels, levels - least, tensor.shape, np.int16)
        steps += (steps >= 0) * np.int16(2 * least + 1) - np.int16(least)
        return steps * np.float32(2 / levels)

    return [np.asarray(draw(tensor)).astype(tensor.dtype, copy=False) for tensor in workload.inputs]


def _dullness(output: Array) -> float:
    """The share of an output, beyond `DULL`, that its two commonest values take up."""
    if output.dtype.kind != "f":
        return 0.0
    places = np.random.default_rng(0).choice(output.size, min(output.size, SAMPLE), replace=False)
    values = np.nan_to_num(output.flat[places].astype(np.float64), posinf=0, neginf=0)
    levels = np.round(values / (np.abs(values).max() or 1) * 1e5)
    counts = np.sort(np.unique(levels, return_counts=True)[1])
    return max(float((counts[-2:] - 1).sum()) / values.size - DULL, 0.0)


def _blindness(attempt: Attempt) -> tuple[bool, int, float]:
    """A sort key: the less it is, the more faults the attempt's inputs would reveal."""
    return attempt.out_of_range, attempt.lost, max(map(_dullness, attempt.outputs))


def _moved(move: Move, array: Array) -> Array:
    return np.asarray(move(array)).astype(array.dtype)


def _narrowed(array: Array, sign: Move, scale: float, centre: int) -> Array:
    values = centre + sign((array - float(centre)) * scale)
    return np.asarray(np.abs(values) if array.dtype.kind == "u" else values).astype(array.dtype)


def _tries(workload: Workload) -> int:
    bounds = TRIED_BYTES // workload.reference_bytes, TRIED_FLOPS // max(workload.flops, 1)
    return min(MOST_TRIES, *bounds)


def _in_range(
    workload: Workload, first: Attempt, attempt: Callable[[list[Array]], Attempt]
) -> Attempt:
    """Narrows the index inputs until every gather is in range, as a strided index needs.

    If no range does that, the check goes on: kernels and the reference clamp an index alike.
    """
    centres = {tensor: (sum(ends) + 1) // 2 for tensor, ends in _index_ranges(workload).items()}
    signs: Sequence[Move] = (np.positive, np.abs, lambda x: -np.abs(x))
    for scale, sign in islice(product(_INDEX_SCALES, signs), 1, 3 + _tries(workload)):
        inputs = [
            _narrowed(x, sign, scale, centres[tensor]) if tensor in centres else x
            for tensor, x in zip(workload.inputs, first.inputs, strict=True)
        ]
        if not (tried := attempt(inputs)).out_of_range:
            return tried
    return first


def _one_at_a_time(
    workload: Workload, best: Attempt, attempt: Callable[[list[Array]], Attempt]
) -> Attempt:
    """Moves one input at a time, and keeps what helps. Scales and masks are small, so go first."""
    order = sorted(range(len(best.inputs)), key=lambda n: best.inputs[n].size)
    kinds = [_FOR_FLOATS if tensor.dtype in FLOATS else _FOR_INTEGERS for tensor in workload.inputs]
    moves = ((n, e) for turn in range(len(_FOR_FLOATS)) for n in order for e in kinds[n][turn:][:1])
    for n, move in islice(moves, _tries(workload)):
        if not any(_blindness(best)[1:]):
            break
        inputs = [_moved(move, each) if m == n else each for m, each in enumerate(best.inputs)]
        best = min(best, attempt(inputs), key=_blindness)
    return best


def revealing_inputs(
    workload: Workload, rng: np.random.Generator, attempt: Callable[[list[Array]], Attempt]
) -> Attempt:
    """Returns the least blind of several attempts at inputs. Most workloads need only one."""
    first = attempt(_drawn(workload, rng))
    first = best = _in_range(workload, first, attempt) if first.out_of_range else first
    for move in _FOR_ALL:
        if best.lost:
            inputs = [_moved(move, x) if x.dtype.kind == "f" else x for x in first.inputs]
            best = min(best, attempt(inputs), key=lambda each: (each.out_of_range, each.lost))
    if any(_blindness(best)[1:]) and not workload.cells:  # a scan's reference is too slow
        best = min(best, _one_at_a_time(workload, first, attempt), key=_blindness)
    return best
