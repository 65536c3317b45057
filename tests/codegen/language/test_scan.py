import numpy as np
import pytest

import metaschedule as ms
from support import (
    assert_emulates,
    assert_refused,
    assert_replays,
    assert_right,
    checker,
    programs,
    random_inputs,
)

SUM, CELL, HEAT = programs.running_sum(), programs.recurrent(), programs.diffusion()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_running_sum_is_numpys(dtype):
    (x,) = random_inputs(w := programs.running_sum(dtype=dtype))
    for result in (w.reference(x), ms.build(w)(x)):
        np.testing.assert_array_equal(result, np.cumsum(x, 0, dtype))


def test_a_recurrent_cell_is_a_loop_in_numpy():
    x, w, h0 = random_inputs(CELL)
    hs, cs = [h0[0]], [np.zeros_like(h0[0])]
    for step in x[1:]:
        cs.append(cs[-1] / 2 + np.tanh(hs[-1] @ w + step))
        hs.append(np.tanh(cs[-1]) / 4)
    for result in (CELL.reference(x, w, h0), ms.build(CELL)(x, w, h0)):
        np.testing.assert_allclose(result, [hs, cs], atol=1e-4)


def test_the_check_of_a_chaotic_cell_is_still_tight():
    check = checker(programs.recurrent(60, 2, 64))
    h, c = check.expected
    assert check.mismatch([h, c]) is None
    assert check.mismatch([h, np.concatenate([c[:-1], c[-1:] * 1.05])])


def columns_apart(s):
    s["update"].compute_inline()
    outer, inner = s["scan"].split("i", 8)
    s["scan"].reorder(outer, "t")
    s["scan"].parallel(outer)
    s["scan"].vectorize(inner)


def lanes_outside(s):
    s["scan"].reorder("i", "t")
    s["scan"].vectorize("i")
    s["scan"].unroll(s["scan"].split("t", 4)[1])


def batch_apart(s):
    s["scan"].reorder("b", "t")
    s["scan"].parallel("b")
    s["new_h"].compute_inline()
    s["new_c"].compute_at("scan", "j")
    s["mixed"].reorder("k", "j")
    s["mixed"].vectorize("j")
    s["scan.v0"].reverse_compute_at("scan", "t")


def factored(s):
    s.rfactor("mixed", s["mixed"].split("k", 4)[1])
    s.cache_read("h", "local", "mixed.rf")
    s.cache_write("new_c", "local")
    s["mixed"].parallel("j")


def rolling_flux(s):
    s["update"].compute_inline()
    s["flux"].compute_at("scan", "i")
    s["flux"].rolling_buffer()


def all_inline(s):
    s["update"].compute_inline()
    s["flux"].compute_inline()
    s["scan"].vectorize("i")
    s["scan"].unroll("t")


@pytest.mark.parametrize(
    ("workload", "change"),
    [(SUM, columns_apart), (SUM, lanes_outside), (CELL, batch_apart), (CELL, factored),
     (HEAT, rolling_flux), (HEAT, all_inline)],
)  # fmt: skip
def test_a_schedule_changes_the_code_and_keeps_the_values(workload, change):
    s = ms.Schedule(workload)
    assert_right(s)
    change(s)
    assert ms.build(s).source() != ms.build(workload).source()
    assert_right(s)
    assert_replays(s)


def test_on_a_gpu_threads_wait_for_each_step_only_if_they_share_it():
    s = ms.Schedule(SUM)
    s["update"].compute_inline()
    block, thread = s["scan"].split("i", 8)
    s["scan"].bind(block, "blockIdx.x")
    s["scan"].bind(thread, "threadIdx.x")
    assert "bar" not in assert_emulates(s).source("ptx")

    s = ms.Schedule(HEAT)
    for name in ("update", "flux"):
        s[name].compute_inline()
    s["scan"].bind(s["scan"].split("i", 16)[1], "threadIdx.x")
    assert "bar" in assert_emulates(s).source("ptx")

    s = ms.Schedule(CELL)
    s["scan"].reorder("b", "t")
    s["scan"].bind("b", "blockIdx.x")
    for name in ("scan", "mixed", "new_c", "new_h"):
        s[name].bind("j", "threadIdx.x")
    assert_emulates(s)


def overshooting(s):
    s["scan"].bind(s["scan"].split("i", 5)[0], "blockIdx.x")
    s["scan"].split("i_1", 2)


def interleaved(s):
    s["scan"].bind(s["scan"].split("i", 4)[1], "blockIdx.x")


@pytest.mark.parametrize("steps", [3, 9])
def test_a_cell_that_is_wider_than_a_step_reads_no_later_one(steps):
    s = ms.Schedule(programs.diffusion(steps))
    s["update"].split("t", 3)
    s.cache_read("u", "local", "flux")
    assert_emulates(s)


@pytest.mark.parametrize("change", [overshooting, interleaved])
def test_a_cell_that_would_read_another_blocks_state_is_refused(change):
    s = ms.Schedule(SUM)
    change(s)
    with pytest.raises(ms.ScheduleError, match="where that is not finished"):
        ms.build(s, "cuda:sm_80")


def steps_swapped(s):
    s["scan"].reorder(*s["scan"].loops[1::-1])


@pytest.mark.parametrize(
    ("primitive", "message"),
    [
        (lambda s: s["scan"].parallel("t_0"), "each needs the last"),
        (lambda s: s["scan"].vectorize("t_1"), "each needs the last"),
        (lambda s: s["scan"].fuse("t_1", "b"), "each needs the last"),
        (steps_swapped, "must run in order"),
        (lambda s: s["scan"].reorder("j", "t_1"), "at other values of j"),
        (lambda s: s["scan"].bind("j", "blockIdx.x"), "cannot run over blocks"),
        (lambda s: s["mixed"].compute_root(), "must be computed inside t_1"),
        (lambda s: s["mixed"].compute_at("scan", "t_0"), "must be computed inside t_1"),
        (lambda s: s["mixed"].double_buffer(), "from one step to another"),
        (lambda s: s["scan"].compute_inline(), "is a scan"),
        (lambda s: s["scan"].compute_at("scan.v0", "t"), "is a scan"),
        (lambda s: s.cache_write("scan", "local"), "is a scan"),
        (lambda s: s["scan"].transform_layout(lambda t, b, j: (b, t, j)), "is a scan"),
        (lambda s: s.to_gemm("mixed"), "in a scan's cell"),
        (lambda s: s["h"], "h is the state of scan"),
    ],
)
def test_a_schedule_is_refused(primitive, message):
    s = ms.Schedule(CELL)
    s["scan"].split("t", 2)
    assert_refused(s, primitive, message)


STATE, X = (ms.placeholder((6, 4), name=name) for name in ("state", "X"))
INIT = ms.compute((1, 4), lambda t, i: X[0, i], "init")
STEP = ms.compute((6, 4), lambda t, i: STATE[t - 1, i] + X[t, i], "step")


def updated(body):
    return [ms.scan(INIT, ms.compute((6, 4), body), STATE)]


def nested():
    inner = ms.placeholder((6, 4), name="inner")
    both = ms.compute((6, 4), lambda t, i: inner[t - 1, i] + STATE[t - 1, i])
    return [ms.scan(INIT, ms.scan(INIT, both, inner), STATE)]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda: updated(lambda t, i: STATE[t, i]), "at an earlier step"),
        (lambda: updated(lambda t, i: STATE[X[t, i].astype("int32"), i]), "at an earlier step"),
        (lambda: updated(lambda t, i: STATE[t - 2, i]), "out of bounds"),
        (lambda: updated(lambda t, i: STEP[t - 1, i]), "at its own step"),
        (lambda: updated(lambda t, i: ms.compute(4, lambda j: STATE[0, j])[i]), "must be time"),
        (lambda: [ms.scan(INIT, STEP, STATE), STEP], "only within the steps"),
        (lambda: [ms.scan(INIT, STEP, STATE) for _ in "ab"], "share a state"),
        (lambda: [ms.scan(ms.compute((1, 4), lambda t, i: STEP[1, i]), STEP, STATE)], "an init"),
        (nested, "do not nest"),
        (lambda: [STEP], "not in `inputs`"),
        (lambda: [ms.scan(ms.placeholder(4), STEP, STATE)], r"of shape \(4, 4\)"),
        (lambda: [ms.scan(ms.placeholder((7, 4)), STEP, STATE)], "more steps"),
        (lambda: [ms.scan(INIT, STEP, STEP)], "must be a placeholder"),
        (lambda: [ms.scan([INIT], [STEP, STEP], [STATE])], "one init and one update"),
        (lambda: [ms.scan(0.0, STEP, STATE)], "must be a tensor"),
    ],
)
def test_a_definition_is_refused(outputs, message):
    with pytest.raises(ms.InputError, match=message):
        ms.Workload([X], outputs())


def test_scans_follow_each_other():
    first, state = ms.scan(INIT, STEP, STATE), ms.placeholder((6, 4), name="state")
    step = ms.compute((6, 4), lambda t, i: ms.maximum(state[t - 1, i], first[t, i]))
    w = ms.Workload([X], [ms.scan(INIT, step, state)])
    (x,) = random_inputs(w)
    np.testing.assert_array_equal(ms.build(w)(x), np.maximum.accumulate(x.cumsum(0)))
    assert_replays(ms.Schedule(w))
