"""The reference's shortcuts for large shapes give what its plain ways give."""

import numpy as np
import pytest
import torch

import metaschedule as ms
from metaschedule.codegen.language import reference

COARSE = {
    "on a grid": lambda rng, shape: rng.integers(-64, 65, shape) / 32,
    "one bit too fine": lambda rng, shape: rng.integers(400, 512, shape) / 256,
    "tiny": lambda rng, shape: rng.integers(1, 8, shape) * 2.0**-76,
    "normal": lambda rng, shape: rng.standard_normal(shape),
}


@pytest.mark.parametrize("kind", COARSE)
@pytest.mark.parametrize("is_threaded", [False, True])
def test_a_large_product_is_rounded_once(kind, is_threaded, monkeypatch):
    if is_threaded:
        monkeypatch.setattr(reference, "THREADED_POINTS", 1)
        monkeypatch.setattr(reference, "BOX_ELEMENTS", 2**17)
    rng, workload = np.random.default_rng(0), ms.workload("matmul(m=600, n=560, k=256)")
    a, b = (COARSE[kind](rng, each.shape).astype("float32") for each in workload.inputs)
    expected = (torch.tensor(a).double() @ torch.tensor(b).double()).float().numpy()
    assert np.mean(workload.reference(a, b) != expected) < 1e-5


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (lambda i, j: (j, i), lambda x: x[:150, :200].T),
        (lambda i, j: (399 - 2 * i, 7 + j), lambda x: x[::-2, 7:157]),
        (lambda i, j: (i + j, 3), lambda x: x[np.add.outer(range(200), range(150)), 3]),
        (lambda i, j: (i // 2, j % 7), lambda x: x[np.arange(200) // 2][:, np.arange(150) % 7]),
    ],
)
def test_a_large_read_gives_its_elements(index, expected):
    x = ms.placeholder((400, 300), name="X")
    workload = ms.Workload([x], [ms.compute((200, 150), lambda i, j: x[index(i, j)])])
    values = np.random.default_rng(0).standard_normal((300, 400), "float32").T
    assert np.array_equal(workload.reference(values), expected(values))
