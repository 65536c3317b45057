"""Tensors: inputs, and computations over other tensors."""

from __future__ import annotations

import inspect
import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, overload

import numpy as np

from metaschedule.codegen.language import expr
from metaschedule.codegen.language.dtypes import BOOL, BYTES, FLOATS, INDEX, element_type, fields
from metaschedule.codegen.language.expr import Axis, Expr, Operand, Reducer
from metaschedule.common import documents
from metaschedule.common.errors import InputError, LimitError, whole_number

MAX_RANK = 16
MAX_ELEMENTS = 2**40
MAX_FIELDS = 16
MAX_REDUCE_AXES = 32
MAX_ITERATIONS = 2**62  # of one stage
MAX_NAME = 1000  # characters


class Recurrence(NamedTuple):
    """The arguments of a scan, with an entry in each for each of its states."""

    inits: tuple[Tensor, ...]
    updates: tuple[Tensor, ...]
    states: tuple[Tensor, ...]

    @property
    def start(self) -> int:
        """The first step that is computed by the update."""
        return self.inits[0].shape[0]


@dataclass(frozen=True, eq=False)
class Tensor:
    """An input or a computed stage of a workload, made by `placeholder`, `compute` or `scan`.

    It holds no data. Index it, as in `A[i, j]`, to read an element in the body of a `compute`.

    Attributes:
        name: The name by which a schedule refers to it.
        shape: The extent of each dimension.
        dtype: The element type, such as `"float32"`.
        body: The expression for an element, in terms of `axes`. It is None for an input.
        constant: Whether it is an input that `Kernel.bind` takes.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    axes: tuple[Axis, ...] = field(default=(), repr=False)
    body: Expr | None = field(default=None, repr=False)
    recurrence: Recurrence | None = field(default=None, repr=False)
    constant: bool = field(default=False, repr=False)

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Expr:
        given = indices if isinstance(indices, tuple) else (indices,)
        if len(given) != len(self.shape):
            raise InputError(
                f"{self.name} has shape {self.shape}, so it takes {len(self.shape)} indices, "
                f"not {len(given)}"
            )
        args = tuple(expr.as_expr(index) for index in given)
        for arg in args:
            if arg.dtype in FLOATS or arg.dtype == BOOL:
                raise InputError(f"an index of {self.name} must be an integer, got {arg.dtype}")
        return Expr("load", self.dtype, args, self)

    def __iter__(self) -> NoReturn:
        raise InputError(f"the tensor {self.name} cannot be iterated over; index it with axes")

    @property
    def nbytes(self) -> int:
        """The size of the tensor's data in bytes."""
        return math.prod(self.shape) * sum(BYTES[each] for each in fields(self.dtype))

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        """The axes that its body reduces over. There are none unless it is a reduction."""
        return self.body.value[1] if self.body is not None and self.body.op == "reduce" else ()

    @property
    def iterations(self) -> int:
        """How many times its body is evaluated, counting each term of a reduction."""
        return math.prod(axis.extent for axis in self.axes + self.reduce_axes)

    @property
    def sources(self) -> list[Tensor]:
        """The tensors that this one reads."""
        nodes = expr.walk(self.body) if self.body is not None else ()
        return list(dict.fromkeys(node.value for node in nodes if node.op == "load"))


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise InputError(f"a name must be a string that is not empty, got {reprlib.repr(name)}")
    if len(name) > MAX_NAME:
        raise LimitError(
            f"the name {name[:20]}... has {len(name):,} characters; the limit is {MAX_NAME:,}"
        )
    return documents.string("a name", name)


def _checked_shape(shape: int | Sequence[int], name: str) -> tuple[int, ...]:
    given = shape if isinstance(shape, Sequence) and not isinstance(shape, str) else (shape,)
    what = f"each extent of {checked_name(name)}"
    if len(given) > MAX_RANK:
        raise LimitError(f"{name} has {len(given)} dimensions; the limit is {MAX_RANK}")
    extents = tuple(whole_number(what, n) for n in given)
    if math.prod(extents) > MAX_ELEMENTS:
        raise LimitError(f"{name}, of shape {extents}, is too large for memory: over 2^40 elements")
    return extents


def placeholder(
    shape: int | Sequence[int], dtype: Any = "float32", name: str = "input", constant: bool = False
) -> Tensor:
    """Declares an input of a workload.

    Args:
        shape: The extent of each dimension, or one extent for a vector.
        dtype: float16, float32, float64, int8, uint8, int32 or int64, as a string or a NumPy type.
        name: The name by which a schedule refers to the input.
        constant: Whether it stays the same for many calls, as a weight does. Work that depends only
            on constants is then done once, by `Kernel.bind`.

    Returns:
        The input tensor.

    Raises:
        InputError: If the shape, the dtype or the name is invalid.
    """
    extents = _checked_shape(shape, name)
    if not isinstance(constant, bool | np.bool_):
        raise InputError(f"constant must be True or False, got {reprlib.repr(constant)}")
    return Tensor(name, extents, element_type(dtype), constant=bool(constant))


def reduce_axis(extent: int | tuple[int, int], name: str = "k") -> Expr:
    """Declares an axis for a reduction to run over.

    Args:
        extent: The number of values, from 0, or a pair `(start, stop)`.
        name: The name of its loop.

    Returns:
        The axis, for use in indices and as the `axis` of `sum`, `max`, `min` or a `reducer`.

    Raises:
        InputError: If the range is empty, or longer than 2^40.
    """
    start = 0
    if isinstance(extent, tuple | list):
        if len(extent) != 2:
            raise InputError(f"reduce_axis takes an extent or (start, stop), got {extent!r}")
        start, stop = (whole_number(f"a bound of {name}", n, -MAX_ELEMENTS) for n in extent)
        extent = stop - start
    extent = whole_number(f"the extent of {checked_name(name)}", extent)
    if extent > MAX_ELEMENTS:
        raise LimitError(f"the extent of {name} is {extent}; the limit is 2^40")
    if start > MAX_ELEMENTS:
        raise LimitError(f"{name} starts at {start}; the limit is 2^40")
    return Expr("axis", INDEX, value=Axis(name, extent, start, reduces=True))


def stored(value: Operand) -> Expr:
    """Converts a condition or an index, which no tensor can hold, to int32."""
    source = expr.as_expr(value)
    return expr.cast(source, "int32") if source.dtype in (BOOL, INDEX) else source


def reduction(reducer: str | Reducer, term: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    given = list(axis) if isinstance(axis, Sequence) else [axis]
    if not given or not all(
        isinstance(each, Expr) and each.op == "axis" and each.value.reduces for each in given
    ):
        raise InputError("`axis` must be an axis made by reduce_axis, or a list of them")
    axes = tuple(each.value for each in given)
    if len(axes) > MAX_REDUCE_AXES:
        raise LimitError(f"a reduction has {len(axes)} axes; the limit is {MAX_REDUCE_AXES}")
    if len(set(axes)) < len(axes):
        raise InputError("a reduction names the same axis twice")
    source = (
        term
        if isinstance(reducer, Reducer) and isinstance(term, Expr)
        else expr.as_expr(stored(term))
    )
    if any(node.op == "reduce" for node in expr.walk(source)):
        raise InputError("reductions cannot nest; give the inner one a compute of its own")
    return Expr("reduce", source.dtype, (source,), (reducer, axes))


def reduce_sum(term: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    """Sums an expression, in the body of a `compute`.

    Args:
        term: The expression to sum.
        axis: An axis made by `reduce_axis`, or a list of them.

    Returns:
        The sum, in the type of `term`.

    Raises:
        InputError: If `axis` is anything else, or `term` contains a reduction.
    """
    return reduction("add", term, axis)


def reduce_max(term: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    """Returns the largest `term` over `axis`, or NaN if any is. Its arguments are as for `sum`."""
    return reduction("max", term, axis)


def reduce_min(term: Operand, axis: Expr | Sequence[Expr]) -> Expr:
    """Returns the smallest `term` over `axis`, or NaN if any is. Its arguments are as for `sum`."""
    return reduction("min", term, axis)


def argument_names(function: Callable[..., Any], count: int, what: str) -> list[str]:
    """A name for each of `count` positional arguments; `*i` gives i0, i1 and so on."""
    try:
        bound = inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        raise InputError(f"{what} must be a function that takes {count} indices") from None
    names: list[str] = []
    for name, taken in bound.arguments.items():
        names += [f"{name}{n}" for n in range(len(taken))] if isinstance(taken, tuple) else [name]
    return names


@overload
def compute(
    shape: int | Sequence[int],
    body: Callable[..., Operand],
    name: str = ...,
    axes: Sequence[str] | None = ...,
) -> Tensor: ...
@overload
def compute(
    shape: int | Sequence[int],
    body: Callable[..., Sequence[Operand]],
    name: str = ...,
    axes: Sequence[str] | None = ...,
) -> tuple[Tensor, ...]: ...
def compute(
    shape: int | Sequence[int],
    body: Callable[..., Any],
    name: str = "compute",
    axes: Sequence[str] | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Defines the tensor whose element at (i, j, ...) is `body(i, j, ...)`.

    A reduction inside a larger expression becomes a stage of its own, named `<name>.reduce`.

    Args:
        shape: The extent of each dimension, or one extent for a vector.
        body: A function of one index for each dimension. It returns an expression, or several.
        name: The name by which a schedule refers to the stage.
        axes: The names of the loops. By default they are the names of `body`'s arguments.

    Returns:
        The tensor. For a body with several values, it is a tuple of tensors named `<name>.v0`,
            `<name>.v1` and so on, and their reduction is the stage `<name>`.

    Raises:
        InputError: If the shape is invalid, or `body` takes the wrong number of indices, returns a
            condition, or uses an axis that is not its own.
    """
    extents = _checked_shape(shape, name)
    names = axes or argument_names(body, len(extents), f"the body of {name}")
    if len(names) != len(extents):
        raise InputError(f"{name} has {len(extents)} dimensions but {len(names)} axis names")
    own = tuple(Axis(checked_name(n), extent) for n, extent in zip(names, extents, strict=True))
    point = point_of(own)
    result = body(*point)
    if isinstance(result, Expr) and result.op == "reduce":
        return stage(name, own, result)
    several = isinstance(result, tuple | list)
    if several and not 1 <= len(result) <= MAX_FIELDS:
        raise InputError(f"{name} has {len(result)} values; it may have from 1 to {MAX_FIELDS}")
    values = [expr.as_expr(each) for each in (result if several else [result])]
    if any(value.dtype == BOOL for value in values):
        raise InputError(f"{name} would hold conditions; give it a type with .astype(dtype)")

    def outline(node: Expr) -> Expr:
        if node.op != "reduce":
            return node
        return stage(name if several else f"{name}.reduce", own, node)[point]

    value = expr.rewrite(expr.joined(list(map(stored, values))), outline)
    return stage_of_each(name, own, value) if several else stage(name, own, value)


def point_of(axes: Sequence[Axis]) -> tuple[Expr, ...]:
    return tuple(Expr("axis", INDEX, value=axis) for axis in axes)


def stage_of_each(name: str, axes: tuple[Axis, ...], value: Expr) -> tuple[Tensor, ...]:
    return tuple(stage(f"{name}.v{n}", axes, each) for n, each in enumerate(expr.parts(value)))


def stage(name: str, axes: tuple[Axis, ...], body: Expr) -> Tensor:
    tensor = Tensor(name, tuple(axis.extent for axis in axes), body.dtype, axes, body)
    if tensor.iterations > MAX_ITERATIONS:
        raise LimitError(f"{name} has too many iterations; the limit is 2^62")
    for axis in expr.axes_in(body):
        if axis not in axes and axis not in tensor.reduce_axes:
            why = "no reduction runs over it" if axis.reduces else "it belongs to another compute"
            raise InputError(f"{name} uses the axis {axis.name}, but {why}")
    return tensor
