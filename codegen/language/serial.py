"""A workload's definition as plain data, which is how records and workers receive it.

Format 2 adds scans and users' reducers. A workload that has neither is written in format 1, since
its key is a digest of this text.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from metaschedule.codegen.errors import InputError
from metaschedule.codegen.language import expr
from metaschedule.codegen.language.dtypes import BOOL, BYTES, FLOATS, INDEX
from metaschedule.codegen.language.expr import Axis, Expr, Reducer
from metaschedule.codegen.language.recurrence import scan_stage
from metaschedule.codegen.language.reducers import traced
from metaschedule.codegen.language.tensor import (
    MAX_FIELDS,
    Recurrence,
    Tensor,
    checked_name,
    compute,
    placeholder,
    reduce_axis,
    reduction,
    stored,
)

FORMAT = 2
Nodes = tuple[tuple[Any, ...], ...]


def format_of(stages: Sequence[Tensor]) -> int:
    reducers = (each.body.value[0] for each in stages if each.body is not None and each.reduce_axes)
    plain = all(isinstance(each, str) for each in reducers)
    return 1 if plain and not any(each.recurrence for each in stages) else 2


def _number(node: Expr) -> Any:
    return repr(node.value) if node.dtype in FLOATS else node.value  # JSON has no infinity


def _nodes_to_data(root: Expr, axes: Sequence[Axis], names: Mapping[Tensor, str]) -> Nodes:
    """A list of `[op, dtype, operands, value]`, each operand an earlier position."""
    positions: dict[int, int] = {}
    nodes: dict[tuple[Any, ...], int] = {}
    for node in expr.walk(root):
        value = node.value
        if node.op == "axis":
            value = axes.index(value)
        elif node.op == "load":
            value = names[value]
        elif node.op == "reduce" and isinstance(value := value[0], Reducer):
            start = tuple(map(_number, expr.parts(value.identity)))
            value = value.name, start, _nodes_to_data(value.combine, (), {})
        elif node.op == "const":
            value = _number(node)
        entry = (node.op, node.dtype, tuple(positions[id(arg)] for arg in node.args), value)
        positions[id(node)] = nodes.setdefault(entry, len(nodes))
    return tuple(nodes)


def tensor_to_data(tensor: Tensor, names: Mapping[Tensor, str]) -> dict[str, Any]:
    data: dict[str, Any] = {"name": names[tensor], "shape": tensor.shape, "dtype": tensor.dtype}
    if tensor.body is None:
        return data
    if tensor.recurrence:
        return data | {"scan": [[names[each] for each in part] for part in tensor.recurrence]}
    return data | {
        "axes": [axis.name for axis in tensor.axes],
        "reduce": [[axis.name, axis.start, axis.extent] for axis in tensor.reduce_axes],
        "body": _nodes_to_data(tensor.body, tensor.axes + tensor.reduce_axes, names),
    }


def _reducer_from_data(data: Any, term: Expr) -> Reducer:
    name, start, nodes = data

    def combine(*operands: Expr) -> Sequence[Expr]:
        return expr.parts(_expression(nodes, {}, operands=operands))

    numbers = [float(each) if isinstance(each, str) else each for each in start]
    return traced(checked_name(name), combine, numbers, term.dtype)


def _expression(
    data: Any,
    known: Mapping[str, Tensor],
    point: Sequence[Expr] = (),
    summed: Sequence[Expr] = (),
    operands: Sequence[Expr] = (),
) -> Expr:
    """Rebuilt through the language's own constructors, so all their checks apply."""
    nodes: list[Expr] = []
    for op, dtype, positions, value in data:
        args = [nodes[position] for position in positions]
        if op in ("const", "cast") and dtype not in BYTES:
            raise InputError(f"unknown dtype {dtype!r}")
        if op == "const":
            node = expr.const(float(value) if dtype in FLOATS else value, dtype)
        elif op == "axis":
            node = [*point, *summed][value]
        elif op == "operand":
            node = operands[value]
        elif op == "load":
            node = known[value][tuple(args)]
        elif op == "tuple" and 2 <= len(args) <= MAX_FIELDS:
            node = expr.joined(list(map(stored, args)))
        elif op == "field":
            node = expr.parts(args[0])[value]
        elif op == "reduce" and value in ("add", "max", "min"):
            node = reduction(value, args[0], summed)
        elif op == "reduce" and isinstance(value, list):
            term = expr.joined(list(map(stored, expr.parts(args[0]))))
            node = reduction(_reducer_from_data(value, term), term, summed)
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


def tensor_from_data(data: Mapping[str, Any], known: Mapping[str, Tensor]) -> Tensor:
    if "scan" in data:
        given = (tuple(known[name] for name in part) for part in data["scan"])
        return scan_stage(Recurrence(*given), data["name"])
    if "body" not in data:
        return placeholder(data["shape"], data["dtype"], data["name"])
    summed = [reduce_axis((start, start + extent), name) for name, start, extent in data["reduce"]]

    def body(*point: Expr) -> Expr:
        return _expression(data["body"], known, point, summed)

    return compute(data["shape"], body, data["name"], data["axes"])
