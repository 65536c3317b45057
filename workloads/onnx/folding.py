"""Constant folding. It is lazy: a value is computed only when it is first read."""

from __future__ import annotations

from contextlib import suppress
from functools import cache, partial

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import InputError
from metaschedule.common.resources import require_memory
from metaschedule.workloads.onnx.building import built_alone
from metaschedule.workloads.onnx.graph import Node, Unsupported, Value
from metaschedule.workloads.onnx.operators import OPERATORS, Kind

# ONNX's evaluator gives these their newest meaning under any opset, and gets some windows wrong.
_CHANGED = {
    "Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "BatchNormalization": 14, "Resize": 11,
    "Upsample": 11,
}  # fmt: skip
# The evaluator computes in the tensor's own type, where a float16 sum or a power of e overflows.
# So of the arithmetic that tasks can hold, it gets only these single steps.
_ONE_STEP = {
    "Add", "Sub", "Mul", "Neg", "Abs", "Sqrt", "Reciprocal", "Min", "Max", "Cast", "Where", "Floor",
    "Ceil", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not",
    "QuantizeLinear", "DequantizeLinear",
}  # fmt: skip
_ARITHMETIC = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.CONTRACTION)
# The evaluator lacks the older versions of these, which the later ones only extend.
_EXTENDED = {"QuantizeLinear": 19, "DequantizeLinear": 19}


def as_constant(name: str, array: Array) -> Value:
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return Value(name, helper.make_tensor_type_proto(code, array.shape), lambda: array)


def graph_of(node: Node) -> onnx.GraphProto:
    """A graph that holds only this node."""
    given = {name: e for name, e in zip(node.proto.input, node.inputs, strict=True) if e}
    inputs = [helper.make_value_info(name, value.type) for name, value in given.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.proto.output if name]
    return helper.make_graph([node.proto], "node", inputs, outputs)


def _by_onnx(node: Node, opsets: dict[str, int]) -> dict[str, Array]:
    require_memory(f"the constant {node.name!r}", 8 * sum(e.size for e in node.outputs if e))
    given = zip(node.proto.input, node.inputs, strict=True)
    feeds = {name: value.fetch() for name, value in given if value and value.fetch}
    versions = opsets | {"": max(node.opset, _EXTENDED.get(node.op, 0))}
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph_of(node), versions).run(None, feeds)
    except Exception as error:  # the evaluator raises whatever NumPy does
        raise InputError(f"the node {node.name!r} ({node.op}) fails: {error}") from None
    return dict(zip(filter(None, node.proto.output), map(np.asarray, results), strict=True))


def _by_workload(node: Node, value: Value) -> Value:
    builder, workload = built_alone(node, value)

    def fetch() -> Array:
        given = [e.fetch().astype(t.dtype) for t, e in builder.inputs.items() if e.fetch]
        return np.asarray(workload.reference(*given), value.dtype)

    return Value(value.name, value.type, cache(fetch))


def fold(node: Node, opsets: dict[str, int]) -> list[Value | None]:
    """A node's outputs as constants. Raises `Unsupported` if they cannot be computed reliably."""
    if node.op in ("Squeeze", "Unsqueeze") and node.output.is_static:  # ONNX misorders their axes
        out, source = node.output, node.sources[0].fetch
        assert source
        return [Value(out.name, out.type, lambda: source().reshape(out.shape))]
    kind = OPERATORS[node.op].kind if node.op in OPERATORS else None
    backwards = node.op == "Slice" and min(node.get("steps", [], 4), default=1) < 0
    distrusted = node.opset < _CHANGED.get(node.op, 0) or (backwards and node.output.size)
    if kind is Kind.WINDOW or distrusted:
        return [each and _by_workload(node, each) for each in node.outputs]
    if (kind in _ARITHMETIC and node.op not in _ONE_STEP) or node.op == "Resize":
        with suppress(Unsupported):
            return [each and _by_workload(node, each) for each in node.outputs]
    arrays = cache(partial(_by_onnx, node, opsets))

    def fetch(name: str, value: Value) -> Array:
        if (shape := arrays()[name].shape) != value.shape:
            raise InputError(f"the node {node.name!r} gives {shape}, where {value.shape} is due")
        return arrays()[name].astype(value.dtype)

    def folded(name: str, value: Value) -> Value:
        if not value.is_static:
            return as_constant(value.name, arrays()[name])
        return Value(value.name, value.type, partial(fetch, name, value))

    pairs = zip(node.proto.output, node.outputs, strict=True)
    return [value and folded(name, value) for name, value in pairs]
