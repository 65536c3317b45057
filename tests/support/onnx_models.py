"""Small ONNX models, written as calls, and their comparison with ONNX Runtime."""

import functools
import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import metaschedule as ms


class Model:
    """`m.Relu(x)` adds a node and returns its output's name. Arrays and lists become weights."""

    def __init__(self, opset=20, seed=0):
        self.opset, self.rng, self.count = opset, np.random.default_rng(seed), itertools.count()
        self.nodes, self.inputs, self.weights, self.feeds, self.declared = [], [], [], {}, []

    def input(self, *shape, dtype="float32", dims=None, values=None):
        name = f"input{len(self.inputs)}"
        drawn = self.rng.standard_normal(shape) * (1 if "float" in dtype else 9)
        drawn = drawn > 0 if dtype == "bool" else drawn
        self.feeds[name] = np.asarray(drawn if values is None else values).astype(dtype)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(
            helper.make_tensor_value_info(name, code, dims or self.feeds[name].shape)
        )
        return name

    def weight(self, *shape, dtype="float32"):
        return self.constant(np.asarray(self.rng.standard_normal(shape) / 2).astype(dtype))

    def constant(self, values):
        array = np.asarray(values)
        if array.dtype == np.float64 and not isinstance(values, np.ndarray):
            array = array.astype("float32")
        self.weights.append(numpy_helper.from_array(array, f"weight{next(self.count)}"))
        return self.weights[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, name=None, **attributes):
            given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            made = [f"value{next(self.count)}" for _ in range(outputs)]
            self.nodes.append(helper.make_node(op, given, made, name or made[0], **attributes))
            return made[0] if outputs == 1 else made

        return add

    def proto(self, outputs):
        names = [outputs] if isinstance(outputs, str) else outputs
        results = list(map(helper.make_empty_tensor_value_info, names))
        graph = helper.make_graph(
            self.nodes, "test", self.inputs, results, self.weights, value_info=self.declared
        )
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        imports = [helper.make_opsetid(*each) for each in domains.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def save(self, outputs, folder, **options):
        onnx.save(self.proto(outputs), folder / "model.onnx", **options)
        return folder / "model.onnx"


def by_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return dict(zip([e.name for e in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_close(got, want, what=""):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, str(what))
    else:
        tolerance = 1e-2 if want.dtype == "float16" else 3e-5
        size = float(np.abs(want[np.isfinite(want)]).max(initial=0.1))
        np.testing.assert_allclose(got, want, tolerance, tolerance * size, err_msg=str(what))


def by_reference(tasks, feeds):
    """Every stored value, in ONNX's layout, with NumPy running each step's workload."""
    values = dict(feeds)
    for step in tasks.steps:
        workload = step.task.workload
        inputs = [
            port.to_kernel(port.weights() if port.weights else values[port.name], tensor)
            for port, tensor in zip(step.inputs, workload.inputs, strict=True)
        ]
        values[step.output.name] = step.output.to_model(workload.reference(*inputs))
    return values


def sampled_kernel(workload, seed=0):
    return ms.build(ms.Space(workload).sample(np.random.default_rng(seed)))


def assert_matches(path, feeds, compiled=True, seed=0, **options):
    """The whole model is covered, and gives ONNX Runtime's outputs."""
    tasks = ms.tasks_from_onnx(path, **options)
    assert not tasks.uncovered and tasks.coverage == 1, str(tasks)
    assert sum(task.count for task in tasks) == len(tasks.steps)
    values, wanted = by_reference(tasks, feeds), by_runtime(path, feeds)
    for name, port in tasks.outputs.items():
        got = port.weights() if port.weights else values[port.name]
        assert_close(got.reshape(port.shape), wanted[name], tasks)
    if compiled:
        network = ms.Network(tasks, functools.partial(sampled_kernel, seed=seed))
        for name, got in network(feeds).items():
            assert_close(got, wanted[name], tasks)
    return tasks
