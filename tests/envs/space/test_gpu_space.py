import math
import os
import re
from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule import rules as R
from metaschedule.codegen.cuda import plan
from support import assert_emulates
from support.ptxas import assemble
from support.shapes import AWKWARD, HALVES

SCHEDULES = int(os.environ.get("RANDOM_SCHEDULES", 4))  # of each operator, under each preset
TARGETS = ["cuda:sm_80", "cuda:sm_90"]
GROUPS = AWKWARD | {"float16 contractions": HALVES}


def any_choices(space, rng):
    """As an agent that explores would play: nothing passes over a rejected candidate."""
    candidate = space.build(lambda decision: decision.choices[rng.integers(len(decision.choices))])
    assert candidate.rejection is None, (space, candidate.decisions)
    return candidate


def decided(workload, rules="default", target=TARGETS[0], **answers):
    """The candidate with the `answers` whose names end so, and else the last choices."""

    def choose(decision):
        name = decision.name.replace(".", "_")
        answer = next((v for k, v in answers.items() if name.endswith(k)), decision.choices[-1])
        assert answer in decision.choices, decision
        return answer

    return ms.Space(workload, target, rules).build(choose)


@pytest.mark.parametrize("rules", ["default", "legacy"])
@pytest.mark.parametrize("operator", GROUPS)
def test_random_schedules_emulate_to_the_reference_and_assemble(operator, rules):
    rng, texts = np.random.default_rng(0), GROUPS[operator]
    for text in texts:
        for n in range(math.ceil(SCHEDULES / len(texts))):
            target, other = TARGETS[:: 1 if rng.random() < 0.5 else -1]
            space = ms.Space(text, target, rules)
            candidate = space.sample(rng) if n % 2 else any_choices(space, rng)
            assemble(assert_emulates(candidate.schedule, target))
            assemble(ms.build(candidate, other))


LARGER = [
    "matmul(m=211, n=307, k=223)",
    "matmul(m=256, n=384, k=128, dtype=float16)",
    "matmul(m=17, n=24, k=4099, transpose_b=true)",
    "matmul(m=3, n=5, k=20011, transpose_b=true)",
    "matmul(m=1, n=521, k=1031)",
    "dense(m=32, n=40, k=2048, dtype=float16)",
    "conv2d(h=14, w=14, ci=32, co=48, padding=1)",
    "conv2d(h=13, w=16, ci=64, co=35, kernel=1, channels_first=true, dtype=float16)",
    "conv2d_transpose(h=5, w=6, ci=64, co=40, padding=1)",
    "depthwise_conv2d(h=24, w=24, c=32, padding=1)",
    "softmax(m=3, n=30011)",
    "layer_norm(m=131, n=512, dtype=float16)",
    "norm(m=300, n=256)",
    "transpose((301, 203))",
    "einsum('ij->j', (5003, 12))",
]


@pytest.mark.parametrize("workload", LARGER)
def test_schedules_with_pipelines_slices_and_splits_emulate_and_do_not_spill(workload):
    space, rng = ms.Space(workload, TARGETS[1]), np.random.default_rng(0)
    for _ in range(max(SCHEDULES // 5, 2)):
        assert assemble(assert_emulates(any_choices(space, rng).schedule, TARGETS[1])) == 0


HUGE = [
    "matmul(m=4096, n=4096, k=4096)",
    "matmul(m=8192, n=8192, k=1024, dtype=float16)",
    "matmul(m=2048, n=3000, k=5040, dtype=float64)",
    "matmul(m=4096, n=4096, k=4096, transpose_a=true, dtype=int8)",
    "matmul(m=64, n=64, k=1000003)",
    "conv2d(h=224, w=224, ci=64, co=128, kernel=7, dilation=3, groups=2, n=8)",
    "softmax(m=70001, n=4096, dtype=float64)",
    "einsum('ij->j', (1000003, 96), dtype=int64)",
]


@pytest.mark.parametrize("rules", ["default", "legacy"])
def test_no_episode_ends_past_a_hardware_limit(rules):
    sizes = {"multiprocessor_shared_bytes": 65536, "shared_bytes": 49152, "l2_bytes": 2**22}
    small = replace(ms.target(TARGETS[0]), **sizes)
    rng, most = np.random.default_rng(0), [0, 0]
    for workload in [*HUGE, *ms.dataset("suite")]:
        for target in (ms.target(TARGETS[1]), small):
            for _ in range(SCHEDULES):
                schedule = any_choices(ms.Space(workload, target, rules), rng).schedule
                for launch in plan.launches(schedule.nests):
                    plan.check_limits(launch, target)
                    most = np.maximum(most, [launch.threads, launch.shared_bytes])
    assert most[0] >= 512 and most[1] > 49152  # the masks are not simply timid


def test_a_reduction_that_fills_the_device_is_not_split_over_blocks():
    a, k = ms.placeholder((16384, 16384), name="A"), ms.reduce_axis(16384, "k")
    c = ms.compute(a.shape, lambda i, j: ms.sum(abs(a[i, k] - a[k, j]), k), "C")
    assert ms.build(decided(ms.Workload(a, c)), TARGETS[0]).scratch_bytes == 0


def test_the_legacy_preset_is_the_roadmaps():
    tiling, inline, unroll = R.LEGACY_CUDA.rules
    assert ms.Space("GMM:0", TARGETS[0], "legacy").rules is R.LEGACY_CUDA
    assert (tiling.structure, tiling.binds) == (
        "SSSRRSRS",
        ("blockIdx.x", "vthread", "threadIdx.x"),
    )
    assert (tiling.cache_read, tiling.read_scope) == ("must", "shared")
    assert (tiling.cache_write, tiling.write_scope) == ("must", "local")
    assert (tiling.fusion_levels, tiling.max_vector_load) == ((3,), 4)
    assert inline.into_producer and not inline.disallow_if_then_else and not inline.disallow_op
    assert unroll == R.ParallelizeVectorizeUnroll(0, 0, (0, 16, 64, 512, 1024))
    assert [type(each) for each in R.LEGACY_CUDA.postprocessors] == [
        R.RewriteCooperativeFetch, R.RewriteUnboundBlocks, R.RewriteParallelVectorizeUnroll,
        R.RewriteReductionBlock, R.DisallowDynamicLoops, R.VerifyGPUCode,
    ]  # fmt: skip
    assert R.LEGACY_CUDA.mutators == ((R.MutateTileSize(), 0.9), (R.MutateUnroll(), 0.1))


def test_legacy_fuses_padding_and_the_epilogue_into_one_launch():
    s = ms.Space("CBR:0", TARGETS[0], "legacy").sample(np.random.default_rng(0)).schedule
    assert sorted(s.stages) == ["W.shared", "conv", "conv.local", "pad.shared"]
    assert len(plan.launches(s.nests)) == 1


def test_the_default_space_has_the_tiles_that_libraries_use():
    tile = {"n_registers": 8, "m_registers": 8, "n_threads": 16, "m_threads": 16, "k_threads": 1}
    single = decided(HUGE[0], target=TARGETS[1], **tile, k_tile=16, buffers=3)
    tile |= {"n_registers": 4, "m_registers": 4, "n_threads": 4, "m_threads": 2}
    half = decided(
        f"{HUGE[0][:-1]}, dtype=float16)", target=TARGETS[1], **tile, k_tile=4, buffers=3
    )
    for candidate, wanted, barriers in ((single, "ld.shared.v", 1), (half, "ldmatrix", 2)):
        kernel = ms.build(candidate, TARGETS[1])
        text = kernel.source("ptx")
        assert wanted in text and "cp.async.cg" in text and text.count("bar.sync") == barriers
        assert assemble(kernel) == 0
        # Local memory holds nothing but the float32 sum's totals: two copies of the 8 × 8 tile.
        arrays = re.findall(r"\.local .*\[(\d+)\]", text)
        assert arrays == ([str(2 * 64 * 4)] if candidate is single else [])
    assert half.schedule["C.gemm"].gemm.group_tile("C").sizes == (1, 128, 256)


@pytest.mark.parametrize("workload", [each for each in HALVES if "m=1," not in each])
def test_float16_contractions_of_any_shape_use_tensor_cores(workload):
    candidate = ms.Space(workload, TARGETS[0]).sample(np.random.default_rng(0))
    text = ms.build(candidate, TARGETS[0]).source("ptx")
    assert "mma.sync.aligned.m16n8k16" in text and "ldmatrix" in text


@pytest.mark.parametrize("before", [True, False])
def test_tensor_cores_take_operands_cast_before_the_product_or_after(before):
    a, b = ms.placeholder((20, 40), "float16", "A"), ms.placeholder((40, 24), "float16", "B")
    k = ms.reduce_axis(40, "k")

    def term(i, j):
        if before:
            return a[i, k].astype("float32") * b[k, j].astype("float32")
        return (a[i, k] * b[k, j]).astype("float32")

    workload = ms.Workload([a, b], ms.compute((20, 24), lambda i, j: ms.sum(term(i, j), k), "C"))
    assert "mma.sync" in assert_emulates(decided(workload).schedule).source("ptx")


def test_k_is_sliced_across_the_block_where_results_are_few():
    s = decided("matmul(m=32, n=32, k=512)", k_blocks=1).schedule
    assert s["C.gemm"].gemm.is_k_sliced
    assert_emulates(s)


@pytest.mark.parametrize("workload", ["softmax(m=300, n=200)", "layer_norm(m=70, n=384)"])
def test_a_rows_reductions_and_their_consumer_are_one_launch(workload):
    s = decided(workload, lanes=64).schedule
    assert len(plan.launches(s.nests)) == 1
    assert "shfl.sync" in assert_emulates(s).source("ptx")


def test_a_gather_too_large_for_shared_memory_is_left_uncached():
    table, rows = ms.placeholder((100_000, 4), name="T"), ms.placeholder(6, "int32", "rows")
    w, k = ms.placeholder((4, 5), name="W"), ms.reduce_axis(4, "k")
    c = ms.compute((6, 5), lambda i, j: ms.sum(table[rows[i], k] * w[k, j], k), "C")
    for rules in ("legacy", "default"):
        assert_emulates(decided(ms.Workload([table, rows, w], c), rules).schedule)


@pytest.mark.parametrize("rules", ["default", "legacy"])
def test_graphs_of_several_contractions_emulate(rules):
    x, w = ms.placeholder((18, 20), name="X"), ms.placeholder((20, 20), name="W")
    k, j = ms.reduce_axis(20, "k"), ms.reduce_axis(18, "j")
    q = ms.compute((18, 20), lambda i, d: ms.sum(x[i, k] * w[k, d], k), "Q")
    scores = ms.compute((18, 18), lambda i, n: ms.sum(q[i, k] * q[n, k], k), "S")
    top = ms.compute(18, lambda i: ms.max(scores[i, j], j), "top")
    p = ms.compute((18, 18), lambda i, n: scores[i, n] - top[i], "P")
    mixed = ms.compute((18, 20), lambda i, d: ms.sum(p[i, j] * x[j, d], j), "M")
    y = ms.compute((20, 18), lambda d, i: mixed[i, d] + q[i, d], "Y")
    rng = np.random.default_rng(0)
    for outputs in ([y], [y, scores, mixed]):
        for _ in range(max(SCHEDULES // 5, 2)):
            space = ms.Space(ms.Workload([x, w], outputs), TARGETS[0], rules)
            assert_emulates(any_choices(space, rng).schedule)


def test_a_users_rules_get_the_gpus_postprocessors():
    def too_many(draft):
        draft.schedule["C"].bind("i", "threadIdx.x")

    assert "blockIdx.x" in str(ms.Space("GMM:0", TARGETS[0], [R.AutoInline()]).replay({}).schedule)
    rejection = ms.Space("matmul(m=2000, n=4, k=4)", TARGETS[0], [too_many]).replay({}).rejection
    assert "2000 threads" in rejection and "1024" in rejection
    with pytest.raises(ms.InputError, match="for CUDA targets"):
        ms.Space("GMM:0", "x86-avx2", R.DEFAULT_CUDA).replay({})


@pytest.mark.parametrize(
    ("primitive", "cause"),
    [
        (lambda c: c.bind("i", "vthread"), "16 virtual threads; the limit is 8"),
        (lambda c: c.vectorize("j"), "32 bytes in a vector; the limit is 16"),
    ],
)
def test_the_verifier_names_what_it_rejects(primitive, cause):
    rules = R.RuleSet([lambda draft: primitive(draft.schedule["C"])], [R.VerifyGPUCode()])
    assert cause in ms.Space("matmul(m=16, n=8, k=4)", TARGETS[0], rules).replay({}).rejection


@pytest.mark.parametrize("rules", ["default", "legacy"])
def test_mutants_are_legal_and_traces_make_a_round_trip(rules):
    rng = np.random.default_rng(0)
    for workload in ("GRP:0", "SFM:0", HALVES[6], "transpose((64, 80))"):
        space = ms.Space(workload, TARGETS[0], rules)
        candidate = space.sample(rng)
        for _ in range(8):
            candidate = space.mutate(candidate, rng)
            s = candidate.schedule
            assert candidate.rejection is None
            assert str(ms.Schedule.from_json(workload, s.trace.to_json())) == str(s)
        exec(s.trace.as_python(), scope := {"s": ms.Schedule(workload)})
        assert ms.build(scope["s"], TARGETS[0]).fingerprint == ms.build(s, TARGETS[0]).fingerprint
