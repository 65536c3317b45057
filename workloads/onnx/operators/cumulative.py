"""Running sums, products and log-sum-exps along an axis.

Floats are accumulated in float64, so that a long run is as accurate as a short one. A long axis is
cut into blocks, which advance side by side, and each is then joined to the total before it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from metaschedule.codegen import affine
from metaschedule.codegen.language.dtypes import FLOATS
from metaschedule.codegen.language.expr import Expr, const
from metaschedule.codegen.language.recurrence import scan
from metaschedule.codegen.language.tensor import placeholder
from metaschedule.workloads.onnx.graph import Node
from metaschedule.workloads.onnx.operators.functions import log_add_exp
from metaschedule.workloads.onnx.operators.movement import bordered, strip
from metaschedule.workloads.onnx.operators.registry import Kind, register
from metaschedule.workloads.onnx.views import Point, View

BLOCK, LONGEST_RUN = 256, 1024  # steps
Combine = Callable[[Expr, Expr], Expr]
_COMBINES: dict[str, tuple[Combine, float]] = {  # each with its identity
    "CumSum": (operator.add, 0),
    "CumProd": (operator.mul, 1),
    "LogCumSumExp": (log_add_exp, -math.inf),
}


def _padded(x: View, before: int, steps: int, identity: Expr) -> View:
    return bordered(x, [before, *[0] * len(x.shape[1:])], [steps, *x.shape[1:]], identity)


def _running(x: View, combine: Combine, identity: Expr) -> View:
    """The inclusive running totals along the first dimension."""
    steps, *rest = x.shape
    if steps == 1:
        return x
    if steps <= LONGEST_RUN:
        state = placeholder(x.shape, identity.dtype, "state")
        earlier, first = View.of(state), strip(x, 0, 0, 1)
        update = View(x.shape, lambda at: combine(earlier[[at[0] - 1, *at[1:]]], x[at]))
        first.name, update.name = "first", "update"
        return View.of(scan(first.store(), update.store(), state, "running"))
    blocks = -(-steps // BLOCK)
    cut = _padded(x, 0, blocks * BLOCK, identity).reshaped([blocks, BLOCK, *rest])
    within = _running(cut.transposed([1, 0, *range(2, len(cut.shape))]), combine, identity)
    totals = within.moved([blocks, *rest], lambda at: [affine.constant(BLOCK - 1), *at])
    before = _padded(_running(totals, combine, identity), 1, blocks, identity)

    def read(at: Point) -> Expr:
        block, step = at[0].divmod(BLOCK)
        return combine(before[[block, *at[1:]]], within[[step, block, *at[1:]]])

    return View(x.shape, read)


@register(", ".join(_COMBINES), Kind.REDUCTION)
def _cumulative(node: Node, x: View) -> View:
    (combine, start), dtype, rank = _COMBINES[node.op], node.output.dtype, len(x.shape)
    axis = int(np.ravel(node.get("axis", 0, position=1))[0])
    axis, identity = range(rank)[axis], const(start, "float64" if dtype in FLOATS else dtype)
    order, steps = [axis, *(dim for dim in range(rank) if dim != axis)], x.shape[axis]

    def directed(each: View) -> View:
        return strip(each, 0, steps - 1, steps, -1) if node.get("reverse") else each

    terms = directed(x.shared().astype(identity.dtype).transposed(order))
    totals = _running(terms, combine, identity)
    totals = _padded(totals, 1, steps, identity) if node.get("exclusive") else totals
    return directed(totals).transposed([order.index(dim) for dim in range(rank)]).astype(dtype)
