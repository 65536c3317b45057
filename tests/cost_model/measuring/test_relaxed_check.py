"""The room that the check gives a relaxed kernel, and no other."""

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.schedule.minimal_filtering import ALGORITHMS
from metaschedule.cost_model.measuring.checks.host import Checker


def by_winograd(workload, tile=4):
    s = ms.Schedule(workload)
    s.winograd("conv", tile)
    return ms.build(s)


def convolved(size, channels, before, after):
    """`before` makes a pixel from the input and its place, and `after` makes the last stage."""
    x = ms.placeholder((size + 2, size + 2, channels), name="X")
    w = ms.placeholder((3, 3, channels, 4), name="W")
    image = ms.compute(x.shape, lambda i, j, c: before(x[i, j, c], i, j), "image")
    r, s, c = ms.reduce_axis(3, "r"), ms.reduce_axis(3, "s"), ms.reduce_axis(channels, "c")

    def total(i, j, o):
        return ms.sum(image[i + r, j + s, c] * w[r, s, c, o], [r, s, c])

    return ms.Workload([x, w], after(ms.compute((size, size, 4), total, "conv")))


@pytest.mark.parametrize("tile", ALGORITHMS)
def test_any_coefficient_that_is_a_hundredth_off_fails(tile, monkeypatch):
    check = Checker(ms.workload("conv_bn_relu(h=6, w=6, ci=256, co=8, padding=1)"))
    assert check.fault(by_winograd(check.workload, tile)) is None
    sums = [
        e for transform in ALGORITHMS[tile] for e in (*transform.shared.values(), *transform.rows)
    ]
    for terms in sums:
        for name, coefficient in list(terms.items()):
            with monkeypatch.context() as patch:
                patch.setitem(terms, name, 1.01 * coefficient)
                assert check.fault(by_winograd(check.workload, tile)), f"{name} in {terms}"


@pytest.mark.parametrize("channels", [1, 16, 2048])
@pytest.mark.parametrize("before", [lambda x, *_: x, lambda x, *_: ms.exp(3 * x)])
def test_a_right_kernel_uses_little_of_its_tolerance(channels, before):
    check = Checker(convolved(8, channels, before, lambda conv: conv))
    error = np.abs(by_winograd(check.workload)(*check.inputs) - check.expected[0])
    (tolerance,) = check.standard(relaxed=True).tolerances
    assert (error < tolerance / 3).all()
    assert tolerance.max() < 2e-4 * np.abs(check.expected[0]).max()


def test_its_error_would_fail_any_other_kernel():
    check = Checker(ms.workload("conv2d(h=14, w=14, ci=256, co=16)"))
    outputs = [by_winograd(check.workload)(*check.inputs)]
    assert check.mismatch(outputs) and check.mismatch(outputs, relaxed=True) is None


def test_only_a_relaxed_kernel_may_spread_an_infinity_and_only_over_its_tiles():
    def with_a_pole(x, i, j):
        return ms.if_then_else((i == 3) & (j == 3), np.inf, x)

    check = Checker(convolved(16, 2, with_a_pole, lambda conv: conv))
    kernel = by_winograd(check.workload)
    assert check.fault(kernel) is None
    got = kernel(*check.inputs)
    assert np.isfinite(check.expected[0][0, 0]).all() and not np.isfinite(got[0, 0]).any()
    assert check.mismatch([got])
    got[7, 0, 0] = np.nan
    assert "conv[7, 0, 0] is nan" in check.mismatch([got], relaxed=True)


def test_a_later_reduction_keeps_its_probes():
    def largest(conv):
        i, j = ms.reduce_axis(6, "i"), ms.reduce_axis(6, "j")
        return ms.compute(4, lambda o: ms.max(conv[i, j, o], [i, j]), "top")

    check = Checker(convolved(6, 3, lambda x, *_: x, largest))
    assert len(check.standard(relaxed=True).probes) > len(check.probes) / 2 > 1
    assert check.fault(by_winograd(check.workload)) is None
