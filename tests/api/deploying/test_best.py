from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import Measurer
from support import random_inputs
from support.stored import HOST, add, doubling, final, trial

WORKLOAD = doubling("double")
ARM = replace(ms.target("arm-neon"), name="cpu", cpu="neoverse-v2", cores=96)


@pytest.fixture
def store(tmp_path):
    return ms.Database(tmp_path / "a.db")


def assert_best(store, record, target="cpu"):
    kernel = ms.best_kernel(WORKLOAD, store.path, target)
    assert (kernel.schedule.trace.to_json(), kernel.target) == (record.trace, record.target)


def test_it_is_the_kernel_that_tune_chose_each_time_and_nothing_is_measured(store, monkeypatch):
    workload = ms.workload("matmul(m=24, n=40, k=16)")
    for trials in (2, 4):
        result = ms.tune(workload, trials, "random", database=store.path)
        before = store.path.read_bytes()
        with monkeypatch.context() as patch:
            patch.delattr(Measurer, "_request")
            kernel = ms.best_kernel(workload.name.upper(), database=store.path, target=" CPU ")
        assert kernel.fingerprint == result.kernel.fingerprint
        assert store.path.read_bytes() == before
    a, b = random_inputs(workload)
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)


def test_records_of_another_definition_with_the_same_name_are_told_apart(store):
    add(store, doubling("norm(m=2, n=2)"), [1.0])
    with pytest.raises(ms.InputError, match="only of another definition with that name"):
        ms.best_kernel("norm(m=2, n=2)", store.path)


def test_a_second_timing_outweighs_a_lucky_first(store):
    lucky, steady, _, _ = history = add(store, WORKLOAD, [1.0, 1.1, 1.3, "crash"])
    assert_best(store, lucky)
    for record, seconds in ((lucky, 1.6), (steady, 1.5)):  # as in a file with no winners noted
        record.retimed = seconds
        store.save_retimed(record)
    assert_best(store, steady)
    final(store, history, {lucky: 1.6, steady: 1.5})
    assert_best(store, steady)


def test_resumed_runs(store):
    history = add(store, WORKLOAD, [1.0, 1.1])
    final(store, history, {history[0]: 0.7, history[1]: 0.8})
    history += add(store, WORKLOAD, [0.9], first=10)
    assert_best(store, history[0])  # the new trial has not beaten both its times
    final(store, history, {history[1]: 1.3, history[2]: 1.2})  # on a busier machine
    assert_best(store, history[2])
    history += add(store, WORKLOAD, [0.6, 0.5, "timeout"], first=20)  # and it is killed
    assert_best(store, history[4])
    final(store, history, {history[1]: 2.0})  # the faster ones fail their second check
    assert_best(store, history[1])
    final(store, history, {})
    with pytest.raises(ms.InputError, match="no working kernel: 5 failed later, 1 timeout"):
        ms.best_kernel(WORKLOAD, store.path)


def test_of_two_runs_at_once_the_faster_winner_counts(store):
    (fast,), (slow,) = add(store, WORKLOAD, [1.0]), add(store, WORKLOAD, [2.0], first=3)
    final(store, [fast], {fast: 1.0})
    final(store, [slow], {slow: 2.0})
    assert_best(store, fast)


def test_other_machines_count_only_when_they_are_named(store):
    node, frozen = replace(HOST, cores=HOST.cores + 1), ms.target("arm-neon")
    (remote,) = add(ms.Database(store.path, ARM), WORKLOAD, [0.1], ARM, first=3)
    (tight,) = add(ms.Database(store.path, ARM), WORKLOAD, [0.2], frozen, first=4)
    add(ms.Database(store.path, node), WORKLOAD, [0.1], HOST, first=5)
    with pytest.raises(ms.InputError, match="no records that this kind of machine") as caught:
        ms.best_kernel(WORKLOAD, store.path)
    assert f'"{ARM.key}", with 1 workload: double' in str(caught.value)
    (local,) = add(store, WORKLOAD, [9.0])
    assert_best(store, local)
    for name in (ARM, ARM.key, f" {ARM.key.upper()}"):
        assert_best(store, remote, name)
    for name in ("arm-neon", "generic 128-bit 8 cores 64K/1024K/32768K on aarch64 neoverse"):
        assert_best(store, tight, name)
    add(ms.Database(store.path, node), WORKLOAD, [0.3], frozen)
    for name in ("96 cores", "arm-neon"):
        with pytest.raises(ms.InputError, match="more than one target"):
            ms.best_kernel(WORKLOAD, store.path, name)


def test_a_gpus_kernel_builds_with_no_gpu(store):
    target = ms.target("cuda:sm_90")
    candidate = ms.Space(WORKLOAD, target).sample(np.random.default_rng(0))
    record = ms.Record.of(candidate, ms.Measurement("ok", 1e-5))
    ms.Database(store.path, replace(target, device="elsewhere")).add(record)
    assert_best(store, record, "cuda:sm_90")


def test_what_is_missing_is_named_and_no_file_is_made(store, tmp_path):
    def refused(message, *args):
        with pytest.raises(ms.InputError, match=message):
            ms.best_kernel(*args)

    refused("there is no such file", WORKLOAD, tmp_path / "missing.db")
    refused("It is empty", WORKLOAD, store.path)
    add(store, WORKLOAD, ["crash", "wrong_result", "crash"])
    refused("double has no working kernel: 2 crash, 1 wrong_result", WORKLOAD, store.path)
    refused("(?s)no records of GMM:0 .*1 workload: double", "GMM:0", store.path)
    for target in ("x86-avx512", "cuda", "no such"):
        refused("(?s)has no .*1 workload: double", WORKLOAD, store.path, target)
    for target in (None, " "):
        refused("target must be", WORKLOAD, store.path, target)
    store.add(replace(trial(WORKLOAD, 1.0), trace='{"format": 1, "steps": [7]}'))
    refused("record, 4, that does not build: cannot read the trace", WORKLOAD, store.path)
    assert list(tmp_path.iterdir()) == [store.path]
