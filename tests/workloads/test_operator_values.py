"""Every library operator, in every type, against PyTorch on data of realistic size and range.

A float result must be PyTorch's float64 result, but for its own rounding and that of float32 sums.
An integer result must be the exact one, wrapped to its type as in NumPy.
"""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import metaschedule as ms
from metaschedule.codegen.language.dtypes import FLOATS, INTEGERS
from metaschedule.workloads.operators.registry import OPERATORS
from support import DATA
from support.pytorch import capsule, feed_forward, inverted_residual, last, pool

TYPES = FLOATS + INTEGERS


def layer_norm(epsilon=1e-5):
    return lambda x, gamma, beta: F.layer_norm(x, x.shape[1:], gamma, beta, epsilon)


def summed(x, kernel):
    return x.unfold(2, kernel, kernel).unfold(3, kernel, kernel).sum((-1, -2))


CASES = {
    "matmul(9, 40, 768)": torch.matmul,
    "matmul(9, 17, 300, transpose_a=true, transpose_b=true)": lambda a, b: a.T @ b.T,
    "batch_matmul(2, 9, 24, 197)": torch.matmul,
    "attention_scores(1, 19, 2, 64)": lambda q, k: q.transpose(1, 2) @ k.movedim(1, 3),
    "dense(5, 24, 768)": lambda a, b, c: F.relu(a @ b + c),
    "dense(5, 24, 768, activation=none)": lambda a, b, c: a @ b + c,
    "dense(5, 24, 768, activation=gelu)": lambda a, b, c: F.gelu(a @ b + c),
    "dense(5, 24, 64, bias=false, activation=silu)": lambda a, b: F.silu(a @ b),
    "dense(5, 24, 3, activation=tanh)": lambda a, b, c: torch.tanh(a @ b + c),
    "einsum('ij,jk,k->i', (8, 64), (64, 48), (48,))": lambda a, b, c: a @ b @ c,
    "einsum('ij->i', (3, 4099))": lambda x: x.sum(1),
    "conv1d(40, 64, 8, stride=2, padding=1)": last(F.conv1d, stride=2, padding=1),
    "conv2d(7, 7, 64, 16, padding=1, groups=2)": last(F.conv2d, padding=1, groups=2),
    "conv2d(9, 8, 32, 8, dilation=2, channels_first=true)": lambda x, w: F.conv2d(x, w, dilation=2),
    "conv3d(3, 4, 5, 16, 8, padding=1)": last(F.conv3d, padding=1),
    "conv_bn_relu(6, 6, 64, 16)": lambda x, w, bias, offset, scale: F.relu(
        (last(F.conv2d)(x, w) + bias) * scale + offset
    ),
    "depthwise_conv2d(9, 9, 16, kernel=7, padding=3)": lambda x, w: last(
        F.conv2d, padding=3, groups=16
    )(x, w.movedim(0, -1).reshape(7, 7, 1, 16)),
    "capsule_conv2d(4, 5, 16, 8, stride=2, padding=1)": capsule,
    "conv1d_transpose(9, 128, 8, kernel=3)": last(F.conv_transpose1d, stride=2),
    "conv2d_transpose(4, 4, 64, 8, padding=1)": last(F.conv_transpose2d, stride=2, padding=1),
    "conv3d_transpose(2, 3, 2, 32, 8, kernel=3)": last(F.conv_transpose3d, stride=2),
    "pool2d(14, 14, 16, kernel=3, stride=2, padding=1)": pool(F.max_pool2d, 3, 2, 1),
    "pool2d(14, 14, 16, kernel=3, padding=1, kind=avg)": pool(F.avg_pool2d, 3, 3, 1),
    "pool2d(56, 56, 8, kernel=56, kind=avg)": pool(F.avg_pool2d, 56),
    "pool2d(14, 14, 16, kernel=7, kind=sum)": pool(summed, 7),
    "attention(1, 9, 2, 16, keys=197)": F.scaled_dot_product_attention,
    "feed_forward(5, 16, 96)": feed_forward(F.gelu),
    "inverted_residual(6, 7, 4, 24, co=8)": inverted_residual(),
    "softmax(3, 32000)": lambda x: x.softmax(1),
    "layer_norm(4, 4096)": layer_norm(),
    "norm(256, 256, b=2)": torch.linalg.matrix_norm,
    "transpose((37, 53))": torch.t,
    "elementwise(4099, ops=gelu)": F.gelu,
    "elementwise(4099, ops=silu)": F.silu,
    "elementwise(4099, ops=sigmoid)": torch.sigmoid,
}


def typed(text, dtype):
    return ms.workload(f"{text[:-1]}, dtype={dtype})")


def drawn(tensor, rng):
    """Floats have a deviation of 10, bytes fill their range, and wider integers pass 2^24."""
    if tensor.dtype in FLOATS:
        return rng.normal(1, 10 if tensor.name in "XA" else 1, tensor.shape).astype(tensor.dtype)
    limits, high = np.iinfo(tensor.dtype), 2**25 if tensor.name in "XA" else 255
    return rng.integers(max(limits.min, -high), min(limits.max, high) + 1, tensor.shape).astype(
        tensor.dtype
    )


def truth(function, arrays, dtype):
    """In int64 where the result is an integer, and in float64 elsewhere."""
    wide = "float64" if dtype in FLOATS else "int64"
    return function(*[torch.from_numpy(each.astype(wide)) for each in arrays]).numpy()


def assert_close(got, want, sums=1e-5):
    if got.dtype.kind != "f":
        return np.testing.assert_array_equal(got, want.astype(got.dtype))
    limits, sums = np.finfo(got.dtype), 1e-13 if got.dtype == "float64" else sums
    floor = sums * np.abs(want).mean() + float(limits.smallest_subnormal)
    return np.testing.assert_allclose(got, want, rtol=0.51 * float(limits.eps) + sums, atol=floor)


def kernels(workload):
    """The plain schedule's, and a default schedule's."""
    return [ms.build(workload), ms.build(ms.Space(workload).sample(np.random.default_rng(0)))]


def emulated(workload):
    candidate = ms.Space(workload, "cuda:sm_80").sample(np.random.default_rng(0))
    return ms.build(candidate, candidate.target)


def test_every_operator_is_tested():
    assert {text.partition("(")[0] for text in CASES} == set(OPERATORS)


def wrapping(text, dtype):
    """PyTorch's function, in which an integer wraps before it is clipped, as it does in NumPy."""
    if dtype in FLOATS or not text.startswith(("dense(5, 24, 768)", "conv_bn_relu")):
        return CASES[text]
    linear = {
        "d": lambda a, b, c: a @ b + c,
        "c": lambda x, w, bias, offset, scale: (last(F.conv2d)(x, w) + bias) * scale + offset,
    }[text[0]]
    return lambda *arrays: F.relu(linear(*arrays).to(getattr(torch, dtype)))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("text", CASES)
def test_kernels_agree_with_pytorch(text, dtype):
    workload, rng = typed(text, dtype), np.random.default_rng(0)
    arrays = [drawn(tensor, rng) for tensor in workload.inputs]
    want = truth(wrapping(text, dtype), arrays, workload.outputs[0].dtype)
    for kernel in kernels(workload):
        assert_close(kernel(*arrays), want, 1e-4 if text.startswith("norm") else 1e-5)


def full(shape, value):
    return lambda: np.full(shape, value)


def normal(shape, mean=0.0, deviation=1.0):
    return lambda: np.random.default_rng(shape).normal(mean, deviation, shape)


def causal():
    return np.where(np.tri(8, 64, dtype=bool), normal((8, 64), 0, 5)(), -np.inf)


def near(value, shape):
    return lambda: value - np.random.default_rng(0).integers(0, 8, shape)


def opposed(shape, size):
    """Along the last axis but one, the signs alternate."""
    return lambda: np.full(shape, size) * (-1) ** np.arange(shape[-2])[:, None]


AFFINE = [normal(768, 1, 0.1), normal(768)]
HARD = [  # data on which a narrow intermediate value overflows, underflows or cancels
    ("layer_norm(2, 768)", "float16", layer_norm(), [normal((2, 768), 0, 10), *AFFINE]),
    ("layer_norm(2, 768)", "float16", layer_norm(), [normal((2, 768), 200, 2), *AFFINE]),
    ("layer_norm(2, 768, 1e-12)", "float16", layer_norm(1e-12), [full((2, 768), 3), *AFFINE]),
    ("layer_norm(2, 768)", "float16", layer_norm(), [normal((2, 768), 0, 1e-4), *AFFINE]),
    ("layer_norm(2, 768)", "float32", layer_norm(), [full((2, 768), 1234.567), *AFFINE]),
    ("layer_norm(2, 768)", "int32", layer_norm(), [near(2**30, (2, 768)), *[near(3, 768)] * 2]),
    ("norm(256, 256)", "float16", torch.linalg.matrix_norm, [full((1, 256, 256), 1)]),
    ("norm(16, 16)", "float16", torch.linalg.matrix_norm, [full((1, 16, 16), 1e-4)]),
    ("norm(16, 16)", "int64", torch.linalg.matrix_norm, [full((1, 16, 16), 2**62)]),
    ("softmax(1, 128256)", "float16", lambda x: x.softmax(1), [full((1, 128256), 0)]),
    *[("softmax(8, 64)", dtype, lambda x: x.softmax(1), [causal]) for dtype in FLOATS],
    ("softmax(8, 64)", "int32", lambda x: x.softmax(1), [near(2**31 - 1, (8, 64))]),
    ("softmax(8, 64)", "int64", lambda x: x.softmax(1), [near(2**50, (8, 64))]),
    *[
        ("pool2d(2, 2, 1, kind=avg)", dtype, pool(F.avg_pool2d, 2), [full((1, 2, 2, 1), value)])
        for dtype, value in [
            ("uint8", 200), ("int8", -128), ("float16", 60000), ("int32", 2**31 - 1),
            ("int64", 2**63 - 1),
        ]
    ],
    ("pool2d(2, 2, 1, kind=sum)", "uint8", pool(summed, 2), [full((1, 2, 2, 1), 200)]),
    (
        "dense(4, 16, 16, activation=none)", "float16", lambda a, b, c: a @ b + c,
        [full((4, 16), 70), full((16, 16), 70), full(16, -60000)],
    ),
    (
        "conv_bn_relu(4, 4, 16, 16, kernel=1)", "float16", CASES["conv_bn_relu(6, 6, 64, 16)"],
        [normal((1, 4, 4, 16), 100), normal((1, 1, 16, 16), 50), *[full(16, 0.01)] * 3],
    ),
    (
        "conv1d_transpose(4, 16, 8, kernel=3)", "float16", last(F.conv_transpose1d, stride=2),
        [full((1, 4, 16), 300), opposed((3, 16, 8), 300)],
    ),
    (
        "einsum('i,i,i->i', (8,), (8,), (8,))", "float16", lambda a, b, c: a * b * c,
        [full(8, 300), full(8, 300), full(8, 0.001)],
    ),
]  # fmt: skip


@pytest.mark.parametrize(("text", "dtype", "function", "makers"), HARD)
def test_intermediate_values_are_wide_enough(text, dtype, function, makers):
    workload, arrays = typed(text, dtype), [make().astype(dtype) for make in makers]
    want = truth(function, arrays, workload.outputs[0].dtype)
    small = workload.nbytes < 2**15  # the emulator is slow
    for run in [workload.reference, *kernels(workload), *[emulated(workload).emulate] * small]:
        assert_close(run(*arrays), want)


def test_an_average_of_millions_of_bytes_does_not_wrap():
    image = np.full((1, 3000, 3000, 1), 255, "uint8")
    assert ms.build("pool2d(3000, 3000, 1, kernel=3000, kind=avg, dtype=uint8)")(image) == 255


ELEMENTWISE = {
    "relu": F.relu, "relu6": lambda x: x.clamp(0, 6), "abs": torch.abs, "neg": torch.neg,
    "square": torch.square, "tanh": torch.tanh, "exp": torch.exp, "log": torch.log,
    "sqrt": torch.sqrt, "erf": torch.erf, "add": torch.add, "sub": torch.sub, "mul": torch.mul,
    "div": torch.div, "max": torch.maximum, "min": torch.minimum,
}  # fmt: skip


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", ELEMENTWISE)
def test_an_elementwise_operation_has_pytorchs_type_and_values(op, dtype):
    workload, rng = typed(f"elementwise(1031, ops={op})", dtype), np.random.default_rng(0)
    arrays = [drawn(tensor, rng) for tensor in workload.inputs]
    want = ELEMENTWISE[op](*map(torch.from_numpy, arrays))
    torch.testing.assert_close(torch.from_numpy(ms.build(workload)(*arrays)), want, equal_nan=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_types_of_results(dtype):
    fractional = ("softmax", "norm", "avg", "gelu", "silu", "sigmoid", "tanh")
    fractional += ("attention(", "feed_forward", "inverted_residual")
    for text in CASES:
        wanted = "float32" if dtype in INTEGERS and any(e in text for e in fractional) else dtype
        wanted = "int32" if "kind=sum" in text and "int8" in dtype else wanted
        assert typed(text, dtype).outputs[0].dtype == wanted, text


@pytest.mark.parametrize(
    "text",
    [
        "matmul(64, 64, 64)",
        "dense(64, 64, 64, activation=gelu)",
        "conv_bn_relu(8, 8, 16, 16, padding=1)",
        "conv2d_transpose(8, 8, 16, 16, kernel=3)",
    ],
)
def test_float16_products_reach_the_tensor_cores(text):
    assert "mma.sync" in emulated(typed(text, "float16")).source("ptx")


STORED = json.loads((DATA / "operators-1.json").read_text())


def test_definitions_that_were_right_keep_their_keys():
    """Records are found by key, so a new key would hide a user's records."""
    assert {text: ms.workload(text).key for text in STORED["keys"]} == STORED["keys"]


def test_a_definition_from_before_its_correction_opens_as_another_workload():
    for text, stored in STORED["corrected"].items():
        old = ms.Workload.from_json(json.dumps(stored["workload"]))
        assert old.key == stored["key"] != ms.workload(text).key
        ms.build(ms.Schedule.from_json(old, json.dumps(stored["trace"]))).compile()
