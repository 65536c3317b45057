"""Gathers: reads whose index depends on a tensor's values, and so is known only during a call.

Such an index counts from the end if it is negative, and must lie in [-extent, extent). A kernel
that meets one outside that range reads the nearest element instead, so that it stays in bounds, and
returns a *status*: one 64-bit integer that names the dimension and holds the index. A status of 0
means that all were in range.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language import expr, reference
from metaschedule.codegen.language.dtypes import BOOL, INDEX, Array
from metaschedule.codegen.language.expr import POSITION, Expr
from metaschedule.codegen.language.tensor import MAX_RANK, Tensor
from metaschedule.common.errors import InputError

SITE_BITS = 20  # a status has the site's number in these low bits, and the index above them
LARGEST_REPORTED = 2 ** (63 - SITE_BITS) - 1  # a larger index is reported as this one


class Site(NamedTuple):
    """A dimension of a tensor that is gathered from."""

    number: int  # from 1, the same for all of a workload's kernels
    extent: int


def with_positions(body: Expr, names: Mapping[Tensor, str]) -> Expr:
    """`body`, with a `POSITION` node around each index that depends on a tensor's values."""
    loaded: set[int] = set()

    def convert(node: Expr) -> Expr:
        if node.op == "load" and not loaded.isdisjoint(map(id, node.args)):
            first = 1 + MAX_RANK * list(names).index(node.value)
            indices = [
                Expr(POSITION, INDEX, (expr.cast(index, INDEX),), Site(first + dim, extent))
                if id(index) in loaded
                else index
                for dim, (index, extent) in enumerate(zip(node.args, node.value.shape, strict=True))
            ]
            node = Expr("load", node.dtype, tuple(indices), node.value)
        if node.op == "load" or not loaded.isdisjoint(map(id, node.args)):
            loaded.add(id(node))
        return node

    return expr.rewrite(body, convert)


def error_of(status: int, names: Mapping[Tensor, str]) -> InputError:
    """Returns the error that a nonzero status stands for, given the workload's tensors."""
    index, number = divmod(status, 2**SITE_BITS)
    position, dim = divmod(number - 1, MAX_RANK)
    tensor = list(names)[position]
    extent, beyond = tensor.shape[dim], " or beyond" * (abs(index) == LARGEST_REPORTED)
    return InputError(
        f"a gather from {names[tensor]} is out of bounds: an index of its dimension {dim} is "
        f"{index}{beyond}, and must be from {-extent} to {extent - 1}"
    )


def _status(body: Expr) -> Expr | None:
    """Returns an expression for the status at each point. Untaken branches report nothing."""
    found: dict[int, Expr | None] = {}
    fine = expr.const(0, INDEX)

    def apply(op: str, a: Expr, b: Expr | int, dtype: str = INDEX) -> Expr:
        return Expr(op, dtype, (a, b if isinstance(b, Expr) else expr.const(b, INDEX)))

    def choice(test: Expr, then: Expr | None, otherwise: Expr | None) -> Expr:
        sides = (fine if side is None else side for side in (then, otherwise))
        return Expr("select", INDEX, (test, *sides))

    for node in expr.walk(body):
        parts = [found[id(arg)] for arg in node.args]
        if node.op == "select" and any(side is not None for side in parts[1:]):
            parts = [parts[0], choice(node.args[0], parts[1], parts[2])]
        elif node.op == POSITION:
            index, (number, extent) = node.args[0], node.value
            kept = apply("min", apply("max", index, -LARGEST_REPORTED), LARGEST_REPORTED)
            status = apply("add", apply("mul", kept, 2**SITE_BITS), number)
            below, within = apply("lt", index, -extent, BOOL), apply("lt", index, extent, BOOL)
            parts.append(choice(below, status, choice(within, None, status)))
        first = None
        for part in [each for each in reversed(parts) if each is not None]:
            failed = apply("ne", part, 0, BOOL)
            first = part if first is None or first is part else choice(failed, part, first)
        found[id(node)] = first
    return found[id(body)]


def require_in_range(
    stage: Tensor, start: int, names: Mapping[Tensor, str], values: Mapping[Tensor, Array]
) -> None:
    """Raises the error that a kernel would for a bad index. `start` is a scan's first step."""
    assert stage.body is not None
    if (status := _status(with_positions(stage.body, names))) is None:
        return
    axes = expr.axes_in(status)
    whole = reference.whole_box(axes)
    if start and stage.axes[0] in whole:
        whole[stage.axes[0]] = whole[stage.axes[0]][start:]
    for box in reference.boxes(whole, [axes], expr.node_count(status)):
        with np.errstate(all="ignore"):
            statuses = reference.evaluate(status, box, values)
        if statuses.any():
            raise error_of(int(statuses[statuses != 0][0]), names)
