"""Compiles a search's next candidates on several cores, while nothing is being timed.

The measuring worker and a few more such processes share the candidates. Whatever fails here is left
to the candidate's own trial, which compiles it again and reports the cause.
"""

from __future__ import annotations

import multiprocessing.connection
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from metaschedule.cost_model.measuring.process import Message, Process
from metaschedule.cost_model.records.record import Measurable

MOST_PROCESSES = 4  # that compile, the worker included
FEWEST_AHEAD, MOST_AHEAD = 8, 16  # candidates at a time; fewer would not repay starting a process
KEPT = 128  # compiled kernels that wait for their trials, and fingerprints of recent ones
POLL_SECONDS = 0.02
_planned = ContextVar[Sequence[Measurable]]("planned", default=())


@contextmanager
def planning(candidates: Sequence[Measurable]) -> Iterator[None]:
    """Measuring one of these in the block may also compile those that follow it."""
    token = _planned.set(candidates)
    try:
        yield
    finally:
        _planned.reset(token)


def planned_after(candidate: Measurable) -> Iterator[str]:
    """The traces of the next candidates in the plan that share its workload and its target."""
    plan, workload = _planned.get(), candidate.schedule.workload
    start = next((n + 1 for n, each in enumerate(plan) if each is candidate), len(plan))
    for each in plan[start : start + MOST_AHEAD - 1]:
        is_alike = each.target == candidate.target and each.schedule.workload == workload
        if is_alike and each.rejection is None:
            yield each.schedule.trace.to_json()


class Compilers:
    """The processes besides the worker, and what has been compiled ahead of its trial."""

    def __init__(self) -> None:
        self.processes: list[Process] = []
        self._ready: dict[tuple[str, str, str], list[Any]] = {}  # empty for a failure
        self._fingerprints = deque[str](maxlen=KEPT)

    def has(self, request: Message, trace: str) -> bool:
        return _key(request, trace) in self._ready

    def take(self, request: Message) -> list[list[Any] | None]:
        """The compiled kernel of each of a request's traces, where there is one."""
        return [self._ready.pop(_key(request, each), None) for each in request["traces"]]

    def compile(
        self, worker: Process, request: Message, traces: Sequence[str], start: float, limit: float
    ) -> None:
        """Each trace gets `limit` seconds, and a new process `start` more. A process that is
        late is killed, and stays `busy`."""
        waiting, idle = deque(traces), [worker, *self.processes]
        working: dict[Process, tuple[str, float]] = {}
        while working or (waiting and idle):
            while waiting and idle:
                process, trace = idle.pop(0), waiting.popleft()
                working[process] = trace, time.monotonic() + limit + start * (not process.requests)
                process.send(request | {"traces": [trace], "compile": [*self._fingerprints]})
                self._ready[_key(request, trace)] = []
            if not any(each.unsent for each in working):
                multiprocessing.connection.wait([e.channel for e in working], POLL_SECONDS)
            for process, (trace, deadline) in list(working.items()):
                try:
                    reply = process.receive(1e-3 * bool(process.unsent))
                except (TimeoutError, EOFError) as error:
                    if isinstance(error, EOFError) or time.monotonic() > deadline:
                        process.process.kill()
                        del working[process]
                    continue
                if "fingerprint" in reply:
                    self._ready[_key(request, trace)] = reply["kernel"]
                    self._fingerprints.append(reply["fingerprint"])
                del working[process]
                process.busy = False
                idle.append(process)
        self._ready = dict(list(self._ready.items())[-KEPT:])

    def forget(self) -> None:
        self._ready, self._fingerprints = {}, deque(maxlen=KEPT)

    def close(self) -> None:
        while self.processes:
            self.processes.pop().stop()


def _key(request: Message, trace: str) -> tuple[str, str, str]:
    return request["workload"], str(request["target"]), trace
