"""The process that compiles, checks and times. It may crash, hang or leak without harm.

It reads a JSON request from each line of its input. Before each phase it writes `{"phase": ...}`,
so that the parent can time the phase out and name it, and at the end the result.
"""

from __future__ import annotations

import json
import math
import os
import queue
import resource
import sys
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from time import perf_counter
from typing import Any

from metaschedule.codegen.cpu.kernel import CpuKernel as Kernel
from metaschedule.codegen.errors import Error
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.cost_model import timing
from metaschedule.cost_model.checking import Checker
from metaschedule.cost_model.records import COMPILE_ERROR, OK, WRONG, target_from_json

HOPELESS = 3  # times the rival's time, past which the one checked run is timing enough
Message = dict[str, Any]


class _Task:
    def __init__(self, definition: str) -> None:
        self.workload = Workload.from_json(definition)
        self.checker = Checker(self.workload)

    def call(self, kernel: Kernel) -> timing.Call:
        return partial(kernel, *self.checker.inputs, out=tuple(self.checker.outputs))


class _Run:
    """What is remembered until a request comes with another run's number."""

    def __init__(self, number: int) -> None:
        self.timed: dict[tuple[object, ...], float] = {}  # by the code
        self.kept: dict[tuple[object, ...], Kernel] = {}  # by the trace; they have been checked


_task, _run = lru_cache(maxsize=4)(_Task), lru_cache(maxsize=1)(_Run)


def handle(request: Message, begin: Callable[[str], None]) -> Message:
    """Several traces are timed in turns. With a `rival`, the same code is timed only once."""
    begin("reference")
    try:
        task, target = _task(request["workload"]), target_from_json(request["target"])
    except (Error, MemoryError) as error:
        return {"error": str(error) or "the workload is too large for memory"}
    rival = request.get("rival", math.inf)
    run, where = _run(request["run"]), (task.workload.key, request["target"])
    kernels = []
    for trace in request["traces"]:
        if kept := run.kept.get((where, trace)):
            kernels.append(kept)
            continue
        begin("lower")
        try:
            kernel = Kernel(Schedule.from_json(task.workload, trace), target)
            key = where, kernel.fingerprint
            if "rival" in request and key in run.timed:
                return {"status": OK, "seconds": [run.timed[key]]}
            begin("compile")
            kernel.load()
        except Exception as error:
            return {"status": COMPILE_ERROR, "detail": str(error).partition("\n")[0] or repr(error)}
        begin("check")
        if fault := task.checker.fault(kernel):
            return {"status": WRONG, "detail": fault}
        if "keep" in request:
            run.kept[where, trace] = kernel
        kernels.append(kernel)
    if "keep" in request:
        return {"status": OK}
    begin("time")
    calls = list(map(task.call, kernels))
    if request.get("seconds_each"):
        return {"status": OK, "seconds": timing.time_interleaved(calls, request["seconds_each"])}
    if "seconds_each" in request:
        return {"status": OK, "seconds": list(map(timing.time_briefly, calls))}
    seconds = task.checker.run_seconds
    if seconds <= max(HOPELESS * rival, timing.TRIAL_SECONDS):
        seconds = timing.time_call(calls[0], rival)
    run.timed[key] = seconds
    return {"status": OK, "seconds": [seconds]}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # so that nothing that a library prints is taken for a reply
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # the parent has gone, and a kernel may be hanging

    def send(message: Message) -> None:
        print(json.dumps(message | {"clock": perf_counter()}), file=replies)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        send(handle(json.loads(requests.get()), lambda phase: send({"phase": phase})))
