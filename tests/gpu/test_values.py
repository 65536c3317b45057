import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metaschedule as ms
from support import checker, programs, random_inputs
from support.on_gpu import on_tensor_cores, threaded, with_shared_memory
from support.scramble import scrambled_for_gpu
from support.shapes import AWKWARD, HALVES, SCRAMBLED

SCHEDULES = int(os.environ.get("RANDOM_SCHEDULES", 16))  # of each operator, under each preset
CONTRACTIONS = {  # each with its stage
    "matmul(m=128, n=64, k=256, dtype=float16)": "C",
    "matmul(m=37, n=75, k=101, transpose_b=true, dtype=float16)": "C",
    "conv2d(h=7, w=9, ci=32, co=72, padding=1, dtype=float16)": "conv",
}


def samples(texts, rules, count):
    spaces, rng = [ms.Space(text, "cuda", rules) for text in texts], np.random.default_rng(0)
    return [spaces[n % len(spaces)].sample(rng, weighted=False) for n in range(count)]


def assert_measures(candidates):
    """In the worker, so that one illegal access does not fail every later test."""
    for candidate, result in zip(candidates, ms.measure(candidates), strict=True):
        assert result.ok, f"{candidate.schedule.workload}: {result}\n{candidate.schedule.trace}"


def assert_call_is_right(schedule, target="cuda"):
    kernel, check = ms.build(schedule, target), checker(schedule.workload)
    assert check.mismatch([kernel(*check.inputs)]) is None
    return kernel


@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize("operator", AWKWARD)
def test_random_schedules_are_right(operator, rules):
    texts = AWKWARD[operator]
    assert_measures(samples(texts, rules, max(SCHEDULES, 2 * len(texts))))


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize(("text", "stage"), CONTRACTIONS.items())
def test_tensor_cores_are_right(text, stage, padded):
    kernel = assert_call_is_right(on_tensor_cores(text, stage, padded=padded))
    assert "mma.sync" in kernel.source("ptx")


@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize("text", HALVES)
def test_random_schedules_of_half_floats_are_right(text, rules):
    assert_measures(samples([text], rules, max(SCHEDULES // 2, 1)))


@pytest.mark.parametrize("text", SCRAMBLED)
def test_random_primitives_are_right(text, target):
    seeds = (random.Random(f"{text}{n}") for n in range(SCHEDULES))
    assert_measures([ms.Candidate(scrambled_for_gpu(text, rng, target), target) for rng in seeds])


@pytest.mark.parametrize("name", ["argmax", "variance", "running_sum", "recurrent", "blurs"])
def test_reducers_scans_and_stencils_are_right(name):
    assert_measures(samples([getattr(programs, name)()], "default", max(SCHEDULES // 2, 1)))


def test_a_block_may_have_all_the_shared_memory_that_the_target_promises(target):
    kernel = assert_call_is_right(with_shared_memory(target.shared_bytes // 4096 * 4))
    assert kernel.code.launches[0].shared_bytes > 48 * 1024


def test_a_frozen_target_runs():
    assert_call_is_right(threaded(), "cuda:sm_80")


@pytest.mark.parametrize(
    ("text", "tolerance"),
    [
        ("matmul(m=37, n=53, k=29)", 1e-6),
        ("matmul(m=13, n=35, k=9, dtype=int8)", 0),
        ("matmul(m=32, n=48, k=64, dtype=float16)", 2e-3),  # tensor cores round in their own way
        ("softmax(m=13, n=101)", 1e-5),  # and so do the approximate instructions
        ("layer_norm(m=7, n=131)", 1e-5),
    ],
)
def test_the_emulator_agrees_with_the_device(text, tolerance):
    inputs = random_inputs(ms.workload(text))
    for candidate in samples([text], "default", 3):
        kernel = ms.build(candidate, "cuda")
        emulated = kernel.emulate(*inputs)
        margin = tolerance * np.abs(emulated).max()
        np.testing.assert_allclose(kernel(*inputs), emulated, rtol=0, atol=margin)


def test_threads_share_a_kernel():
    kernel = ms.build(threaded(), "cuda")
    inputs = [random_inputs(kernel.workload, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda arrays: kernel(*arrays), inputs))
    np.testing.assert_allclose(results, [kernel.workload.reference(*x) for x in inputs], atol=1e-6)


def test_pytorch_works_before_and_after_a_call():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    ones = torch.ones(64, 64, device="cuda")
    square = ones @ ones
    assert_call_is_right(threaded())
    assert (square @ ones).sum().item() == 64**4
