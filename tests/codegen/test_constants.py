"""Constant inputs: their definition, what runs ahead of time, and bindings."""

import gc
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.cpu.entries import BOUND, PACK
from metaschedule.codegen.cpu.kernel import CpuBinding
from metaschedule.codegen.schedule import precompute
from metaschedule.cost_model.measuring.checks.host import STRAY_WRITE, Checker
from support import assert_replays, assert_right, weights

PLAIN = "dense(m=12, n=40, k=24)"
DENSE = "dense(m=12, n=40, k=24, constant=(B, bias))"


def packed(scope="global"):
    s = ms.Schedule(DENSE)
    io, jo, ii, ji = s["C"].tile("i", "j", 6, 16)
    s["C"].reorder(jo, io, "k", ii, ji)
    s["C"].vectorize(ji)
    s["C"].parallel(jo)
    s[s.cache_read("B", scope, "C")].transform_layout(lambda k, j: (j // 16, k, j % 16))
    return s


def whole_numbers(workload, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(-4, 5, t.shape).astype(t.dtype) for t in workload.inputs]


@pytest.fixture(scope="module")
def kernel():
    return ms.build(packed())


def test_the_mark_is_part_of_the_definition_and_only_then_changes_its_format():
    plain, marked = ms.workload(PLAIN), ms.workload(DENSE)
    assert [tensor.constant for tensor in marked.inputs] == [False, True, True]
    assert [json.loads(each.to_json())["format"] for each in (plain, marked)] == [1, 3]
    assert "constant" not in plain.to_json() and not plain.constants
    assert len({plain, marked, plain.with_constants("B")}) == 3
    assert ms.Workload.from_json(marked.to_json()) == marked == plain.with_constants("bias", "B")
    assert_replays(packed())


def test_any_operator_takes_constants_by_name_and_spells_them_back():
    given = ms.workload(" MatMul(4, 5, 6, Constant = b) ")
    assert given.name == "matmul(m=4, n=5, k=6, constant=B)"
    for workload in (given, ms.workload("einsum('ij,j,j->i', (3, 4), 4, 4, constant=[C, A])")):
        assert ms.workload(workload.name) == workload and workload.constants
    assert ms.workload("matmul(4, 5, 6, constant=none)") == ms.workload("matmul(4, 5, 6)")
    for wrong in ("W", "true", "C", "(B, 1)"):
        with pytest.raises(ms.InputError, match=r"unknown input .*; expected one of: A, B"):
            ms.workload(f"matmul(4, 5, 6, constant={wrong})")


def test_what_cannot_be_constant():
    with pytest.raises(ms.InputError, match="constant must be True or False, got 'no'"):
        ms.placeholder(3, constant="no")
    state = ms.placeholder(4, name="state", constant=True)
    with pytest.raises(ms.InputError, match="state is the state of scan"):
        ms.scan(ms.compute(1, lambda t: 1.0), ms.compute(4, lambda t: state[t - 1] + 1), state)


def test_arithmetic_on_constants_is_no_part_of_the_work():
    assert weights.quantized(5, 37, 21).flops == 2 * 5 * 37 * 21
    assert weights.adapted(23).flops == 2 * 23 * 23  # an output is computed in every call


def test_only_whole_nests_of_constants_run_ahead_and_are_printed_first():
    s = packed()
    assert precompute.packed(s.graph) == ["B.global", "bias"]
    assert str(s).startswith("# B.global: global buffer of 3 × 24 × 16 float32, ahead of time\n")
    s["B.global"].compute_at("C", "j_0")
    assert precompute.packed(s.graph) == ["B", "bias"] and "ahead" not in str(s)
    assert_right(s)

    s = ms.Schedule(weights.adapted())
    assert precompute.packed(s.graph) == ["UV"]
    assert_right(s)
    s["total"].reverse_compute_at("UV", "i")
    assert precompute.packed(s.graph) == ["U", "V"]
    assert_right(s)


def test_a_local_buffer_and_a_scan_can_be_packed():
    assert_right(packed("local"))
    steps, state = ms.placeholder(9, constant=True), ms.placeholder(9)
    update = ms.compute(9, lambda t: state[t - 1] + steps[t])
    sums, x = ms.scan(ms.compute(1, lambda t: steps[0]), update, state), ms.placeholder(9)
    s = ms.Schedule(ms.Workload([steps, x], ms.compute(9, lambda t: sums[t] * x[t])))
    assert precompute.packed(s.graph) == ["scan"]
    assert_right(s)


def test_a_plain_call_reads_the_constants_anew(kernel):
    a, b, bias = whole_numbers(kernel.workload)
    for _ in range(2):
        assert np.array_equal(kernel(a, b, bias), np.maximum(a @ b + bias, 0))
        b *= -1


def test_bindings_are_independent_of_each_other_and_of_their_arrays(kernel, monkeypatch):
    monkeypatch.setattr(CpuBinding, "_converted", None)
    (a, b, bias), (_, c, offset) = (whole_numbers(kernel.workload, seed) for seed in (0, 1))
    expected = [kernel(a, b, bias), kernel(a, c, offset), kernel(a, b, offset)]
    bindings = [
        kernel.bind(b, bias),
        kernel.bind(bias=offset, B=np.asfortranarray(c)),
        kernel.bind(b, bias=offset),
    ]
    b[:] = c[:] = bias[:] = offset[:] = np.nan
    watched = weakref.ref(b), weakref.ref(bias)
    del b, bias
    gc.collect()
    assert [each() for each in watched] == [None, None]
    out = np.empty_like(expected[0])
    for bound, wanted in zip(bindings, expected, strict=True):
        assert bound(a, out=out) is out and np.array_equal(out, wanted)
        assert np.array_equal(bound(a), wanted)


def test_the_block_has_only_what_a_call_reads(kernel):
    assert kernel.packed_bytes == (3 * 24 * 16 * 4 + 64) + 192
    assert kernel.scratch_of(BOUND) < kernel.scratch_bytes


def test_threads_share_bindings(kernel):
    cases = [whole_numbers(kernel.workload, seed) for seed in (0, 1)]
    pairs = [(kernel.bind(*arrays[1:]), arrays) for arrays in cases]

    def work(pair):
        bound, arrays = pair
        expected = kernel.workload.reference(*arrays)
        return all(np.array_equal(bound(arrays[0]), expected) for _ in range(300))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, pairs * 2))


def test_all_inputs_or_none_may_be_constant():
    arrays = whole_numbers(ms.workload(PLAIN))
    expected = ms.workload(PLAIN).reference(*arrays)
    assert np.array_equal(ms.build(PLAIN).bind()(*arrays), expected)
    every = ms.workload(DENSE).with_constants("A")
    assert np.array_equal(ms.build(every).bind(*arrays)(), expected)


def test_wrong_arguments_are_named(kernel):
    a, b, bias = whole_numbers(kernel.workload)
    bound = kernel.bind(b, bias)
    for call, message in [
        (lambda: kernel.bind(b), "bind takes the constants B, bias, each once; got 1 by position"),
        (lambda: kernel.bind(a, b, bias), "got 3 by position"),
        (lambda: kernel.bind(b, B=b, bias=bias), "got 1 by position, B, bias"),
        (lambda: kernel.bind(A=a, B=b, bias=bias), "got 0 by position, A, B, bias"),
        (lambda: kernel.bind(bias, b), r"input B must have shape \(24, 40\)"),
        (lambda: ms.build(PLAIN).bind(b), "no input is marked with constant=True"),
        (lambda: bound(a, b, bias), r"expected 1 inputs \(A\), got 3"),
        (lambda: bound(a.astype("float64")), "input A must have dtype float32"),
        (lambda: pickle.dumps(bound), "a binding cannot be pickled"),
    ]:
        with pytest.raises(ms.InputError, match=message):
            call()


def test_a_cuda_kernel_binds():
    space = ms.Space(weights.quantized(), "cuda:sm_80")
    schedule = space.sample(np.random.default_rng(0)).schedule
    q, a, scale = arrays = whole_numbers(space.workload)
    expected, bound = (
        space.workload.reference(*arrays),
        ms.build(schedule, space.target).bind(q, scale),
    )
    q[:] = 0
    assert np.array_equal(bound.emulate(a), expected) and "ahead" not in str(schedule)


def test_a_cuda_binding_runs_on_the_device(fake_gpu):
    space = ms.Space(DENSE, "cuda")
    kernel = ms.build(space.sample(np.random.default_rng(0)).schedule, "cuda")
    a, b, bias = whole_numbers(space.workload)
    assert np.array_equal(kernel.bind(b, bias)(a), np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize(("change", "fault"), [("skips", "is nan"), ("overruns", STRAY_WRITE)])
def test_the_check_sees_a_faulty_pack(kernel, monkeypatch, change, fault):
    run = kernel.run_unchecked

    def faulty(arrays, scratch, entry):
        if entry != PACK or change != "skips":
            run(arrays, scratch, entry)
        if entry == PACK and change == "overruns":
            np.lib.stride_tricks.as_strided(arrays[-1], [arrays[-1].size + 1])[-1] = 0

    monkeypatch.setattr(kernel, "run_unchecked", faulty)
    assert fault in Checker(kernel.workload).fault(kernel)


def test_what_is_timed_does_not_pack(kernel):
    checker = Checker(kernel.workload)
    with checker.calls([kernel]) as (call,):
        checker.constants[0][:] = np.nan
        checker.poison_outputs()
        call()
    assert checker.mismatch(checker.outputs) is None
