"""The limits on one loop nest's unrolled code, which are checked before anything is unrolled."""

from __future__ import annotations

from metaschedule.codegen.language.expr import TRANSCENDENTAL, Expr, walk
from metaschedule.common.errors import ScheduleError

MAX_UNROLLED_STORES = 16384
MAX_UNROLLED_OPERATIONS = 2**19
_SPELLED_OUT = dict.fromkeys((*TRANSCENDENTAL, "floordiv", "mod"), 32)  # about that many
_SPELLED_OUT |= dict.fromkeys(("sin", "cos", "pow"), 128)  # most of them in float64
_FREE = dict.fromkeys(("const", "index"), 0)


def operations(value: Expr) -> int:
    weights = _SPELLED_OUT | _FREE
    return sum([weights.get(node.op, 1) for node in walk(value)])


def require_compilable(what: str, statements: int, count: int, advice: str) -> None:
    for size, limit, unit in (
        (statements, MAX_UNROLLED_STORES, "statements"),
        (count, MAX_UNROLLED_OPERATIONS, "operations"),
    ):
        if size > limit:
            raise ScheduleError(
                f"{what} unrolls to {size} {unit}, and the limit is {limit}; {advice}"
            )
