"""Times work on a GPU by the GPU's own events.

Python takes longer to launch a small kernel than the device takes to run it. So a burst of calls
is queued behind a kernel that only waits, and counts only if all of it was there before that ended.
"""

from __future__ import annotations

from functools import cache

from metaschedule.codegen.cuda import runtime
from metaschedule.codegen.cuda.driver import gpu
from metaschedule.codegen.cuda.emit import Dispatch
from metaschedule.codegen.cuda.runtime import DeviceError
from metaschedule.cost_model.measuring.timing import FEWEST_BURSTS, Timer

MOST_CALLS = 64  # in a burst; the driver's queue is finite
LEAST_LEAD, MOST_LEAD = 16e-6, 0.05  # seconds that the host is given to queue one call
QUEUEING_SECONDS = 4e-3  # for a burst, which has fewer calls if they need more
SPARE_CALLS = 16  # whose lead pays for the events, and for the host's jitter
WAIT = """\
.version 7.8
.target sm_80
.address_size 64

.visible .entry wait(.param .u64 cycles)
{
    .reg .pred %early;
    .reg .b64 %cycles, %start, %spent;
    ld.param.u64 %cycles, [cycles];
    mov.u64 %start, %clock64;
$again:
    mov.u64 %spent, %clock64;
    sub.u64 %spent, %spent, %start;
    setp.lt.u64 %early, %spent, %cycles;
    @%early bra $again;
    ret;
}
"""


@cache
def _wait() -> runtime.Module:
    return runtime.Module(WAIT, [Dispatch("wait", (1, 1, 1), (1, 1, 1), (0,), 0, ())])


class DeviceCall(Timer):
    """Times a call that queues work on the default stream, and does not wait for it."""

    bursts = FEWEST_BURSTS  # a GPU's own clock leaves the host's noise out
    _lead = LEAST_LEAD

    def burst(self, count: int) -> float:
        """The device's seconds for one call, out of `count` in a row, or as many as will queue."""
        with runtime.current() as cuda:
            start, end = cuda.Event(), cuda.Event()
            while self._lead <= MOST_LEAD:
                count = max(min(count, MOST_CALLS, int(QUEUEING_SECONDS / self._lead)), 1)
                _wait().launch([int((count + SPARE_CALLS) * self._lead * gpu().hertz)])
                start.record()
                for _ in range(count):
                    self._call()
                end.record()
                in_time = not start.query()
                end.synchronize()
                if in_time:
                    self._lead = max(0.9 * self._lead, LEAST_LEAD)
                    return float(end.time_since(start)) / 1e3 / count
                self._lead *= 2
        raise DeviceError(
            "launches cannot be queued ahead of the GPU, so they cannot be timed: "
            "is a profiler or a debugger attached, or CUDA_LAUNCH_BLOCKING set?"
        )
