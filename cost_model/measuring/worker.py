"""The process that compiles, checks and times. It may crash, hang or leak without harm.

Its input is a socket, with a JSON request on each line. Before each phase it answers
`{"phase": ...}`, so that the parent can time the phase out and name it, and at the end the result.
"""

from __future__ import annotations

import itertools
import json
import logging
import math
import os
import queue
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import lru_cache
from time import perf_counter, process_time
from typing import Any

from metaschedule.codegen.backends import lowered
from metaschedule.codegen.cuda.runtime import DeviceError, OutOfMemory
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import intrinsic
from metaschedule.codegen.target import Target
from metaschedule.common.errors import Error
from metaschedule.cost_model.measuring import timing
from metaschedule.cost_model.measuring.backends import BACKENDS
from metaschedule.cost_model.measuring.checks.host import Bench, Checker
from metaschedule.cost_model.measuring.disturbance import Patience, SiblingWatch, ThreadWatch
from metaschedule.cost_model.records.record import COMPILE_ERROR, CRASH, OK, WRONG
from metaschedule.cost_model.records.stored import target_from_json
from metaschedule.workloads.compiling import Schedule

HOPELESS = 3  # times the rival's time, past which the one checked run is timing enough
FEWEST_KEPT, MOST_KEPT, KEPT_BYTES = 4, 64, 2**28  # workloads whose references are remembered
Message = dict[str, Any]
Begin = Callable[[str], None]


class _Task:
    def __init__(self, definition: str) -> None:
        self.checker = Checker(Workload.from_json(definition))
        self._benches: dict[str, Bench] = {}

    def bench(self, backend: str) -> Bench:
        if backend not in self._benches:
            self._benches[backend] = BACKENDS[backend].bench(self.checker)
        return self._benches[backend]


class _Run:
    """What is remembered until a request comes with another run's number."""

    def __init__(self, number: int) -> None:
        self.timed: dict[tuple[object, ...], float] = {}  # by the code; none is disturbed
        self.kept: dict[tuple[object, ...], Kernel] = {}  # by the trace; they have been checked


_run = lru_cache(maxsize=1)(_Run)
_tasks: dict[str, _Task] = {}  # the last used is last
_patience = Patience()


def _task(definition: str) -> _Task:
    """A model's tasks take turns, so many are kept, while their arguments are small."""
    task = _tasks[definition] = (
        _tasks.pop(definition) if definition in _tasks else _Task(definition)
    )
    while len(_tasks) > FEWEST_KEPT and (
        len(_tasks) > MOST_KEPT
        or sum(each.checker.workload.nbytes for each in _tasks.values()) > KEPT_BYTES
    ):
        del _tasks[next(iter(_tasks))]
    return task


def _trial(request: Message, begin: Begin, checker: Bench, target: Target) -> Message:
    """Several traces are timed in turns. With a `rival`, the same code is timed only once."""
    rival = request.get("rival", math.inf)
    run, where = _run(request["run"]), (checker.workload.key, request["target"])
    tolerated, siblings = request["tolerance"], SiblingWatch()
    kernels = []
    for trace in request["traces"]:
        if kept := run.kept.get((where, trace)):
            kernels.append(kept)
            continue
        begin("lower")
        try:
            kernel = lowered(Schedule.from_json(checker.workload, trace), target)
            key = where, kernel.fingerprint
            if "rival" in request and key in run.timed:
                return {"status": OK, "seconds": [run.timed[key]]}
            begin("compile")
            kernel.load()
        except Exception as error:
            return {"status": COMPILE_ERROR, "detail": str(error).partition("\n")[0] or repr(error)}
        begin("check")
        checking = ThreadWatch()
        if fault := checker.fault(kernel, lambda: begin("check")):
            return {"status": WRONG, "detail": fault}
        if "keep" in request:
            run.kept[where, trace] = kernel
        kernels.append(kernel)
    if "keep" in request or "untimed" in request:
        return {"status": OK}
    each = request.get("seconds_each")
    if (
        each is None
        and checker.run_seconds > max(HOPELESS * rival, timing.TRIAL_SECONDS)
        and max(checking.lost_share(), siblings.lost_share()) <= tolerated
    ):
        run.timed[key] = checker.run_seconds
        return {"status": OK, "seconds": [checker.run_seconds]}
    begin("time")
    with checker.calls(kernels) as calls:
        attempts = itertools.count()

        def take() -> list[float]:
            if next(attempts):
                begin("time")  # a retake has a time limit of its own
            if each is None:
                return [timing.time_call(calls[0], rival)]
            return (
                timing.time_interleaved(calls, each) if each else [*map(timing.time_briefly, calls)]
            )

        if BACKENDS[target.backend].on_device:
            seconds, disturbed = take(), False
        else:
            seconds, disturbed = _patience.time(take, siblings, tolerated)
    if each is None and not disturbed:
        run.timed[key] = seconds[0]
    return {"status": OK, "seconds": seconds, "disturbed": disturbed}


def handle(request: Message, begin: Begin) -> Message:
    begin("reference")
    intrinsic.trusted.update(request["trusted"])
    try:
        task, target = _task(request["workload"]), target_from_json(request["target"])
        if BACKENDS[target.backend].on_device:
            begin("device")
        checker = task.bench(target.backend)
    except (Error, MemoryError) as error:
        return {"error": str(error) or "the workload is too large for memory"}
    try:
        return _trial(request, begin, checker, target)
    except (DeviceError, OutOfMemory) as error:
        return {"status": CRASH, "detail": str(error)}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    replies = os.fdopen(os.dup(0), "w", buffering=1)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        try:
            for line in sys.stdin:
                requests.put(line)
        finally:
            os._exit(0)  # the parent has gone, and a kernel may be hanging

    def send(message: Message) -> None:
        print(json.dumps(message | {"clock": perf_counter()}), file=replies)

    mark: Message = {}

    def begin(phase: str) -> None:
        mark.update(phase=phase, cpu=process_time())
        send(mark)

    class Forwarding(logging.Handler):
        """What the worker has to say, such as whom it waits for, is said by its parent."""

        def emit(self, record: logging.LogRecord) -> None:
            send(mark | {"note": record.getMessage()})

    logging.getLogger("metaschedule").addHandler(Forwarding())
    threading.Thread(target=listen, daemon=True).start()
    try:
        while True:
            send(handle(json.loads(requests.get()), begin))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # an orderly exit could hang, or print over the cause
