"""Where a search's trials run: on this machine, or on a cluster's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.measuring.measure import (
    measurer,
    require_measurable,
    warn_if_disturbed,
)
from metaschedule.cost_model.records.record import Measurable, Measurement
from metaschedule.workloads.compiling import Schedule


class Machines(Protocol):
    """Machines of one kind. Trials may come back in another order than they were sent in."""

    target: Target
    kind: Target | None  # their own processor or GPU; None for this machine's
    room: int  # how many trials in flight keep them busy

    def require_measurable(self, workload: Workload) -> None:
        """Raises unless the machines can measure the workload. A search calls it first."""

    def send(self, number: int, candidate: Measurable, rival: float) -> None:
        """Starts trial `number`. `rival` is the best time so far."""

    def receive(self, wait: bool) -> Iterable[tuple[int, Measurement]]:
        """The trials that have ended since the last call. With `wait`, blocks until any news."""

    def compare(self, schedules: Sequence[Schedule], seconds_each: float) -> list[Measurement]:
        """Times the schedules interleaved, on one machine. No trial may be in flight."""

    def check(self, schedule: Schedule) -> Measurement:
        """Compiles and checks a schedule, with no timing. No trial may be in flight."""

    def close(self) -> None: ...


def measure_each(machines: Machines, candidates: Sequence[Measurable]) -> list[Measurement]:
    """Times each candidate in full, with no rival. No trial may be in flight."""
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
        measurer().start()  # it imports while the agent prepares its first candidates

    def measure(self, candidate: Measurable, rival: float) -> Measurement:
        return measurer().measure(candidate, rival)

    def send(self, number: int, candidate: Measurable, rival: float) -> None:
        self._ended.append((number, self.measure(candidate, rival)))

    def receive(self, wait: bool) -> list[tuple[int, Measurement]]:
        ended, self._ended = self._ended, []
        return ended

    def compare(self, schedules: Sequence[Schedule], seconds_each: float) -> list[Measurement]:
        return warn_if_disturbed(measurer().compare(schedules, self.target, seconds_each))

    def check(self, schedule: Schedule) -> Measurement:
        return measurer().check(schedule, self.target)

    def close(self) -> None:
        measurer().release(self)
