"""A workload's definition as JSON, which is how records and workers receive it.

Format 2 adds scans and users' reducers, format 3 constant inputs, format 4 `sin`, `cos`, `log1p`,
`expm1` and `pow`, and format 5 the `Surroundings`. A workload is written in the first format that
can hold it, since its key is a digest of this text.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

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
from metaschedule.common import documents
from metaschedule.common.documents import Document, Row, Size
from metaschedule.common.errors import InputError, LimitError

FORMAT = 5
_OPS_OF_FORMAT_4 = frozenset(("sin", "cos", "log1p", "expm1", "pow"))
MAX_STAGES, MAX_INPUTS, MAX_NODES = 1000, 4000, 200_000
SIZE = Size(mebibytes=16, values=2_000_000)
_Extent = Annotated[int, Meta(ge=1, le=MAX_ELEMENTS)]
_Number = bool | int | str  # a float is stored as its `repr`, since JSON has no infinity
_Names = Annotated[list[str], Meta(max_length=MAX_FIELDS)]


class _Node(Row, frozen=True):
    """One operation of an expression. The last node of a list is the expression's root."""

    op: str
    dtype: str
    operands: Annotated[tuple[int, ...], Meta(max_length=max(MAX_RANK, MAX_FIELDS))]  # positions
    value: _Number | _Reducer | None  # a constant, a position, or a tensor's or a reducer's name


class _Reducer(Row, frozen=True):
    name: str
    identity: tuple[_Number, ...]
    combine: Annotated[tuple[_Node, ...], Meta(min_length=1)]


class _ReduceAxis(Row, frozen=True):
    name: str
    start: Annotated[int, Meta(ge=-MAX_ELEMENTS, le=MAX_ELEMENTS)]
    extent: _Extent


class _Tensor(Document):
    name: str
    shape: Annotated[tuple[_Extent, ...], Meta(max_length=MAX_RANK)]
    dtype: str


class _Placeholder(_Tensor, omit_defaults=True):
    constant: bool = False


class _Scan(_Tensor):
    scan: Annotated[list[_Names], Meta(min_length=3, max_length=3)]  # the parts of a `Recurrence`


class _Stage(_Tensor):
    axes: list[str]
    reduce: Annotated[list[_ReduceAxis], Meta(max_length=MAX_REDUCE_AXES)]
    body: Annotated[tuple[_Node, ...], Meta(min_length=1)]


class Surroundings(NamedTuple):
    """What is known of the model that a workload is a step of; see `Workload.in_model`."""

    working_set: int = 0
    finite_constants: bool = False


class _Definition(Document, omit_defaults=True):
    format: int
    # A tensor has no tag, so its keys decide which kind of `_Tensor` it is checked as.
    tensors: Annotated[list[dict[str, Any]], Meta(max_length=MAX_INPUTS + MAX_STAGES)]
    outputs: Annotated[list[str], Meta(max_length=MAX_STAGES)]
    working_set: Annotated[int, Meta(ge=0, le=2**62)] = 0
    finite_constants: bool = False


def _ops(root: Expr) -> Iterator[str]:
    """The operations in an expression and in its reducer."""
    for node in expr.walk(root):
        yield node.op
        if node.op == "reduce" and isinstance(node.value[0], Reducer):
            yield from _ops(node.value[0].combine)


def _lowest_format(tensors: Sequence[Tensor]) -> int:
    bodies = [each.body for each in tensors if each.body is not None]
    if any(not _OPS_OF_FORMAT_4.isdisjoint(_ops(body)) for body in bodies):
        return 4
    if any(each.constant for each in tensors):
        return 3
    has_reducer = any(e.op == "reduce" and isinstance(e.value[0], Reducer) for e in bodies)
    return 2 if has_reducer or any(each.recurrence for each in tensors) else 1


def _stored_number(node: Expr) -> Any:
    return repr(node.value) if node.dtype in FLOATS else node.value


def _stored_nodes(
    root: Expr, axes: Sequence[Axis], names: Mapping[Tensor, str]
) -> tuple[_Node, ...]:
    """Flattens an expression, with operands before their uses. Equal nodes are stored once."""
    positions: dict[int, int] = {}
    nodes: dict[_Node, int] = {}
    for node in expr.walk(root):
        value = node.value
        if node.op == "axis":
            value = axes.index(value)
        elif node.op == "load":
            value = names[value]
        elif node.op == "reduce" and isinstance(value := value[0], Reducer):
            identity = tuple(map(_stored_number, expr.parts(value.identity)))
            value = _Reducer(value.name, identity, _stored_nodes(value.combine, (), {}))
        elif node.op == "const":
            value = _stored_number(node)
        row = _Node(node.op, node.dtype, tuple(positions[id(arg)] for arg in node.args), value)
        positions[id(node)] = nodes.setdefault(row, len(nodes))
    return tuple(nodes)


def _stored_tensor(tensor: Tensor, names: Mapping[Tensor, str]) -> _Tensor:
    head = names[tensor], tensor.shape, tensor.dtype
    if tensor.body is None:
        return _Placeholder(*head, tensor.constant)
    if tensor.recurrence:
        return _Scan(*head, [[names[each] for each in part] for part in tensor.recurrence])
    return _Stage(
        *head,
        [axis.name for axis in tensor.axes],
        [_ReduceAxis(axis.name, axis.start, axis.extent) for axis in tensor.reduce_axes],
        _stored_nodes(tensor.body, tensor.axes + tensor.reduce_axes, names),
    )


def to_json(names: Mapping[Tensor, str], outputs: Sequence[Tensor], around: Surroundings) -> str:
    """The definition of the tensors in `names`, each of which comes after those that it reads."""
    tensors = documents.plain([_stored_tensor(tensor, names) for tensor in names])
    lowest = 5 if any(around) else _lowest_format(list(names))
    definition = _Definition(lowest, tensors, [names[each] for each in outputs], *around)
    return SIZE.checked(documents.dumps(definition))


def _number(data: object, dtype: str) -> Any:
    if type(data) is not (str if dtype in FLOATS else bool if dtype == BOOL else int):
        raise InputError(f"{reprlib.repr(data)} is no constant of {dtype}; a float's is a string")
    return float(data) if isinstance(data, str) else data


def _reducer(data: _Reducer, term: Expr) -> Reducer:
    def combine(*operands: Expr) -> Sequence[Expr]:
        return expr.parts(_expression(data.combine, {}, operands=operands))

    if len(data.identity) != len(types := fields(term.dtype)):
        raise InputError(f"a reducer's identity must be a list of {len(types)}")
    identity = list(map(_number, data.identity, types))
    reducer = traced(checked_name(data.name), combine, identity, term.dtype)
    check_laws(reducer, term)
    return reducer


def _defined(name: object, known: Mapping[str, Tensor]) -> Tensor:
    if not isinstance(name, str) or name not in known:
        raise InputError(f"no tensor called {reprlib.repr(name)} is defined before its use")
    return known[name]


def _expression(
    data: Sequence[_Node],
    known: Mapping[str, Tensor],
    point: Sequence[Expr] = (),
    summed: Sequence[Expr] = (),
    operands: Sequence[Expr] = (),
) -> Expr:
    """Rebuilds an expression with the language's constructors, so that all their checks apply."""
    nodes: list[Expr] = []
    axes = [*point, *summed]
    for each in data:
        op, dtype = documents.word(each.op), documents.word(each.dtype)
        value = each.value if op == "load" else documents.word(each.value)
        args = [documents.entry("an operand", nodes, n) for n in each.operands]
        is_root, is_plain = len(nodes) == len(data) - 1, dtype in (*FLOATS, *INTEGERS, BOOL, INDEX)
        match op, args, value:
            case "const", [], _ if is_plain:
                node = expr.const(_number(value, dtype), dtype)
            case "axis", [], _:
                node = documents.entry("an axis", axes, value)
            case "operand", [], _:
                node = documents.entry("a reducer's operand", operands, value)
            case "load", _, _:
                node = _defined(value, known)[tuple(args)]
            case "tuple", [_, _, *_], None:
                node = expr.joined(list(map(stored, args)))
            case "field", [record], _:
                node = documents.entry("a field", expr.parts(record), value)
            case "reduce", [term], "add" | "max" | "min" if is_root and summed:
                node = reduction(value, term, summed)
            case "reduce", [term], _Reducer() if is_root and summed:
                term = expr.joined(list(map(stored, expr.parts(term))))
                node = reduction(_reducer(value, term), term, summed)
            case "cast", [source], None if dtype in FLOATS + INTEGERS or (
                source.dtype == BOOL and dtype == INDEX
            ):
                node = expr.cast(expr.as_expr(source), dtype)
            case "select", [condition, then, otherwise], None:
                node = expr.if_then_else(condition, then, otherwise)
            case _, [operand], None if op in expr.UNARY:
                node = expr.unary(op, operand)
            case _, [left, right], None if op in expr.ARITHMETIC + expr.COMPARISONS + expr.LOGIC:
                node = expr.binary(op, left, right)
            case _:
                shown = reprlib.repr(documents.plain(each))
                raise InputError(f"node {len(nodes)}, {shown}, is no operation here")
        if node.dtype != dtype:
            raise InputError(f"node {len(nodes)} is {node.dtype}, not {reprlib.repr(dtype)}")
        nodes.append(node)
    if summed and nodes[-1].op != "reduce":
        raise InputError("it has reduction axes, but its last node is no reduction")
    return nodes[-1]


def _tensor(data: _Tensor, known: Mapping[str, Tensor]) -> Tensor:
    if isinstance(data, _Placeholder):
        return placeholder(data.shape, data.dtype, data.name, data.constant)
    if isinstance(data, _Scan):
        parts = (tuple(_defined(name, known) for name in part) for part in data.scan)
        tensor = scan_stage(Recurrence(*parts), data.name)
    elif isinstance(data, _Stage):
        if len(data.axes) != len(data.shape):
            raise InputError(f"`axes` must be a list of {len(data.shape)}")
        summed = [
            reduce_axis((axis.start, axis.start + axis.extent), checked_name(axis.name))
            for axis in data.reduce
        ]
        tensor = compute(
            data.shape, lambda *i: _expression(data.body, known, i, summed), data.name, data.axes
        )
    if (tensor.shape, tensor.dtype) != (data.shape, documents.word(data.dtype)):
        raise InputError(
            f"it computes {tensor.dtype} of shape {list(tensor.shape)}, "
            f"not {reprlib.repr(data.dtype)} of shape {list(data.shape)}"
        )
    return tensor


def _checked_tensor(data: dict[str, Any]) -> _Tensor:
    declared = _Scan if "scan" in data else _Stage if "body" in data else _Placeholder
    with documents.prefixed(f"in {checked_name(data.get('name'))}:"):
        return documents.convert(data, declared)


def _count_nodes(stage: _Stage) -> int:
    reducer = stage.body[-1].value
    return len(stage.body) + (len(reducer.combine) if isinstance(reducer, _Reducer) else 0)


def require_few(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise LimitError(f"the workload has {count} {what}; the limit is {limit}")


def from_json(text: str | bytes) -> tuple[list[Tensor], list[Tensor], Surroundings]:
    """Returns all the tensors of a definition, those that are its outputs, and its surroundings."""
    documents.require_known_format(data := SIZE.parsed(text), FORMAT)
    definition = documents.convert(data, _Definition)
    tensors = list(map(_checked_tensor, definition.tensors))
    require_few("nodes", sum(_count_nodes(e) for e in tensors if isinstance(e, _Stage)), MAX_NODES)
    known: dict[str, Tensor] = {}
    for each in tensors:
        if each.name in known:
            raise InputError(f"two tensors are called {each.name}")
        with documents.prefixed(f"in {each.name}:"):
            known[each.name] = _tensor(each, known)
    around = Surroundings(definition.working_set, definition.finite_constants)
    return list(known.values()), [_defined(name, known) for name in definition.outputs], around
