"""A model whose weights outgrow the caches: its tasks, their timing, and the choice of winners."""

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.cpu.kernel import TimedBinding
from metaschedule.cost_model.measuring import cold
from metaschedule.tuning import in_model
from support import checker
from support.onnx_models import Model, assert_close, by_runtime
from support.stored import HOST, add


def save(folder, layers=8, spoiled=False):
    """Each layer has 0.3 MB of weights."""
    m = Model()
    x = m.input(1, 96, 2, 2)
    for n in range(layers):
        weights = m.rng.standard_normal((96, 96, 3, 3), "float32") / 20
        weights[0, 0, 0, 0] = np.inf if spoiled and n == 3 else 0
        x = m.Conv(x, weights, pads=[1] * 4)
    return m.save(m.Softmax(x), folder), m.feeds


def marks(path):
    return [(e.workload.working_set, e.workload.finite_constants) for e in ms.tasks_from_onnx(path)]


def test_only_a_large_models_tasks_are_cold_and_only_finite_weights_are_promised(tmp_path):
    assert set(marks(save(tmp_path, layers=4)[0])) == {(0, False)}
    assert marks(save(tmp_path)[0]) == [(2**22, True), (2**22, True), (0, False)]
    assert marks(save(tmp_path, spoiled=True)[0]) == [(2**22, True), (2**22, False), (0, False)]


@pytest.mark.parametrize("working_set", [0, 2**20])
def test_a_timed_call_reads_weights_that_were_last_read_a_working_set_ago(working_set):
    workload = ms.workload("matmul(m=2, n=64, k=64, constant=B)").in_model(working_set)
    check, seen = checker(workload), []
    bindings = [TimedBinding(ms.build(workload), check.constants) for _ in range(2)]
    calls = cold.calls_of(bindings, check.variables, tuple(check.outputs))
    for n in range(200):
        check.poison_outputs()
        calls[n // 7 % 2]()
        assert check.mismatch(check.outputs) is None
        seen.append(bindings[n // 7 % 2].block.ctypes.data)
    assert len(set(seen[:64])) == len(set(seen)) == (64 if working_set else 2)


def test_kernels_with_constants_of_several_types_read_their_own_blocks():
    text = "dense(m=2, n=40, k=64, dtype=float16, constant=(B, bias))"
    workload = ms.workload(text).in_model(2**16)
    check, turned = checker(workload), ms.Schedule(workload)
    turned[turned.cache_read("B", "global", turned.stages[0])].transform_layout(lambda a, b: (b, a))
    bindings = [TimedBinding(ms.build(each), check.constants) for each in (workload, turned)]
    for call in cold.calls_of(bindings, check.variables, tuple(check.outputs)) * 20:
        check.poison_outputs()
        call()
        assert check.mismatch(check.outputs) is None


def test_only_an_output_that_outgrows_a_cores_cache_moves():
    x = ms.placeholder(HOST.caches[1] // 4 + 1, name="X")
    outputs = [ms.compute(size, lambda i: x[i] + 1) for size in (x.shape, 3)]
    workload = ms.Workload([x], outputs).in_model(working_set=4 * x.nbytes)
    check = checker(workload)
    with check.calls([ms.build(workload)]) as (call,):
        results = [call() for _ in range(8)]
    assert all(check.mismatch(each) is None for each in results)
    assert [len({each[n].ctypes.data for each in results}) for n in (0, 1)] == [4, 1]


def test_trials_with_cold_and_with_warm_weights_are_kept_apart(tmp_path):
    task, store = ms.tasks_from_onnx(save(tmp_path)[0])[1], ms.Database(tmp_path / "a.db")
    add(store, task.workload.in_model(), [1e-9])
    result = ms.tune(task.workload, trials=1, database=store.path)
    assert (len(result.history), result.new_trials) == (1, 1)
    assert ms.best_kernel(task.workload, store.path).source() == result.kernel.source()


def test_the_finalist_that_is_fastest_inside_the_model_wins(tmp_path, monkeypatch):
    (path, feeds), timed = save(tmp_path), in_model._step_seconds
    tasks, passes = ms.tasks_from_onnx(path), []

    def second_is_fastest(networks, inputs):
        passes.append(timed(networks, inputs))
        return np.where(np.arange(len(networks))[:, None] == 1, 1.0, 2.0) + 0 * passes[-1]

    monkeypatch.setattr(in_model, "_step_seconds", second_is_fastest)
    monkeypatch.setattr(in_model, "SECONDS", 0)
    monkeypatch.setattr("metaschedule.tuning.finalists.FINALIST_MARGIN", np.inf)
    options = {"trials": 6, "agent": "random", "allocator": "round-robin"}
    tuned = ms.tune_tasks(tasks, database=tmp_path / "a.db", **options)
    assert [each.shape for each in passes] == [(2, len(tasks.steps))]
    for result in tuned.results:
        assert result.seconds == result.best.retimed == max(e.retimed for e in result.history)
        assert ms.best_kernel(result.workload, tmp_path / "a.db").source() == result.kernel.source()
    again = ms.tune_tasks(tasks, database=tmp_path / "a.db", **options)
    assert [e.best.id for e in again.results] == [e.best.id for e in tuned.results]
    assert len(passes) == 1
    network = ms.Network(tasks, {each.workload: each.kernel for each in tuned.results}.get)
    for got, want in zip(network(feeds).values(), by_runtime(path, feeds).values(), strict=True):
        assert_close(got, want)
