"""A step as an ONNX model of its own, for another runtime to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper, numpy_helper

from metaschedule.workloads.onnx.graph import Node, Value
from metaschedule.workloads.onnx.operators.quantization import DYNAMIC_SCALE, dynamic_scale_function


def extracted(inputs: Sequence[Value], output: Value, opsets: Mapping[str, int]) -> onnx.ModelProto:
    """The model's own nodes between `inputs` and `output`, with constants as initializers."""
    fed = [each for each in dict.fromkeys(inputs) if not each.fetch]
    nodes: dict[Node, onnx.NodeProto] = {}
    weights: dict[str, onnx.TensorProto] = {}

    def add(value: Value) -> None:
        if value.fetch:
            weights[value.name] = numpy_helper.from_array(value.fetch(), value.name)
        elif value not in fed and (node := value.producer) and node not in nodes:
            for source in node.sources:
                add(source)
            given = [each.name if each else "" for each in node.inputs]
            made = [f"{e.name}{'/again' * (e in fed)}" if e else "" for e in node.outputs]
            domain, _, op = node.op.rpartition(".")
            nodes[node] = helper.make_node(op, given, made, node.name, domain=domain or None)
            nodes[node].attribute.extend(node.proto.attribute)

    add(output)
    first, last = (
        [helper.make_value_info(e.name, e.type) for e in each] for each in (fed, [output])
    )
    graph = helper.make_graph(list(nodes.values()), "step", first, last, list(weights.values()))
    imports = [helper.make_opsetid("", opsets[""])]
    version = max(helper.find_min_ir_version_for(imports), 4)  # from 4, weights are no inputs
    functions = [dynamic_scale_function(opsets[""]) for e in nodes if e.op == DYNAMIC_SCALE][:1]
    for function in functions:
        imports, version = [*imports, helper.make_opsetid(function.domain, 1)], max(version, 8)
    return helper.make_model(graph, opset_imports=imports, ir_version=version, functions=functions)
