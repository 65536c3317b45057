"""The result of measuring a candidate, and the record of a trial that keeps it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.trace import has_relaxed_step
from metaschedule.codegen.target import Target
from metaschedule.workloads.compiling import Schedule

OK = "ok"
REJECTED, COMPILE_ERROR, WRONG, CRASH, TIMEOUT = (
    "rejected", "compile_error", "wrong_result", "crash", "timeout",
)  # fmt: skip
PREDICTED = "predicted by a cost model, and not measured"  # the `detail` of such a stand-in
MAX_SECONDS = 1e15  # the longest time that may be stored; the shortest is its inverse


class Measurable(Protocol):
    """What measuring and predicting need of a search space's candidate."""

    @property
    def schedule(self) -> Schedule: ...
    @property
    def target(self) -> Target: ...
    @property
    def decisions(self) -> dict[str, Any]: ...
    @property
    def rejection(self) -> str | None: ...


class Plain(NamedTuple):
    """A schedule and its target as a `Measurable`, for one that comes from no search space."""

    schedule: Schedule
    target: Target
    decisions: dict[str, Any]
    rejection: str | None = None


class Measurement(NamedTuple):
    """The result of compiling, checking and timing one schedule.

    Attributes:
        status: `"ok"`, `"rejected"`, `"compile_error"`, `"wrong_result"`, `"crash"` or `"timeout"`.
        seconds: The median time of a call. It is infinite unless the status is `"ok"`.
        detail: The cause of a failure.
        disturbed: Whether other work on the machine slowed the timing, even when it was repeated.
            The true time is then probably shorter, by an unknown amount.
    """

    status: str
    seconds: float = math.inf
    detail: str = ""
    disturbed: bool = False

    @property
    def ok(self) -> bool:
        """Whether the kernel gave the right results and was timed."""
        return self.status == OK


@dataclass(eq=False)
class Record:
    """One trial: a schedule, with its measurement.

    It holds the schedule's trace, so the schedule can be rebuilt after the rules have changed.

    Attributes:
        workload: The computation that was scheduled.
        target: The hardware that it was compiled for.
        trace: The schedule's primitives, as JSON.
        status: The `Measurement`'s status.
        seconds: The measured time of a call, which is infinite for a failure.
        detail: The cause of a failure.
        rules: The name of the rule set that made the schedule.
        decisions: The answer to each of the rules' decisions, by name.
        retimed: A second, longer and undisturbed timing, if the trial was a search's finalist.
        id: The record's row in a database, once it is stored there.
        disturbed: Whether other work on the machine has made `seconds` too long.
    """

    workload: Workload
    target: Target
    trace: str = field(repr=False)
    status: str
    seconds: float
    detail: str = ""
    rules: str = ""
    decisions: dict[str, Any] = field(default_factory=dict, repr=False)
    retimed: float | None = None
    id: int | None = None
    disturbed: bool = False

    @staticmethod
    def of(candidate: Measurable, measurement: Measurement, rules: str = "") -> Record:
        """Makes the record of a candidate's measurement. `rules` names the rule set."""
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
        """Whether the kernel gave the right results and was timed."""
        return self.status == OK

    @property
    def is_clean(self) -> bool:
        """Whether the trial has an undisturbed time, which a cost model may learn from."""
        return self.ok and not self.disturbed

    @cached_property
    def is_relaxed(self) -> bool:
        """Whether its trace has a relaxed primitive, such as `winograd`, whatever rules made it."""
        return has_relaxed_step(self.trace)

    def correct(self, measurement: Measurement) -> bool:
        """Replaces a disturbed time by a clean one, or by a shorter disturbed one.

        Returns:
            Whether the record has changed. A clean time is never replaced.
        """
        if not (self.disturbed and measurement.ok):
            return False
        if measurement.disturbed and measurement.seconds >= self.seconds:
            return False
        self.seconds, self.disturbed = measurement.seconds, measurement.disturbed
        return True

    @cached_property
    def schedule(self) -> Schedule:
        """The trial's schedule, which is replayed from the trace on first use."""
        return Schedule.from_json(self.workload, self.trace)
