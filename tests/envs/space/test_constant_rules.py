"""What the search and the cost model make of constants."""

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.codegen.schedule import precompute
from metaschedule.cost_model.features import rows as features
from support import assert_right, weights

TARGET = "x86-avx2"
WORKLOADS = [
    weights.conv(),
    weights.quantized(),
    weights.adapted(),
    "matmul(m=1, n=67, k=530, constant=B)",
    "matmul(m=50, n=1, k=301, constant=A)",
    "dense(m=37, n=53, k=290, constant=(B, bias))",
    "matmul(m=7, n=20, k=66, transpose_b=true, dtype=float16, constant=B)",
    "conv2d(h=5, w=10, ci=4, co=20, padding=1, groups=2, channels_first=true, constant=W)",
    "conv2d_transpose(h=3, w=5, ci=7, co=19, padding=1, constant=W)",
    "layer_norm(m=7, n=131, constant=(gamma, beta))",
]


def samples(workload, count=40):
    space, rng = ms.Space(workload, TARGET), np.random.default_rng(0)
    return [space.sample(rng) for _ in range(count)]


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_random_schedules_match_the_reference(workload):
    rng = np.random.default_rng(0)
    for rules, weighted in [("default", True), ("default", False), ("legacy", True)]:
        assert_right(ms.Space(workload, rules=rules).sample(rng, weighted).schedule)


@pytest.mark.parametrize(
    ("workload", "tensor"),
    [
        (weights.conv(14, 64, 64), "W"),
        ("matmul(m=128, n=384, k=384, constant=B)", "B"),
        ("matmul(m=1, n=1000, k=512, constant=B)", "B"),
        ("matmul(m=64, n=384, k=96, transpose_b=true, constant=B)", "B"),
    ],
    ids=str,
)
def test_weights_are_mostly_packed_ahead_and_never_in_the_loops(workload, tensor):
    graphs = [each.schedule.graph for each in samples(workload)]
    copies = [f"{tensor}.global" in graph.stages for graph in graphs]
    assert copies == [f"{tensor}.global" in precompute.packed(graph) for graph in graphs]
    assert np.mean(copies) > 0.7


def test_both_layouts_are_right_where_the_reduction_is_cut():
    space, rng = ms.Space("matmul(m=30, n=100, k=1003, constant=B)"), np.random.default_rng(0)
    texts = set()
    for layout in ("panels", "blocks"):
        wanted = {"C.vector_axis": "j", "C.depth": 128, "C.pack.B": "root", "C.layout.B": layout}
        candidate = space.replay(wanted | {"C.threads": 1, "C.registers.j": 16}, rng)
        assert wanted.items() <= candidate.decisions.items()
        assert_right(candidate.schedule)
        texts.add(candidate.schedule.graph.stages["B.global"].definition.shape)
    assert texts == {(7, 1003, 16), (8, 7, 128, 16)}


def test_a_strided_constant_does_not_count_against_a_vector_axis():
    def merit(constant):
        text = f"matmul(m=2, n=512, k=64, transpose_b=true, constant={constant})"
        space = ms.Space(text, TARGET, [ms.rules.RegisterTiling()])
        decision = next(space.decide(space.new_draft()))
        if decision.name != "C.vector_axis":  # the other axis is far behind, or far ahead
            return decision.name == "C.registers.j"
        return decision.effect("j").vector_use

    assert merit("B") == 1 > 4 * merit("none")


def test_arithmetic_on_constants_stays_out_of_the_call_and_asks_nothing():
    x, (gamma, variance) = ms.placeholder(999), (ms.placeholder(999, constant=True) for _ in "ab")
    root = ms.compute(999, lambda i: ms.sqrt(variance[i]), "root")
    scale = ms.compute(999, lambda i: gamma[i] / root[i], "scale")
    scaled = ms.Workload([x, gamma, variance], ms.compute(999, lambda i: x[i] * scale[i], "Y"))
    for workload, stage in ((scaled, "scale"), (weights.adapted(64, 32), "UV")):
        for candidate in samples(workload, 10):
            assert precompute.packed(candidate.schedule.graph) == [stage]
            assert stage not in [decision.stage for decision in candidate.asked]


def test_weights_that_grow_may_be_widened_in_the_call_instead():
    found = samples(weights.quantized(1, 256, 256))
    assert {each.decisions.get("B.location") for each in found} == {"root", "inline"}


def test_to_the_model_a_stage_that_runs_ahead_is_an_input():
    plain, target = ms.Schedule("matmul(m=64, n=64, k=64, constant=B)"), ms.target(TARGET)
    copied, paid = plain.copy(), ms.Schedule("matmul(m=64, n=64, k=64)")
    for s in (copied, paid):
        s.cache_read("B", "global", "C")
    assert features.extract(copied, target) == features.extract(plain, target)
    assert features.extract(paid, target).seconds > features.extract(plain, target).seconds


def test_a_tuned_kernel_binds():
    workload = weights.conv()
    result = ms.tune(workload, trials=3)
    assert [record.status for record in result.history] == ["ok"] * 3
    x, w, bias = arrays = [np.ones(tensor.shape, "f") for tensor in workload.inputs]
    assert np.array_equal(result.kernel.bind(w, bias)(x), workload.reference(*arrays))
