"""Kernels on several threads, and after a fork that was made while other threads were at work."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

import metaschedule as ms
from metaschedule.codegen.backends import lowered
from metaschedule.codegen.cpu import machine, runtime
from metaschedule.codegen.cpu.kernel import CpuKernel


def with_scratch(n):
    """Parallel, with a buffer that all threads share and one that each has to itself."""
    s = ms.Schedule(f"matmul(m={n}, n={n}, k={n})")
    s["C"].reorder("j", "i", "k")
    s["C"].parallel("j")
    s[s.cache_read("B", "global", "C")].compute_at("C", "j")
    s.cache_read("A", "global", "C")
    return s


def is_right(kernel, seed=0, calls=1):
    """On small integers, so that the sums are exact."""
    rng = np.random.default_rng(seed)
    a, b = (rng.integers(-4, 5, t.shape).astype("f") for t in kernel.workload.inputs)
    expected = a @ b
    return all(np.array_equal(kernel(a, b), expected) for _ in range(calls))


def test_threads_share_the_pool_among_different_kernels():
    kernels = [ms.build(with_scratch(n)) for n in (8, 33, 64)]
    assert all(kernel.scratch_bytes for kernel in kernels)
    with ThreadPoolExecutor(9) as threads:
        assert all(threads.map(is_right, kernels * 3, range(9), [200] * 9))


def test_threads_that_make_the_first_call_together_load_a_kernel_once(in_children, monkeypatch):
    """A second copy would free the first while it runs."""
    loads, load, together = [], machine.load, threading.Barrier(6)

    def first_call(kernel):
        together.wait(120)
        return is_right(kernel, calls=20)

    def child():
        sys.setswitchinterval(1e-5)
        kernels = [lowered(with_scratch(n), ms.target("cpu")) for n in (16, 17)]
        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(first_call, kernels * 3))
        return loads.count("kernel"), loads.count("call")

    monkeypatch.setattr(machine, "load", lambda *args: loads.append(args[1]) or load(*args))
    first_in_process = int(not runtime.runtime.cache_info().currsize)
    assert in_children(child) == [(2, first_in_process)]


@contextmanager
def meanwhile(work):
    """Another thread does the work again and again."""
    began, stop = threading.Event(), threading.Event()

    def repeat():
        while not stop.is_set():
            work()
            began.set()

    with ThreadPoolExecutor(1) as threads:
        repeating = threads.submit(repeat)
        try:
            assert began.wait(120)
            yield
        finally:
            stop.set()
    repeating.result()


def test_a_fork_while_a_thread_is_inside_a_kernel_has_the_scratch_and_the_pool(in_children):
    kernel, a = ms.build(with_scratch(128)), np.ones((128, 128), "f")

    def child():
        CpuKernel._converted = None  # the slow way, for when the scratch is taken
        return is_right(kernel, calls=3)

    with meanwhile(lambda: kernel(a, a)):
        assert in_children(*[child] * 5) == [True] * 5


def test_a_fork_while_a_thread_compiles_can_compile(in_children):
    def build():
        return is_right(ms.build(with_scratch(16)))

    with meanwhile(build):
        assert in_children(*[build] * 8) == [True] * 8


def test_a_fork_while_a_thread_fills_in_a_cached_property_can_use_it(in_children, monkeypatch):
    inside, leave = threading.Event(), threading.Event()
    record = ms.Record(ms.workload("GMM:0"), ms.target("cpu"), "", "ok", 1.0)

    def from_json(*_):
        if not inside.is_set():
            inside.set()
            leave.wait()
        return "rebuilt"

    monkeypatch.setattr(ms.Schedule, "from_json", from_json)
    threading.Thread(target=lambda: record.schedule).start()
    try:
        assert inside.wait(120)
        assert in_children(lambda: record.schedule) == ["rebuilt"]
    finally:
        leave.set()


def test_a_fork_while_a_thread_measures_has_a_worker_of_its_own(in_children):
    def measure():
        assert ms.measure([ms.Schedule("matmul(m=8, n=8, k=8)")])[0].ok

    def pausing():
        measure()
        threading.Event().wait(0.01)  # or the child would seldom find the machine lock free

    with meanwhile(pausing):
        in_children(measure)
