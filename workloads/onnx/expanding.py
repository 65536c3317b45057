"""Operators that ONNX defines as a function of other operators, such as `Attention`.

A function body is a definition, and need not be a sound way to compute. One that would cancel or
overflow in float32 has a lowering of its own in `operators`, and never comes here. This module only
raises the precision of the values inside a body.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from onnx import TensorProto, helper, inliner, shape_inference

from metaschedule.workloads.onnx.folding import graph_of
from metaschedule.workloads.onnx.graph import Node
from metaschedule.workloads.onnx.loading import subgraphs

# What ONNX's own code raises for a node that it cannot make sense of.
INVALID = (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)
# These only move values, round once, or already work in float32 inside.
_SOUND_IN_FLOAT16 = ("CenterCropPad", "GroupedMatMul", "RMSNormalization", "GeGLU")


def body_of(node: Node, imports: Sequence[onnx.OperatorSetIdProto]) -> onnx.GraphProto | None:
    """The function body that defines a node. None if there is none, or if it has a loop."""
    model = helper.make_model(graph_of(node), opset_imports=imports)
    if node.op == "RMSNormalization" and node.sources[0].dtype == "float64":
        settings = model.graph.node[0].attribute  # by default, its statistics would be float32
        others = [each for each in settings if each.name != "stash_type"]
        del settings[:]
        settings.extend([*others, helper.make_attribute("stash_type", TensorProto.DOUBLE)])
    name = node.proto.domain, node.proto.op_type
    try:
        body = inliner.inline_selected_functions(model, [name], False, True).graph
    except INVALID:
        return None
    return None if any(each.op_type in (name[1], "Loop", "Scan") for each in body.node) else body


def needs_float32(node: Node) -> bool:
    """Whether the node's body would hold sums, scores or the like in float16."""
    typed = any(subgraphs(node.proto))  # a subgraph is written for the node's own types
    halves = any(each.dtype == "float16" for each in node.sources)
    return halves and not typed and node.op not in _SOUND_IN_FLOAT16


def in_float32(node: Node, results: Mapping[str, onnx.TypeProto]) -> onnx.GraphProto:
    """The node between casts, so that only its `results` are rounded to float16."""
    given = zip(node.proto.input, node.inputs, strict=True)
    inputs = dict.fromkeys(name for name, value in given if value and value.dtype == "float16")
    halves = (k for k, v in results.items() if v.tensor_type.elem_type == TensorProto.FLOAT16)
    outputs = list(filter(None, halves))
    wide = {name: f"{name}/float32" for name in (*inputs, *outputs)}
    graph = graph_of(node)
    inner = graph.node.pop()
    for names in (inner.input, inner.output):
        names[:] = [wide.get(name, name) for name in names]
    graph.node.extend(
        [
            *(helper.make_node("Cast", [e], [wide[e]], to=TensorProto.FLOAT) for e in inputs),
            inner,
            *(helper.make_node("Cast", [wide[e]], [e], to=TensorProto.FLOAT16) for e in outputs),
        ]
    )
    return graph
