"""Each primitive changes the code and keeps the values; each refusal changes nothing."""

import pickle

import pytest

import metaschedule as ms
from support import assert_right

DENSE = "dense(m=20, n=37, k=12)"  # C, biased, relu


def packed(s, index_map):
    s[s.cache_read("B", "global", ["C"])].transform_layout(index_map)


CHANGES = {
    "split": lambda s: s["C"].split("j", factor=8),
    "nparts": lambda s: s["C"].split("k", nparts=5),
    "factors": lambda s: s["C"].split("j", factors=[3, 4]),
    "fuse": lambda s: s["C"].fuse("i", "j"),
    "fuse with a reduction": lambda s: s["C"].reorder(
        *s["C"].split(s["C"].fuse("j", "k"), 5)[::-1]
    ),
    "reorder": lambda s: s["C"].reorder("k", "i"),
    "tile": lambda s: s["C"].tile("i", "j", 6, 16),
    "parallel": lambda s: s["C"].parallel("j"),
    "vectorize around a reduction": lambda s: s["C"].vectorize("j"),
    "vectorize a strided loop": lambda s: s["relu"].vectorize("i"),
    "unroll": lambda s: s["C"].unroll("k"),
    "unroll by a factor": lambda s: s["C"].unroll("k", factor=5),
    "compute_at": lambda s: s["C"].compute_at("biased", "i"),
    "compute_inline": lambda s: s["biased"].compute_inline(),
    "reverse_compute_at": lambda s: s["biased"].reverse_compute_at("C", "j"),
    "reverse_compute_inline": lambda s: s["relu"].reverse_compute_inline(),
    "decompose_reduction": lambda s: s["C"].decompose_reduction("j"),
    "set_scope": lambda s: s["C"].set_scope("local"),
    "cache_read": lambda s: s.cache_read("A", "shared", ["C"]),
    "cache_write": lambda s: s.cache_write("relu", "local"),
    "rfactor": lambda s: s.rfactor("C", "k", factor_axis=1),
    "packing": lambda s: packed(s, lambda k, j: (j // 8, k, j % 8)),
    "packing twice split": lambda s: packed(s, lambda k, j: (j // 16, j // 4 % 4, k, j % 4)),
    "packing fused": lambda s: packed(s, lambda k, j: ((j * 12 + k) // 7, (j * 12 + k) % 7)),
    "packing with gaps": lambda s: packed(s, lambda k, j: (11 - k, 2 * j + 1)),
    "layout of a reduction": lambda s: s["C"].transform_layout(lambda i, j: (j, i // 3, i % 3)),
    "vectorize around a stage": lambda s: (
        s["C"].compute_at("biased", "j"),
        s["biased"].vectorize("j"),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_primitive_changes_the_code_and_makes_a_round_trip(change):
    s = ms.Schedule(DENSE)
    plain = ms.build(s).source("llvm")
    CHANGES[change](s)
    code = ms.build(s).source("llvm")
    assert code != plain
    assert_right(s)
    scope = {"s": ms.Schedule(DENSE)}
    exec(s.trace.as_python(), scope)
    for twin in (
        scope["s"],
        ms.Schedule.from_json(DENSE, s.trace.to_json()),
        pickle.loads(pickle.dumps(s)),
    ):
        assert twin.trace == s.trace
        assert ms.build(twin).source("llvm") == code


def nothing(s):
    pass


REFUSALS = [
    (nothing, lambda s: s["X"], "no stage 'X'"),
    (nothing, lambda s: s["A"], "A is an input"),
    (lambda s: s["biased"].compute_inline(), lambda s: s["biased"], "has been inlined"),
    (nothing, lambda s: s["C"].split("x", 2), "no loop 'x'; its loops are: i, j, k"),
    (nothing, lambda s: s["C"].split("i", 0), "factor must be positive"),
    (nothing, lambda s: s["C"].split("i", 2.5), "must be an integer"),
    (nothing, lambda s: s["C"].split("i", 2, 2), "exactly one of"),
    (nothing, lambda s: s["C"].tile("i", "x", 2, 2), "no loop 'x'"),
    (nothing, lambda s: s["C"].fuse("i", "k"), "adjacent"),
    (nothing, lambda s: s["C"].reorder(["j", "i"]), "has no loop"),
    (nothing, lambda s: s["C"].reorder("i", "i"), "named twice"),
    (lambda s: s["C"].parallel("i"), lambda s: s["C"].split("i", 2), "already parallel"),
    (nothing, lambda s: s["C"].compute_inline(), "is a reduction"),
    (nothing, lambda s: s["biased"].reverse_compute_inline(), "C is a reduction"),
    (nothing, lambda s: s["C"].compute_at("relu", "i"), "consumer biased is outside"),
    (nothing, lambda s: s["C"].compute_at("C", "i"), "inside itself"),
    (nothing, lambda s: s["biased"].reverse_compute_at("C", "k"), "not finished"),
    (nothing, lambda s: s["relu"].reverse_compute_at("C", "i"), "does not read C"),
    (
        lambda s: s["biased"].reverse_compute_at("C", "j"),
        lambda s: s["C"].reorder("k", "j"),
        "not finished",
    ),
    (
        lambda s: s["biased"].reverse_compute_at("C", "j"),
        lambda s: s["C"].fuse("j", "k"),
        "not finished",
    ),
    (
        lambda s: s["C"].compute_at("biased", "i"),
        lambda s: s["biased"].compute_inline(),
        "move it first",
    ),
    (
        lambda s: s["C"].decompose_reduction("j"),
        lambda s: s["C"].reorder("k", "j"),
        "inside the reduction loop k",
    ),
    (nothing, lambda s: s["relu"].decompose_reduction("i"), "no reduction"),
    (nothing, lambda s: s.rfactor("C", "i"), "no reduction loop"),
    (nothing, lambda s: s.rfactor("C", "k", 3), "factor_axis must be from -3 to 2"),
    (nothing, lambda s: s.cache_read("A", "local", ["relu"]), "relu reads biased"),
    (nothing, lambda s: s.cache_write("C", "texture"), "unknown scope"),
    (nothing, lambda s: s["relu"].set_scope("local"), "is an output"),
    (nothing, lambda s: s["relu"].transform_layout(lambda i, j: (j, i)), "is an output"),
    (nothing, lambda s: s["C"].transform_layout(lambda i, j: (i, j // 2)), "loses j"),
    (nothing, lambda s: s["C"].transform_layout(lambda i, j: i + j), "its own place"),
    (nothing, lambda s: s["C"].transform_layout(lambda i, j: (i * j, j)), "splits, permutations"),
    (nothing, lambda s: s["C"].transform_layout(lambda i: i), "takes 2 indices"),
]


@pytest.mark.parametrize(("prepare", "attempt", "message"), REFUSALS)
def test_a_refusal_changes_nothing(prepare, attempt, message):
    s = ms.Schedule(DENSE)
    prepare(s)
    before = str(s), s.trace
    with pytest.raises(ms.ScheduleError, match=message):
        attempt(s)
    assert (str(s), s.trace) == before


def test_a_consumer_cannot_follow_what_it_reads_across_tiles():
    s = ms.Schedule("conv1d(w=20, ci=2, co=2, padding=1)")
    with pytest.raises(ms.ScheduleError, match="what other iterations compute"):
        s["conv"].reverse_compute_at("pad", s["pad"].loops[1])
    s = ms.Schedule("softmax(m=4, n=8)")
    with pytest.raises(ms.ScheduleError, match="each need the other first"):
        s["Y"].reverse_compute_at("exp", "i")
    s["sum"].reverse_compute_at("exp", "i")
    s["Y"].compute_root()
    assert_right(s)


def test_an_error_marks_the_loop_and_lists_the_alternatives():
    s = ms.Schedule(DENSE)
    with pytest.raises(ms.ScheduleError) as caught:
        s["biased"].reverse_compute_at("C", "k")
    s["C"].split("k", 2)  # the message is of the schedule as it was
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert "for k in range(12):  # <<<" in lines
    assert lines[-2:] == [f"s['biased'].reverse_compute_at('C', '{loop}')" for loop in "ij"]


def test_the_loop_nest_as_text():
    s = ms.Schedule("dense(m=20, n=32, k=12, bias=false)")
    io, jo, ii, ji = s["C"].tile("i", "j", 6, 16)
    s["C"].reorder(io, jo, "k", ii, ji)
    s["C"].vectorize(ji)
    s["C"].parallel(io)
    s["relu"].reverse_compute_at("C", jo)
    assert str(s).splitlines() == [
        "# C: global buffer of 6 × 16 float32",
        "for i_0 in parallel(4):",
        "  for j_0 in range(2):",
        "    for k in range(12):",
        "      for i_1 in range(6):",
        "        for j_1 in vectorize(16):",
        "          if i_0 * 6 + i_1 < 20:",
        "            C[i_0 * 6 + i_1, j_0 * 16 + j_1]"
        " += A[i_0 * 6 + i_1, k] * B[k, j_0 * 16 + j_1]",
        "    # relu",
        "    for i in range(6):",
        "      for j in range(16):",
        "        if i_0 * 6 + i < 20:",
        "          relu[i_0 * 6 + i, j_0 * 16 + j] = max(C[i_0 * 6 + i, j_0 * 16 + j], 0)",
    ]


def test_a_copy_goes_its_own_way():
    s = ms.Schedule(DENSE)
    s["C"].split("i", 4)
    twin, before = s.copy(), str(s)
    twin["C"].compute_at("biased", "i")
    assert (str(s), len(s.trace), len(twin.trace)) == (before, 1, 2)
    assert twin["C"].extents["i_0"] == 1 and s["C"].extents["i_0"] == 5


def test_the_gemm_view():
    s = ms.Schedule("conv2d(h=5, w=5, ci=2, co=4, n=2)")
    assert "".join(s["conv"].gemm_kinds.values()) == "MMMNKKK"
    s["conv"].split("o", 2)
    s["conv"].fuse("n", "h")
    s["conv"].fuse("w", "o_0")
    assert list(s["conv"].gemm_kinds.values()) == ["M", None, "N", "K", "K", "K"]
    assert "".join(ms.Schedule("TBG:0")["C"].gemm_kinds.values()) == "BBMNK"
    assert "".join(ms.Schedule("DEP:0")["conv"].gemm_kinds.values()) == "MMMBKK"
    with pytest.raises(ms.ScheduleError, match="no contraction"):
        _ = ms.Schedule("SFM:0")["sum"].gemm_kinds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read the trace"),
        ("[]", "no `format`"),
        ('{"format": 2, "steps": []}', "newer release"),
        ('{"format": 1, "steps": [["__init__", null, [], {}]]}', "no primitive"),
        ('{"format": 1, "steps": [["split", "C", [], {"size": 1}]]}', "bad arguments"),
        ('{"format": 1, "steps": [["split", "C", ["x", 2], {}]]}', "no loop 'x'"),
    ],
)
def test_bad_traces(text, message):
    with pytest.raises(ms.Error, match=message):
        ms.Schedule.from_json(DENSE, text)


def test_too_much_unrolling_is_refused():
    s = ms.Schedule("matmul(m=64, n=64, k=64)")
    for loop in "ijk":
        s["C"].unroll(loop)
    with pytest.raises(ms.ScheduleError, match="the limit is 16384"):
        ms.build(s)
