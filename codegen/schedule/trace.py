"""The primitives that made a schedule, in order."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from metaschedule.codegen.language.expr import MAX_DEPTH
from metaschedule.codegen.language.tensor import checked_name
from metaschedule.codegen.schedule.index_map import IndexMap
from metaschedule.common.documents import (
    Size,
    entry,
    integer,
    items,
    members,
    require_known,
    string,
    word,
)
from metaschedule.common.errors import InputError

FORMAT = 1
MAX_STEPS = 50_000
MAX_ENTRIES, MAX_WORD = 4000, 10_000  # of a list among a step's arguments, and of a name
SIZE = Size(mebibytes=16, values=1_000_000)
STAGE_PRIMITIVES = (
    "split", "fuse", "reorder", "parallel", "vectorize", "unroll", "compute_at", "compute_root",
    "compute_inline", "reverse_compute_at", "reverse_compute_inline", "decompose_reduction",
    "transform_layout", "set_scope", "storage_align", "reindex", "bind", "env_threads",
    "set_store_predicate", "double_buffer", "tensorize", "set_axis_separators", "prefetch",
    "rolling_buffer", "pragma",
)  # fmt: skip
SCHEDULE_PRIMITIVES = ("cache_read", "cache_write", "rfactor", "to_gemm", "create_group")


class Step(NamedTuple):
    primitive: str
    stage: str | None  # None for a primitive of the schedule itself
    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        args = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.keywords)]
        receiver = "s" if self.stage is None else f"s[{self.stage!r}]"
        return f"{receiver}.{self.primitive}({', '.join(args)})"


def _index_from_data(data: Any, rank: int, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"an index is nested too deeply; the limit is {MAX_DEPTH}")
    match data:
        case ["axis", position]:
            return ("axis", entry("an axis", range(rank), position))
        case ["add" | "sub" | "mul" | "floordiv" | "mod" as op, *sides] if len(sides) == 2:
            return (op, *[_index_from_data(each, rank, depth + 1) for each in sides])
        case list():
            raise InputError(f"{reprlib.repr(data)} is no index")
    return integer("a constant of an index", data, -(2**63), 2**63 - 1)


def _index_map_from_data(data: Any) -> IndexMap:
    rank, indices = members("an index map", data, "rank", "indices")
    rank = integer("an index map's rank", rank, 0, MAX_ENTRIES)
    indices = items("an index map", indices, MAX_ENTRIES)
    return IndexMap(rank, tuple(_index_from_data(each, rank) for each in indices))


def _check_intrinsic(data: Any) -> None:
    *texts, requires = members("an intrinsic", data, "name", "workload", "code", "requires")
    for each in (*texts, *items("`requires`", requires, MAX_ENTRIES)):
        string("each part of an intrinsic", each)
    checked_name(texts[0])


def _check_argument(data: Any) -> None:
    """The primitive checks what it means."""
    for each in items("a list", data, MAX_ENTRIES) if type(data) is list else [data]:
        if type(each) is str:
            if len(each) > MAX_WORD:
                raise InputError(f"a name has {len(each):,} characters; the limit is {MAX_WORD:,}")
        elif each is not None and type(each) is not bool:
            integer("an argument that is no name", each, -(2**63), 2**63 - 1)


def _step_from_data(data: Any) -> Step:
    match data:
        case [str(primitive), str() | None as stage, list(args), dict(keywords)]:
            primitive = word(primitive)
        case _:
            raise InputError(f"{reprlib.repr(data)} is no primitive with its arguments")
    if primitive not in (SCHEDULE_PRIMITIVES if stage is None else STAGE_PRIMITIVES):
        raise InputError(f"{reprlib.repr(data)} is no primitive")
    if primitive == "transform_layout" and len(args) == 1 and not keywords:
        return Step(primitive, stage, (_index_map_from_data(args[0]),))
    for each in (stage, *items("its list of arguments", args, MAX_ENTRIES), *keywords.values()):
        if primitive == "tensorize" and type(each) is dict:
            _check_intrinsic(each)
        else:
            _check_argument(each)
    return Step(primitive, stage, tuple(args), tuple(keywords.items()))


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...] = ()

    def as_python(self) -> str:
        """Statements that repeat the steps on a fresh schedule named `s`."""
        return "\n".join(map(str, self.steps))

    def to_json(self) -> str:
        steps = [[s.primitive, s.stage, s.args, dict(s.keywords)] for s in self.steps]
        data = {"format": FORMAT, "steps": items("the trace", steps, MAX_STEPS)}
        return SIZE.checked(json.dumps(data, default=vars, separators=(",", ":")))

    @staticmethod
    def from_json(text: str | bytes) -> Trace:
        steps: list[Step] = []
        where = ""
        try:
            match data := SIZE.parsed(text):
                case {"format": version}:
                    require_known("its format", version, FORMAT)
                case _:
                    raise InputError("it has no `format` and `steps`")
            for each in items("`steps`", members("it", data, "format", "steps")[1], MAX_STEPS):
                where = f"in step {len(steps) + 1}, "
                steps.append(_step_from_data(each))
        except ValueError as error:
            raise InputError(f"cannot read the trace: {where}{error}") from None
        return Trace(tuple(steps))

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __str__(self) -> str:
        return self.as_python()
