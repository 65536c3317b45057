"""Machine code for other processors gives the reference's values."""

import math

import numpy as np
import pytest
from processors import toolchain
from processors.guest import FOREIGN, HASWELL, NATIVE, NEON, NEOVERSE, Guest, assert_all_right
from processors.samples import (
    CASTS,
    DTYPES,
    FUNCTIONS,
    OPERATIONS,
    SOURCES,
    elementwise,
    masked,
    sampled,
    vectorized,
)

import metaschedule as ms

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -7.25, 3.0, 6e-8, 1e-40, 6e4, np.inf, -np.inf, np.nan]
LIBRARY = {"memcpy", "memset", "fmod", "fmodf", "exp", "log", "tanh", "erf"}
LIBRARY |= {"sin", "cos", "log1p", "expm1", "pow"}
EMULATED = [NEON, NEOVERSE, HASWELL]
on_each = pytest.mark.parametrize("processor", EMULATED, ids=str)
natively_too = pytest.mark.parametrize("processor", EMULATED + NATIVE, ids=str)


@natively_too
@pytest.mark.parametrize("source", SOURCES)
def test_sampled_schedules(processor, source, tmp_path):
    assert_all_right(processor, sampled(source, processor.target, processor == FOREIGN), tmp_path)


def results(processor, cases, folder):
    """Each case is a workload with its inputs. Gives those with the outputs by name, from scalar
    code and from vector code."""
    runs = [
        (ms.build(each, processor.target), inputs)
        for w, inputs in cases
        for each in (w, vectorized(w))
    ]
    with Guest(processor, [kernel for kernel, _ in runs], folder) as guest:
        for kernel, inputs in runs:
            needed = toolchain.undefined_symbols(processor.target.arch, kernel.image, folder)
            assert needed <= LIBRARY
            outputs = {t.name: np.full(t.shape, 77, t.dtype) for t in kernel.workload.outputs}
            guest.run(kernel, inputs, list(outputs.values()))
            yield kernel.workload, inputs, outputs


def assert_exact(processor, cases, folder):
    for workload, inputs, outputs in results(processor, cases, folder):
        for (name, got), want in zip(outputs.items(), workload.reference(*inputs), strict=True):
            np.testing.assert_array_equal(got, want, f"{name} of {inputs[0].dtype}", strict=True)


@on_each
def test_operations_on_extreme_values_of_every_type(processor, tmp_path):
    cases = []
    for dtype in DTYPES:
        values = SPECIAL
        if "int" in dtype:
            values = [0, 1, -1, 2, -7, 3, 100, np.iinfo(dtype).min, np.iinfo(dtype).max]
        pairs = [grid.ravel() for grid in np.meshgrid(*[np.array(values).astype(dtype)] * 2)]
        cases.append((elementwise(OPERATIONS, pairs[0].size, dtype), pairs))
    assert_exact(processor, cases, tmp_path)


@on_each
def test_casts_between_all_types(processor, tmp_path):
    small = np.array([0, 1, 2.75, 100, 127, 31.5, 7, 64, 3, -1, -2.75, -100, -127, 0.5, 9, 8, 5])
    ties = [1 + 2**-11 + e for e in (2**-30, 0, -(2**-30))]
    cases = []
    for dtype in DTYPES:
        if "float" in dtype:
            with np.errstate(over="ignore"):
                pair = [small.astype(dtype), np.array([*SPECIAL, *ties, 1e300]).astype(dtype)]
        else:
            wide = np.resize([2049, 65520, 2**24 + 1, 2**53 + 2**29 + 1, 2**63 - 1, -(2**63)], 17)
            pair = [small.astype("int64").astype(dtype), wide.astype(dtype)]
        cases.append((elementwise(CASTS, small.size, dtype), pair))
    assert_exact(processor, cases, tmp_path)


@on_each
def test_functions_are_within_three_units_in_the_last_place(processor, tmp_path):
    any_bits = np.random.default_rng(0).integers(0, 2**32, 1000, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [any_bits, SPECIAL, np.linspace(-110, 95, 500), np.linspace(-5, 5, 1000)]
        )
        cases = [(elementwise(FUNCTIONS, x.size, t), [x.astype(t)] * 2) for t in DTYPES[:3]]
        for _, (a, _), outputs in results(processor, cases, tmp_path):
            for name, got in outputs.items():
                function = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
                exact = function(a.astype("float64"))
                rounded = exact.astype(a.dtype)
                finite = np.isfinite(rounded)
                np.testing.assert_array_equal(got[~finite], rounded[~finite], name)
                close = abs(got - exact) <= 3 * np.spacing(abs(rounded))
                assert close[finite].all(), f"{name} of {a.dtype}"


@natively_too
def test_masked_loads_stores_and_gathers_of_every_type(processor, tmp_path):
    assert_all_right(processor, map(masked, DTYPES), tmp_path)


@on_each
def test_a_parallel_loop_runs_on_every_thread_of_the_pool(processor, tmp_path):
    s = ms.Schedule("matmul(m=32, n=64, k=256)")
    s["C"].parallel("i")
    s[s.cache_read("A", "global", "C")].compute_at("C", "i")
    kernel, worked = ms.build(s, processor.target), set()
    with Guest(processor, [kernel], tmp_path) as guest:
        for _ in range(200):
            assert guest.fault(kernel) is None
            worked |= {n for n, block in enumerate(guest.thread_blocks) if block.min() < 0xFF}
            if len(worked) == toolchain.THREADS:
                break
    assert worked == set(range(toolchain.THREADS))
