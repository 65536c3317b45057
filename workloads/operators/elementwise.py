"""Operators with no reduction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from metaschedule.codegen.language import expr
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.language.tensor import Tensor, compute, placeholder
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, one_of
from metaschedule.workloads.operators.precision import float_type, wide
from metaschedule.workloads.operators.registry import Ints, operator

Function = Callable[[Expr], Expr]


def _rounded_once(formula: Function) -> Function:
    """Evaluates `formula` in at least float32, since narrower steps overflow, cancel or wrap."""

    def function(x: Expr) -> Expr:
        dtype = float_type(x.dtype)
        return formula(wide(x.astype(dtype))).astype(dtype)

    return function


CLIPS: dict[str, Function] = {  # activations that are exact in every type
    "relu": lambda x: expr.maximum(x, 0),
    "relu6": lambda x: expr.minimum(expr.maximum(x, 0), 6),
}
ACTIVATIONS: dict[str, Function] = CLIPS | {
    "gelu": _rounded_once(lambda x: 0.5 * x * (1.0 + expr.erf(x * math.sqrt(0.5)))),
    "sigmoid": _rounded_once(lambda x: 1.0 / (1.0 + expr.exp(-x))),
    "silu": _rounded_once(lambda x: x / (1.0 + expr.exp(-x))),
    "tanh": expr.tanh,
}
_UNARY: dict[str, Function] = ACTIVATIONS | {
    "exp": expr.exp,
    "log": expr.log,
    "sqrt": expr.sqrt,
    "erf": expr.erf,
    "abs": abs,
    "neg": lambda x: -x,
    "square": lambda x: x * x,
}
_BINARY = ("add", "sub", "mul", "div", "max", "min")


def mapped(name: str, function: Callable[..., Expr], *sources: Tensor) -> Tensor:
    """`function` of the sources' elements, under the axis names of the first."""
    axes = [axis.name for axis in sources[0].axes] or None
    return compute(sources[0].shape, lambda *i: function(*(s[i] for s in sources)), name, axes)


@operator
def elementwise(
    shape: Ints, ops: str | Sequence[str] = ("add", "relu"), dtype: str = "float32"
) -> Workload:
    """A chain of operations on X. Each binary one takes its other operand from a new input.

    Each operation rounds, or wraps, as it would on its own in PyTorch.
    """
    inputs = [placeholder(shape, dtype, "X")]
    value = inputs[0]
    for given in ops if isinstance(ops, tuple | list) else [ops]:
        op = one_of("operation", given, [*_BINARY, *_UNARY])
        if op in _UNARY:
            value = mapped(op, _UNARY[op], value)
        else:
            inputs.append(placeholder(shape, dtype, f"X{len(inputs)}"))
            value = mapped(op, lambda a, b, op=op: expr.binary(op, a, b), value, inputs[-1])
    if value is inputs[0]:
        raise InputError("ops must name at least one operation")
    return Workload(inputs, value)


@operator
def transpose(shape: Ints, axes: Sequence[int] | None = None, dtype: str = "float32") -> Workload:
    """Permutes the dimensions of X, as `numpy.transpose` does."""
    x = placeholder(shape, dtype, "X")
    dims = list(range(len(x.shape)))
    order = dims[::-1] if axes is None else axes
    if (
        not isinstance(order, tuple | list)
        or any(type(dim) is not int for dim in order)
        or sorted(order) != dims
    ):
        raise InputError(f"axes must be a permutation of {tuple(dims)}, got {axes!r}")
    moved = [x.shape[dim] for dim in order]
    return Workload(x, compute(moved, lambda *i: x[tuple(i[order.index(d)] for d in dims)], "Y"))
