"""Chains of contractions that become one task."""

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.workloads.onnx.finding import find_tasks
from support import DATA, assert_emulates, assert_right
from support.onnx_models import Model, assert_close, assert_matches, by_runtime


def heads(m, order=(0, 2, 1, 3)):
    return m.Transpose(m.Reshape(m.input(2, 19, 24), [2, 19, 3, 8]), perm=order)


def scaled_scores(m):
    return m.Div(m.MatMul(heads(m), heads(m, (0, 2, 3, 1))), 8**0.5)


def additive_mask(m):
    weights = m.Softmax(m.Add(scaled_scores(m), m.input(2, 1, 1, 19)), axis=-1)
    return m.Reshape(m.Transpose(m.MatMul(weights, heads(m)), perm=[0, 2, 1, 3]), [2, 19, 24])


def guarded(m):
    """The first row is masked whole, so its softmax is NaN."""
    scores = m.Where(np.tri(19, k=-1, dtype=bool), scaled_scores(m), -np.inf)
    weights = m.Softmax(scores, axis=-1)
    return m.MatMul(m.Where(m.IsNaN(weights), 0.0, weights), heads(m))


def flattened(m):
    """As `torch.nn.MultiheadAttention` is traced, with a mask between two reshapes."""
    scores = m.Reshape(m.MatMul(m.input(6, 19, 8), m.input(6, 8, 13)), [2, 3, 19, 13])
    masked = m.Reshape(m.Add(scores, m.input(2, 1, 1, 13)), [6, 19, 13])
    return m.MatMul(m.Softmax(masked, axis=-1), m.input(6, 13, 8))


def spelled_out(m):
    scores = m.Einsum(m.input(19, 3, 8), m.input(13, 3, 8), equation="ihd,jhd->hij")
    powers = m.Exp(m.Sub(scores, m.ReduceMax(scores, [-1])))
    weights = m.Div(powers, m.ReduceSum(powers, [-1]))
    return m.Einsum(weights, m.input(13, 3, 8), equation="hij,jhd->ihd")


def operator(m):
    return m.Attention(
        m.input(2, 4, 19, 8), m.input(2, 2, 19, 8), m.input(2, 2, 19, 8), is_causal=1
    )


def learned_queries(m):
    scores = m.MatMul(m.weight(19, 8), m.input(2, 8, 13))
    return m.MatMul(m.Softmax(scores, axis=-1), m.input(2, 13, 8))


def without_softmax(m):
    return m.MatMul(m.Sigmoid(m.MatMul(m.input(370, 4), m.input(4, 360))), m.input(360, 4))


def expanding(m, side=9, channels=24):
    x = m.Conv(m.input(1, 4, side, side), m.weight(channels, 4, 1, 1), m.weight(channels))
    depthwise = m.weight(channels, 1, 3, 3)
    return m.Relu(m.Conv(m.Clip(x, 0.0, 6.0), depthwise, group=channels, pads=[1] * 4))


def projecting(m):
    return m.Conv(expanding(m, 52, 50), m.weight(4, 50, 1, 1))


def feed_forward(m, rows=4100):
    hidden = m.Relu(m.Add(m.MatMul(m.input(rows, 8), m.weight(8, 32)), m.weight(32)))
    return m.MatMul(hidden, m.weight(32, 8))


def chain_of(tasks):
    """The one task that the default rules can fuse."""
    rng = np.random.default_rng(0)
    samples = {task: ms.Space(task.workload).sample(rng) for task in tasks}
    (task,) = [task for task, each in samples.items() if ".chain" in " ".join(each.decisions)]
    return task


@pytest.mark.parametrize(
    "block",
    [
        additive_mask, guarded, flattened, spelled_out, operator, learned_queries, without_softmax,
        expanding, projecting, feed_forward,
    ],
)  # fmt: skip
def test_a_chain_is_one_task_that_gives_onnx_runtimes_values(block, tmp_path):
    m = Model(23)
    tasks = assert_matches(m.save(block(m), tmp_path), m.feeds)
    assert chain_of(tasks).workload.flops > 0.9 * tasks.flops
    assert len(tasks.unchained().steps) > len(tasks.steps)


@pytest.mark.parametrize("mask", ["causal", "window", "distance", "irregular"])
def test_a_constant_mask_keeps_only_its_diagonals_if_it_can(mask, tmp_path):
    m, ahead = Model(23), np.arange(140) - np.arange(131)[:, None]
    q, k, v = m.input(1, 2, 131, 4), m.input(1, 2, 140, 4), m.input(1, 2, 140, 4)
    bias = np.multiply.outer([-0.5, 0.1], abs(ahead)).astype("float32")
    bias[1, 77, 99] += mask == "irregular"
    given = {"causal": [], "window": [(ahead > -9) & (ahead < 4)]}.get(mask, [bias])
    path = m.save(m.Attention(q, k, v, *given, is_causal=int(mask == "causal")), tmp_path)
    tasks = assert_matches(path, m.feeds)
    constant, whole = (
        max((each.shape for task in split for each in task.workload.constants), key=np.prod)
        for split in (tasks, tasks.unchained())
    )
    assert whole[-2:] == (131, 140)
    assert constant == (whole if mask == "irregular" else (*whole[:-2], 270))
    assert_close(
        *by_runtime(tasks.steps[-1].to_onnx(), m.feeds).values(),
        *by_runtime(path, m.feeds).values(),
    )


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_an_exported_attention_is_right_under_the_other_rules_too(exporter):
    path = DATA / "onnx" / f"bert-{exporter}.onnx"
    task, rng = (
        chain_of(ms.tasks_from_onnx(path, {"batch": 2, "sequence": 9})),
        np.random.default_rng(0),
    )
    assert task.count == 2
    assert_right(ms.Space(task.workload, rules="legacy").sample(rng).schedule)
    assert_emulates(ms.Space(task.workload, "cuda:sm_80").sample(rng).schedule)


def test_what_others_read_or_would_not_pay_is_not_chained(tmp_path):
    m = Model()
    weights = m.Softmax(scaled_scores(m), axis=-1)
    outputs = [m.MatMul(weights, heads(m)), weights, feed_forward(m, rows=16)]
    tasks = ms.tasks_from_onnx(m.save(outputs, tmp_path))
    assert len(tasks.steps) == 5 and tasks.unchained is None


def test_a_network_is_built_from_a_database_that_has_a_task_for_each_contraction(tmp_path):
    m, database = Model(), tmp_path / "tuning.db"
    path = m.save(expanding(m), tmp_path)
    earlier = find_tasks(path, {}, channels_last=True)
    assert list(earlier) == list(ms.tasks_from_onnx(path, chains=False))
    ms.tune_tasks(earlier, trials=2, database=database)
    network = ms.Network(ms.tasks_from_onnx(path), lambda each: ms.best_kernel(each, database))
    for name, wanted in by_runtime(path, m.feeds).items():
        assert_close(network(m.feeds)[name], wanted, earlier)
    path = m.save(expanding(m, side=10), tmp_path)
    with pytest.raises(ms.InputError, match="no records of Conv"):
        ms.Network(ms.tasks_from_onnx(path), lambda each: ms.best_kernel(each, database))
