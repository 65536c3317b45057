"""What is fused, what is merged, and what is said to be left out."""

import re
import threading

import numpy as np
import onnx
import pytest
from onnx import helper

import metaschedule as ms
from metaschedule.workloads.onnx.operators import OPERATORS
from support import DATA
from support.onnx_models import Model, assert_close, assert_matches, by_runtime, sampled_kernel

SAMPLES = DATA / "onnx"


def ops_of(step):
    return [node.op_type for node in step.to_onnx().graph.node]


def block(m, x):
    inner = m.Relu(m.Conv(x, m.weight(4, 4, 3, 3), m.weight(4), pads=[1] * 4))
    return m.Relu(m.Add(m.Conv(inner, m.weight(4, 4, 3, 3), m.weight(4), pads=[1] * 4), x))


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_an_exported_resnet_is_covered_and_right(exporter):
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 64, 64), "float32")}
    path = SAMPLES / f"resnet-{exporter}.onnx"
    tasks = assert_matches(path, feeds, exporter == "dynamo", dims={"batch": 2})
    convolutions = sum(node.op_type == "Conv" for node in onnx.load(path).graph.node)
    assert len(tasks.steps) == convolutions + 3  # and two poolings and the classifier
    assert sum(task.count for task in tasks) == len(tasks.steps) > len(tasks)


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
@pytest.mark.parametrize(("batch", "length"), [(1, 9), (3, 5)])
def test_an_exported_bert_is_covered_and_right(exporter, batch, length):
    rng = np.random.default_rng(0)
    mask = (np.arange(length) < rng.integers(2, length, (batch, 1))).astype("int64")
    feeds = {"ids": rng.integers(0, 20, (batch, length)), "mask": mask}
    dims = {"batch": batch, "sequence": length}
    tasks = assert_matches(SAMPLES / f"bert-{exporter}.onnx", feeds, batch == 1, dims=dims)
    products = [task for task in tasks if "MatMul" in task.workload.name]
    assert sorted(task.count for task in products) == [2, 2, 2, 2, 6]  # Q, K and V are one
    assert len(tasks) <= 10 and tasks.folded > 10


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_a_window_far_wider_than_its_image_reads_only_the_image(op, tmp_path):
    m = Model()
    pooled = getattr(m, op)(
        m.input(1, 8, 7, 5), kernel_shape=[900] * 2, strides=[900] * 2, ceil_mode=1
    )
    (task,) = assert_matches(m.save(pooled, tmp_path), m.feeds)
    assert task.workload.flops < 2 * 8 * 7 * 5


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("axis", [1, 2])
def test_a_resizing_under_a_concatenation_gathers_along_no_other_dimension(mode, axis, tmp_path):
    m = Model()
    large = m.Resize(m.input(1, 5, 3, 4), "", [1.0, 1.0, 2.0, 2.0], mode=mode)
    joined = m.Concat(m.input(1, 5, 6, 8), large, m.input(1, 5, 6, 8), axis=axis)
    y = m.Conv(joined, m.weight(4, 15 if axis == 1 else 5, 3, 3), pads=[1] * 4)
    tasks = assert_matches(m.save(y, tmp_path), m.feeds, True)
    nests = "".join(str(ms.Schedule(task.workload)) for task in tasks)
    assert not re.search(r"max\(i1\b", nests) and ("max(" in nests) == (mode == "linear")


def test_steps_that_differ_only_in_their_weights_are_one_task(tmp_path):
    m = Model()
    x = m.Relu(m.Conv(m.input(1, 3, 6, 6), m.weight(4, 3, 1, 1)))
    for _ in range(3):
        x = block(m, x)
    tasks = assert_matches(m.save(m.GlobalAveragePool(x), tmp_path), m.feeds)
    assert [task.count for task in tasks] == [1, 3, 3, 1]
    assert ops_of(tasks.steps[2]) == ["Conv", "Add", "Relu"]
    inputs = tasks[2].workload.inputs
    assert [(t.shape, t.constant) for t in inputs] == [
        ((1, 6, 6, 4), False), ((4, 4, 3, 3), True), ((4,), True), ((1, 6, 6, 4), False),
    ]  # fmt: skip
    assert tasks[0].workload.inputs[0].shape == (1, 3, 6, 6)  # the model's own input
    assert tasks.flops == sum(task.count * task.workload.flops for task in tasks)
    plain = assert_matches(tmp_path / "model.onnx", m.feeds, channels_last=False)
    assert plain[2].workload.inputs[0].shape == (1, 4, 6, 6)


def test_a_number_is_in_the_code_unless_steps_differ_in_it(tmp_path):
    m = Model()
    x = m.input(3, 4)
    for gate, swap in [(0.3, False), (-1.5, True)]:
        operands = [m.Mul(m.MatMul(x, m.weight(4, 4)), gate), 2.0]
        x = m.Add(*operands[:: -1 if swap else 1])
    (task,) = assert_matches(m.save(x, tmp_path), m.feeds)
    assert task.count == 2 and [t.shape for t in task.workload.inputs] == [(3, 4), (4, 4), ()]


def test_steps_that_meet_in_one_workload_are_counted_together(tmp_path):
    m = Model()
    halves = [m.Mul(m.input(4, 8), half) for half in (0.5, [0.5])]
    gemm = m.Gemm(m.input(4, 8), m.weight(8, 1), m.weight(1))
    added = m.Add(m.MatMul(m.input(4, 8), m.weight(8, 1)), m.weight(1))
    assert assert_matches(m.save([*halves, gemm, added], tmp_path), m.feeds)[0].count == 2


def test_quantised_weights_of_an_old_opset_are_folded(tmp_path):
    m = Model(13)
    weights = m.DequantizeLinear(np.int8([[1, -2], [3, 4]]), 0.1, np.int8(1))
    assert len(assert_matches(m.save(m.Gemm(m.input(2, 2), weights), tmp_path), m.feeds)) == 1


def test_a_declared_shape_does_not_hide_a_setting_that_comes_at_run_time(tmp_path):
    m = Model()
    moved = m.Reshape(m.input(2, 3), m.Mul(m.input(dtype="int64", values=[3, 2]), [1, 1]))
    m.declared.append(helper.make_tensor_value_info(moved, 1, [3, 2]))
    tasks = ms.tasks_from_onnx(m.save(m.Relu(moved), tmp_path))
    assert [each.op for each in tasks.uncovered] == ["Reshape"] and len(tasks.steps) == 2


def test_an_old_operator_that_the_evaluator_gets_wrong_is_not_folded(tmp_path):
    m = Model(11)
    tasks = ms.tasks_from_onnx(m.save(m.Add(m.input(4), m.Hardmax(m.weight(2, 3, 4))), tmp_path))
    assert [each.op for each in tasks.uncovered] == ["Hardmax"]


def test_the_roofline_of_an_embedding_counts_only_the_rows_that_are_read(tmp_path):
    limits = []
    for rows in (1000, 50_000):
        m = Model()
        output = m.Gather(m.weight(rows, 16), m.input(500, dtype="int64"))
        (task,) = ms.tasks_from_onnx(m.save(output, tmp_path))
        assert task.workload.touched_bytes == 500 * (8 + 2 * 16 * 4)
        limits.append(ms.target("x86-avx2").roofline_seconds(task.workload))
    assert limits[0] == limits[1]


def test_names_are_no_part_of_a_definition(tmp_path):
    found = []
    for name in ["plain", "</td>*/\n\x1b[2J" + "x" * 5000]:
        m = Model()
        found.append(ms.tasks_from_onnx(m.save(m.Relu(m.input(3), name=name), tmp_path)))
    assert found[0][0].workload == found[1][0].workload
    assert found[0][0].workload.name == "Relu 3 (plain)" and len(found[1][0].workload.name) < 100
    m = Model()
    path = m.save(m.Hardmax(m.Relu(m.input(3), name="a\x1b[2J"), name="b\n"), tmp_path)
    assert ms.tasks_from_onnx(path)[0].workload.name.isprintable()
    assert "(a\\x1b[2J)" in str(ms.tasks_from_onnx(path)) and "(b\\n)" in str(
        ms.tasks_from_onnx(path)
    )


def test_a_spelled_out_layer_norm_and_gelu_are_fused(tmp_path):
    m = Model()
    x = m.Reshape(m.Gemm(m.Reshape(m.input(2, 3, 8), [6, 8]), m.weight(8, 8)), [2, 3, 8])
    x = m.Mul(m.Mul(x, m.Add(m.Erf(m.Div(x, 2**0.5)), 1.0)), 0.5)
    centred = m.Sub(x, m.ReduceMean(x, [-1]))
    deviation = m.Sqrt(m.Add(m.ReduceMean(m.Pow(centred, 2.0), [-1]), 1e-5))
    tasks = assert_matches(m.save(m.Mul(m.Div(centred, deviation), m.weight(8)), tmp_path), m.feeds)
    assert [len(step.nodes) for step in tasks.steps] == [7, 8]
    assert "floordiv" not in tasks[0].workload.to_json()  # the reshapes leave no trace


def test_a_product_never_reads_through_a_division(tmp_path):
    m = Model()
    merged = m.Reshape(m.Transpose(m.Relu(m.input(2, 5, 3)), perm=[1, 0, 2]), [5, 6])
    tasks = assert_matches(m.save(m.MatMul(merged, m.weight(6, 4)), tmp_path), m.feeds)
    assert list(map(ops_of, tasks.steps)) == [["Relu", "Transpose"], ["Reshape", "MatMul"]]


def test_a_long_chain_is_cut_into_steps_that_build(tmp_path):
    m = Model()
    x = m.input(values=[1.0, -1.0, 0.5])
    for n in range(400):
        x = m.Pow(x, 60.0) if n % 50 < 5 else m.Sub(1.0, x)
    assert len(assert_matches(m.save(x, tmp_path), m.feeds, compiled=False).steps) > 12


def test_shape_arithmetic_branches_and_functions_are_folded(tmp_path):
    m = Model()
    x = m.input(3, 1, 4, dims=["n", 1, 4])

    def branch(op):
        node = helper.make_node(op, [x], ["inner"])
        return helper.make_graph([node], op, [], [helper.make_empty_tensor_value_info("inner")])

    one = m.Equal(m.Gather(m.Shape(x), 1), 1)
    chosen = m.If(one, then_branch=branch("Tanh"), else_branch=branch("Hardmax"))
    shape = m.Concat(m.Mul(m.Shape(x, end=1), [2]), [-1], axis=0)
    steps = m.Cast(m.Range(0, m.Div(m.Size(x), [6]), 1), to=1)
    proto = m.proto([m.Twice(m.Add(m.Reshape(chosen, shape), steps), domain="own"), shape])
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    imports = [helper.make_opsetid("", 20)]
    proto.functions.append(helper.make_function("own", "Twice", ["a"], ["b"], body, imports))
    onnx.save(proto, tmp_path / "model.onnx")
    (step,) = assert_matches(tmp_path / "model.onnx", m.feeds, dims={"n": 3}).steps
    assert ops_of(step) == ["Tanh", "Reshape", "Add", "Add"]


def test_unsorted_nodes_and_weights_listed_as_inputs_are_taken(tmp_path):
    m = Model()
    output = m.Relu(m.MatMul(m.input(2, 3), m.Transpose(weights := m.weight(4, 3))))
    m.nodes.reverse()
    m.inputs.append(helper.make_tensor_value_info(weights, 1, [4, 3]))
    (task,) = assert_matches(m.save(output, tmp_path), m.feeds)
    assert [each.constant for each in task.workload.inputs] == [False, True]


def test_what_is_not_covered_is_listed_with_its_share(tmp_path):
    m = Model()
    x = m.MatMul(m.input(5, 2, 8), m.weight(8, 8))
    lstm = m.LSTM(x, m.weight(1, 12, 8), m.weight(1, 12, 3), hidden_size=3, name="memory")
    tasks = ms.tasks_from_onnx(m.save(m.Relu(lstm), tmp_path))
    work = 2 * 5 * 2 * 12 * (8 + 3)
    assert tasks.flops == 2 * 10 * 64 + work + 30
    assert tasks.uncovered == [
        ("memory", "LSTM", "the operator is not supported", work, work / tasks.flops, True)
    ]
    assert tasks.coverage == pytest.approx(1 - work / tasks.flops) and len(tasks) == 2
    assert re.search(r"1 +66\.84% +LSTM: the operator is not supported \(memory\)", str(tasks))
    with pytest.raises(ms.InputError, match=r"'memory' \(LSTM\) is in no task"):
        ms.Network(tasks, ms.build)


def test_no_node_is_dropped_behind_an_unknown_shape(tmp_path):
    m = Model()
    hidden = m.Mystery(m.Relu(m.input(4, 4)), domain="own")
    output = m.MatMul(m.Relu(hidden), m.weight(4, 4))
    tasks = ms.tasks_from_onnx(m.save(output, tmp_path))
    assert [each.op for each in tasks.uncovered] == ["own.Mystery", "Relu", "MatMul"]
    assert tasks.coverage < 1 and "at most" in str(tasks) and "may be far more" in str(tasks)
    m.declared.append(helper.make_tensor_value_info(hidden, 1, [4, 4]))
    tasks = ms.tasks_from_onnx(m.save(output, tmp_path))
    assert [each.op for each in tasks.uncovered] == ["own.Mystery"] and len(tasks) == 2


def bfloat(m):
    return m.MatMul(*(m.Cast(m.input(2, 2), to=onnx.TensorProto.BFLOAT16) for _ in "ab"))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (bfloat, "bfloat16"),
        (lambda m: m.Relu(m.Cast(m.NonZero(m.input(4)), to=1)), "only at run time"),
        (lambda m: m.CumSum(m.input(4), m.input(dtype="int64")), "a setting of it is known only"),
        (lambda m: m.Sum(*[m.input(4)] * 300), "too large for a workload: an expression is nested"),
        (lambda m: m.Relu(m.input(*[1] * 40)), "too large for a workload: x0 has 40 dimensions"),
        (lambda m: m.MaxPool(m.input(1, 1, 4), kernel_shape=[2], outputs=2), "after its first"),
        (lambda m: m.Resize(m.input(1, 4), "", [1.0, 2.0], mode="cubic"), "cubic"),
        (lambda m: m.Dropout(m.input(4), 0.5, True), "training"),
        (lambda m: m.RandomNormalLike(m.weight(4)), "not supported"),
    ],
)
def test_a_case_that_would_be_wrong_is_left_out(build, reason, tmp_path):
    m = Model()
    tasks = ms.tasks_from_onnx(m.save(build(m), tmp_path))
    assert not tasks and tasks.coverage < 1e-9 and reason in tasks.uncovered[-1].reason
    assert len(tasks.uncovered) == len(m.nodes)


@pytest.mark.parametrize("fault", [ValueError, IndexError, TypeError, ms.InputError])
@pytest.mark.parametrize("constant", [False, True])
def test_a_fault_in_a_lowering_does_not_pass_for_not_covered(
    fault, constant, monkeypatch, tmp_path
):
    def lower(node, x):
        raise fault("planted")

    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Tanh"]._replace(lower=lower))
    m = Model()
    output = m.Tanh(m.weight(3) if constant else m.input(3), name="gate")
    with pytest.raises(
        ms.Error, match=r"'gate' \(Tanh\) failed to build.*planted.*a bug"
    ) as caught:
        ms.tasks_from_onnx(m.save(output, tmp_path))
    assert type(caught.value.__cause__) is fault


def test_an_image_next_to_an_uncovered_node_keeps_the_layout_of_onnx(tmp_path):
    m = Model()
    x = block(m, m.Hardmax(block(m, m.input(1, 4, 5, 5))))
    steps = ms.tasks_from_onnx(m.save(x, tmp_path)).steps
    assert [step.output.channels_last for step in steps] == [True, False, True, False]


def test_a_network_checks_its_inputs_and_serves_threads(tmp_path):
    m = Model()
    path = m.save(block(m, block(m, m.input(1, 4, 5, 5))), tmp_path)
    network, results = ms.Network(ms.tasks_from_onnx(path), sampled_kernel), {}

    def run(n):
        results[n] = [network({"input0": m.feeds["input0"] * n}) for _ in range(20)]

    threads = [threading.Thread(target=run, args=[n]) for n in (1, 2, 3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for n in (1, 2, 3):
        ((name, wanted),) = by_runtime(path, {"input0": m.feeds["input0"] * n}).items()
        for each in results[n]:
            assert_close(each[name], wanted)
    with pytest.raises(ms.InputError, match=r"inputs \['input0"):
        network({"x": m.feeds["input0"]})
    with pytest.raises(ms.InputError, match="must be float32 of shape"):
        network({"input0": np.ones(5, "float32")})
