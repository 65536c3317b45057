"""The operator library against PyTorch, and the strings that name it."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import metaschedule as ms
from metaschedule.workloads.operators.registry import OPERATORS
from support import random_inputs
from support.pytorch import capsule, feed_forward, inverted_residual, last, pool
from support.shapes import AWKWARD

CASES = {
    "matmul(3, 4, 5, transpose_a=true, transpose_b=true)": lambda a, b: a.T @ b.T,
    "batch_matmul(2, 3, 4, 5)": torch.matmul,
    "attention_scores(2, 5, 3, 4)": lambda q, k: q.transpose(1, 2) @ k.movedim(1, 3),
    "dense(3, 4, 5, activation=gelu)": lambda a, b, c: F.gelu(a @ b + c),
    "dense(3, 4, 5, bias=false, activation=none)": torch.matmul,
    "einsum('ij,kj,k', (2, 3), (4, 3), (4,))": lambda *x: torch.einsum("ij,kj,k", *x),
    "conv1d(9, 3, 4, stride=2, padding=1)": last(F.conv1d, stride=2, padding=1),
    "conv2d(7, 8, 4, 6, (3, 2), 2, 2, 2, groups=2, n=2)": last(
        F.conv2d, stride=2, padding=2, dilation=2, groups=2
    ),
    "conv2d(5, 6, 4, 6, padding=1, groups=2, channels_first=true)": lambda x, w: F.conv2d(
        x, w, padding=1, groups=2
    ),
    "conv3d(4, 5, 6, 2, 3, stride=2, padding=1)": last(F.conv3d, stride=2, padding=1),
    "conv_bn_relu(5, 5, 2, 3)": lambda x, w, bias, offset, scale: F.relu(
        (last(F.conv2d)(x, w) + bias) * scale + offset
    ),
    "depthwise_conv2d(5, 6, 3, padding=1, multiplier=2)": lambda x, w: last(
        F.conv2d, padding=1, groups=3
    )(x, w.movedim(0, -1).reshape(3, 3, 1, 6)),
    "capsule_conv2d(4, 5, 2, 3, stride=2, padding=1, capsule=2)": capsule,
    "conv1d_transpose(5, 2, 3, kernel=2, stride=3)": last(F.conv_transpose1d, stride=3),
    "conv2d_transpose(3, 4, 2, 3, 4, 2, 1)": last(F.conv_transpose2d, stride=2, padding=1),
    "conv2d_transpose(4, 5, 2, 3, (5, 3), (3, 1), (4, 0))": last(
        F.conv_transpose2d, stride=(3, 1), padding=(4, 0)
    ),
    "conv3d_transpose(2, 3, 2, 2, 3, kernel=3)": last(F.conv_transpose3d, stride=2),
    "pool2d(7, 6, 3, kernel=3, stride=2, padding=1)": pool(F.max_pool2d, 3, 2, 1),
    "pool2d(7, 6, 3, kernel=3, padding=1, kind=avg)": pool(F.avg_pool2d, 3, 3, 1),
    "attention(2, 5, 3, 4, keys=7)": F.scaled_dot_product_attention,
    "attention(1, 5, 2, 4, causal=true)": lambda *x: F.scaled_dot_product_attention(
        *x, is_causal=True
    ),
    "feed_forward(3, 4, 5, activation=silu)": feed_forward(F.silu),
    "inverted_residual(5, 6, 2, 4, kernel=5, stride=2, n=2)": inverted_residual(2),
    "inverted_residual(5, 6, 2, 4, co=2)": inverted_residual(),
    "softmax(3, 7)": lambda x: x.softmax(1),
    "layer_norm(3, 7)": lambda x, gamma, beta: F.layer_norm(x, (7,), gamma, beta),
    "norm(3, 7, b=2)": torch.linalg.matrix_norm,
    "transpose((2, 3, 4), axes=(1, 2, 0))": lambda x: x.permute(1, 2, 0),
    "elementwise((3, 4), ops=(mul, silu, sub, relu6))": lambda x, y, z: F.relu6(F.silu(x * y) - z),
}


@pytest.mark.parametrize("text", CASES)
def test_the_reference_agrees_with_pytorch(text):
    workload = ms.workload(text)
    arrays = random_inputs(workload)
    expected = CASES[text](*map(torch.from_numpy, arrays)).numpy()
    np.testing.assert_allclose(workload.reference(*arrays), expected, atol=1e-5, strict=True)


def test_every_operator_is_tested():
    assert {text.partition("(")[0] for text in CASES} == set(AWKWARD) == set(OPERATORS)


def test_the_reference_works_in_pieces(monkeypatch):
    for text in ("conv2d(7, 8, 4, 6, padding=1, groups=2)", "softmax(9, 40)"):
        workload = ms.workload(text)
        arrays = random_inputs(workload)
        whole = workload.reference(*arrays)
        with monkeypatch.context() as patch:
            patch.setattr("metaschedule.codegen.language.reference.BOX_ELEMENTS", 16)
            np.testing.assert_allclose(workload.reference(*arrays), whole, atol=1e-6)


IMAGE, STEM = (1, 224, 224, 3), (7, 7, 3, 64)
SUITE_SHAPES = {
    "C1D:0": [(1, 256, 64), (3, 64, 128), (1, 128, 128)],
    "C2D:0": [IMAGE, STEM, (1, 112, 112, 64)],
    "C2D:2": [(1, 14, 14, 256), (3, 3, 256, 256), (1, 14, 14, 256)],
    "C3D:0": [(1, 16, 224, 224, 3), (7, *STEM), (1, 8, 112, 112, 64)],
    "CAP:0": [(1, 16, 16, 4, 4, 32), (3, 3, 4, 4, 32, 32), (1, 8, 8, 4, 4, 32)],
    "CBR:0": [IMAGE, STEM, (64,), (64,), (64,), (1, 112, 112, 64)],
    "DEP:0": [(1, 112, 112, 32), (1, 3, 3, 32), (1, 112, 112, 32)],
    "DIL:0": [IMAGE, STEM, (1, 109, 109, 64)],
    "GMM:0": [(1, 128, 128)] * 3,
    "GMM:3": [(1, 1024, 1024)] * 3,
    "GRP:0": [(1, 56, 56, 64), (3, 3, 16, 128), (1, 28, 28, 128)],
    "NRM:0": [(1, 256, 256), (1,)],
    "SFM:0": [(256, 256)] * 2,
    "T2D:0": [(1, 4, 4, 512), (4, 4, 512, 256), (1, 8, 8, 256)],
    "TBG:0": [(1, 128, 12, 64), (1, 128, 12, 64), (1, 12, 128, 128)],
}


def test_the_suite():
    shapes = {w.name: [t.shape for t in w.inputs + w.outputs] for w in ms.dataset("suite")}
    assert shapes == SUITE_SHAPES


def test_case_and_spaces_do_not_matter():
    clean = ms.workload("dense(m=8, n=4, k=2, activation=gelu)")
    for text in (
        " Dense ( K = 2,N=4 ,\tM=8, Activation='GELU', )\r\n",
        "DENSE(8, 4, 2, activation=GeLU)",
    ):
        assert ms.workload(text) == clean
        assert ms.workload(text).name == clean.name
    assert ms.workload(" c2d : 0\n").name == "C2D:0"
    assert len(ms.dataset(" Suite ")) == 15


@pytest.mark.parametrize("text", [each for texts in AWKWARD.values() for each in texts])
def test_a_name_gives_its_workload_again(text):
    assert ms.workload(ms.workload(text).name) == ms.workload(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matmull(m=1)", "unknown operator 'matmull'; expected one of: .*matmul"),
        ("C2D:9", "unknown case of the suite"),
        ("suite", "is a dataset"),
        ("", "malformed"),
        ("matmul(m=8, n=8", "malformed"),
        ("matmul(m=2**3, n=8, k=8)", "malformed"),
        ("matmul(m=8, M=8, n=8, k=8)", "given twice"),
        ("__import__('os').getcwd()", "malformed"),
        ("matmul(m=len('a'), n=8, k=8)", "malformed"),
        ("matmul(" + "(" * 500 + ")" * 500 + ")", "malformed"),
        ("matmul(" + "1," * 5000 + ")", "the limit is 2000"),
        ("matmul", "missing a required argument: 'm'"),
        ("matmul(m=8, n=8, q=8)", "unexpected keyword argument 'q'"),
        ("matmul(m=0, n=8, k=8)", "m must be positive, got 0"),
        ("matmul(m=8, n=-8, k=8)", "n must be positive, got -8"),
        ("matmul(m=8, n=8, k=8.5)", "k must be an integer"),
        ("matmul(m=8, n=8, k=true)", "k must be an integer"),
        ("matmul(8, 8, 8, transpose_a=maybe)", "true or false"),
        ("matmul(8, 8, 8, dtype=none)", "dtype"),
        ("conv2d(2, 2, 1, 1, kernel=5)", "the kernel spans 5"),
        ("conv2d(8, 8, 3, 4, groups=2)", "must divide"),
        ("conv2d(8, 8, 3, 4, stride=(1, 2, 3))", "one integer or 2"),
        ("conv2d(8, 8, 3, 4, padding=-1)", "at least 0"),
        ("transpose((2, 3), axes=(0, 0))", "permutation"),
        ("einsum('ij,jk', (2, 3), (4, 5))", "both 3 and 4"),
        ("einsum('ij->x', (2, 3))", "must be an operand's"),
        ("einsum('...i', (2, 3))", "malformed subscripts"),
    ],
)
def test_bad_strings(text, message):
    with pytest.raises(ms.InputError, match=message):
        ms.workload(text)
