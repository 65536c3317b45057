"""The emulator finds each kind of fault that is planted in PTX, and computes as NumPy does."""

import itertools
import math
import pickle
import re

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.language import expr
from support import random_inputs
from support.ptxas import assemble

TARGET = "cuda:sm_80"


def mirror(buffers=1):
    """Each thread copies one element of a row to shared memory, and reads another's."""
    a = ms.placeholder((3, 4, 64), name="A")
    s = ms.Schedule(ms.Workload(a, ms.compute(a.shape, lambda b, i, j: a[b, i, 63 - j], "C")))
    s["C"].bind("b", "blockIdx.x")
    s["C"].bind("j", "threadIdx.x")
    cache = s[s.cache_read("A", "shared", "C")]
    cache.compute_at("C", "i")
    cache.bind("ax2", "threadIdx.x")
    if buffers > 1:
        cache.double_buffer(buffers)
    return ms.build(s, TARGET)


def row_sum():
    s = ms.Schedule("einsum('ij->i', (2, 32))")
    s["C"].bind("j", "threadIdx.x")
    return ms.build(s, TARGET)


def vectors():
    s = ms.Schedule("elementwise(shape=64, ops=neg)")
    thread, lane = s["neg"].split(s["neg"].loops[0], 4)
    s["neg"].bind(thread, "threadIdx.x")
    s["neg"].vectorize(lane)
    return ms.build(s, TARGET)


def planted(kernel, pattern, replacement, nth=0):
    """The fault that is reported once a match is replaced, in a kernel that had none."""
    inputs = random_inputs(kernel.workload)
    np.testing.assert_allclose(kernel.emulate(*inputs), kernel.workload.reference(*inputs), 1e-4)
    match = list(re.finditer(pattern, kernel.ptx))[nth]
    kernel.ptx = kernel.ptx[: match.start()] + match.expand(replacement) + kernel.ptx[match.end() :]
    assemble(kernel)  # so no other check would have caught it
    with pytest.raises(ms.KernelFault) as caught:
        kernel.emulate(*inputs)
    return caught.value


BARRIER = r"bar\.sync\s+0;"
SKIP = r"{ .reg .pred %skip; .reg .b32 %who; mov.u32 %who, %tid.x; setp.gt.u32 %skip, %who, 20; "
SKIP += r"@%skip bra SKIPPED; \g<0> SKIPPED: }"
FAULTS = {
    "no barrier before a refill": (mirror, BARRIER, "", 0, "race", "A.shared"),
    "no barrier after a fill": (mirror, BARRIER, "", 1, "race", "another thread's read"),
    "all threads write one place": (
        mirror, r"(st\.shared\S+\s+)\[.*?\]", r"\1[kernel0_shared0]", 0, "race", "'s write",
    ),
    "all blocks write one place": (mirror, r"%ctaid\.x", "0", 0, "race", "of C"),
    "a copy is not waited for": (
        lambda: mirror(3), r"wait_group\s+1", "wait_group 2", 0, "race", "in flight",
    ),
    "some threads skip a barrier": (mirror, BARRIER, SKIP, 1, "divergent barrier", "block"),
    "some lanes skip a shuffle": (row_sum, r"shfl[^;]+;", SKIP, 0, "divergent barrier", "warp"),
    "a shuffle's mask is short": (row_sum, r"31, -1", "31, 255", 0, "divergent barrier", "mask"),
    "a tile is not filled": (mirror, r"st\.shared[^;]+;", "", 0, "unwritten memory", "A.shared"),
    "a result is not stored": (mirror, r"st\.global[^;]+;", SKIP, 0, "unwritten memory", "21 of C"),
    "a read past a tile": (
        mirror, r"(ld\.shared.*)\[.*?\]", r"\1[kernel0_shared0+256]", 0, "out of bounds",
        "element 64 of A.shared",
    ),
    "a read before an input": (
        vectors, r"(ld\.global.*)\]", r"\1+-16]", 0, "out of bounds", "element -4 of X",
    ),
    "a write past an output": (
        vectors, r"(st\.global.*)\]", r"\1+16]", 0, "out of bounds", "thread (15, 0, 0)",
    ),
    "a vector is not aligned": (vectors, r"(ld\.global.*)\]", r"\1+4]", 0, "misaligned", "of X"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_reported(name):
    make, pattern, replacement, nth, kind, detail = FAULTS[name]
    fault = planted(make(), pattern, replacement, nth)
    assert (fault.kind, detail in fault.detail) == (kind, True), fault
    assert str(pickle.loads(pickle.dumps(fault))) == str(fault)


def applied(function, *arrays, width=1):
    inputs = [ms.placeholder(e.shape, e.dtype, f"X{n}") for n, e in enumerate(arrays)]
    y = ms.compute(arrays[0].shape, lambda i: function(*[e[i] for e in inputs]), "Y")
    s = ms.Schedule(ms.Workload(inputs, y))
    thread, lane = s["Y"].split("i", width)
    s["Y"].bind(thread, "blockIdx.x")
    s["Y"].vectorize(lane)
    kernel = ms.build(s, TARGET)
    assemble(kernel)
    with np.errstate(all="ignore"):
        return kernel.emulate(*arrays), s.workload.reference(*arrays)


def extremes(dtype):
    if "float" not in dtype:
        limits = np.iinfo(dtype)
        return np.array([0, 1, -1, 2, 7, -3, 100, limits.min, limits.max]).astype(dtype)[-8:]
    limits = np.finfo(dtype)
    values = [0.0, -0.0, 1, -2.5, 0.1, 1000.3, -7, limits.smallest_subnormal, limits.max]
    return np.array([*values, math.inf, -math.inf, math.nan], dtype)


TYPES = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"]


@pytest.mark.parametrize("dtype", TYPES)
def test_arithmetic_at_the_extremes_is_numpys(dtype):
    values = [*extremes(dtype), np.zeros((), dtype)]
    a, b = (np.resize(e, 176) for e in np.array(list(itertools.product(values, values))).T)
    exact = [op for op in expr.ARITHMETIC if op not in expr.TRANSCENDENTAL]
    functions = [lambda x, y, op=op: expr.binary(op, x, y) for op in exact]
    functions += [
        lambda x, y: ms.if_then_else((x < y) | (x == y), -x, abs(y)),
        lambda x, y: ms.if_then_else((x != y) & (x >= y), x // 7, y % 5),
    ]
    for n, function in enumerate(functions):
        np.testing.assert_array_equal(*applied(function, a, b, width=4 ** (n % 2)), err_msg=str(n))


@pytest.mark.parametrize("dtype", TYPES)
def test_casts_are_numpys(dtype):
    x = np.array([0, 1, 2.5, 3.75, 100.3, 127, 0.999, 64.5]).astype(dtype)
    x = x if dtype == "uint8" else np.concatenate([x, -x])
    for to in TYPES:
        given = abs(x) if to == "uint8" and "float" in dtype else x
        for width in (1, 8):
            np.testing.assert_array_equal(
                *applied(lambda v, to=to: v.astype(to), given, width=width)
            )


@pytest.mark.parametrize("dtype", TYPES[:3])
@pytest.mark.parametrize(
    "name", ["exp", "log", "tanh", "erf", "sqrt", "sin", "cos", "log1p", "expm1"]
)
def test_functions_are_within_three_units_in_the_last_place(name, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    spread = np.exp2(rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 1, 2000))
    x = np.concatenate([rng.normal(0, scale, 4000) for scale in (0.5, 3, 300)] + [spread])
    x = np.concatenate([x.astype(dtype), extremes(dtype)])
    got = applied(getattr(ms, name), x)[0]
    with np.errstate(all="ignore"):
        function = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
        want = function(x.astype("float64")).astype(dtype)
        finite = np.isfinite(want) & (abs(want) < limits.max)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (abs(got[finite] - want[finite]) / np.spacing(abs(want[finite]))).max() <= 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_chain_of_functions_builds_for_a_gpu_and_a_cpu(dtype):
    def chain(x):
        for n in range(90):
            x = (ms.erf, ms.tanh)[n % 2](x) + 1
        return x

    x = np.linspace(-2, 2, 8, dtype=dtype)
    got, want = applied(chain, x)
    np.testing.assert_allclose(got, want, 1e-6)
    a = ms.placeholder(8, dtype, "A")
    on_cpu = ms.build(ms.Workload(a, ms.compute(8, lambda i: chain(a[i]), "Y")))
    np.testing.assert_allclose(on_cpu(x), want, 1e-6)


def test_indices_past_32_bits_are_worked_out_in_64():
    y = ms.compute(8, lambda i: ((i * 2**40 + 5) // 3 + i % 3).astype("int64"), "Y")
    s = ms.Schedule(ms.Workload([], y))
    s["Y"].bind("i", "threadIdx.x")
    assert ms.build(s, TARGET).emulate().tolist() == [
        (i * 2**40 + 5) // 3 + i % 3 for i in range(8)
    ]


def test_emulate_takes_arguments_as_a_call_does():
    kernel = pickle.loads(pickle.dumps(ms.build("matmul(m=3, n=4, k=5)", TARGET)))
    a, b = np.ones((5, 3), "float32").T, np.ones((5, 4), "float32")
    out = np.zeros((4, 3), "float32").T
    assert kernel.emulate(a, b, out=out) is out and (out == 5).all()
    with pytest.raises(ms.InputError, match="input B must have dtype float32"):
        kernel.emulate(a, b.astype("float64"))
