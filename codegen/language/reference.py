"""Evaluates a workload with NumPy, straight from the expressions that the user wrote.

Nothing here is shared with scheduling or lowering, so the two can check each other. Elementwise
work is done in its declared type and sums as in float64. Memory stays bounded: a stage is evaluated
in boxes of its axes, and a sum of products goes through the matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from metaschedule.codegen.language import expr, recurrence
from metaschedule.codegen.language.dtypes import FLOATS, Array, identity, numpy_type
from metaschedule.codegen.language.expr import POSITION, TRANSCENDENTAL, Axis, Expr, Reducer
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.common.resources import usable_cores

BOX_ELEMENTS, ALL_ELEMENTS = 2**20, 2**25  # the most values held for one node, and for all nodes
FEWEST_VIEWED = 2**13  # a read of fewer elements is copied sooner than it is made a view
THREADED_POINTS, MOST_THREADS = 2**33, 8
Box = dict[Axis, range]


class Rounding(Protocol):
    def __call__(self, node: Expr, value: Array, /, *sizes: Array) -> Array:
        """Returns `value`, perturbed. A user's reducer also passes its partial results' sizes."""


def _erf(x: Array) -> Array:
    distinct, where = np.unique(x, return_inverse=True)
    values = np.fromiter(map(math.erf, distinct.tolist()), np.float64, distinct.size)
    return values[where].reshape(np.shape(x))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "floordiv": np.floor_divide, "mod": np.mod, "max": np.maximum, "min": np.minimum,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "not": np.logical_not,
    "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "select": np.where,
    "exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": _erf,
    "sin": np.sin, "cos": np.cos, "log1p": np.log1p, "expm1": np.expm1,
    "pow": np.float_power,  # `np.power` may take a square root, whose special cases differ
}  # fmt: skip


def evaluate(
    root: Expr,
    box: Box,
    tensors: Mapping[Tensor, Array],
    rounding: Rounding | None = None,
    operands: Sequence[Array] = (),
) -> Array:
    """Evaluates `root` over `box`. The result has a dimension for each axis, of 1 if unused."""
    grids = dict(zip(box, np.ix_(*(np.arange(r.start, r.stop) for r in box.values())), strict=True))
    values: dict[int, Array] = {}
    for node in expr.walk(root):
        args = [values[id(arg)] for arg in node.args]
        if node.op == "const":
            value = node.value
        elif node.op == "axis":
            value = grids[node.value]
        elif node.op == "load":
            value = _load(tensors[node.value], args)
        elif node.op == POSITION:  # `_load` counts from the end
            value = args[0]
        elif node.op == "operand":
            value = operands[node.value]
        elif node.op == "field":
            value = _fields(args[0])[node.value]
        elif node.op == "tuple":
            value = _record(args, node.dtype)
        elif node.op == "cast":
            narrowing = node.args[0].dtype in FLOATS and node.dtype in ("int8", "uint8")
            value = args[0].astype(np.int32) if narrowing else args[0]
        else:
            value = _FUNCTIONS[node.op](*args)
            if rounding and node.op in TRANSCENDENTAL:
                value = rounding(node, np.asarray(value))
        values[id(node)] = np.asarray(value).astype(numpy_type(node.dtype), copy=False)
    result = values[id(root)]
    return result if result.ndim else result.reshape((1,) * len(box))


def _fields(array: Array) -> list[Array]:
    return [array[name] for name in array.dtype.names] if array.dtype.names else [array]


def _record(values: Sequence[Array], dtype: str) -> Array:
    record = np.empty(np.broadcast_shapes(*map(np.shape, values)), dtype)
    for field, value in zip(_fields(record), values, strict=True):
        field[...] = value
    return record


def values_of(root: Expr, operands: Sequence[Array]) -> list[Array]:
    """Evaluates each field of an expression that depends only on `operands`, in their shape."""
    shape = np.broadcast_shapes(*map(np.shape, operands))
    result = evaluate(root, {}, {}, None, operands)
    return [np.broadcast_to(each, shape) for each in _fields(result)]


def _load(array: Array, indices: list[Array]) -> Array:
    """Reads elements as a kernel does: negative indices count from the end, and all are clamped."""
    offsets = [
        np.clip(index.astype(np.int64), -extent, extent - 1)
        % extent
        * math.prod(array.shape[dim + 1 :])
        for dim, (index, extent) in enumerate(zip(indices, array.shape, strict=True))
    ]
    flat, shape = array.reshape(-1), np.broadcast_shapes(*map(np.shape, offsets))
    is_sparing = math.prod(shape) > max(FEWEST_VIEWED, 8 * sum(map(np.size, offsets)))
    if is_sparing and (steps := _even_steps(offsets, len(shape))) is not None:
        first = sum(int(np.ravel(each)[0]) for each in offsets)
        return as_strided(flat[first:], shape, list(steps * flat.strides[0]), writeable=False)
    return np.asarray(flat.take(sum(sorted(offsets, key=np.size))))


def _even_steps(offsets: Sequence[Array], rank: int) -> Array | None:
    """How far the sum of `offsets` moves along each dimension, or None if it moves unevenly."""
    steps = np.zeros(rank, np.int64)
    for each in offsets:
        for dim in [dim for dim in range(-np.ndim(each), 0) if each.shape[dim] > 1]:
            differences = np.diff(each, axis=dim)
            if (differences != differences.flat[0]).any():
                return None
            steps[dim] += differences.flat[0]
    return steps


def boxes(box: Box, operands: Sequence[Sequence[Axis]], nodes: int) -> Iterator[Box]:
    """Halves `box` until `nodes` arrays fit in memory. `operands` lists the arrays' axes."""
    largest = max(operands, key=lambda axes: math.prod(len(box[axis]) for axis in axes))
    if math.prod(len(box[axis]) for axis in largest) <= min(BOX_ELEMENTS, ALL_ELEMENTS // nodes):
        yield box
        return
    axis = max(largest, key=lambda each: len(box[each]))
    middle = len(box[axis]) // 2
    yield from boxes(box | {axis: box[axis][:middle]}, operands, nodes)
    yield from boxes(box | {axis: box[axis][middle:]}, operands, nodes)


_size = lru_cache(maxsize=64)(expr.node_count)


def whole_box(axes: Sequence[Axis]) -> Box:
    return {axis: range(axis.start, axis.start + axis.extent) for axis in axes}


def _is_coarse(values: Array, bits: int) -> bool:
    """Whether the values are multiples of one power of two, up to `2**bits` times it, near 1."""
    top = float(np.abs(values).max())
    if not 2**-20 < top < 2**20:
        return False
    step = np.float32(2.0 ** (math.frexp(top)[1] - bits))
    return np.array_equal(values, np.rint(values / step) * step)


def _summing_type(left: Array, right: Array, points: int, terms: int) -> str:
    """A float32 product is twice as fast, and is taken where it provably rounds nothing."""
    if left.dtype.kind != "f":
        return "int64"
    bits = (24 - (terms - 1).bit_length()) // 2
    is_heavy = points > 128 * (left.size + right.size)
    if is_heavy and left.itemsize <= 4 and _is_coarse(left, bits) and _is_coarse(right, bits):
        return "float32"
    return "float64"


@np.errstate(all="ignore")  # another thread does not inherit the setting
def _contract(left: Array, right: Array, rank: int, lengths: Sequence[int]) -> Array:
    """The sum of `left * right` over all but the first `rank` dimensions."""
    summed = list(range(rank, len(lengths)))
    full = [lengths[d] for d in summed]
    dtype = _summing_type(left, right, math.prod(lengths), math.prod(full))
    left, right = left.astype(dtype, copy=False), right.astype(dtype, copy=False)
    left, right = (np.broadcast_to(x, (*x.shape[:rank], *full)) for x in (left, right))
    rows = [d for d in range(rank) if right.shape[d] == 1]
    columns = [d for d in range(rank) if left.shape[d] == 1 and d not in rows]
    batch = [d for d in range(rank) if d not in rows + columns]

    def matrices(x: Array, own: list[int], other: list[int]) -> Array:
        shape = (math.prod(x.shape[d] for d in batch), -1, math.prod(full))
        return x.transpose(batch + own + other + summed).reshape(shape)

    product = matrices(left, rows, columns) @ matrices(right, columns, rows).swapaxes(1, 2)
    order = batch + rows + columns
    shape = [max(left.shape[d], right.shape[d]) for d in order]
    return np.asarray(product.reshape(shape).transpose([order.index(d) for d in range(rank)]))


def _slices(box: Box, whole: Box, rank: int) -> tuple[slice, ...]:
    spans = zip(box.values(), whole.values(), strict=True)
    return tuple(slice(part.start - of.start, part.stop - of.start) for part, of in spans)[:rank]


def _by_reducer(
    body: Expr, whole: Box, rank: int, tensors: Mapping[Tensor, Array], rounding: Rounding | None
) -> Array:
    """Evaluates a user's reduction pairwise: each pass combines the two halves of the terms."""
    combine, start = expr.in_float64(body.value[0].combine), expr.in_float64(body.value[0].identity)
    shape, nothing = [len(each) for each in whole.values()][:rank], values_of(start, ())
    totals, sizes = [np.full(shape, each) for each in nothing], [np.zeros(shape) for _ in nothing]
    for box in boxes(whole, [list(whole)], _size(body) + _size(combine)):
        lengths, at = [len(each) for each in box.values()], _slices(box, whole, rank)
        terms = np.broadcast_to(evaluate(body.args[0], box, tensors, rounding), lengths)
        left = [each.reshape(*lengths[:rank], -1) for each in _fields(terms)]
        few = left = values_of(combine, nothing + left)
        while half := left[0].shape[-1] // 2:
            few = left if half >= 4 else few
            pairs = [e[..., :half] for e in left] + [e[..., half : 2 * half] for e in left]
            odd = [each[..., 2 * half :] for each in left]
            left = [np.concatenate(e, -1) for e in zip(values_of(combine, pairs), odd, strict=True)]
        for size, each in zip(sizes, few, strict=True):
            size[at] = np.maximum(size[at], np.median(np.nan_to_num(np.abs(each), posinf=0), -1))
        both = [total[at] for total in totals] + [each[..., 0] for each in left]
        for total, value in zip(totals, values_of(combine, both), strict=True):
            total[at] = value
    if rounding:
        totals = list(map(rounding, expr.parts(body), totals, sizes))
    return _record(totals, body.dtype)


def _products(
    tensor: Tensor,
    term: Expr,
    whole: Box,
    tensors: Mapping[Tensor, Array],
    rounding: Rounding | None,
) -> Iterator[tuple[Box, Array]]:
    """Yields a contraction's sum over each box. Threads share the products of a large one."""
    spans = [{*expr.axes_in(factor), *tensor.reduce_axes} for factor in term.args]
    operands = [tensor.axes, *([axis for axis in whole if axis in span] for span in spans)]
    waiting = boxes(whole, operands, _size(term) + 1)
    is_large = math.prod(map(len, whole.values())) >= THREADED_POINTS
    threads = min(usable_cores(), MOST_THREADS) if is_large else 1

    def product(box: Box, factors: list[Array]) -> Array:
        return _contract(factors[0], factors[1], len(tensor.axes), [*map(len, box.values())])

    with ThreadPoolExecutor(threads) as pool:
        while batch := list(islice(waiting, 2 * threads)):
            factors = ([evaluate(e, box, tensors, rounding) for e in term.args] for box in batch)
            yield from zip(
                batch, (pool.map if is_large else map)(product, batch, factors), strict=True
            )


def _stage(
    tensor: Tensor, whole: Box, tensors: Mapping[Tensor, Array], rounding: Rounding | None
) -> Array:
    """Evaluates a stage over the box `whole`, which includes its reduction axes."""
    body, rank = tensor.body, len(tensor.axes)
    shape = [len(whole[axis]) for axis in tensor.axes]
    assert body is not None
    if body.op != "reduce":
        result = np.empty(shape, tensor.dtype)
        for box in boxes(whole, [tensor.axes], _size(body)):
            result[_slices(box, whole, rank)] = evaluate(body, box, tensors, rounding)
        return result
    if isinstance(body.value[0], Reducer):
        return _by_reducer(body, whole, rank, tensors, rounding)

    reducer, term = body.value[0], body.args[0]
    wide = np.dtype("float64" if tensor.dtype in FLOATS else "int64")
    result = np.full(shape, identity(reducer, tensor.dtype), wide)
    combine: Any = _FUNCTIONS[reducer]
    if reducer == "add" and term.op == "mul":
        for box, part in _products(tensor, term, whole, tensors, rounding):
            place: Any = (*_slices(box, whole, rank), ...)
            result[place] += part
    else:
        for box in boxes(whole, [list(whole)], _size(body)):
            lengths, at = [len(each) for each in box.values()], _slices(box, whole, rank)
            terms = np.broadcast_to(evaluate(term, box, tensors, rounding), lengths)
            part = combine.reduce(terms, axis=tuple(range(rank, len(box))), dtype=wide)
            result[at] = combine(result[at], part)
    return rounding(body, result) if rounding and reducer == "add" else result


def _scan(cell: recurrence.Cell, tensors: dict[Tensor, Array], rounding: Rounding | None) -> None:
    """Fills in the cell's stages and the states, a step at a time."""
    inits, updates, states = cell.recurrence
    tensors |= {each: np.zeros(each.shape, each.dtype) for each in (*states, *cell.stages)}
    for state, init in zip(states, inits, strict=True):
        tensors[state][: cell.start] = tensors[init]
    for step in range(cell.start, cell.scan.shape[0]):
        for tensor in cell.stages:
            box = whole_box(tensor.axes + tensor.reduce_axes)
            box[tensor.axes[0]] = range(step, step + 1)
            tensors[tensor][step : step + 1] = _stage(tensor, box, tensors, rounding)
        for state, update in zip(states, updates, strict=True):
            tensors[state][step] = tensors[update][step]


def run(
    stages: Sequence[Tensor], inputs: Mapping[Tensor, Array], rounding: Rounding | None = None
) -> dict[Tensor, Array]:
    """Returns every tensor's values. `rounding` may perturb sums and transcendental functions."""
    tensors, cells = dict(inputs), {cell.scan: cell for cell in recurrence.cells(stages)}
    stepped = {tensor for cell in cells.values() for tensor in cell.stages}
    with np.errstate(all="ignore"):
        for tensor in stages:
            if tensor in cells:
                _scan(cells[tensor], tensors, rounding)
            if tensor not in stepped:
                box = whole_box(tensor.axes + tensor.reduce_axes)
                value = _stage(tensor, box, tensors, rounding)
                tensors[tensor] = np.asarray(value).astype(tensor.dtype, copy=False)
    return tensors
