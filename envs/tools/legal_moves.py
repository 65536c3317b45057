"""Writes some of a schedule's legal moves as calls that can be typed as they stand."""

from __future__ import annotations

import json
import re
from collections.abc import Container, Iterator
from itertools import islice
from typing import Any

from metaschedule.envs.space.open.moves import PRIMITIVES, Move, moved
from metaschedule.envs.space.open.position import Position

MAX_OF_ONE_PRIMITIVE, MAX_CHARACTERS, USUAL_FACTOR = 8, 2000, 8
# The open space's primitive for each of the `Schedule` API's that has another name.
_OPEN_NAMES = {
    "cache_read": "cache", "cache_write": "cache", "transform_layout": "pack", "tile": "split",
    "compute_inline": "inline",
}  # fmt: skip


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _receiver(stage: str, variables: Container[str]) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_]\w*(\.\w+)*", stage, re.ASCII) and stage != "s"
    return stage if is_plain and stage not in variables else f"s[{_literal(stage)}]"


def _call(position: Position, move: Move, variables: Container[str]) -> str:
    """A range of factors is written as one of them, with the range in a comment."""
    primitive, stage, *arguments = move
    loops, comment = position.schedule[stage].loops, ""
    if primitive == "reorder":
        source, place = map(loops.index, arguments)
        arguments = moved(loops, source, place)
    elif primitive == "fuse":
        arguments = loops[loops.index(*arguments) :][:2]
    for n, each in enumerate(arguments):
        if isinstance(each, range):
            arguments[n], comment = min(USUAL_FACTOR, each[-1]), f"  # {each[0]} to {each[-1]}"
    typed = ", ".join(map(_literal, arguments))
    return f"{_receiver(stage, variables)}.{primitive}({typed}){comment}"


def _examples(position: Position, start: Move, variables: Container[str]) -> Iterator[str]:
    """One call for each value of the first argument, and then the other calls."""
    firsts = position.choices(start) if PRIMITIVES[start[0]].arguments else ()
    branches = [position.completions((*start, each)) for each in firsts]
    branches, seen = branches or [position.completions(start)], set[str]()
    while branches:
        if (move := next(branch := branches.pop(0), None)) is not None:
            branches.append(branch)
            if (call := _call(position, move, variables)) not in seen:
                seen.add(call)
                yield call


def _lines(
    position: Position, stage: str, wanted: str | None, variables: Container[str]
) -> Iterator[str]:
    primitives = [str(each) for each in position.choices()]
    if wanted in primitives:
        stages = position.choices((wanted,))
        if stage in stages:
            yield from islice(_examples(position, (wanted, stage), variables), MAX_OF_ONE_PRIMITIVE)
        for other in () if stage in stages else stages[:MAX_OF_ONE_PRIMITIVE]:
            yield next(_examples(position, (wanted, other), variables))
    for primitive in primitives:
        if primitive != wanted:
            stages = position.choices((primitive,))
            start = primitive, stage if stage in stages else stages[0]
            yield next(_examples(position, start, variables))


def legal_moves(
    position: Position,
    stage: str | None = None,
    primitive: str | None = None,
    variables: Container[str] = (),
) -> str:
    """Several legal calls of `primitive`, and one of each other primitive, a call to a line.

    They are on `stage` where they can be. By default that is the stage with the most iterations.
    A stage whose name is among the `variables` is written in quotation marks.
    """
    stages = position.graph.stages
    if stage not in stages:
        stage = max(stages, key=lambda name: stages[name].definition.iterations)
    lines, room = list[str](), MAX_CHARACTERS
    for line in _lines(position, stage, _OPEN_NAMES.get(str(primitive), primitive), variables):
        if len(line) < room:
            lines.append(line)
            room -= len(line) + 1
    return "\n".join(lines)
