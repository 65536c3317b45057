"""`to_dot` and `widen`, and the default rules that apply them."""

from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.language.words import KINDS
from metaschedule.envs.episode import Episode
from support import assert_emulates, assert_refused, assert_replays, assert_right, narrow
from support.open_space import outline

AVX2, AVX512 = ms.target("x86-avx2"), ms.target("x86-avx512")
VNNI = replace(AVX512, name="vnni", features=(*AVX512.features, "avx512vnni"))


def assert_exact(schedule):
    inputs = narrow.extreme_inputs(schedule.workload)
    got, want = ms.build(schedule)(*inputs), schedule.workload.reference(*inputs)
    np.testing.assert_array_equal(got, want, str(schedule), strict=True)


def steps_of(schedule, primitive):
    return [step.args for step in schedule.trace if step.primitive == primitive]


@pytest.mark.parametrize("workload", narrow.PRODUCTS, ids=str)
def test_every_kind_is_exact_whatever_the_signs_of_the_operands(workload):
    for kind in KINDS:
        s = ms.Schedule(workload)
        if (workload.name, kind) == ("guarded convolution", "u8u8"):
            assert_refused(s, lambda s: s.to_dot("C", "u8u8"), "under a condition")
            continue
        for name in s.to_dot("C", kind):
            s[name].vectorize(s.graph.stages[name].definition.axes[-1].name)
        assert_exact(s)
    assert_replays(s)


def test_a_product_with_zero_points_is_numpys():
    workload = narrow.product(9, 33, 22, "uint8", "uint8", zeros=True)
    a, b, za, zb = inputs = narrow.extreme_inputs(workload)
    kernel = ms.build(ms.Space(workload).sample(np.random.default_rng(0)))
    np.testing.assert_array_equal(kernel(*inputs), (a.astype(int) - za) @ (b.astype(int) - zb))


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_sum_wraps_as_the_plain_one_does(kind):
    s = ms.Schedule(narrow.product(1, 2, 40_001, "uint8", "uint8"))
    s.to_dot("C", kind)
    got = ms.build(s)(np.full((1, 40_001), 255, "uint8"), np.full((40_001, 2), 255, "uint8"))
    assert (got == 40_001 * 255**2 - 2**32).all()


def test_it_refuses_what_it_could_not_compute_exactly():
    for workload, reason in [
        ("matmul(m=4, n=4, k=8, dtype=int32)", "not a sum of products of 8-bit integers"),
        (narrow.product(1, 2, 40_001, dtype="int64"), "not a sum of products of 8-bit integers"),
        (narrow.product(4, 4, 8, zeros=True, dtype="float32"), "not a sum of products of 8-bit"),
        (narrow.product(4, 4, 1), "needs a reduction axis"),
    ]:
        assert_refused(ms.Schedule(workload), lambda s: s.to_dot("C", "u8s8"), reason)
    s = ms.Schedule(narrow.product(4, 4, 8))
    assert_refused(s, lambda s: s.to_dot("C", "u4"), "u8s8")
    s["C"].split("k", 2)
    assert_refused(s, lambda s: s.to_dot("C", "u8s8"), "before scheduling")


@pytest.mark.parametrize("types", [("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")])
def test_constant_weights_bear_the_correction_for_signedness(types):
    s = ms.Schedule(narrow.product(8, 32, 16, *types))
    s.to_dot("C", "u8s8")
    assert "C.a.sum" not in s.stages
    assert ("C.b.sum: global buffer of 32 int32, ahead" in str(s)) == (types[0] == types[1])


def test_a_gpu_computes_words_too():
    s = ms.Schedule(narrow.product(3, 5, 7, "int8", "int8", zeros=True))
    s.to_dot("C", "u8s8")
    assert_emulates(s)


@pytest.mark.parametrize("workload", narrow.PRODUCTS, ids=str)
def test_the_default_rules_use_dot_products_and_stay_compiled(workload):
    space, open_space = ms.Space(workload), ms.Space(workload, rules="open")
    assert space.compiled
    with_bytes = ms.Space(workload, VNNI).samples(np.random.default_rng(0), 2)
    assert all(steps_of(each.schedule, "to_dot") for each in with_bytes)
    # With words of only two parts, as under AVX2, a single row does not repay making them.
    is_row = workload.inputs[0].shape == (1, 131)
    pays = any(KINDS[each].parts > 2 or not is_row for each in space.target.dot_kinds)
    for candidate in space.samples(np.random.default_rng(0), 2):
        assert steps_of(candidate.schedule, "to_dot") or not pays
        assert_exact(candidate.schedule)
        played = Episode(open_space, open_space.imitate(candidate)).candidate
        assert outline(played.schedule) == outline(candidate.schedule)


@pytest.mark.parametrize(("zero", "fits"), [(None, True), (200, True), (-3, False)])
def test_the_default_rules_see_through_stages_that_widen_and_pad(zero, fits):
    """The padding is the zero point, if a byte can hold that."""
    schedule = ms.Space(narrow.centered_first(zero), AVX2).sample(np.random.default_rng(0)).schedule
    assert bool(steps_of(schedule, "to_dot")) == fits
    assert_exact(schedule)


@pytest.mark.parametrize(
    ("target", "instruction"), [(AVX2, "vpmaddwd"), (AVX512, "vpmaddwd"), (VNNI, "vpdpbusd")]
)
def test_the_estimate_and_the_roofline_count_on_the_instruction(target, instruction):
    bytes_, floats = narrow.product(256, 256, 256), ms.workload("matmul(m=256, n=256, k=256)")
    parts, model = KINDS[target.dot_kinds[0]].parts, ms.CostModel.pretrained()
    assert target.roofline_seconds(floats) == pytest.approx(parts * target.roofline_seconds(bytes_))
    candidates = ms.Space(bytes_, target).samples(np.random.default_rng(0), 50)
    seconds = model.predict(candidates)
    assert 0.5 < seconds.min() / target.roofline_seconds(bytes_) < 4
    assert instruction in ms.build(candidates[seconds.argmin()].schedule, target).source("asm")


def test_zero_points_do_not_count_as_arithmetic():
    """They leave the sum, so a kernel would otherwise beat its roofline."""
    assert narrow.product(9, 33, 22, zeros=True).flops == 2 * 9 * 33 * 22
    assert narrow.conv(groups=1).flops == 2 * (6 * 6 * 12) * (3 * 3 * 10)
    assert narrow.product(9, 33, 22, "int32", "int32", zeros=True).flops == 4 * 9 * 33 * 22


def test_neighbouring_bytes_are_read_as_one_vector():
    s = ms.Schedule(narrow.quantizing(1, 16, 64))
    words, _, _ = s.to_dot("C", "u8s8")
    s["A"].compute_inline()
    s[words].vectorize("word")
    assert ms.build(s, VNNI).source("llvm").count("load <64 x float>") == 1
    assert_exact(s)


def test_a_language_model_can_call_both():
    tools = ms.ScheduleTools(narrow.product(8, 16, 16), target="x86-avx2", reward="model")
    tools.reset()
    assert "dot_s16s16" in tools.apply('s.to_dot("C", "s16s16")')
    tools = ms.ScheduleTools("matmul(m=8, n=8, k=8, dtype=float16)", reward="model")
    tools.reset()
    assert "A.global[ax0, ax1] = float32(A[ax0, ax1])" in tools.apply('s.widen("A", "C")')


def test_widen_converts_in_a_stage_of_its_own():
    s = ms.Schedule("conv1d(w=9, ci=3, co=5, padding=1, dtype=float16)")
    wide = s.widen("pad", "conv")
    assert s.graph.tensor_type(wide) == ((1, 11, 3), "float32")
    assert_refused(s, lambda s: s.widen(wide, "conv"), "the same wider type")
    assert_refused(s, lambda s: s.widen("X", "conv"), "must read it")
    assert_right(s)
    assert_replays(s)


@pytest.mark.parametrize(("rows", "widened"), [(40, ["A", "B"]), (2, ["A"])])
def test_the_default_rules_widen_the_halves_that_are_used_often(rows, widened):
    space = ms.Space(f"dense(m={rows}, n=37, k=29, dtype=float16, constant=B)")
    candidate = space.sample(np.random.default_rng(0))
    assert space.compiled
    assert [tensor for tensor, _ in steps_of(candidate.schedule, "widen")] == widened
    assert_right(candidate.schedule)
    open_space = ms.Space(space.workload, rules="open")
    played = Episode(open_space, open_space.imitate(candidate)).candidate
    assert outline(played.schedule) == outline(candidate.schedule)
