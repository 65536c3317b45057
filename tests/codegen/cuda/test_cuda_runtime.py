"""The runtime, on the fake PyCUDA."""

import importlib
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metaschedule as ms
from support import checker, faults, random_inputs
from support.on_gpu import on_tensor_cores, threaded, with_shared_memory

pytestmark = [pytest.mark.usefixtures("fake_gpu"), pytest.mark.filterwarnings("error")]
PRODUCT = "matmul(m=7, n=9, k=5)"


def fake():
    return importlib.import_module("pycuda.driver")


@pytest.mark.parametrize(
    "make",
    [
        threaded,
        lambda: threaded("matmul(m=3, n=5, k=7, dtype=int8)"),
        lambda: threaded("einsum('ii->', (7, 7))"),
        lambda: with_shared_memory(52),
        lambda: on_tensor_cores("matmul(m=40, n=72, k=96, dtype=float16)", "C"),
    ],
    ids=["several launches", "bytes", "a scalar", "over 48 KiB", "tensor cores"],
)
def test_a_call_gives_the_right_values_and_leaves_nothing_behind(make):
    kernel = ms.build(make(), "cuda")
    check = checker(kernel.workload)
    assert check.mismatch([kernel(*check.inputs)]) is None
    assert not fake().stack() and not fake().gpu.allocations


def test_arrays_may_lie_in_any_order_and_overlap():
    kernel = ms.build(threaded("matmul(m=6, n=6, k=6)"), "cuda")
    a, b = random_inputs(kernel.workload)
    a, b = np.asfortranarray(a), b[::-1]
    expected = a @ b
    assert kernel(a, b, out=a) is a
    np.testing.assert_allclose(a, expected, atol=1e-5)
    with pytest.raises(ms.InputError, match="input B must have dtype float32"):
        kernel(a, b.astype("float64"))


def test_several_outputs_come_as_a_tuple():
    x = ms.placeholder((9,), name="X")
    outputs = [ms.compute((9,), lambda i, n=n: x[i] * n, name=f"Y{n}") for n in (2, 3)]
    kernel = pickle.loads(pickle.dumps(ms.build(threaded(ms.Workload([x], outputs)), "cuda")))
    values = np.arange(9, dtype="float32")
    np.testing.assert_array_equal(kernel(values), [2 * values, 3 * values])


def test_threads_share_a_kernel_and_any_of_them_can_drop_it():
    kernels = [ms.build(threaded(PRODUCT), "cuda")]
    inputs = [random_inputs(kernels[0].workload, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda arrays: kernels[0](*arrays), inputs))
    np.testing.assert_allclose(results, [a @ b for a, b in inputs], atol=1e-5)
    assert fake().gpu.modules == 1
    kernels.clear()
    assert fake().gpu.modules == 0


def test_the_target_describes_the_device(fake_gpu):
    fake_gpu(capability=(8, 9), shared_bytes=99 * 1024)
    target = ms.target("cuda")
    assert target.key == "cuda Fake GPU sm_80 4 multiprocessors"
    assert (target.hertz, target.bytes_per_second) == (1.4e9, 64e9)
    assert target.shared_bytes == 99 * 1024


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"import_error": "No module named 'pycuda'"}, "PyCUDA is not installed: `pip install"),
        ({"import_error": "libcuda.so.1: cannot open shared object"}, "no NVIDIA driver"),
        ({"import_error": "_driver.so: undefined symbol: cuCtxCreate_v4"}, "for a newer CUDA"),
        ({"import_error": "libcurand.so.10: cannot open"}, "install it again.*libcurand"),
        ({"init_code": 34}, "the toolkit's stub"),
        ({"init_code": 100}, "no CUDA device"),
        ({"init_code": 999}, "did not start.*error 999"),
        ({"version": 11070}, r"too old: it is for CUDA 11\.7"),
        ({"capability": (7, 5)}, r"compute capability 7\.5"),
    ],
)
def test_what_is_missing_is_named_and_nothing_falls_back(fake_gpu, settings, message):
    fake_gpu(**settings)
    kernel = ms.build(threaded(PRODUCT), "cuda:sm_80")
    for attempt in (
        lambda: ms.target("cuda"),
        lambda: kernel(*random_inputs(kernel.workload)),
        lambda: ms.measure([kernel.schedule], "cuda:sm_80"),
    ):
        with pytest.raises(ms.InputError, match=message):
            attempt()


def test_a_frozen_target_runs_only_where_the_device_has_what_it_needs(fake_gpu):
    fake_gpu(capability=(8, 6), shared_bytes=99 * 1024)
    ms.build(with_shared_memory(96), "cuda:sm_80").load()
    with pytest.raises(ms.InputError, match="needs 102,400 bytes of shared memory"):
        ms.build(with_shared_memory(100), "cuda:sm_80").load()
    with pytest.raises(ms.InputError, match="Fake GPU cannot run code for cuda:sm_90"):
        ms.build(threaded(), "cuda:sm_90").load()


def test_running_out_of_device_memory_is_an_error_that_passes(fake_gpu):
    fake_gpu(memory=2**20)
    large, small = (ms.build(threaded(w), "cuda") for w in ("matmul(m=512, n=512, k=512)", PRODUCT))
    with pytest.raises(ms.InputError, match=r"out of memory.* need 3\.0 MiB, and 1\.0 MiB is free"):
        large(*random_inputs(large.workload))
    a, b = random_inputs(small.workload)
    np.testing.assert_allclose(small(a, b), a @ b, atol=1e-5)


def test_an_illegal_access_is_our_error_and_leaves_no_context_pushed():
    kernel = faults.lowered(faults.marked(threaded(PRODUCT), faults.CRASHES), ms.target("cuda"))
    for _ in range(2):
        with pytest.raises(ms.Error, match="illegal memory access"):
            kernel(*random_inputs(kernel.workload))
    assert not fake().stack() and not fake().gpu.allocations


FORK = """
import os, sys, numpy as np, metaschedule as ms
kernel, x = ms.build("elementwise(shape=3, ops=neg)", "cuda"), np.ones(3, "float32")
kernel(x)
if not os.fork():
    try:
        kernel(x)
    except ms.InputError as error:
        print(error)
    print(ms.measure([kernel.schedule], "cuda")[0].status)
    sys.exit()
print(os.wait()[1], kernel(x))
"""


def test_after_a_fork_a_call_is_refused_but_measuring_works_and_both_exit_cleanly():
    result = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    refusal, *rest = result.stdout.splitlines()
    assert '"spawn"' in refusal and rest == ["ok", "0 [-1. -1. -1.]"]
