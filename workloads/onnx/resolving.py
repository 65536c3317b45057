"""One pass over a model's nodes, which gives every value its shape and folds the constant ones.

Shapes come from ONNX's own inference and constants from its reference evaluator, a node at a time,
because each needs the other.
"""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from metaschedule.codegen.language.dtypes import FLOATS
from metaschedule.common.errors import InputError
from metaschedule.workloads.onnx import dimensions, extents
from metaschedule.workloads.onnx.expanding import INVALID, body_of, in_float32, needs_float32
from metaschedule.workloads.onnx.folding import as_constant, fold
from metaschedule.workloads.onnx.graph import Graph, Node, Unsupported, Value
from metaschedule.workloads.onnx.loading import ModelFile, subgraphs
from metaschedule.workloads.onnx.operators import OPERATORS
from metaschedule.workloads.onnx.quantized import spelled_out

SMALL = 256  # elements of a constant that may decide a shape
MAX_NESTING = 16  # of branches and functions
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# Their result has the type of their input, which ONNX's inference does not say under every opset.
_LIKE_THEIR_INPUT = ("GroupNormalization", "MeanVarianceNormalization")
Scope = ChainMap[str, Value]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names of a node's inputs, and then of what its subgraphs read from outside."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _reads(inner)]
        yield from (name for name in read + [e.name for e in graph.output] if name not in own)


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Sorts nodes topologically, which some converters fail to do."""
    makers = {name: n for n, node in enumerate(nodes) for name in node.output}
    needs = {n: [makers[e] for e in _reads(node) if e in makers] for n, node in enumerate(nodes)}
    if all(before < n for n, each in needs.items() for before in each):
        return list(nodes)
    try:
        return [nodes[n] for n in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise InputError(f"the node {nodes[error.args[1][0]].name!r} depends on itself") from None


def _as_cast(node: onnx.NodeProto, read: Sequence[Value]) -> onnx.NodeProto:
    """Rewrites `CastLike` as `Cast`, which can fold even if the second input is no constant."""
    if len(read) != 2 or read[1].dtype == "unknown":
        return node
    code = read[1].type.tensor_type.elem_type
    cast = helper.make_node("Cast", node.input[:1], node.output, node.name, to=code)
    cast.attribute.extend(node.attribute)
    return cast


class _Resolver:
    def __init__(self, file: ModelFile, dims: Mapping[str, int]) -> None:
        self.file, self.dims = file, dims
        self.imports = [helper.make_opsetid(*each) for each in file.opsets.items()]
        self.nodes: list[Node] = []
        self.dequantized: dict[Value, Node] = {}  # with its node, even if that has been folded
        self.folded = 0
        self.nesting = 0

    def stored(self, name: str, tensor: onnx.TensorProto) -> Value:
        kind = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        return Value(name, kind, partial(self.file.array, tensor))

    def run(self, graph: onnx.GraphProto, scope: Scope, prefix: str = "") -> list[Value]:
        """Resolves a graph's nodes, and returns its outputs. `prefix` keeps inner names unique."""
        if graph.sparse_initializer:
            raise InputError("the model has sparse weights, which are not read")
        scope.update({e.name: self.stored(f"{prefix}{e.name}", e) for e in graph.initializer})
        declared = {each.name: each for each in (*graph.value_info, *graph.output)}
        for proto in _in_order(graph.node):
            name = f"{prefix}{proto.name or next(filter(None, proto.output), proto.op_type)}"
            read = [self.look_up(scope, each, f"the node {name!r}") for each in _reads(proto)]
            proto = _as_cast(proto, read) if proto.op_type == "CastLike" else proto
            inputs = [scope[each] if each else None for each in proto.input]
            captured = read[len(inputs) - inputs.count(None) :] if any(subgraphs(proto)) else []
            if again := [each for each in proto.output if each and each in scope.maps[0]]:
                raise InputError(f"the model is damaged: it makes {again[0]!r} twice")
            node = Node(name, proto, self.file.opsets[""], inputs, captured)
            node.outputs = [
                Value(f"{prefix}{each}", onnx.TypeProto(), producer=node) if each else None
                for each in proto.output
            ]
            results = self.resolve(node, scope, declared)
            if node.op == "DequantizeLinear":
                self.dequantized |= {each: node for each in results if each}
            scope.update({k: v for k, v in zip(proto.output, results, strict=False) if k and v})
        return [self.look_up(scope, each.name, "the model's output") for each in graph.output]

    @staticmethod
    def look_up(scope: Scope, name: str, reader: str) -> Value:
        if name not in scope:
            raise InputError(f"the model is damaged: {reader} needs {name!r}, which nothing makes")
        return scope[name]

    def resolve(
        self, node: Node, scope: Scope, declared: Mapping[str, onnx.ValueInfoProto]
    ) -> Sequence[Value | None]:
        if body := spelled_out(node, self.dequantized):
            return self.inline(node, body.graph, scope.new_child(body.given))
        if inner := self.replacement(node, scope):
            return self.inline(node, inner, scope)
        if constant := self.immediate_constant(node):
            self.folded += 1
            return [constant]
        schema = self.schema(node)
        types = self.inferred(node, schema, scope) if schema else {}
        for name, value in zip(node.proto.output, node.outputs, strict=True):
            if value:
                types[name] = types.get(name, value.type)
                if name in declared and not Value(name, types[name]).is_static:
                    stated = dimensions.fixed(declared[name], self.dims)
                    better = Value(name, stated).is_static or not types[name].ByteSize()
                    types[name] = stated if better else types[name]
                value.type = types[name]
        made = [each for each in node.outputs if each]
        certain = not node.op.startswith(_RANDOM) and not any(subgraphs(node.proto))
        tensors = all(each.type.HasField("tensor_type") for each in made)
        if schema and certain and tensors and all(each.fetch for each in node.sources):
            with suppress(Unsupported):
                constants = fold(node, self.file.opsets)
                self.folded += 1
                return constants
        self.nodes.append(node)  # it is dropped as unused if all its outputs are empty
        empty = {each for each in made if each.is_static and not each.size}
        return [
            as_constant(e.name, np.empty(e.shape, e.dtype)) if e and e in empty else e
            for e in node.outputs
        ]

    def schema(self, node: Node) -> onnx.defs.OpSchema | None:
        domain = "" if node.op == node.proto.op_type else str(node.proto.domain)
        try:
            return onnx.defs.get_schema(str(node.proto.op_type), self.file.opsets[domain], domain)
        except (onnx.defs.SchemaError, KeyError):
            return None

    def inferred(
        self, node: Node, schema: onnx.defs.OpSchema, scope: Scope
    ) -> dict[str, onnx.TypeProto]:
        read = {name: scope[name] for name in _reads(node.proto)}
        if any(
            e.dtype == "unknown" and not e.type.HasField("sequence_type") for e in read.values()
        ):
            return {}
        if node.op in _LIKE_THEIR_INPUT and node.sources:
            return dict.fromkeys(node.proto.output, node.sources[0].type)
        types = {name: value.type for name, value in read.items()}
        small = {
            name: numpy_helper.from_array(value.fetch())
            for name, value in read.items()
            if value.fetch and value.size <= SMALL
        }
        if node.op == "Pad" and (axes := "".join(node.proto.input[3:])) in small:
            # They may be int32, which the inference fails to read.
            small[axes] = numpy_helper.from_array(
                numpy_helper.to_array(small[axes]).astype("int64")
            )
        try:
            found = shape_inference.infer_node_outputs(
                schema, node.proto, types, small, None, self.imports
            )
        except INVALID as error:
            if node.op == "Range" and len(small) == len(read):  # runtimes take vectors of one too
                return {e: helper.make_tensor_type_proto(0, None) for e in node.proto.output}
            shapes = ", ".join(str(list(each.shape)) for each in node.sources)
            raise InputError(
                f"the node {node.name!r} ({node.op}) cannot take {shapes or 'no input'}: {error}"
            ) from None
        for each in found.values():
            extents.correct(node, each)
        return found

    def immediate_constant(self, node: Node) -> Value | None:
        """A constant that needs no evaluator, or no more of its input than the shape."""
        if len(node.outputs) != 1 or not node.outputs[0]:
            return None
        if node.op == "Constant" and isinstance(tensor := node.get("value"), onnx.TensorProto):
            return self.stored(node.output.name, tensor)
        if node.op in ("Shape", "Size") and node.sources and node.sources[0].is_static:
            x = node.sources[0]
            part = x.size if node.op == "Size" else x.shape[node.get("start") : node.get("end")]
            return as_constant(node.output.name, np.array(part, np.int64))
        return None

    def replacement(self, node: Node, scope: Scope) -> onnx.GraphProto | None:
        """The branch that a constant condition takes, or the body that ONNX defines an op by."""
        if node.op == "If" and node.sources and node.sources[0].fetch:
            branch = node.get("then_branch" if node.sources[0].fetch().any() else "else_branch")
            return branch if isinstance(branch, onnx.GraphProto) else None
        schema = None if node.op in OPERATORS else self.schema(node)
        if not schema or not all(each.is_static for each in node.sources):
            return None
        if all(each.fetch and each.dtype not in FLOATS for each in node.sources):
            return None  # it is folded whole
        if not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
            return None
        body = body_of(node, self.imports)
        if body and needs_float32(node):
            return in_float32(node, self.inferred(node, schema, scope))
        return body

    def inline(self, node: Node, graph: onnx.GraphProto, scope: Scope) -> list[Value | None]:
        if self.nesting >= MAX_NESTING:
            raise InputError(f"at {node.name!r}, graphs are nested more than {MAX_NESTING} deep")
        self.nesting += 1
        prefix = f"{next(filter(None, node.outputs), node).name}/"
        results = iter(self.run(graph, scope.new_child(), prefix))
        self.nesting -= 1
        found = [each and next(results, None) for each in node.outputs]
        for outer, inner in zip(node.outputs, found, strict=True):
            if outer and inner and inner.name.startswith(prefix):
                inner.name = outer.name
        return found


def resolve(file: ModelFile, dims: Mapping[str, int]) -> Graph:
    """Infers every shape, folds the constants, and drops the nodes that no output needs."""
    graph = file.model.graph
    weights = {each.name for each in graph.initializer}  # old exporters list them as inputs too
    fed = [each for each in graph.input if each.name not in weights]
    resolver = _Resolver(file, dimensions.checked_extents(fed, dims))
    inputs = {e.name: Value(str(e.name), dimensions.fixed(e, resolver.dims)) for e in fed}
    results = resolver.run(graph, ChainMap(dict(inputs)))
    for value in results:
        value.needed = True
    nodes = []
    for node in reversed(resolver.nodes):
        if node.results:
            nodes.append(node)
            for value in dict.fromkeys(node.sources):
                value.needed = True
                value.users.insert(0, node)
    outputs = {str(each.name): value for each, value in zip(graph.output, results, strict=True)}
    folded = resolver.folded + len(resolver.nodes) - len(nodes)
    return Graph(nodes[::-1], list(inputs.values()), outputs, file.opsets, folded)
