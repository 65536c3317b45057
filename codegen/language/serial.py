"""A workload's definition as plain data, which is how records and workers receive it.

Format 2 adds scans and users' reducers, format 3 constant inputs, and format 4 `sin`, `cos`,
`log1p`, `expm1` and `pow`. A workload is written in the first format that can hold it, since its
key is a digest of this text.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from metaschedule.codegen.language import expr
from metaschedule.codegen.language.dtypes import BOOL, FLOATS, INDEX, INTEGERS, fields
from metaschedule.codegen.language.expr import Axis, Expr, Reducer
from metaschedule.codegen.language.recurrence import scan_stage
from metaschedule.codegen.language.reducers import check_laws, traced
from metaschedule.codegen.language.tensor import (
    MAX_ELEMENTS,
    MAX_FIELDS,
    MAX_RANK,
    MAX_REDUCE_AXES,
    Recurrence,
    Tensor,
    checked_name,
    compute,
    placeholder,
    reduce_axis,
    reduction,
    stored,
)
from metaschedule.common.documents import (
    Size,
    entry,
    integer,
    items,
    members,
    require_known,
    string,
    word,
)
from metaschedule.common.errors import InputError, LimitError

FORMAT = 4
_OPS_OF_FORMAT_4 = frozenset(("sin", "cos", "log1p", "expm1", "pow"))
MAX_STAGES, MAX_INPUTS, MAX_NODES = 1000, 4000, 200_000
SIZE = Size(mebibytes=16, values=2_000_000)
Nodes = tuple[tuple[Any, ...], ...]


def _ops(root: Expr) -> Iterator[str]:
    """The operations in an expression and in its reducer."""
    for node in expr.walk(root):
        yield node.op
        if node.op == "reduce" and isinstance(node.value[0], Reducer):
            yield from _ops(node.value[0].combine)


def format_of(inputs: Sequence[Tensor], stages: Sequence[Tensor]) -> int:
    bodies = (each.body for each in stages if each.body is not None)
    if any(not _OPS_OF_FORMAT_4.isdisjoint(_ops(body)) for body in bodies):
        return 4
    if any(each.constant for each in inputs):
        return 3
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
        row = (node.op, node.dtype, tuple(positions[id(arg)] for arg in node.args), value)
        positions[id(node)] = nodes.setdefault(row, len(nodes))
    return tuple(nodes)


def tensor_to_data(tensor: Tensor, names: Mapping[Tensor, str]) -> dict[str, Any]:
    data: dict[str, Any] = {"name": names[tensor], "shape": tensor.shape, "dtype": tensor.dtype}
    if tensor.body is None:
        return data | {"constant": True} if tensor.constant else data
    if tensor.recurrence:
        return data | {"scan": [[names[each] for each in part] for part in tensor.recurrence]}
    return data | {
        "axes": [axis.name for axis in tensor.axes],
        "reduce": [[axis.name, axis.start, axis.extent] for axis in tensor.reduce_axes],
        "body": _nodes_to_data(tensor.body, tensor.axes + tensor.reduce_axes, names),
    }


def _number_from_data(data: Any, dtype: str) -> Any:
    if type(data) is not (str if dtype in FLOATS else bool if dtype == BOOL else int):
        raise InputError(f"{reprlib.repr(data)} is no constant of {dtype}; a float's is a string")
    return float(data) if dtype in FLOATS else data


def _reducer_from_data(data: Any, term: Expr) -> Reducer:
    name, start, nodes = items("a reducer", data, 3, 3)
    types = fields(term.dtype)

    def combine(*operands: Expr) -> Sequence[Expr]:
        return expr.parts(_expression(nodes, {}, operands=operands))

    numbers = map(_number_from_data, items("an identity", start, len(types), len(types)), types)
    reducer = traced(checked_name(name), combine, list(numbers), term.dtype)
    check_laws(reducer, term)
    return reducer


def _tensor(name: object, known: Mapping[str, Tensor]) -> Tensor:
    if not isinstance(name, str) or name not in known:
        raise InputError(f"no tensor called {reprlib.repr(name)} is defined before its use")
    return known[name]


def _expression(
    data: Any,
    known: Mapping[str, Tensor],
    point: Sequence[Expr] = (),
    summed: Sequence[Expr] = (),
    operands: Sequence[Expr] = (),
) -> Expr:
    """Rebuilt through the language's own constructors, so all their checks apply."""
    nodes: list[Expr] = []
    axes = [*point, *summed]
    for each in items("an expression", data, MAX_NODES, 1):
        op, dtype, positions, value = items("a node", each, 4, 4)
        op, dtype, value = word(op), word(dtype), value if word(op) == "load" else word(value)
        positions = items("a node's list of operands", positions, max(MAX_RANK, MAX_FIELDS))
        args = [entry("an operand", nodes, n) for n in positions]
        is_root, is_plain = len(nodes) == len(data) - 1, dtype in (*FLOATS, *INTEGERS, BOOL, INDEX)
        match op, args, value:
            case "const", [], _ if is_plain:
                node = expr.const(_number_from_data(value, dtype), dtype)
            case "axis", [], _:
                node = entry("an axis", axes, value)
            case "operand", [], _:
                node = entry("a reducer's operand", operands, value)
            case "load", _, _:
                node = _tensor(value, known)[tuple(args)]
            case "tuple", [_, _, *_], None:
                node = expr.joined(list(map(stored, args)))
            case "field", [record], _:
                node = entry("a field", expr.parts(record), value)
            case "reduce", [term], "add" | "max" | "min" if is_root and summed:
                node = reduction(value, term, summed)
            case "reduce", [term], list() if is_root and summed:
                term = expr.joined(list(map(stored, expr.parts(term))))
                node = reduction(_reducer_from_data(value, term), term, summed)
            case "cast", [source], None if dtype in FLOATS + INTEGERS or (source.dtype, dtype) == (
                BOOL,
                INDEX,
            ):
                node = expr.cast(expr.as_expr(source), dtype)
            case "select", [condition, then, otherwise], None:
                node = expr.if_then_else(condition, then, otherwise)
            case _, [operand], None if op in expr.UNARY:
                node = expr.unary(op, operand)
            case _, [left, right], None if op in expr.ARITHMETIC + expr.COMPARISONS + expr.LOGIC:
                node = expr.binary(op, left, right)
            case _:
                raise InputError(f"node {len(nodes)}, {reprlib.repr(each)}, is no operation here")
        if node.dtype != dtype:
            raise InputError(f"node {len(nodes)} is {node.dtype}, not {reprlib.repr(dtype)}")
        nodes.append(node)
    if summed and nodes[-1].op != "reduce":
        raise InputError("it has reduction axes, but its last node is no reduction")
    return nodes[-1]


def _reduce_axis_from_data(data: Any) -> Expr:
    name, start, extent = items("a reduction axis", data, 3, 3)
    start = integer("an axis's start", start, -MAX_ELEMENTS, MAX_ELEMENTS)
    stop = start + integer("an axis's extent", extent, 1, MAX_ELEMENTS)
    return reduce_axis((start, stop), checked_name(name))


def _tensor_from_data(data: dict[str, Any], known: Mapping[str, Tensor]) -> Tensor:
    own = ["scan"] if "scan" in data else ["axes", "reduce", "body"] if "body" in data else []
    marks = ["constant"] if "constant" in data and not own else []
    name, shape, dtype, *_ = members("a tensor", data, "name", "shape", "dtype", *own, *marks)
    shape = [integer("an extent", n, 1, MAX_ELEMENTS) for n in items("a shape", shape, MAX_RANK)]
    if not own:
        return placeholder(shape, string("a dtype", dtype), name, data.get("constant", False))
    if "scan" in data:
        lists = (
            items("a scan's list", part, MAX_FIELDS) for part in items("a scan", data["scan"], 3, 3)
        )
        tensor = scan_stage(Recurrence(*(tuple(_tensor(n, known) for n in e) for e in lists)), name)
    else:
        axes = items("`axes`", data["axes"], len(shape), len(shape))
        summed = [*map(_reduce_axis_from_data, items("`reduce`", data["reduce"], MAX_REDUCE_AXES))]
        tensor = compute(shape, lambda *i: _expression(data["body"], known, i, summed), name, axes)
    if (list(tensor.shape), tensor.dtype) != (shape, word(dtype)):
        raise InputError(
            f"it computes {tensor.dtype} of shape {list(tensor.shape)}, "
            f"not {reprlib.repr(dtype)} of shape {shape}"
        )
    return tensor


def _count_nodes(tensor: Any) -> int:
    match tensor:
        case {"body": [*nodes, ["reduce", _, _, [_, _, list(combine)]]]}:
            return len(nodes) + 1 + len(combine)
        case {"body": list(nodes)}:
            return len(nodes)
    return 0


def require_few(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise LimitError(f"the workload has {count} {what}; the limit is {limit}")


def from_json(text: str | bytes) -> tuple[list[Tensor], list[Tensor]]:
    """All the tensors, and the outputs."""
    data = SIZE.parsed(text)
    if isinstance(data, dict) and "format" in data:
        require_known("its format", data["format"], FORMAT)
    _, tensors, outputs = members("it", data, "format", "tensors", "outputs")
    items("`tensors`", tensors, MAX_INPUTS + MAX_STAGES)
    require_few("nodes", sum(map(_count_nodes, tensors)), MAX_NODES)
    known: dict[str, Tensor] = {}
    for each in tensors:
        name = checked_name(each.get("name") if isinstance(each, dict) else None)
        if name in known:
            raise InputError(f"two tensors are called {name}")
        try:
            known[name] = _tensor_from_data(each, known)
        except ValueError as error:
            raise InputError(f"in {name}: {error}") from None
    outputs = [_tensor(name, known) for name in items("`outputs`", outputs, MAX_STAGES)]
    return list(known.values()), outputs
