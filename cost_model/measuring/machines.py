"""Where a search's trials run: on this machine, or on a cluster's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.measuring.measure import announced, measurer, require_measurable
from metaschedule.cost_model.records.record import Measurable, Measurement
from metaschedule.workloads.compiling import Schedule


class Machines(Protocol):
    """Machines of one kind. Trials may come back in another order than they were sent in."""

    target: Target
    kind: Target | None  # their own processor or GPU; None for this machine's
    room: int  # how many trials in flight keep them busy

    def require_measurable(self, workload: Workload) -> None: ...

    def send(self, number: int, candidate: Measurable, rival: float) -> None: ...

    def receive(self, wait: bool) -> Iterable[tuple[int, Measurement]]:
        """The trials that have ended since the last call. With `wait`, until something changes."""

    def compare(self, schedules: Sequence[Schedule], seconds_each: float) -> list[Measurement]:
        """Times them in turns, on one machine. No trial may be in flight."""

    def check(self, schedule: Schedule) -> Measurement:
        """Compiles and checks it, with no timing. No trial may be in flight."""

    def close(self) -> None: ...


def measure_each(machines: Machines, candidates: Sequence[Measurable]) -> list[Measurement]:
    """Times each in full, with no rival. No trial may be in flight."""
    for number, candidate in enumerate(candidates):
        machines.send(number, candidate, math.inf)
    ended: dict[int, Measurement] = {}
    while len(ended) < len(candidates):
        ended.update(machines.receive(wait=True))
    return [ended[number] for number in range(len(candidates))]


class Local:
    """This machine. A trial has ended when `send` returns."""

    def __init__(self, target: Target | str) -> None:
        self.target = as_target(target)
        self.kind: Target | None = None
        self.room = 1
        self._ended: list[tuple[int, Measurement]] = []

    def require_measurable(self, workload: Workload) -> None:
        require_measurable(workload, self.target)

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        return measurer().measure(candidate, rival)

    def send(self, number: int, candidate: Measurable, rival: float) -> None:
        self._ended.append((number, self.measure(candidate, rival)))

    def receive(self, wait: bool) -> list[tuple[int, Measurement]]:
        ended, self._ended = self._ended, []
        return ended

    def compare(self, schedules: Sequence[Schedule], seconds_each: float) -> list[Measurement]:
        return announced(measurer().compare(schedules, self.target, seconds_each))

    def check(self, schedule: Schedule) -> Measurement:
        return measurer().check(schedule, self.target)

    def close(self) -> None:
        measurer().release(self)
