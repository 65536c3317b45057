"""Workload strings as people type them."""

import ast
import random
from collections.abc import Sequence

import pytest

import metaschedule as ms
from metaschedule.workloads.operators.registry import OPERATORS
from metaschedule.workloads.syntax import parse_call

CONV = "conv2d(8, 8, 3, 4, {})"


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        *[(CONV.format(f"kernel={e}"), CONV.format("kernel=(3, 5)"))
          for e in ("3x5", "3 × 5", "3X5", "'3x5'", "[3,5]", "('3', 5.0)", '"(3, 5)"')],
        (CONV.format("padding=0x1"), CONV.format("padding=(0, 1)")),
        (CONV.format("padding=0x10"), CONV.format("padding=(0, 10)")),
        ("conv2d(8x9, 3, 4, 1x3)", "conv2d(8, 9, 3, 4, (1, 3))"),
        ("softmax(512x256)", "softmax(m=512, n=256)"),
        ("matmul(4x5x6)", "matmul(m=4, n=5, k=6)"),
        ("transpose(512x256)", "transpose((512, 256))"),
        ("einsum(\u2018ij,jk\u2019, 2x3, 3x4)", "einsum('ij,jk', (2, 3), (3, 4))"),
        *[(f"softmax(m={e},n=8)", "softmax(m=1024, n=8)")
          for e in ("1,024", "1_024", "01024", "1.024e3", "1024.0", "+1024", "'1,024'",
                    "\u201c1024\u201d", "\uff11\uff10\uff12\uff14", "1024\u200b")],
        ("softmax(m=2, n=128,256)", "softmax(m=2, n=128256)"),
        ("elementwise(shape=1,000,000)", "elementwise(shape=1000000)"),
        ("matmul(8,128,256)", "matmul(m=8, n=128, k=256)"),
        ("transpose((8,128))", "transpose((8, 128))"),
        *[(f"matmul(2, 3, 4, transpose_a={e})", f"matmul(2, 3, 4, transpose_a={clean})")
          for clean, all_typed in [(True, ["'true'", '"True"', "yes", "'ON'"]), (False, ["No"])]
          for e in all_typed],
        ("layer_norm(2, 3, epsilon='1e-3')", "layer_norm(2, 3, epsilon=0.001)"),
        ("softmax(m=2 n=3)", "softmax(2, 3)"),
        ("softmax(m: 2; n: 3)", "softmax(2, 3)"),
        ("softmax\uff08m\uff1d2\uff0cn\uff1d3\uff09", "softmax(2, 3)"),
        ("\u201csoftmax(2, 3)\u201d", "softmax(2, 3)"),
        ("'SFM:0'", "SFM:0"),
    ],
)  # fmt: skip
def test_what_is_plain_is_taken(typed, clean):
    assert (ms.workload(typed), ms.workload(typed).name) == (
        ms.workload(clean),
        ms.workload(clean).name,
    )


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("512x512", "must start with the name of an operator"),
        ("softmax(m=512x512, n=2)", "m takes one integer, and 512x512 is 2 of them"),
        ("softmax(m=0x10, n=2)", "m takes one integer"),
        ("batch_matmul(64x32, 32x16)", "takes one integer, and 32x16"),
        ("matmul(512x512)", "missing a required argument: 'k'"),
        ("softmax(m=0xFF, n=2)", "0xFF is not a decimal number"),
        ("softmax(m=0b11, n=2)", "0b11 is not a decimal number"),
        ("softmax(m=4k, n=2)", "4k is not a decimal number"),
        ("softmax(m=2*512, n=2)", r"arithmetic such as '\*'"),
        ("softmax(m=2.000, n=2)", "could be 2 or 2000"),
        ("softmax(m=1.024, n=2)", "m must be an integer, got 1.024"),
        ("softmax(m=1e300, n=2)", "m must be an integer"),
        ("softmax(m=\u22122, n=2)", "m must be positive"),
        ("softmax(m=1 024, n=2)", "'024' where a comma"),
        ("matmul(1,024, 8)", "1,024 could be one number or two"),
        ("elementwise(shape=64,128)", r"write shape=64128 or shape=\(64, 128\)"),
        (CONV.format("kernel=3,3"), r"comes after the named argument kernel.*kernel=\(1, 2\)"),
        ("softmax(m=2, n=3", r"a closing '\)' is missing"),
        ("transpose([2, 3)", r"where a comma or a closing '\]' should be"),
        ("softmax m=2, n=3", r"where the '\(' before the arguments should be"),
        ("softmax(m=2, n=3))", "goes on after its closing"),
        ("softmax(m=, n=3)", "',' where a value should be"),
        ("softmax(2, 3, dtype='float16)", "quotation mark ' has no partner"),
        ("einsum(ij->i, 2x3)", "subscripts must be in quotes"),
        (r"einsum('\x', 2x3)", "no valid escape"),
    ],
)
def test_the_rest_is_refused_with_its_cause(typed, cause):
    with pytest.raises(ms.InputError, match=cause):
        ms.workload(typed)


def test_a_users_operator_gets_values_of_the_types_that_it_declares(monkeypatch):
    def mine(n: int, sizes: Sequence[int], word: str, scale: float, bare, flag=False):
        got.extend([n, sizes, word, scale, bare, flag])
        return ms.Workload.from_json(ms.workload("softmax(2, 3)").to_json())

    got = []
    monkeypatch.setitem(OPERATORS, "mine", mine)
    ms.workload("mine(1e3, 2x3, yes, 1e3, bare='8', flag=yes)")
    assert repr(got) == repr([1000, (2, 3), "yes", 1000.0, "8", True])


def test_pythons_literals_mean_what_they_do_in_python():
    rng = random.Random(0)
    atoms = [0, 7, 128, -256, 10**20, 2.5, -1e-5, 1e30, True, None, "", "a'b", 'É "\\\n#', "1,024"]

    def value(depth):
        if depth and rng.random() < 0.4:
            return tuple(value(depth - 1) for _ in range(rng.randrange(4)))
        return rng.choice(atoms)

    for _ in range(500):
        first, second = (repr(value(3)).replace(", ", rng.choice([",", ", "])) for _ in range(2))
        call = parse_call(f"f({first},({second}), k={second},)")
        expected = [ast.literal_eval(each) for each in (first, second, second)]
        assert repr([*call.positional, call.named["k"]]) == repr(expected)
