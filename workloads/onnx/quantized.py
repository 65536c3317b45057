"""Spells out the nodes of a quantised model, so that each of its products is one of integers.

ONNX Runtime's quantiser writes a product in three ways. All become `MatMulInteger` or
`ConvInteger`, followed by elementwise nodes that the product's task takes in:

| format | nodes |
| --- | --- |
| dynamic | `DynamicQuantizeLinear`, then `MatMulInteger` or `ConvInteger` |
| QDQ | `DequantizeLinear` of both operands, then `MatMul`, `Gemm` or `Conv` |
| QOperator | `QLinearMatMul`, `QLinearConv` or `QGemm` |

The other operators of the last format, such as `QLinearAdd`, dequantise, compute and quantise.
A node that only moves or picks elements works on the integers, and nothing quantises those again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from metaschedule.codegen.language.dtypes import BYTE_TYPES
from metaschedule.codegen.language.words import MOST_EXACT_TERMS
from metaschedule.common.errors import InputError
from metaschedule.workloads.onnx.folding import as_constant
from metaschedule.workloads.onnx.graph import Node, Unsupported, Value
from metaschedule.workloads.onnx.operators.quantization import DYNAMIC_SCALE

_PRODUCTS = {"QLinearMatMul": "MatMul", "QLinearConv": "Conv", "com.microsoft.QGemm": "Gemm"}
_MOVES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "MaxPool")
_ONLY_QLINEAR = ("channels_last", "opset")  # attributes that the operators on floats lack
_ALIASES = {f"com.microsoft.{op}": op for op in ("QuantizeLinear", "DequantizeLinear")}
_IN_FLOATS = {
    f"com.microsoft.QLinear{op}": op
    for op in (
        "Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool",
        "Concat", "Where",
    )
}  # fmt: skip


class Body:
    """The nodes that replace one. `given` holds what they read from outside, by their names."""

    def __init__(self) -> None:
        self.graph = helper.make_graph([], "body", [], [])
        self.given: dict[str, Value] = {}

    def _name(self, operand: object) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        name = f"given{len(self.given)}"
        if not isinstance(operand, Value):  # a constant needs no name that is unique in the model
            operand = as_constant(f"constant {np.asarray(operand)!r}", np.asarray(operand))
        self.given[name] = operand
        return name

    def add(self, op: str, *operands: object, like: Node | None = None, **settings: Any) -> str:
        """Adds a node, and names its result. An operand is such a name, a value or numbers.

        The node also gets the attributes of `like`.
        """
        domain, _, op_type = op.rpartition(".")
        inputs, result = list(map(self._name, operands)), f"{op_type}{len(self.graph.node)}"
        made = helper.make_node(op_type, inputs, [result], None, None, domain, **settings)
        copied = like.proto.attribute if like else ()
        made.attribute.extend(each for each in copied if each.name not in _ONLY_QLINEAR)
        self.graph.node.append(made)
        return result

    def real(self, operand: object, is_scalar: bool = False) -> str:
        """The operand in float32. With `is_scalar`, its one element loses its dimensions."""
        operand = self.add("Reshape", operand, np.empty(0, np.int64)) if is_scalar else operand
        return self.add("Cast", operand, to=TensorProto.FLOAT)

    def returning(self, *results: str) -> Body:
        self.graph.output.extend(map(helper.make_empty_tensor_value_info, results))
        return self


class Quantized(NamedTuple):
    """The tensor `(levels - zero) * scale`. Several scales lie along the dimension `axis`."""

    levels: Value
    scale: Value
    zero: Value | None
    axis: int | None = None

    @staticmethod
    def of(given: Sequence[Value | None], axis: int | None = None) -> Quantized:
        levels, scale, zero = [*given, None, None, None][:3]
        if not levels or not scale or levels.dtype not in BYTE_TYPES:
            raise Unsupported("it does not take 8-bit integers with a scale")
        return Quantized(levels, scale, zero, axis if scale.size > 1 else None)


def _output_axis(op: str, node: Node, weights: Value | None) -> int:
    """The dimension of a product's right operand that its results' channels run along."""
    return 0 if op == "Conv" or node.get("transB") or not weights else len(weights.shape) - 1


def _per_channel(body: Body, op: str, vector: object, weights: Value) -> object:
    """Makes a vector with an entry for each of a product's channels broadcast to its results."""
    shape = np.array([-1, *[1] * (len(weights.shape) - 2)], np.int64)
    return body.add("Reshape", vector, shape) if op == "Conv" else vector


def _one_if_equal(zero: Value | None) -> object:
    """ONNX Runtime's `ConvInteger`, which may run a step's nodes, takes only one zero point."""
    if zero and zero.fetch and zero.size > 1 and len(distinct := np.unique(zero.fetch())) == 1:
        return distinct[0]
    return zero


def _sums(body: Body, op: str, node: Node, a: Quantized, b: Quantized) -> tuple[str, str]:
    """Returns a product's int32 sums, and the scale that makes them its real results."""
    if op == "Conv":
        sums = body.add("ConvInteger", a.levels, b.levels, a.zero, _one_if_equal(b.zero), like=node)
    else:
        left, right = (
            body.add("Transpose", each.levels) if node.get(f"trans{name}") else each.levels
            for each, name in ((a, "A"), (b, "B"))
        )
        sums = body.add("MatMulInteger", left, right, a.zero, b.zero)
    rows, columns = (body.real(each.scale, is_scalar=each.scale.size == 1) for each in (a, b))
    if a.scale.size > 1 and len(a.scale.shape) == 1:
        rows = body.add("Reshape", rows, np.array([-1, 1], np.int64))
    spread = _per_channel(body, op, columns, b.levels) if b.scale.size > 1 else columns
    scale = body.add("Mul", rows, spread)
    alpha = node.get("alpha", 1.0)
    return sums, scale if alpha == 1 else body.add("Mul", scale, np.float32(alpha))


def _dequantized(source: Node | None) -> Quantized:
    if not source or not all(each.is_static for each in source.sources):
        raise Unsupported("it is not dequantised")
    if source.get("block_size") or source.get("output_dtype"):
        raise Unsupported("it is dequantised by blocks, or to another type than its scale's")
    if not (rank := len(source.sources[0].shape)):
        raise Unsupported("it is a scalar")
    return Quantized.of(source.inputs, source.get("axis", 1) % rank)


def _of_dequantized(node: Node, dequantized: Mapping[Value, Node]) -> Body:
    """A scale must be the same for all the terms of a sum, and the sum must not wrap."""
    a, b = (_dequantized(dequantized.get(each)) for each in node.sources[:2])
    axis, body = _output_axis(node.op, node, b.levels), Body()
    terms = math.prod(b.levels.shape[1:]) if node.op == "Conv" else a.levels.shape[-1]
    if node.get("transA"):
        terms = a.levels.shape[0]
    is_vector = node.op == "MatMul" and len(b.levels.shape) == 1
    if a.axis is not None or b.axis not in (None, None if is_vector else axis):
        raise Unsupported("its scales vary along its sums")
    if terms > MOST_EXACT_TERMS or (node.op == "Gemm" and len(a.levels.shape) != 2):
        raise Unsupported("its sums are too long, or it is a batch")
    sums, scale = _sums(body, node.op, node, a, b)
    result, beta = body.add("Mul", body.real(sums), scale), node.get("beta", 1.0)
    for bias in node.sources[2:] if beta else ():
        term = _per_channel(body, node.op, body.real(bias), b.levels)
        result = body.add(
            "Add", result, term if beta == 1 else body.add("Mul", term, np.float32(beta))
        )
    if node.sources[0].dtype != "float32":
        result = body.add("Cast", result, to=node.sources[0].type.tensor_type.elem_type)
    return body.returning(result)


def _step(scale: Value) -> float:
    """A scale that is one known float32, by which no level overflows or is rounded away."""
    if not scale.fetch or scale.size > 1 or scale.dtype != "float32":
        raise Unsupported("its scale is not one known number")
    if not 1e-30 < (step := float(scale.fetch().item())) < 1e30:
        raise Unsupported("its scale is negative or extreme")
    return step


def _moved(node: Node, x: Quantized) -> Body:
    """Moves the levels, and dequantises them afterwards."""
    body, axis = Body(), dict[str, Any]()
    if node.op == "Transpose" and x.axis is not None:
        order = node.get("perm") or range(len(x.levels.shape))[::-1]
        axis = {"axis": order.index(x.axis)} if x.axis in order else {}
    if not axis:
        _step(x.scale)
    if any(node.outputs[1:]) or (node.op == "MaxPool" and node.opset < 12):
        raise Unsupported("it does not take integers")
    levels = body.add(node.op, x.levels, *node.inputs[1:], like=node)
    return body.returning(body.add("DequantizeLinear", levels, x.scale, x.zero, **axis))


def _quantized_again(node: Node, x: Quantized) -> Body:
    """With the same scale and zero point, that gives back the levels."""
    body, (_, scale, *zero) = Body(), node.sources
    known = [e.fetch().ravel() for e in (x.zero, *zero) if e and e.fetch]
    same = (
        len(known) == 2 and known[0].dtype == known[1].dtype and np.array_equal(known[0], known[1])
    )
    if not same or _step(scale) != _step(x.scale) or node.get("precision"):
        raise Unsupported("it has another scale or zero point")
    return body.returning(body.add("Identity", x.levels))


def _requantized(body: Body, real: str, scale: object, zero: Value | None, like: Value) -> Body:
    if zero and zero.size > 1:
        raise Unsupported("its result has several zero points")
    level = zero or np.zeros((), like.dtype)
    return body.returning(body.add("QuantizeLinear", real, scale, level))


def _linear_product(node: Node) -> Body:
    """As in ONNX Runtime, the three scales become one factor before the sums meet it."""
    op, given, body = _PRODUCTS[node.op], [*node.inputs, *[None] * 9], Body()
    a, b = Quantized.of(given[:3]), Quantized.of(given[3:6])
    bias, scale, zero = given[6:9] if op == "Gemm" else (given[8], *given[6:8])
    sums, factor = _sums(body, op, node, a, b)
    if bias:
        sums = body.add("Add", sums, _per_channel(body, op, bias, b.levels))
    if not scale:
        return body.returning(body.add("Mul", body.real(sums), factor))
    steps = body.add(
        "Mul", body.real(sums), body.add("Div", factor, body.real(scale, scale.size == 1))
    )
    return _requantized(body, steps, np.float32(1), zero, a.levels)


def _in_floats(node: Node) -> Body:
    op, given, body = _IN_FLOATS[node.op], list(node.inputs), Body()
    if node.get("channels_last") or node.get("opset", node.opset) != node.opset:
        raise Unsupported("it has another layout or opset than its model")
    conditions = [given.pop(0)] if op == "Where" and given else []
    given += [None] * ((2 - len(given)) % 3)  # the last zero point may be left out
    (scale, zero), rest = (given[:2], given[2:]) if op == "Concat" else (given[-2:], given[:-2])
    operands = [Quantized.of(rest[n : n + 3]) for n in range(0, max(len(rest), 1), 3)]
    reals = [body.add("DequantizeLinear", *each[:3]) for each in operands]
    result = body.add(op, *conditions, *reals, like=node)
    return _requantized(body, result, scale, zero, operands[0].levels)


def _standard(node: Node) -> Body:
    """ONNX's operator for ONNX Runtime's copy of it, which also takes other types."""
    body, types = Body(), {each.dtype for each in node.sources}
    if node.opset < 13 or not types <= {*BYTE_TYPES, "int32", "float32"}:
        raise Unsupported("the model's opset may lack its axis or its types")
    return body.returning(body.add(_ALIASES[node.op], *node.inputs, like=node))


def _dynamic(node: Node) -> Body:
    """One step finds the scale and the zero point, so that the input's range takes one pass."""
    body, (x,) = Body(), node.sources
    both = body.add(DYNAMIC_SCALE, x)
    body.graph.value_info.append(helper.make_tensor_value_info(both, TensorProto.FLOAT, [2]))
    scale, level = (body.add("Gather", both, np.int64(n)) for n in range(2))
    zero = body.add("Cast", level, to=TensorProto.UINT8)
    results = body.add("QuantizeLinear", x, scale, zero), scale, zero
    return body.returning(*[e for e, wanted in zip(results, node.outputs, strict=False) if wanted])


def spelled_out(node: Node, dequantized: Mapping[Value, Node]) -> Body | None:
    """The body for a node of a quantised model, or None if the node should stay as it is.

    `dequantized` has the `DequantizeLinear` node behind each value that one has made.
    """
    if not node.sources or not all(each.is_static for each in node.sources):
        return None
    try:
        if node.op in _ALIASES:
            return _standard(node)
        if node.op in _MOVES:
            return _moved(node, _dequantized(dequantized.get(node.sources[0])))
        if all(each.fetch for each in node.sources):
            return None
        if node.op == "QuantizeLinear" and len(node.sources) > 1:
            return _quantized_again(node, _dequantized(dequantized.get(node.sources[0])))
        if node.op == "DynamicQuantizeLinear" and [e.dtype for e in node.sources] == ["float32"]:
            return _dynamic(node)
        if node.op in _PRODUCTS.values() and len(node.sources) > 1:
            return _of_dequantized(node, dequantized)
        if node.op in _PRODUCTS:
            return _linear_product(node)
        return _in_floats(node) if node.op in _IN_FLOATS else None
    except Unsupported:
        return None
    except (TypeError, ValueError) as error:  # ONNX has not yet checked the node's attributes
        raise InputError(f"the node {node.name!r} ({node.op}) has a bad setting: {error}") from None
