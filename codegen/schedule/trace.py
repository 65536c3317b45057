"""The primitives that made a schedule, in order."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from metaschedule.codegen.language.expr import MAX_DEPTH
from metaschedule.codegen.language.tensor import checked_name
from metaschedule.codegen.schedule.index_map import Index, IndexMap
from metaschedule.common import documents
from metaschedule.common.documents import Document, Int64, Row, Size, Text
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
RELAXED_PRIMITIVES = ("winograd",)  # these change the arithmetic, and not just its order
SCHEDULE_PRIMITIVES = (
    "cache_read", "cache_write", "rfactor", "to_gemm", "to_dot", "widen", "create_group",
    *RELAXED_PRIMITIVES,
)  # fmt: skip
_Name = Annotated[str, Meta(max_length=MAX_WORD)]
_Scalar = bool | Int64 | _Name | None
# An object is an `_IndexMap` or an `_Intrinsic`. The primitive checks what its arguments mean.
_Argument = _Scalar | Annotated[list[_Scalar], Meta(max_length=MAX_ENTRIES)] | dict[str, Any]


class _IndexMap(Document):
    rank: Annotated[int, Meta(ge=0, le=MAX_ENTRIES)]
    indices: Annotated[list[Any], Meta(max_length=MAX_ENTRIES)]


class _Intrinsic(Document):
    name: Text
    workload: Text
    code: Text
    requires: Annotated[list[Text], Meta(max_length=MAX_ENTRIES)]


class _Step(Row, frozen=True):
    primitive: str
    stage: _Name | None
    args: Annotated[list[_Argument], Meta(max_length=MAX_ENTRIES)]
    keywords: dict[str, _Argument]


class _Trace(Document):
    format: int
    steps: Annotated[list[Any], Meta(max_length=MAX_STEPS)]  # each is checked as a `_Step`


class Step(NamedTuple):
    """One call of a primitive. It prints as the Python statement that repeats it."""

    primitive: str
    stage: str | None  # None for a primitive of the schedule itself
    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        args = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.keywords)]
        receiver = "s" if self.stage is None else f"s[{self.stage!r}]"
        return f"{receiver}.{self.primitive}({', '.join(args)})"


def _index(data: Any, rank: int, depth: int = 0) -> Index:
    if depth > MAX_DEPTH:
        raise InputError(f"an index is nested too deeply; the limit is {MAX_DEPTH}")
    match data:
        case ["axis", position]:
            return ("axis", documents.entry("an axis", range(rank), position))
        case ["add" | "sub" | "mul" | "floordiv" | "mod" as op, *sides] if len(sides) == 2:
            return (op, *[_index(each, rank, depth + 1) for each in sides])
        case int() if type(data) is int and -(2**63) <= data < 2**63:
            return data
    raise InputError(f"{reprlib.repr(data)} is no index, and no integer of 64 bits")


def _step(data: object) -> Step:
    step = documents.convert(data, _Step)
    primitive = documents.word(step.primitive)
    if primitive not in (SCHEDULE_PRIMITIVES if step.stage is None else STAGE_PRIMITIVES):
        raise InputError(f"{reprlib.repr(data)} is no primitive")
    if primitive == "transform_layout" and len(step.args) == 1 and not step.keywords:
        layout = documents.convert(step.args[0], _IndexMap, "its index map")
        indices = tuple(_index(each, layout.rank) for each in layout.indices)
        return Step(primitive, step.stage, (IndexMap(layout.rank, indices),))
    for each in (*step.args, *step.keywords.values()):
        if type(each) is dict:
            if primitive != "tensorize":
                raise InputError(f"an argument cannot be the object {reprlib.repr(each)}")
            checked_name(documents.convert(each, _Intrinsic, "its intrinsic").name)
    return Step(primitive, step.stage, tuple(step.args), tuple(step.keywords.items()))


@dataclass(frozen=True)
class Trace:
    """The steps that made a schedule. It can be iterated, printed as Python and stored as JSON."""

    steps: tuple[Step, ...] = ()

    @property
    def is_relaxed(self) -> bool:
        """Whether a step changes the arithmetic, as `winograd` does, and not just its order."""
        return any(step.primitive in RELAXED_PRIMITIVES for step in self.steps)

    def as_python(self) -> str:
        """Statements that repeat the steps on a fresh schedule named `s`."""
        return "\n".join(map(str, self.steps))

    def to_json(self) -> str:
        """The text that `Schedule.from_json` replays. Raises `InputError` if it is past a limit."""
        if len(self) > MAX_STEPS:
            raise InputError(f"the trace has {len(self):,} steps; the limit is {MAX_STEPS:,}")
        steps = [[s.primitive, s.stage, s.args, dict(s.keywords)] for s in self.steps]
        return SIZE.checked(documents.dumps({"format": FORMAT, "steps": steps}))

    @staticmethod
    def from_json(text: str | bytes) -> Trace:
        """Reads what `to_json` wrote. Raises `InputError` if the text is malformed."""
        steps: list[Step] = []
        with documents.prefixed("cannot read the trace:"):
            documents.require_known_format(data := SIZE.parsed(text), FORMAT)
            for each in documents.convert(data, _Trace).steps:
                try:
                    steps.append(_step(each))
                except InputError as error:
                    raise InputError(f"in step {len(steps) + 1}, {error}") from None
        return Trace(tuple(steps))

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __str__(self) -> str:
        return self.as_python()


def has_relaxed_step(text: str) -> bool:
    """`is_relaxed` for a trace's JSON, which is parsed only if it may name such a primitive.

    A text that cannot be read has no steps, since no kernel can be built from it.
    """
    plain = documents.word(text)
    if "\\" not in text and not any(name in plain for name in RELAXED_PRIMITIVES):
        return False
    try:
        return Trace.from_json(text).is_relaxed
    except InputError:
        return False
