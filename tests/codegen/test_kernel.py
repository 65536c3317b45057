"""Calling kernels, and the code that they are made of."""

import ctypes
import mmap
import os
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.cpu import machine, runtime
from metaschedule.codegen.cpu.machine import compile_ir
from support import random_inputs
from support.shapes import EVERY_SHAPE


def tiled(workload="matmul(m=48, n=48, k=48)"):
    s = ms.Schedule(workload)
    io, jo, ii, ji = s["C"].tile("i", "j", 6, 16)
    s["C"].reorder(jo, io, "k", ii, ji)
    s["C"].vectorize(ji)
    s["C"].unroll(ii)
    s["C"].parallel(jo)
    s[s.cache_read("B", "global", "C")].compute_at("C", jo)
    return s


@pytest.fixture(scope="module")
def kernel():
    return ms.build(tiled())


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = [
    np.array,
    np.asfortranarray,
    misaligned,
    lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    lambda a: a[::-1].copy()[::-1],
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: pickle.loads(pickle.dumps(a)),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout(kernel, layout):
    a, b = random_inputs(kernel.workload)
    out = layout(np.zeros_like(a))
    assert kernel(layout(a), layout(b), out=out) is out
    np.testing.assert_allclose(out, a @ b, atol=1e-4)


def test_an_output_may_overlap_an_input(kernel):
    a, b = random_inputs(kernel.workload)
    expected = a @ b
    np.testing.assert_allclose(kernel(a, b, out=a), expected, atol=1e-4)


def test_wrong_arrays_are_named_and_nothing_is_written(kernel):
    a, b = random_inputs(kernel.workload)
    out, frozen = np.zeros_like(a), np.broadcast_to(a, a.shape)
    for call, message in [
        (lambda: kernel(a, out=out), r"expected 2 inputs \(A, B\), got 1"),
        (lambda: kernel(a, out=(b, out)), "expected 2 inputs"),
        (lambda: kernel(a, b, out, out=()), "expected 2 inputs"),
        (lambda: kernel(a, b[1:], out=out), r"input B must have shape \(48, 48\), got \(47, 48\)"),
        (lambda: kernel(a.ravel(), b, out=out), "input A must have shape"),
        (lambda: kernel(a.view("int32"), b, out=out), "input A must have dtype float32, got int32"),
        (lambda: kernel(a, b.tolist(), out=out), "input B must be a NumPy array, got list"),
        (lambda: kernel(a, b, out=out[1:]), "output C must have shape"),
        (lambda: kernel(a, b, out=frozen), "output C is read-only"),
        (lambda: kernel(a, b, out=(out, out)), "must hold 1 arrays"),
    ]:
        with pytest.raises(ms.InputError, match=message):
            call()
    assert not out.any()


def test_several_outputs_and_scalars():
    x, k = ms.placeholder(4), ms.reduce_axis(4)
    scale = ms.placeholder(())
    total = ms.compute((), lambda: ms.sum(x[k], k), "total")
    parts = [ms.compute(4, lambda i, n=n: x[i] * scale[()] + n) for n in (0, 1)]
    kernel = ms.build(ms.Workload([x, scale], [*parts, total]))
    a = np.arange(4, dtype="f")
    first, second, third = kernel(a, np.float32(2))
    assert (first.tolist(), second.tolist(), third.tolist()) == ([0, 2, 4, 6], [1, 3, 5, 7], 6)
    with pytest.raises(ms.InputError, match="overlaps another output"):
        kernel(a, np.float32(2), out=(first, first, third))


def test_threads_share_a_kernel(kernel):
    def work(seed):
        a, b = random_inputs(kernel.workload, seed)
        first = kernel(a, b)
        np.testing.assert_allclose(first, a @ b, atol=1e-4)
        return all(np.array_equal(kernel(a, b), first) for _ in range(500))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_a_call_releases_the_gil():
    kernel = ms.build("matmul(m=400, n=400, k=400)")
    a, out = np.ones((400, 400), "f"), np.zeros((400, 400), "f")
    halfway = False
    for _ in range(20):
        out[:] = 0
        thread = threading.Thread(target=kernel, args=(a, a), kwargs={"out": out})
        thread.start()
        while thread.is_alive() and not halfway:
            halfway = bool(out[0, 0] and not out[-1, -1])
        thread.join()
        if halfway:
            break
    assert halfway


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kernel_runs_after_a_fork(kernel):
    a, b = random_inputs(kernel.workload)
    expected = kernel(a, b)
    if not (child := os.fork()):
        os._exit(0 if all(np.array_equal(kernel(a, b), expected) for _ in range(100)) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_kernel_is_unmoved_by_later_scheduling_and_pickles():
    s = tiled()
    kernel, steps = ms.build(s), len(s.trace)
    s["C"].unroll("k")
    assert len(kernel.schedule.trace) == steps
    assert pickle.loads(pickle.dumps(kernel)).source("llvm") == kernel.source("llvm")


def against_a_fence(array, at_end):
    """A copy with an unreadable page right after it, or right before."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, size + mmap.PAGESIZE):
        address = ctypes.c_void_p(raw.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("workload", EVERY_SHAPE)
def test_no_read_strays_outside_an_input(workload):
    space, rng = ms.Space(workload), np.random.default_rng(1)
    arrays = random_inputs(space.workload)
    for _ in range(3):
        kernel = ms.build(space.sample(rng, weighted=False).schedule)
        for at_end in (False, True):
            fenced = [against_a_fence(array, at_end) for array in arrays]
            np.testing.assert_array_equal(kernel(*fenced), kernel(*arrays))


def inner_loops(assembly):
    """The bodies of the loops that are one block."""
    return [
        body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t\S+\t\1\n)", assembly, re.M)
    ]


@pytest.mark.parametrize(
    ("target", "fma", "count"),
    [
        ("x86-avx2", r"vfmadd\d+ps.*ymm", 12),
        ("x86-avx512", r"vfmadd\d+ps.*zmm", 6),
        ("arm-neon", "fmla", 24),
    ],
)
def test_a_register_tile_with_a_tail_has_a_clean_inner_loop(target, fma, count):
    assembly = ms.build(tiled("matmul(m=101, n=64, k=200)"), target).source("asm")
    bodies = {len(re.findall(fma, body)): body for body in inner_loops(assembly)}
    assert {count, count * 5 // 6} <= set(bodies)  # the full tile, and the tail of 5 rows
    assert not re.search(r"\bsp\b|%rsp|\tst[rp]|mask|, -?\d*\(%\w+(,.*)?\)$", bodies[count], re.M)


@pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512", "arm-neon"])
def test_every_target_builds_here_and_calls_no_library(target):
    rng = np.random.default_rng(0)
    for workload in EVERY_SHAPE[::3]:
        schedule = ms.Space(workload, target).sample(rng).schedule
        assert not re.search(r"\t(callq?|bl)\t[a-z_]", ms.build(schedule, target).source("asm"))
    assert machine.compile_ir(runtime.source(ms.target(target)), ms.target(target))


def test_a_foreign_kernel_refuses_to_run():
    foreign = "arm-neon" if ms.target("cpu").arch == "x86_64" else "x86-avx2"
    kernel = ms.build(tiled(), foreign)
    with pytest.raises(ms.InputError, match=f"cannot run code for {foreign}"):
        kernel(*random_inputs(kernel.workload))


def test_unknown_names(kernel):
    assert ms.target(" X86-AVX2 ") == ms.target("x86-avx2")
    with pytest.raises(ms.InputError, match="unknown target 'tpu'; expected one of: cpu, "):
        ms.build(tiled(), "tpu")
    with pytest.raises(ms.InputError, match="llvm, asm"):
        kernel.source("ptx")


@pytest.mark.parametrize("in_many_functions", [False, True])
def test_one_long_function_is_not_optimised_and_many_short_ones_are(in_many_functions, monkeypatch):
    x = y = ms.placeholder((4, 32), name="X")
    for n in range(16):
        y = ms.compute((4, 32), partial(lambda y, i, j: y[i, j] + 1, y), f"S{n}")
    s = ms.Schedule(ms.Workload([x], [y]))
    for name in s.stages:
        s[name].unroll("j")
        if in_many_functions:
            s[name].parallel("i")
    asked, most = [], 2000

    def noting(ir, *args, quickly=False):
        if ir.count("fadd") == 16 * 32:
            assert ir.count("\n") > most
            asked.append(quickly)
        return compile_ir(ir, *args, quickly=quickly)

    monkeypatch.setattr("metaschedule.codegen.cpu.kernel.MAX_OPTIMISED_LINES", most)
    monkeypatch.setattr("metaschedule.codegen.cpu.machine.compile_ir", noting)
    assert (ms.build(s)(np.zeros((4, 32), "float32")) == 16).all()
    assert asked == [not in_many_functions]
