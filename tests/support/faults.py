"""Makes the measuring worker misbehave for real, on schedules that a test marks."""

import ctypes
import time

from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.cost_model import worker

WORKER = "from support.faults import main; main()"
CRASHES, HANGS, IS_WRONG, DOES_NOT_COMPILE = 2, 3, 4, 5


def marked(schedule, fault):
    """The mark is the factor of the last step, a split."""
    schedule = schedule.copy()
    stage = schedule[schedule.stages[-1]]
    stage.split(stage.fuse(), factor=fault)
    return schedule


def _mark(schedule):
    last = schedule.trace.steps[-1:]
    return dict(last[0].keywords).get("factor") if last and last[0].args == ("unit",) else None


class Faulty(CpuKernel):
    def __init__(self, schedule, target):
        super().__init__(schedule, target)
        if _mark(schedule) == DOES_NOT_COMPILE:
            self._code = self._code._replace(ir="this is no IR")

    def run_unchecked(self, arrays, scratch):
        super().run_unchecked(arrays, scratch)
        fault = _mark(self.schedule)
        if fault == CRASHES:
            ctypes.string_at(0)
        elif fault == HANGS:
            time.sleep(1000)
        elif fault == IS_WRONG:
            arrays[-1].flat[-1] += 1


def main():
    worker.Kernel = Faulty
    worker.main()
