"""Powers, and the arguments at which sines and their kin are hardest, on a CPU and on a GPU."""

import dataclasses
import json
import math
import platform

import numpy as np
import pytest

import metaschedule as ms
from support.ptxas import assemble

FLOATS = ["float16", "float32", "float64"]
SPECIAL = [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 1e-40, 1e-310, 2**24 - 1, 2**53 - 1, 1e30, 1e300, np.inf]


def computed(function, *arrays):
    """By the reference, by scalar and vector code, and by the emulated GPU."""
    inputs = [ms.placeholder(e.shape, e.dtype, f"X{n}") for n, e in enumerate(arrays)]
    y = ms.compute(arrays[0].shape, lambda i: function(*[e[i] for e in inputs]), "Y")
    workload = ms.Workload.from_json(ms.Workload(inputs, y).to_json())
    vector, threads = ms.Schedule(workload), ms.Schedule(workload)
    vector["Y"].vectorize(vector["Y"].split("i", 8)[1])
    threads["Y"].bind("i", "blockIdx.x")
    on_gpu = ms.build(threads, "cuda:sm_80")
    assemble(on_gpu)
    runs = workload.reference, ms.build(workload), ms.build(vector), on_gpu.emulate
    return [run(*arrays) for run in runs]


def assert_within_three_units(got, exact):
    with np.errstate(over="ignore"):
        rounded = exact.astype(got.dtype)
    plain = abs(rounded) < np.finfo(got.dtype).max
    np.testing.assert_array_equal(got[~plain], rounded[~plain])
    assert (abs(got[plain] - exact[plain]) / np.spacing(abs(rounded[plain]))).max() <= 3
    assert (np.signbit(got) == np.signbit(rounded))[~np.isnan(rounded)].all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_power_has_the_values_and_the_special_cases_of_c(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    special = [*SPECIAL, *np.negative(SPECIAL), np.nan]
    logs = np.concatenate(
        [rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 1, 2000)]
        + [rng.normal(0, scale, 2000) for scale in (1e-3, 0.5)]
    )
    result_logs = rng.uniform(limits.minexp - limits.nmant - 3, limits.maxexp + 3, logs.size)
    pairs = [
        [each.ravel() for each in np.meshgrid(special, special)],
        [np.exp2(logs), result_logs / logs],
        [rng.normal(0, 3, 1000), rng.integers(-20, 20, 1000)],
    ]
    with np.errstate(all="ignore"):
        x, y = (np.concatenate(each).astype(dtype) for each in zip(*pairs, strict=True))
        exact = np.power(x.astype("float64"), y.astype("float64"))
    for got in computed(lambda a, b: a**b, x, y):
        assert_within_three_units(got, exact)


def test_a_power_takes_a_number_on_either_side():
    x = np.float32([-np.inf, -2, -0.0, 0.25, 4, 1.5, np.inf, 1])
    for function in (lambda a: a**0.5, lambda a: a**-3, lambda a: a**0, lambda a: 10**a):
        with np.errstate(all="ignore"):
            exact = np.array([function(each) for each in x.astype("float64")])
        for got in computed(function, x):
            assert_within_three_units(got, exact)


def test_a_power_of_two_integers_is_a_product_or_is_refused():
    n = np.int32([3, -5, 1290, 0])
    for got in computed(lambda a: a ** np.int64(3), n):
        np.testing.assert_array_equal(got, n**3, strict=True)
    for function in (lambda a: a**a, lambda a: 2**a, lambda a: a**-1):
        with pytest.raises(ms.InputError, match="make one side a float"):
            computed(function, n)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_are_accurate_at_their_zeros_and_at_every_size(name, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    nearest = 16367173 * 2.0**72  # of all float32, the nearest to a multiple of a quarter turn
    quarters = np.concatenate([np.arange(1000), rng.integers(0, 2**20, 2000)]) * (math.pi / 2)
    binades = np.exp2(np.arange(limits.maxexp)) * [[1], [1.37], [2 - float(limits.eps)]]
    x = np.concatenate([[nearest, 2 * nearest], quarters, binades.ravel()]).astype(dtype)
    x = np.concatenate([x, -x])
    exact = np.array([getattr(math, name)(each) for each in x.tolist()])
    for got in computed(getattr(ms, name), x):
        assert_within_three_units(got, exact)
        assert abs(got).max() == 1


def test_a_gpu_has_the_cosine_of_the_float64_nearest_to_a_quarter_turn():
    """The value is from arithmetic of 1,500 bits. The GNU C library is 8 units away from it."""
    got = computed(ms.cos, np.full(8, 6381956970095103 * 2.0**797))[-1]
    assert_within_three_units(got, np.full(8, -4.6871659242546276e-19))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["log1p", "expm1"])
def test_small_arguments_keep_their_digits(name, dtype):
    sizes = np.geomspace(float(np.finfo(dtype).smallest_subnormal), 0.999, 3000)
    x = np.concatenate([[0.0, -0.0], sizes, -sizes]).astype(dtype)
    for got in computed(getattr(ms, name), x):
        assert_within_three_units(got, np.array([getattr(math, name)(e) for e in x.tolist()]))


def test_only_a_workload_with_a_newer_function_has_the_newer_definition():
    a, k = ms.placeholder(4, name="A"), ms.reduce_axis(4)

    def format_of(body):
        return json.loads(ms.Workload(a, ms.compute(4, body)).to_json())["format"]

    assert format_of(lambda i: ms.exp(a[i]) ** 3) == 1
    for function in (ms.sin, ms.cos, ms.log1p, ms.expm1, lambda x: x**1.5):
        assert format_of(lambda i, function=function: function(a[i])) == 4
    cubic_norm = ms.reducer(lambda x, y: (x**3 + y**3) ** (1 / 3), 0)
    assert format_of(lambda i: cubic_norm(a[k], axis=k)) == 4


def test_sampled_schedules_of_the_functions_pass_the_trial_check():
    a, k = ms.placeholder((16, 64), name="A"), ms.reduce_axis(64)
    total = ms.compute(16, lambda i: ms.sum(ms.log1p(abs(a[i, k])) ** 1.5, k))
    y = ms.compute(a.shape, lambda i, j: ms.sin(total[i]) * ms.cos(a[i, j]) + ms.expm1(a[i, j]))
    space, rng = ms.Space(ms.Workload(a, y)), np.random.default_rng(0)
    assert [each.status for each in ms.measure([space.sample(rng) for _ in "ab"])] == ["ok"] * 2


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf"])
def test_float64_functions_are_accurate_with_and_without_fused_multiply_adds(name):
    rng = np.random.default_rng(0)
    sizes = [rng.uniform(0, top, 1000) for top in (1, 7, 750)] + [
        2 ** rng.uniform(-1074, 1023, 500)
    ]
    x = np.concatenate([SPECIAL, [np.nan], *sizes])
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        precise = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
        exact = precise(x if name == "erf" else x.astype(np.longdouble))
    for got in computed(getattr(ms, name), x)[1:]:
        assert_within_three_units(got, exact)
    if platform.machine() == "x86_64":
        source = ms.placeholder(x.shape, x.dtype, "X")
        y = ms.compute(x.shape, lambda i: getattr(ms, name)(source[i]))
        old = dataclasses.replace(
            ms.target("x86-avx2"), cpu="x86-64-v2", features=(), vector_bytes=16
        )
        kernel = ms.build(ms.Workload([source], y), old)
        assert "vfmadd" not in kernel.source("asm")
        assert_within_three_units(kernel(x), exact)
