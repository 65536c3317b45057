"""A measuring worker whose times are made up, and that is busy exactly when a test says so.

Kernels are really compiled and checked. Under load they seem about four times as slow, and in the
opposite order.
"""

import os
import zlib
from pathlib import Path

from metaschedule.cost_model.measuring import disturbance, timing, worker

WORKER = "from support.load import main; main()"
LONGEST_CLEAN = 2e-4


class Load:
    def __init__(self, flag):
        self.flag = Path(flag)

    def start(self):
        self.flag.touch()

    def stop(self):
        self.flag.unlink(missing_ok=True)


def true_seconds(kernel):
    return 1e-4 + zlib.crc32(kernel.fingerprint.encode()) % 10_000 * 1e-8


def main():
    is_busy = Path(os.environ["LOAD_FLAG"]).exists

    def seconds(call, *_):
        true = true_seconds(call.func.kernel)
        return 9e-4 - true if is_busy() else true

    timing.time_call = timing.time_briefly = seconds
    timing.time_interleaved = lambda calls, _: list(map(seconds, calls))
    disturbance.ThreadWatch.lost_share = lambda _: 0.5 * is_busy()
    disturbance.SiblingWatch.lost_share = lambda _: 0.0
    disturbance.PATIENCE_SECONDS = 0
    worker.main()
