"""The limits on one loop nest's unrolled code, which are checked before anything is unrolled."""

from __future__ import annotations

from metaschedule.codegen.language.expr import TRANSCENDENTAL, Expr, walk
from metaschedule.common.errors import ScheduleError

MAX_UNROLLED_STORES = 16384
MAX_UNROLLED_OPERATIONS = 2**19
# Roughly how many instructions an operation expands to, where that is not 1.
_INSTRUCTIONS = dict.fromkeys((*TRANSCENDENTAL, "floordiv", "mod"), 32)
_INSTRUCTIONS |= {"sin": 128, "cos": 128, "pow": 128, "const": 0, "index": 0}


def operations(value: Expr) -> int:
    return sum([_INSTRUCTIONS.get(node.op, 1) for node in walk(value)])


def require_compilable(what: str, statements: int, count: int, advice: str) -> None:
    for size, limit, unit in (
        (statements, MAX_UNROLLED_STORES, "statements"),
        (count, MAX_UNROLLED_OPERATIONS, "operations"),
    ):
        if size > limit:
            raise ScheduleError(
                f"{what} unrolls to {size} {unit}, and the limit is {limit}; {advice}"
            )
