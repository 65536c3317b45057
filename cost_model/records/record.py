"""What a measurement yields, and what is kept of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.workloads.compiling import Schedule

OK = "ok"
REJECTED, COMPILE_ERROR, WRONG, CRASH, TIMEOUT = FAILURES = (
    "rejected", "compile_error", "wrong_result", "crash", "timeout",
)  # fmt: skip
MAX_SECONDS = 1e15  # and the least time is its inverse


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


class Plain(NamedTuple):
    """A `Measurable` that comes from no search space."""

    schedule: Schedule
    target: Target
    decisions: dict[str, Any]
    rejection: str | None = None


class Measurement(NamedTuple):
    """`seconds` is the median time of a call, and infinite unless `status` is "ok".

    `disturbed` says that other work on the machine slowed the timing, even when it was taken again.
    The true time is then probably shorter, by an unknown amount.
    """

    status: str
    seconds: float = math.inf
    detail: str = ""  # the cause of a failure
    disturbed: bool = False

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
    retimed: float | None = None  # a finalist's second, longer timing; never a disturbed one
    id: int | None = None  # in a database
    disturbed: bool = False  # other work on the machine has made `seconds` too long

    @staticmethod
    def of(candidate: Measurable, measurement: Measurement, rules: str = "") -> Record:
        schedule = candidate.schedule
        record = Record(
            schedule.workload, candidate.target, schedule.trace.to_json(), measurement.status,
            measurement.seconds, measurement.detail, rules, dict(candidate.decisions),
            disturbed=measurement.disturbed,
        )  # fmt: skip
        record.__dict__["schedule"] = schedule.copy()
        return record

    @property
    def ok(self) -> bool:
        return self.status == OK

    @property
    def is_clean(self) -> bool:
        """Whether it has a time that a cost model may learn from."""
        return self.ok and not self.disturbed

    def correct(self, measurement: Measurement) -> bool:
        """Puts a better time in place of a disturbed one: a clean one, or else a shorter one.

        Returns whether the record has changed. A clean time is never replaced.
        """
        if not (self.disturbed and measurement.ok):
            return False
        if measurement.disturbed and measurement.seconds >= self.seconds:
            return False
        self.seconds, self.disturbed = measurement.seconds, measurement.disturbed
        return True

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.from_json(self.workload, self.trace)
