"""Times calls. A call's time is the median over bursts, each long enough for the clock."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter

WARM_UP_SECONDS = 2e-3  # for the other threads to wake, and the caches to fill
BURST_SECONDS = 1e-3
BURSTS, FEWEST_BURSTS = 9, 3
TRIAL_SECONDS = 0.1  # after which `FEWEST_BURSTS` are enough
LOSER_MARGIN = 1.3
Call = Callable[[], object]


class Timer:
    """Times a call by the host's clock. A device that has its own clock has a subclass."""

    bursts = BURSTS  # that a time is the median of

    def __init__(self, call: Call) -> None:
        self._call = call

    def __call__(self) -> object:
        return self._call()

    def burst(self, count: int) -> float:
        """The seconds of one call, out of `count` in a row."""
        call, start = self._call, perf_counter()
        for _ in range(count):
            call()
        return (perf_counter() - start) / count


def _timer(call: Call) -> Timer:
    return call if isinstance(call, Timer) else Timer(call)


def _warm_up(timer: Timer, seconds: float) -> float:
    """Calls for at least `seconds`, and returns a first estimate."""
    start, count = perf_counter(), 1
    while True:
        each = timer.burst(count)
        if perf_counter() - start >= seconds:
            return each
        count = min(2 * count, math.ceil(seconds / 4 / each))


def time_call(call: Call, rival: float = math.inf) -> float:
    """The seconds of one call. Timing stops early if it is clearly slower than `rival` seconds."""
    timer, start = _timer(call), perf_counter()
    estimate = _warm_up(timer, WARM_UP_SECONDS)
    if estimate > max(LOSER_MARGIN * rival, 10 * BURST_SECONDS):
        return estimate
    count, times = math.ceil(BURST_SECONDS / estimate), list[float]()
    while len(times) < timer.bursts:
        times.append(timer.burst(count))
        if len(times) >= 2 and min(times) > LOSER_MARGIN * rival:
            return min(times)
        if len(times) >= FEWEST_BURSTS and perf_counter() - start > TRIAL_SECONDS:
            break
    return statistics.median(times)


def time_briefly(call: Call) -> float:
    """A quick estimate, for one of several passes over kernels whose shared arrays are warm."""
    timer = _timer(call)
    estimate = _warm_up(timer, BURST_SECONDS / 2)
    if estimate > 4 * BURST_SECONDS:
        return estimate
    count = math.ceil(BURST_SECONDS / 3 / estimate)
    return min(timer.burst(count), timer.burst(count))


def time_interleaved(calls: Sequence[Call], seconds_each: float) -> list[float]:
    """The seconds of each call, timed in alternating bursts so that drift affects all alike."""
    timers = list(map(_timer, calls))
    estimates = [_warm_up(timer, WARM_UP_SECONDS) for timer in timers]
    burst = max(3 * BURST_SECONDS, max(estimates))
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(max(FEWEST_BURSTS, round(seconds_each / burst))):
        for timer, estimate, own in zip(timers, estimates, times, strict=True):
            if estimate < burst / 2:
                timer()  # brings its own scratch back into the caches
            own.append(timer.burst(max(round(burst / estimate), 1)))
    return [statistics.median(own) for own in times]
