"""The primitive `winograd`, judged by PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import metaschedule as ms
from support import assert_emulates, assert_refused, assert_replays, random_inputs


def last(function, **options):
    """`function` for images with channels last, and filters of (window..., in, out)."""

    def call(x, w):
        filters = w.movedim((-2, -1), (0, 1) if function is F.conv_transpose2d else (1, 0))
        return function(x.movedim(-1, 1), filters, **options).movedim(1, -1)

    return call


CASES = {
    "conv2d(h=9, w=7, ci=5, co=6, padding=1, n=2)": last(F.conv2d, padding=1),
    "conv2d(h=4, w=13, ci=3, co=2)": last(F.conv2d),
    "conv2d(h=9, w=12, ci=4, co=6, groups=2, channels_first=true, dilation=2, padding=2)": (
        lambda x, w: F.conv2d(x, w, groups=2, dilation=2, padding=2)
    ),
    "conv2d_transpose(h=5, w=6, ci=3, co=4, kernel=3, stride=1)": last(F.conv_transpose2d),
    "conv3d(d=4, h=5, w=6, ci=3, co=4)": last(F.conv3d),
    "conv2d(h=6, w=6, ci=4, co=4, padding=1, dtype=float64)": last(F.conv2d, padding=1),
    "conv2d(h=6, w=6, ci=4, co=4, padding=1, dtype=float16)": last(F.conv2d, padding=1),
}
ERRORS = {"float16": 6e-4, "float32": 3e-6, "float64": 1e-14}  # of the largest result


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("text", CASES)
def test_it_gives_pytorchs_values_with_fewer_products(text, tile):
    s = ms.Schedule(text)
    added = s.winograd("conv", tile)
    inputs = random_inputs(s.workload)
    want = CASES[text](*[torch.from_numpy(each).double() for each in inputs]).numpy()
    got = ms.build(s)(*inputs)
    assert np.abs(got - want).max() <= ERRORS[got.dtype.name] * np.abs(want).max()
    assert s[added.products].extents["y"] == tile + 2 and s.trace.is_relaxed
    assert_replays(s)


def test_constant_filters_are_transformed_ahead_of_time_and_rounded_once():
    workload = ms.workload("conv2d(h=4, w=4, ci=2, co=2)").with_constants("W")
    x, w = np.zeros((1, 4, 4, 2), "float32"), np.zeros((3, 3, 2, 2), "float32")
    x[0, 1, 1], w[:, 1, 0] = 1, [[1], [2**-24], [2**-24]]  # in float32, 1 + 2⁻²⁴ + 2⁻²⁴ is 1
    results = []
    for precise in (True, False):
        s = ms.Schedule(workload)
        added = s.winograd("conv", 2, float64_filters=precise)
        (heading,) = (line for line in str(s).splitlines() if f"# {added.filters_yx}:" in line)
        assert heading.endswith("float32, ahead of time")
        results.append(ms.build(s).bind(w)(x)[0, 0, 0, 0])
    assert results[0] != results[1] and abs(results[0] - 2**-24) <= abs(results[1] - 2**-24)


def test_a_nan_spoils_its_tiles_and_no_others():
    s = ms.Schedule("conv2d(h=14, w=14, ci=2, co=2)")
    s.winograd("conv", 4)
    x, w = random_inputs(s.workload)
    x[0, 3, 3, 0] = np.nan
    spoilt = np.isnan(ms.build(s)(x, w))
    assert spoilt[0, :4, :4].all() and spoilt.sum() == 4 * 4 * 2


def test_it_runs_on_a_gpu():
    s = ms.Schedule("conv2d(h=5, w=6, ci=2, co=3, padding=1)")
    s.winograd("conv", 4)
    assert_emulates(s)


def _weights_that_move():
    x, w = ms.placeholder((8, 8, 4), name="X"), ms.placeholder((6, 3, 3, 4), name="W")
    r, s, c = ms.reduce_axis(3, "r"), ms.reduce_axis(3, "s"), ms.reduce_axis(4, "c")
    total = ms.compute((6, 6), lambda i, j: ms.sum(x[i + r, j + s, c] * w[i, r, s, c], [r, s, c]))
    return ms.Workload([x, w], total)


def _two_reads():
    x, w = ms.placeholder((8, 8), name="X"), ms.placeholder((3, 3), name="W")
    r, s = ms.reduce_axis(3, "r"), ms.reduce_axis(3, "s")
    total = ms.compute((6, 6), lambda i, j: ms.sum((x[i + r, j + s] - x[i, j]) * w[r, s], [r, s]))
    return ms.Workload([x, w], total)


@pytest.mark.parametrize(
    ("workload", "reason"),
    [
        ("conv2d(h=9, w=9, ci=4, co=4, stride=2)", "3 × 3 window of stride 1"),
        ("conv2d(h=9, w=9, ci=3, co=4, kernel=(3, 5))", "3 × 3 window of stride 1"),
        ("conv1d(w=9, ci=3, co=4)", "3 × 3 window of stride 1"),
        ("conv2d(h=9, w=9, ci=4, co=4, dtype=int8)", "needs floats"),
        (_weights_that_move(), "3 × 3 window of stride 1"),
        (_two_reads(), "3 × 3 window of stride 1"),
    ],
)
def test_other_contractions_are_refused(workload, reason):
    s = ms.Schedule(workload)
    assert_refused(s, lambda s: s.winograd(s.stages[-1]), reason)


def test_bad_arguments_and_a_scheduled_stage_are_refused():
    s = ms.Schedule("conv2d(h=9, w=9, ci=4, co=4)")
    assert_refused(s, lambda s: s.winograd("conv", 3), "tile must be 2 or 4")
    assert_refused(s, lambda s: s.winograd("conv", 2, "yes"), "must be True or False")
    s["conv"].split("o", 2)
    assert_refused(s, lambda s: s.winograd("conv"), "before scheduling")
    assert not s.trace.is_relaxed
