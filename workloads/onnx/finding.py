"""From a file to its tasks: which nodes are covered, their steps, and which steps are the same."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial

from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError
from metaschedule.common.files import PathLike
from metaschedule.common.formatting import visible
from metaschedule.workloads.onnx.building import Builder, built_alone
from metaschedule.workloads.onnx.diagonals import diagonals_of
from metaschedule.workloads.onnx.extracting import extracted
from metaschedule.workloads.onnx.fusion import Fusion
from metaschedule.workloads.onnx.graph import Graph, Node, Unsupported, Value
from metaschedule.workloads.onnx.loading import ModelFile
from metaschedule.workloads.onnx.model_tasks import ModelTasks, Port, Step, Uncovered
from metaschedule.workloads.onnx.operators import Kind, Operator, operator_of
from metaschedule.workloads.onnx.resolving import resolve
from metaschedule.workloads.onnx.work import work_of
from metaschedule.workloads.tasks import Task

MAX_NAMED_OPS, MAX_NODE_NAME = 5, 80


def _flops(node: Node) -> int:
    """Counts a node's operations by building it alone, which raises if it is unsupported."""
    return sum(built_alone(node, each)[1].flops for each in node.results)


def _port(value: Value, shape: tuple[int, ...] | None = None) -> Port:
    shape = value.shape if shape is None else shape
    return Port(value.name, shape, value.dtype, value.channels_last, value.fetch)


def _name(nodes: list[Node], output: Value, kinds: Mapping[Node, Kind]) -> str:
    """Names a task by its operators, its output's shape and its heaviest node."""
    ops = list(dict.fromkeys(e.op for e in nodes if kinds[e] is not Kind.RESHAPE))
    main = max(nodes, key=lambda node: kinds[node].value)
    if len(ops) > MAX_NAMED_OPS:
        start = min(ops.index(main.op), len(ops) - MAX_NAMED_OPS + 1)
        ops = [*ops[start : start + MAX_NAMED_OPS - 1], f"{len(ops) - MAX_NAMED_OPS + 1} more"]
    shape = "x".join(map(str, output.shape)) or "scalar"
    return f"{'+'.join(ops)} {shape} ({visible(main.name[-MAX_NODE_NAME:])[-MAX_NODE_NAME:]})"


class _Steps:
    """Builds the workload of each step that `fusion` has chosen."""

    def __init__(self, graph: Graph, fusion: Fusion) -> None:
        self.graph, self.fusion = graph, fusion
        self.diagonals = cache(diagonals_of)

    def memory_of(self, value: Value) -> Value | None:
        memory = self.fusion.memory_of(value)
        return memory if memory in self.fusion.stored else None

    def build(
        self, output: Value, literal: Collection[int] = (), name: str | None = None
    ) -> tuple[Builder, Workload]:
        builder = Builder(
            self.fusion.covered, self.memory_of, literal, self.fusion.chained, self.diagonals
        )
        return builder, builder.workload(output, self.fusion.frames.get(output, output.shape), name)

    def outputs(self) -> list[Value]:
        return [e for node in self.fusion.covered for e in node.results if e in self.fusion.stored]

    def split(self, output: Value) -> None:
        """Undoes the fusion of a step. Its nodes are known to build alone."""
        self.fusion.frames.pop(output, None)
        left = [output]
        while left and (node := left.pop().producer):
            new = [self.fusion.memory_of(e) for e in self.fusion.operands(node)]
            left += [each for each in new if each not in self.fusion.stored]
            self.fusion.stored.update(new)

    def groups(self) -> list[dict[Value, Builder]]:
        """The steps, in groups that differ only in their constants."""
        outputs, built = self.outputs(), {}
        for output in outputs:
            try:
                built[output] = self.build(output)
            except InputError:  # the fused nodes exceed a limit of the language
                self.split(output)
        if len(built) < len(outputs):  # a split may store what other steps had computed too
            built = {output: self.build(output) for output in self.outputs()}
        groups: defaultdict[object, dict[Value, Builder]] = defaultdict(dict)
        for output, (builder, workload) in built.items():
            groups[workload, tuple(builder.scalars)][output] = builder
        return list(groups.values())

    def steps(self) -> list[Step]:
        """A scalar that is the same throughout a group becomes a literal in the group's code."""
        built = {}
        for group in self.groups():
            scalars = zip(*(builder.scalars.values() for builder in group.values()), strict=True)
            values = [{e.fetch().tobytes() for e in each if e.fetch} for each in scalars]
            literal = {n for n, each in enumerate(values) if len(each) == 1}
            for output, builder in group.items():
                name = _name(builder.nodes, output, self.fusion.kinds)
                built[output] = self.build(output, literal, name)
        counts = Counter(built[output][1] for output in self.outputs())
        tasks = {workload: Task(workload, count) for workload, count in counts.items()}
        steps = []
        for output in self.outputs():
            builder, workload = built[output]
            nodes, inputs = tuple(e.name for e in builder.nodes), list(builder.inputs.values())
            model = partial(extracted, inputs, output, self.graph.opsets)
            ports = tuple(map(_port, inputs))
            steps.append(Step(tasks[workload], nodes, ports, _port(output), model))
        return steps


def find_tasks(
    path: PathLike,
    dims: Mapping[str, int],
    channels_last: bool,
    unchained: Callable[[], ModelTasks] | None = None,
) -> ModelTasks:
    """Does the work of `tasks_from_onnx`. Chains are joined if `unchained` gives the other way."""
    file = ModelFile(path)
    graph = resolve(file, dims)
    covered, left_out, flops = dict[Node, Operator](), dict[Node, str](), 0
    for node in graph.nodes:
        try:
            flops += _flops(node)
            covered[node] = operator_of(node)
        except Unsupported as reason:
            left_out[node] = str(reason)
    work = {node: work_of(node) for node in left_out}
    flops += sum(count for count, _ in work.values())
    fusion = Fusion(graph, covered, channels_last, unchained is not None)
    return ModelTasks(
        name=file.path.stem,
        steps=_Steps(graph, fusion).steps(),
        uncovered=[
            Uncovered(node.name, node.op, left_out[node], count, count / max(flops, 1), counted)
            for node, (count, counted) in work.items()
        ],
        flops=flops,
        folded=graph.folded,
        inputs=list(map(_port, graph.inputs)),
        outputs={k: _port(fusion.memory_of(v), v.shape) for k, v in graph.outputs.items()},
        unchained=unchained if fusion.chained else None,
    )
