"""What a measurement yields, and what is kept of it."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from metaschedule.codegen.errors import InputError
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import CudaTarget, Target

OK = "ok"
REJECTED, COMPILE_ERROR, WRONG, CRASH, TIMEOUT = FAILURES = (
    "rejected", "compile_error", "wrong_result", "crash", "timeout",
)  # fmt: skip


class Measurable(Protocol):
    """A search space's candidate, as this layer sees it."""

    @property
    def schedule(self) -> Schedule: ...
    @property
    def target(self) -> Target: ...
    @property
    def decisions(self) -> dict[str, Any]: ...
    @property
    def rejection(self) -> str | None: ...


class Measurement(NamedTuple):
    """`seconds` is the median time of a call, and infinite unless `status` is "ok"."""

    status: str
    seconds: float = math.inf
    detail: str = ""  # the cause of a failure

    @property
    def ok(self) -> bool:
        return self.status == OK


@dataclass(eq=False)
class Record:
    """One trial. It holds the resolved trace, so it rebuilds whatever becomes of the rules."""

    workload: Workload
    target: Target
    trace: str = field(repr=False)  # JSON
    status: str
    seconds: float
    detail: str = ""
    rules: str = ""
    decisions: dict[str, Any] = field(default_factory=dict, repr=False)
    retimed: float | None = None  # a finalist's second, longer timing
    id: int | None = None  # in a database

    @staticmethod
    def of(candidate: Measurable, measurement: Measurement, rules: str = "") -> Record:
        schedule = candidate.schedule
        record = Record(
            schedule.workload, candidate.target, schedule.trace.to_json(), measurement.status,
            measurement.seconds, measurement.detail, rules, dict(candidate.decisions),
        )  # fmt: skip
        record.__dict__["schedule"] = schedule.copy()
        return record

    @property
    def ok(self) -> bool:
        return self.status == OK

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.from_json(self.workload, self.trace)


def target_to_json(target: Target) -> str:
    return json.dumps(vars(target), sort_keys=True)


def target_from_json(text: str) -> Target:
    try:
        fields = json.loads(text)
        kind = CudaTarget if fields["arch"] == "nvptx64" else Target
        return kind(**fields | {key: tuple(fields[key]) for key in ("features", "caches")})
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"not a target's description: {error}") from None
