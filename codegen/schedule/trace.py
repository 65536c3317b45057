"""The primitives that made a schedule, in order."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from metaschedule.codegen.errors import InputError
from metaschedule.codegen.schedule.layout import IndexMap

FORMAT = 1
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


def _index_from_data(data: Any, rank: int) -> Any:
    match data:
        case int():
            return data
        case ["axis", int(position)] if 0 <= position < rank:
            return ("axis", position)
        case ["add" | "sub" | "mul" | "floordiv" | "mod" as op, left, right]:
            return (op, _index_from_data(left, rank), _index_from_data(right, rank))
    raise ValueError(f"{data!r} is no index")


def _step_from_data(data: Any) -> Step:
    match data:
        case ["transform_layout", str(stage), [{"rank": int(rank), "indices": list(indices)}], {}]:
            index_map = IndexMap(rank, tuple(_index_from_data(each, rank) for each in indices))
            return Step("transform_layout", stage, (index_map,))
        case [str(primitive), str() | None as stage, list(args), dict(keywords)] if primitive in (
            SCHEDULE_PRIMITIVES if stage is None else STAGE_PRIMITIVES
        ):
            return Step(primitive, stage, tuple(args), tuple(keywords.items()))
    raise ValueError(f"{json.dumps(data)[:80]} is no primitive")


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...] = ()

    def as_python(self) -> str:
        """Statements that repeat the steps on a fresh schedule named `s`."""
        return "\n".join(map(str, self.steps))

    def to_json(self) -> str:
        steps = [[s.primitive, s.stage, s.args, dict(s.keywords)] for s in self.steps]
        return json.dumps({"format": FORMAT, "steps": steps}, default=vars, separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes) -> Trace:
        try:
            match json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text):
                case {"format": int(version)} if version > FORMAT:
                    raise ValueError(f"its format, {version}, is from a newer release")
                case {"format": 1, "steps": list(steps)}:
                    return Trace(tuple(map(_step_from_data, steps)))
            raise ValueError("it has no `format` and `steps`")
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"cannot read the trace: {error}") from None

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __str__(self) -> str:
        return self.as_python()
