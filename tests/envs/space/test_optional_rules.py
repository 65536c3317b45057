"""The rules that prefetch, separate rows and roll buffers."""

from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from support import assert_right, programs
from support.shapes import EVERY_SHAPE

DEFAULT = ms.rules.DEFAULT
OPTIONAL = {
    "prefetch": ms.rules.PrefetchOperands(),
    "set_axis_separators": ms.rules.SeparateRows(),
    "rolling_buffer": ms.rules.RollBuffers(),
}


@pytest.mark.parametrize("primitive", OPTIONAL)
def test_a_rule_applies_its_primitive_and_rejects_nothing(primitive):
    rules, rng = (
        replace(DEFAULT, rules=(*DEFAULT.rules, OPTIONAL[primitive])),
        np.random.default_rng(0),
    )
    larger = ["matmul(m=70, n=200, k=128)", "depthwise_conv2d(h=20, w=20, c=24, padding=1)"]
    using = []
    for workload in [*EVERY_SHAPE, *larger * 10, programs.recurrent(), programs.blurs(30, 70)]:
        space = ms.Space(workload, rules=rules)
        candidate = space.build(lambda each: each.choices[rng.integers(len(each.choices))])
        assert candidate.rejection is None, workload
        using += [candidate] * (primitive in candidate.schedule.trace.as_python())
    assert len(using) >= 3
    for candidate in using[:: len(using) // 3]:
        assert_right(candidate.schedule)


def diamond():
    x = ms.placeholder((2, 90, 21, 5), name="X")
    a = ms.compute(x.shape, lambda n, y, w, c: ms.exp(x[n, y, w, c]), "A")
    b = ms.compute(
        (2, 44, 21, 5), lambda n, y, w, c: a[n, 2 * y, w, c] - a[n, 2 * y + 2, w, c], "B"
    )

    def last(n, y, w, c):
        above = ms.if_then_else(y > 0, b[n, y - 1, w, c], 0)
        return above + b[n, y, w, c] * a[n, 2 * y + 1, w, c]

    return ms.Workload([x], [ms.compute(b.shape, last, "C")])


@pytest.mark.parametrize(("workload", "count"), [(programs.blurs(67, 150), 2), (diamond(), 2)])
def test_a_chain_of_stencils_rolls_under_the_default_rules(workload, count):
    space, heights = ms.Space(workload, replace(ms.target("cpu"), cores=2)), []

    def choose(decision):
        heights.extend(decision.choices if decision.name.endswith(".roll") and not heights else ())
        return decision.choices[-1]

    decisions = space.build(choose).decisions
    name = next(each for each in decisions if each.endswith(".roll"))
    for height in heights[1:]:
        candidate = space.replay(decisions | {name: height}, np.random.default_rng(0))
        assert str(candidate.schedule).count("rolling") == count
        assert_right(candidate.schedule)
    assert len(heights) > 2
