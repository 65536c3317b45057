"""Makes the measuring worker misbehave for real, on schedules that a test marks.

If `FAULTS_FOLDER` is set, the worker notes what it does in a journal there, and is sent the signals
that the test has left for it.
"""

import ctypes
import json
import os
import re
import signal
from pathlib import Path

from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.codegen.cuda.emit import Dispatch
from metaschedule.codegen.cuda.kernel import CudaKernel
from metaschedule.codegen.target import CudaTarget
from metaschedule.cost_model.measuring import worker

WORKER = "from support.faults import main; main()"
CRASHES, HANGS, IS_WRONG, DOES_NOT_COMPILE = 2, 3, 4, 5
OVERRUNS, OVERRUNS_SCRATCH, SKIPS_FIRST_LAUNCH = 6, 7, 8  # only on a device
RAISES = 9  # only on a processor
# One thread runs this after the kernel. Its buffer is the last output, or else the last scratch.
ENTRY = """
.visible .entry fault(.param .u64 fault_buffer)
{{
    .reg .b64 %at;
    .reg .b16 %byte;
    ld.param.u64 %at, [fault_buffer];
    mov.b16 %byte, 77;
    {}
    ret;
}}
"""
STORE = "st.volatile.global.b8 [%at+{}], %byte;"
SPIN = """
define i64 @kernel(ptr %arguments, ptr %scratch, ptr %launch) {
  br label %again
again:
  %first = load volatile ptr, ptr %arguments
  br label %again
}
"""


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
    def __init__(self, schedule, target, *parts):
        super().__init__(schedule, target, *parts)
        if _mark(schedule) == DOES_NOT_COMPILE:
            self._code = self._code._replace(ir="this is no IR")
        elif _mark(schedule) == HANGS:
            self._code = self._code._replace(ir=SPIN)

    def run_unchecked(self, arrays, *rest):
        status = super().run_unchecked(arrays, *rest)
        fault = _mark(self.schedule)
        if fault == CRASHES:
            ctypes.string_at(0)
        elif fault == RAISES:
            bytearray(2**60)
        elif fault == IS_WRONG:
            arrays[-1].flat[-1] += 1
        return status


class FaultyOnDevice(CudaKernel):
    def __init__(self, schedule, target):
        super().__init__(schedule, target)
        fault, code = _mark(schedule), self.code
        arguments = self.workload.inputs + self.workload.outputs
        position = len(code.buffers if fault == OVERRUNS_SCRATCH else arguments) - 1
        end = code.buffers[position].nbytes
        bodies = {
            CRASHES: f"mov.b64 %at, 0; {STORE.format(0)}",
            HANGS: f"$again: {STORE.format(0)} bra $again;",
            IS_WRONG: STORE.format(end - 1),
            DOES_NOT_COMPILE: "this is no PTX;",
            OVERRUNS: STORE.format(end),
            OVERRUNS_SCRATCH: STORE.format(end),
        }
        if fault in bodies:
            self.ptx += ENTRY.format(bodies[fault])
            last = Dispatch("fault", (1, 1, 1), (1, 1, 1), (position,), 0, ())
            self.code = code._replace(ir=f"{code.ir}; {fault}", launches=(*code.launches, last))
        elif fault == SKIPS_FIRST_LAUNCH:
            self.code = code._replace(ir=f"{code.ir}; {fault}", launches=code.launches[1:])


def lowered(schedule, target, *parts):
    return (FaultyOnDevice if isinstance(target, CudaTarget) else Faulty)(schedule, target, *parts)


def journal(folder):
    """Each entry has a `phase`, or else a trial's `trace`, `worker`, `status` and `seconds`."""
    path = folder / "journal"
    return (
        [json.loads(line) for line in re.findall(".*\n", path.read_text())] if path.exists() else []
    )


def leave_signal(folder, phase, number, times=1):
    """The next workers to reach `phase` get the signal there. The last phase is "reply"."""
    for n in range(times):
        (folder / f"{phase}.{n}").write_text(str(int(number)))


def _watched(handle, folder):
    file = os.open(folder / "journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(**entry):
        os.write(file, f"{json.dumps(entry)}\n".encode())

    def meet_signal(phase):
        for path in folder.glob(f"{phase}.*"):
            number = int(path.read_text())
            path.unlink()
            signal.raise_signal(number)

    def watched(request, begin):
        if "compile" in request:
            return handle(request, begin)

        def beginning(phase):
            begin(phase)
            note(phase=phase, finalists="seconds_each" in request)
            meet_signal(phase)

        reply = handle(request, beginning)
        if "seconds_each" not in request:
            note(trace=request["traces"][0], worker=os.getpid(), **reply)
        meet_signal("reply")
        return reply

    meet_signal("start")
    return watched


def install():
    worker.lowered = lowered
    if folder := os.environ.get("FAULTS_FOLDER"):
        worker.handle = _watched(worker.handle, Path(folder))


def main():
    install()
    worker.main()
