"""What `ScheduleTools.apply` accepts and refuses."""

import random
import re

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.imitation import imitation

MATMUL, DENSE = "matmul(m=64, n=48, k=32)", "dense(m=20, n=24, k=16)"
TARGET = "x86-avx2"


def tools_for(workload=MATMUL, target=TARGET):
    return ms.ScheduleTools(workload, target, reward="model")


def applied(text, workload=MATMUL):
    tools = tools_for(workload)
    assert (result := tools.apply(text)).startswith("Applied"), result
    return tools.schedule


def offered(refusal):
    return refusal.partition("Some legal calls:\n")[2].splitlines()


@pytest.mark.parametrize(
    "text",
    [
        'C.split("i", 8)',
        "s['C'].split('i', factor=8)",
        's["C"].split(loop="i", factors=[8])',
        "s[C].split(i, nparts=8)",
        "  c . SPLIT ( I , Factor = 8 , ) ;\r\n",
        "sch.C.split(axis=i, factor: '8')",
        '"C".split("i", 8.0)',
        "C.split(i, factors=[None, 8])",
        "C.split(i, (8,))",
        's.split("C", "i", 8)',
        "split(i, 8)",
        "split(c, I, 8)",
        "split(stage=C, loop=i, factor=8)",
        'io, ii = s["C"].split("i", 8)  # don\'t stop\nprint(s)',
        'c = s["C"]\n(a, b) = c.split(\n  "i",  # rows\n  8\n)',
        "C.split(\u201ci\u201d, 8) // it's a comment",
        "\uff23.split\uff08i\uff0c8\uff09\u200b",
        '`C.split("i", 8)`',
        '```C.split("i", 8)```',
        'Let\'s tile it:\r\n```python\r\nC.split("i", 8)\r\n```\r\nThat should help (a lot).',
        '```py\nC.split("i", 8)',
        'C.split("i", 8)\n```',
        '1. C.split("i", 8)',
        '- C.split("i", 8)',
        '>>> C.split("i", 8)',
        r"# rows\nC.split(\"i\", 8)\n",
    ],
)
def test_a_split_as_it_may_be_typed(text):
    assert applied(text).trace.as_python() == "s['C'].split('i', factor=8)"


@pytest.mark.parametrize(
    ("text", "python"),
    [
        ("C.tile(i, j, 4, 8)", 's["C"].tile("i", "j", 4, 8)'),
        ("C.split(i, 100)", 's["C"].split("i", 64)'),
        ("C.split(i, [100, 8])", 's["C"].split("i", factors=[8, 8])'),
        ("C.reorder([k, i])", 's["C"].reorder("k", "i")'),
        ("C.fuse(i); C.parallel(i.j)", 's["C"].parallel(s["C"].fuse("i", "j"))'),
        ("C.split(j, [2, 4]).unroll(j_2)", 's["C"].unroll(s["C"].split("j", factors=[2, 4])[2])'),
        ("C.split(k, 4), C.rfactor(k_1, axis=2)", 's.rfactor("C", s["C"].split("k", 4)[1], 2)'),
        ("C.cache(C)", 's.cache_write("C", "global")'),
        ("s.cacheRead(B)", 's.cache_read("B", "global", "C")'),
        ("C.cache_read(b); B.global.inline()", "pass"),
        (
            "w = C.cache_write(LOCAL); s[w].compute_at(stage=C, loop=i)",
            'w = s.cache_write("C", "local"); s[w].set_scope("global"); s[w].compute_at("C", "i")',
        ),
        *[
            (f"C.cache(B); {each}", 's[s.cache_read("B", "global", "C")].transform_layout(LAYOUT)')
            for each in (
                "B.global.pack(ax1, 8, ax0)",
                's["B.global"].transform_layout(lambda i, j: (j // 8, i, j % 8))',
                "B.global.transform_layout(index_map=lambda k,n:[(n//8),k,(n)%8])",
            )
        ],
    ],
)  # fmt: skip
def test_a_call_means_what_it_does_in_python(text, python):
    expected = ms.Schedule(MATMUL)
    exec(python, {"s": expected, "LAYOUT": lambda i, j: (j // 8, i, j % 8)})
    assert str(applied(text)) == str(expected)


def test_a_loop_is_not_mistaken_for_a_stage_in_another_case():
    x = ms.placeholder((8,), name="X")
    workload = ms.Workload([x], [ms.compute((8,), lambda y: x[y] + 1, "Y")])
    for text in ("split(y, 2)", "split(Y, y, 2)"):
        assert applied(text, workload)["Y"].loops == ["y_0", "y_1"]


def test_variables_last_until_they_are_undone():
    tools = tools_for()
    tools.apply("outer, inner = C.split(j, 8)")
    assert "in vectorize(8)" in tools.apply("C.vectorize(inner)")
    tools.undo(), tools.undo()
    assert "'inner' is no loop of C" in tools.apply("C.split(j, 8); C.vectorize(inner)")


def test_the_reply_names_what_is_new_and_what_had_no_effect():
    reply = tools_for().apply("C.split(i, [2, 4]); C.cache(A, shared); C.decompose_reduction(k)")
    assert "New loops of C: i_0, i_1, i_2." in reply
    assert "New stage A.shared, with the loops ax0, ax1." in reply
    assert "No effect: C.decompose_reduction(k)." in reply
    assert "A.shared: global buffer" in reply and "77 moves" in reply


@pytest.mark.parametrize("name", ["s", "s.x", "/block.0/Add", "12", 'a"b\\', "é", "x²", "lambda"])
def test_any_stage_can_be_named(name):
    x, k = ms.placeholder((8, 8), name="X"), ms.reduce_axis(8, name="k")
    workload = ms.Workload([x], [ms.compute((8,), lambda i: ms.sum(x[i, k], axis=k), name=name)])
    for line in offered(tools_for(workload).apply("?")):
        assert applied(line, workload).trace.steps
    schedule = ms.Schedule(workload)
    schedule[schedule.rfactor(name, "k")].split("i", 2)
    assert str(applied(schedule.trace.as_python(), workload)) == str(schedule)


@pytest.mark.parametrize("workload", ms.dataset("test")[::3], ids=str)
def test_a_default_schedules_trace_applies_as_it_stands(workload):
    space, model = ms.Space(workload, TARGET), ms.CostModel.pretrained(TARGET)
    schedule, tools = space.sample(np.random.default_rng(0)).schedule, tools_for(workload)
    for step in schedule.trace:
        assert (reply := tools.apply(str(step))).startswith("Applied"), reply
    whole = applied(schedule.trace.as_python(), workload)
    imitated = imitation(Game(workload, space.target), schedule).schedule
    assert str(whole) == str(tools.schedule)
    assert len(set(model.predict([whole, imitated]))) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no call"),
        ("Sure! I will tile it.", "expected a call such as"),
        ('C.split("i", 8', "expected a comma or `)`"),
        ('C.split("i, 8)', "ends with a quotation mark"),
        ("C.split(i, 4 * 2)", "found `* 2)`"),
        ("C.split(i, 2⁴)", "found `^4)`"),
        ("C.split(i, 2.5)", "expected a name or an integer"),
        ("C.split(factor=8, i)", "expected the name of an argument"),
        ("C.split(i, factor=2, factor=4)", "given twice"),
        ("C.split(loop=i, axis=j, factor=4)", "given twice"),
        ("C.split(i, size=8)", "split takes loop, factor, nparts, factors"),
        ("C.split(x, 8)", "'x' is no loop of C; choose from i, j, k"),
        ("C.split(i, 0)", "factor must be positive"),
        ("C.split(i, True)", "factor must be an integer"),
        ("C.split(i, [10000000000, 2])", "far more than the 64 iterations of i"),
        ("D.split(i, 8)", "'D' is no stage; choose from C"),
        ("A.split(i, 8)", "A is an input"),
        ("a, b, c = C.split(i, 8)", "it returns 2 names (i_0, i_1), but has 3 variables"),
        ("C.vectorize(k)", "it is a reduction loop"),
        ("C.fuse(k)", "k is the innermost loop"),
        ("C.split(i, 8); C.unroll(i)", "call 2 of 2, `C.unroll(i)`: 'i' is no loop"),
        ("C.unroll(i); C.unroll(j)", "the limit is 1025"),
        ("C.reorder(j, i); C.reorder(i, j)\n" * 41, "at most 80 moves"),
        ("C.bind(i, blockIdx.x)", "has no bind"),
        ("C.tensorize(i, mma)", "the open space has no tensorize"),
        ("C.cache(B); B.global.transform_layout(lambda i, j: (i * 2, j))", "expected a comma"),
        ("C.cache(B); B.global.transform_layout(lambda i, j: (i // 0, j))", "must be positive"),
        ("C.cache(B); B.global.transform_layout(lambda i, j: (i, k))", "k is not an argument"),
        ("C.cache(B); B.global.transform_layout(lambda i, i: (i, i))", "the same name"),
        ("C.cache(B); B.global.transform_layout(lambda i: (i,))", "takes 2 indices"),
        ("C.cache(B); B.global.transform_layout(swap)", "a layout is a lambda"),
        ("C.cache(B); B.global.pack(ax0, 999999999999999999)", "Refused"),
        ("measure()", "measure is a tool of its own"),
        ("reset()", "there is no primitive reset"),
        ("C.__init__(1, 2)", "there is no primitive __init__"),
        ("C._schedule.graph = 1", "expected a call"),
        ('s = ms.Schedule("matmul(m=1, n=1, k=1)")', "'ms' is no stage"),
        ("C.split(i, len(s.stages))", "expected a comma"),
        (None, "must be one string, not NoneType"),
        (b"C.split(i, 8)", "must be one string, not bytes"),
        (["C.split(i, 8)"], "must be one string, not list"),
        ("x" * 10**7, "the limit is 50,000"),
        ("C.fuse(i, j)\n" * 501, "more than 500 calls"),
        ("C.split(" + "(" * 40_000, "expected a name or an integer"),
        ("C.transform_layout(lambda i: " + "(" * 40_000, "expected an index"),
        ("C.reorder(" + "i," * 20_000, "more than 64 items"),
        ("C.split(i, " + "9" * 40_000 + ")", "expected a name or an integer"),
        ("C.split(" + "i" * 40_000 + ", 8)", "is no loop"),
        ("C.split(i, " + "x" * 40_000 + ")", "must be an integer"),
        ("a," * 20_000 + " = C", "more than 64 variables"),
        ("a " * 20_000, "expected a call"),
        ("`" * 40_000, "has no call"),
        ("C.split('\ud800\0\x1b', 8)", "is no loop"),
    ],
    ids=lambda each: ascii(each)[:40],
)
def test_a_refusal_gives_its_cause_and_legal_calls_and_changes_nothing(text, cause):
    tools = tools_for()
    reply = tools.apply(text)
    assert reply.startswith("Refused") and cause in reply and len(reply.encode()) < 1500
    assert 'C.split("i", 8)  # 1 to 64' in offered(reply)
    assert not tools.schedule.trace.steps and tools.undo().startswith("Refused")


def test_typed_code_is_not_run(tmp_path):
    code = f"open({str(tmp_path / 'file')!r}, 'w')"
    for text in (code, f"C.split(i, {code})", f"C.transform_layout(lambda i, j: ({code}, j))"):
        assert tools_for().apply(text).startswith("Refused")
    assert not list(tmp_path.iterdir())


def test_with_no_moves_left_a_refusal_says_so():
    tools = tools_for()
    assert "0 moves" in tools.apply("C.reorder(j, i); C.reorder(i, j)\n" * 40)
    assert "No moves are left" in tools.apply("C.split(i, 8)")
    assert "80 moves" in tools.undo()


PIECES = [
    *"()[],.;:='\"#\\`\n -%01", "//", "lambda a, b: (", "None", "factor=", "nparts=", "999", "-1",
    "s[", "C", "B", "i", "k", "local", "ax0", "[2, 3]", "[]", "cache_read", "cache_write", "tile",
    "transform_layout", "compute_root", "reverse_compute_inline", "pack", "rfactor", "set_scope",
    "unroll", "split", "fuse", "lambda a, b: (b // 3, a, b % 3)", "lambda a, b: (a % 2, b)",
]  # fmt: skip


def mutated(text, rng):
    tokens = re.findall(r'"[^"]*"|\w+|.', text.partition("  #")[0])
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.randint(0, 1)] = [rng.choice([*PIECES, *tokens * 3])]
    return "".join(tokens)


@pytest.mark.parametrize(
    ("workload", "target"),
    [(DENSE, "cpu"), ("softmax(12x20)", "cpu"), (MATMUL, "cpu"), (DENSE, "cuda:sm_80")],
)
def test_a_random_walk_among_offered_and_mangled_calls(workload, target, seed=0):
    """Every offered call works, no text raises, and the end is a correct, open schedule."""
    rng, tools = random.Random(seed), tools_for(workload, target)
    lines = offered(tools.apply("?"))
    for _ in range(16):
        for line in lines:
            assert (reply := tools.apply(line)).startswith("Applied"), reply
            tools.undo()
        before, refusal = tools.schedule.trace, tools.apply("?")
        for text in [mutated(rng.choice(lines), rng) for _ in range(24)]:
            if (reply := tools.apply(text)).startswith("Refused"):
                refusal = reply
            else:
                tools.undo()
            assert tools.schedule.trace == before and len(refusal) < 3000
        assert tools.apply(rng.choice(offered(refusal))).startswith("Applied")
        lines = offered(tools.apply(rng.choice(lines).partition("(")[0] + "(1, 1, 1, 1, 1, 1)"))
    schedule = tools.schedule
    assert ms.Space(workload, target, "open").imitate(schedule)
    if target == "cpu":
        assert ms.measure([schedule])[0].ok
