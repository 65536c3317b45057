"""The two pragmas for the steps of a large model: skipping padding, and streaming constants."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import metaschedule as ms
from metaschedule.codegen import affine
from metaschedule.codegen.language.expr import walk
from metaschedule.codegen.lowering import lower, streaming, tree
from support import assert_replays, assert_right

TARGET = ms.target("x86-avx512")


def conv(size=7, ci=4, co=16, taps=3, pad=1, stride=1, fill=0, constant=True):
    x = ms.placeholder((size, size, ci), name="X")
    w = ms.placeholder((taps, taps, ci, co), name="W", constant=constant)

    def bordered(y, z, c):
        inside = (y >= pad) & (y < size + pad) & (z >= pad) & (z < size + pad)
        return ms.if_then_else(inside, x[y - pad, z - pad, c], fill)

    image = ms.compute((size + 2 * pad, size + 2 * pad, ci), bordered, "pad")
    r, s, c = ms.reduce_axis(taps, "r"), ms.reduce_axis(taps, "s"), ms.reduce_axis(ci, "c")
    side = (size + 2 * pad - taps) // stride + 1
    summed = ms.compute(
        (side, side, co),
        lambda y, z, o: ms.sum(image[y * stride + r, z * stride + s, c] * w[r, s, c, o], [r, s, c]),
        "conv",
    )
    return ms.Workload([x, w], summed)


def executed(block, values):
    """Yields each store that the lowered code runs, with its loops' values. A vector runs once."""

    def holds(tests, values):
        return all(test.substitute(values).const >= 0 for test in tests)

    for each in block:
        if isinstance(each, tree.Store):
            yield each, values
        elif isinstance(each, tree.For):
            for n in range(1 if each.kind == "vectorize" else each.var.extent):
                if holds(each.limits, inner := values | {each.var: affine.constant(n)}):
                    yield from executed(each.body, inner)
        elif isinstance(each, tree.If):
            yield from executed(each.body if holds(each.tests, values) else each.otherwise, values)
        else:
            yield from executed(each.body, values)


def tiled(workload, inline=False):
    s = ms.Schedule(workload)
    if inline:
        s["pad"].compute_inline()
    outer, inner = s["conv"].split("z", 4)
    s["conv"].reorder("y", outer, "r", "s", "c", inner, "o")
    s["conv"].unroll(inner)
    s["conv"].vectorize("o")
    s["conv"].pragma("y", "skip_padding")
    return s


def multiply_adds(s):
    stores = executed(lower(s, TARGET).body, {})
    return sum(any(node.op in ("mul", "fma") for node in walk(e.value)) for e, _ in stores)


@pytest.mark.parametrize("inline", [False, True])
def test_only_the_products_with_the_image_are_computed(inline):
    s = tiled(conv().in_model(finite_constants=True), inline)
    assert multiply_adds(s) == 19 * 19 * 4  # of 21 × 21 pairs of an output and a tap
    assert not inline or "select" not in ms.build(s).source().replace("select i1", "")
    assert_replays(s)
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(each.shape, "float32") for each in s.workload.inputs)
    x[0, 0, 0], x[6, 3, 1] = np.nan, np.inf
    image, filters = torch.tensor(x).permute(2, 0, 1), torch.tensor(w).permute(3, 2, 0, 1)
    want = torch.nn.functional.conv2d(image, filters, padding=1).permute(1, 2, 0)
    np.testing.assert_allclose(ms.build(s)(x, w), want, atol=1e-5)


@pytest.mark.parametrize(
    "workload",
    [
        conv(),
        conv(constant=False).in_model(finite_constants=True),
        conv(fill=1).in_model(finite_constants=True),
    ],
)
def test_a_term_that_may_not_be_zero_is_kept(workload):
    assert multiply_adds(tiled(workload)) == 21 * 21 * 4


@pytest.mark.parametrize("seed", range(16))
def test_sampled_schedules_of_a_models_step_are_right(seed, monkeypatch):
    """With a border wider than the window, some outputs have no term left."""
    monkeypatch.setattr(streaming, "LEAST_BYTES", 0)
    dice = random.Random(seed)
    sizes = [[5, 7, 9], [3, 40], [5, 19, 48], [1, 3, 5], [1, 2, 4], [1, 2]]
    workload = conv(*map(dice.choice, sizes)).in_model(2**22, finite_constants=True)
    space = ms.Space(workload, dice.choice(["cpu", "cpu-128"]))
    candidate = space.sample(np.random.default_rng(seed), weighted=seed % 2)
    steps = candidate.schedule.trace.to_json()
    assert space.compiled and ("skip_padding" in steps or "rfactor" in steps)
    assert_right(candidate.schedule, space.target)
    slow = ms.Space(workload, space.target, [*space.rules.rules, lambda draft: None])
    assert str(slow.replay(candidate.decisions).schedule) == str(candidate.schedule)


def panels(fuse, passes):
    """Four panels of 16 columns, each used by six tiles of rows."""
    s = ms.Schedule("matmul(m=12, n=64, k=96, constant=B)")
    packed = s.cache_read("B", "global", "C")
    depth = 96 // passes
    s[packed].transform_layout(lambda k, j: (k // depth, j // 16, k % depth, j % 16))
    io, jo, ii, ji = s["C"].tile("i", "j", 2, 16)
    ko, ki = s["C"].split("k", depth)
    s["C"].reorder(*([jo, io, ko] if fuse else [jo, ko, io]), ki, ii, ji)
    s["C"].unroll(ii)
    s["C"].vectorize(ji)
    s["C"].pragma(s["C"].fuse(jo, io) if fuse else jo, "stream_constants")
    return s


@pytest.mark.parametrize(("fuse", "passes"), [*itertools.product([False, True], [1, 2])])
def test_every_line_after_the_first_panel_is_requested_early_and_evenly(fuse, passes):
    s = panels(fuse, passes)
    program = lower(s, replace(TARGET, cores=1))
    (weights,), asked, missed, clock = program.packing.results, {}, set(), 0
    for store, values in executed(program.body, {}):
        if store.value.op == tree.PREFETCH:
            asked.setdefault(store.offset.substitute(values).const // 16, clock)
        for load in (e for e in walk(store.value) if e.op == "load" and e.value is weights):
            line, clock = load.args[0].value.substitute(values).const // 16, clock + 1
            if line not in asked:
                missed.add(line)
    assert len(missed) == (96 if fuse else 96 // passes)
    per_tile = Counter(when // (2 * 96) for when in asked.values())
    assert max(per_tile.values()) <= 20  # a sixth of a panel, and some overlap
    assert_right(s)
    assert_replays(s)


def test_the_surroundings_are_part_of_the_definition():
    alone = conv()
    step = alone.in_model(2**24, finite_constants=True)
    again = ms.Workload.from_json(step.to_json())
    assert (again, again.working_set, again.finite_constants) == (step, 2**24, True)
    assert len({alone, step, alone.in_model(2**24), alone.in_model(2**26)}) == 4
    assert step.in_model().to_json() == alone.to_json() and "working_set" not in alone.to_json()
    for arguments in ([-1], [1.5], [2**70], [0, "no"]):
        with pytest.raises(ms.InputError, match=r"working_set|finite_constants"):
            alone.in_model(*arguments)
