"""A workload's definition as plain data, which is how records and workers receive it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from metaschedule.codegen.errors import InputError
from metaschedule.codegen.language import expr
from metaschedule.codegen.language.dtypes import BOOL, BYTES, FLOATS, INDEX
from metaschedule.codegen.language.expr import Expr
from metaschedule.codegen.language.tensor import (
    Tensor,
    compute,
    placeholder,
    reduce_axis,
    reduction,
)

FORMAT = 1


def tensor_to_data(tensor: Tensor, names: Mapping[Tensor, str]) -> dict[str, Any]:
    """The body is a list of `[op, dtype, operands, value]`, each operand an earlier position."""
    data: dict[str, Any] = {"name": names[tensor], "shape": tensor.shape, "dtype": tensor.dtype}
    if tensor.body is None:
        return data
    axes = tensor.axes + tensor.reduce_axes
    positions: dict[int, int] = {}
    nodes: dict[tuple[Any, ...], int] = {}
    for node in expr.walk(tensor.body):
        value = node.value
        if node.op == "axis":
            value = axes.index(value)
        elif node.op == "load":
            value = names[value]
        elif node.op == "reduce":
            value = value[0]
        elif node.op == "const" and node.dtype in FLOATS:
            value = repr(value)  # JSON has no infinity
        entry = (node.op, node.dtype, tuple(positions[id(arg)] for arg in node.args), value)
        positions[id(node)] = nodes.setdefault(entry, len(nodes))
    return data | {
        "axes": [axis.name for axis in tensor.axes],
        "reduce": [[axis.name, axis.start, axis.extent] for axis in tensor.reduce_axes],
        "body": list(nodes),
    }


def tensor_from_data(data: Mapping[str, Any], known: Mapping[str, Tensor]) -> Tensor:
    """Rebuilt through the language's own constructors, so all their checks apply."""
    if "body" not in data:
        return placeholder(data["shape"], data["dtype"], data["name"])
    summed = [reduce_axis((start, start + extent), name) for name, start, extent in data["reduce"]]

    def body(*point: Expr) -> Expr:
        nodes: list[Expr] = []
        for op, dtype, operands, value in data["body"]:
            args = [nodes[position] for position in operands]
            if dtype not in BYTES:
                raise InputError(f"unknown dtype {dtype!r}")
            if op == "const":
                node = expr.const(float(value) if dtype in FLOATS else value, dtype)
            elif op == "axis":
                node = [*point, *summed][value]
            elif op == "load":
                node = known[value][tuple(args)]
            elif op == "reduce" and value in ("add", "max", "min"):
                node = reduction(value, args[0], summed)
            elif op == "cast" and dtype != BOOL and (dtype != INDEX or args[0].dtype == BOOL):
                node = expr.cast(expr.as_expr(args[0]), dtype)
            elif op == "select":
                node = expr.if_then_else(*args)
            elif op in expr.UNARY:
                node = expr.unary(op, *args)
            elif op in expr.ARITHMETIC + expr.COMPARISONS + expr.LOGIC:
                node = expr.binary(op, *args)
            else:
                raise InputError(f"unknown operation {op!r}")
            nodes.append(node)
        return nodes[-1]

    return compute(data["shape"], body, data["name"], data["axes"])
