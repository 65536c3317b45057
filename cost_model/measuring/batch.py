"""Measures many candidates of a workload: all cores compile and check, then one kernel runs."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.resources import available_memory
from metaschedule.cost_model.measuring.checks.host import checking_bytes
from metaschedule.cost_model.measuring.measure import Measurer, machine_lock, warn_if_disturbed
from metaschedule.cost_model.records.record import Measurable, Measurement

MAX_WORKERS = 4  # each holds the workload's arrays, and works out its reference


class BatchMeasurer:
    """Times a batch in several `passes`, in each of which every kernel runs briefly.

    A kernel's time is the least of its passes, so a long disturbance affects the whole batch alike
    and a short one none of it. A time is marked as disturbed only if all its passes were.
    """

    def __init__(self, passes: int = 3, workers: int | None = None) -> None:
        self.passes = passes
        workers = workers or min(host().cores, MAX_WORKERS)
        self._workers = [Measurer(nullcontext) for _ in range(workers)]
        self._room: dict[Workload, int] = {}  # how many workers fit, for the current workload

    def _workers_for(self, workload: Workload) -> list[Measurer]:
        """As many workers as fit in memory together; each one checks only its own need."""
        if workload not in self._room:
            each = checking_bytes(workload)
            if available_memory() < each * len(self._workers):
                self.close()  # they hold the arrays of the last workload
            self._room = {workload: max(available_memory() // each, 1)}
        return self._workers[: self._room[workload]]

    def measure(self, candidates: Sequence[Measurable]) -> list[Measurement]:
        """Measures candidates, which must all have the same workload and target."""
        if not candidates:
            return []
        workers = self._workers_for(candidates[0].schedule.workload)
        count, results = len(workers), dict[int, Measurement]()
        shares = [range(n, len(candidates), count) for n in range(count)]
        times: list[list[Measurement]] = [[] for _ in candidates]

        def prepare(worker: Measurer, share: range) -> None:
            worker.forget()
            results.update((n, worker.prepare(candidates[n])) for n in share)

        with machine_lock():
            with ThreadPoolExecutor(count) as threads:
                try:
                    list(threads.map(prepare, workers, shares))
                except BaseException:  # or Ctrl-C would wait for every share, hung kernels and all
                    for worker in self._workers:
                        worker.abort()
                    raise
            for worker, share in [*zip(workers, shares, strict=True)] * self.passes:
                if good := [n for n in share if results[n].ok]:
                    schedules = [candidates[n].schedule for n in good]
                    timed = worker.compare(schedules, candidates[0].target, seconds_each=0)
                    for n, result in zip(good, timed, strict=True):
                        results[n] = result
                        times[n].append(result)
        for n, own in enumerate(times):
            if results[n].ok:
                results[n] = min(own, key=lambda each: (each.disturbed, each.seconds))
        return warn_if_disturbed([results[n] for n in range(len(candidates))])

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
