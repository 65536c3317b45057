"""The process that compiles, checks and times. It may crash, hang or leak without harm.

Before each phase of a request it sends `{"phase": ...}`, so that the parent can time the phase out
and name it. A request holds a workload, a target and `traces`, and at most one of these options:

- `rival`: the best time so far. A clear loser is timed briefly, and the same code only once.
  With `impatient`, a hopeless one gets the fewest probes, and with `patience`, a kernel is a
  timeout if one run takes more seconds than that.
- `seconds_each`: how long to time each trace, interleaved with the others; 0 for one brief pass.
- `untimed` or `keep`: only compile and check. With `keep`, later requests reuse the kernel.
- `compile`: only compile, with no phases, and return the kernel for a later request's `compiled`.
  The option lists the fingerprints of recent kernels, whose machine code is unlikely to be needed.
- `shelve`: only compile and check, and keep the code in that folder, unless it is there already.
- `shelved`: time kernels of that folder in one brief pass. `traces` then has their fingerprints.
"""

from __future__ import annotations

import gc
import itertools
import logging
import math
import resource
import signal
from collections.abc import Callable
from functools import lru_cache
from time import perf_counter, process_time

from metaschedule.codegen.backends import lowered
from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.codegen.cuda.runtime import DeviceError, OutOfMemory
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import intrinsic
from metaschedule.codegen.schedule.trace import has_relaxed_step
from metaschedule.codegen.target import Target
from metaschedule.common.errors import Error, InputError
from metaschedule.cost_model.measuring import shelf, timing
from metaschedule.cost_model.measuring.backends import BACKENDS
from metaschedule.cost_model.measuring.checks.host import Bench, Checker
from metaschedule.cost_model.measuring.disturbance import Patience, SiblingWatch, ThreadWatch
from metaschedule.cost_model.measuring.patience import HOPELESS, ends_within
from metaschedule.cost_model.measuring.process import Message, Receive, Send, serve
from metaschedule.cost_model.records.record import COMPILE_ERROR, CRASH, OK, TIMEOUT, WRONG
from metaschedule.cost_model.records.stored import target_from_json
from metaschedule.workloads.compiling import Schedule

FEWEST_KEPT, MOST_KEPT, KEPT_BYTES = 4, 64, 2**28  # workloads whose references are remembered
LONG_RUN = 1.0  # seconds; on a CPU, a checked run that takes longer stands as the trial's time
Begin = Callable[[str], None]


class _Task:
    def __init__(self, definition: str) -> None:
        self.checker = Checker(_workload(definition))
        self._benches: dict[str, Bench] = {}

    def bench(self, backend: str) -> Bench:
        if backend not in self._benches:
            self._benches[backend] = BACKENDS[backend].bench(self.checker)
        return self._benches[backend]


class _Run:
    """What is remembered until a request comes with another run's number."""

    def __init__(self, number: int) -> None:
        self.timed: dict[tuple[object, ...], float] = {}  # clean times, by generated code
        self.kept: dict[tuple[object, ...], Kernel] = {}  # checked kernels, by trace


_workload = lru_cache(maxsize=FEWEST_KEPT)(Workload.from_json)
_run = lru_cache(maxsize=1)(_Run)
_tasks: dict[str, _Task] = {}  # the most recently used is last
_patience = Patience()


def _task(definition: str) -> _Task:
    """Caches many workloads' references if they are small, since a model's tasks alternate."""
    task = _tasks[definition] = (
        _tasks.pop(definition) if definition in _tasks else _Task(definition)
    )
    while len(_tasks) > FEWEST_KEPT and (
        len(_tasks) > MOST_KEPT
        or sum(each.checker.workload.nbytes for each in _tasks.values()) > KEPT_BYTES
    ):
        del _tasks[next(iter(_tasks))]
    return task


def _is_parallel(schedule: Schedule) -> bool:
    return any(step.primitive == "parallel" for step in schedule.trace)


def _trial(request: Message, begin: Begin, checker: Bench, target: Target) -> Message:
    rival = request.get("rival", math.inf)
    run, where = _run(request["run"]), (checker.workload.key, request["target"])
    tolerated, siblings = request["tolerance"], SiblingWatch()
    kernels, start = [], process_time()
    for trace, parts in itertools.zip_longest(request["traces"], request.get("compiled", ())):
        if kept := run.kept.get((where, trace)):
            kernels.append(kept)
            continue
        if "shelved" in request:
            kernels.append(shelf.take(request["shelved"], trace, checker.workload, target))
            continue
        begin("lower")
        try:
            schedule = Schedule.from_json(checker.workload, trace)
            kernel = lowered(schedule, target, *parts or ())
            key = where, kernel.fingerprint
            if "rival" in request and key in run.timed:
                return {"status": OK, "seconds": [run.timed[key]]}
            if "shelve" in request and shelf.has(request["shelve"], key[1]):
                return {"status": OK, "fingerprint": key[1]}
            begin("compile")
            kernel.load()
        except Exception as error:
            return {"status": COMPILE_ERROR, "detail": str(error).partition("\n")[0] or repr(error)}
        begin("check")
        if "patience" in request and isinstance(checker, Checker):
            assert isinstance(kernel, CpuKernel)
            # Processor time is summed over the threads.
            seconds = request["patience"] * (target.parallel_units if _is_parallel(schedule) else 1)
            if not ends_within(seconds, checker.rehearsal(kernel)):
                detail = f"check: a run takes over {request['patience']:.3g} s"
                return {"status": TIMEOUT, "detail": detail}
            begin("check")
        checking, slow = ThreadWatch(), HOPELESS * rival if "impatient" in request else math.inf
        if fault := checker.fault(kernel, lambda: begin("check"), slow):
            return {"status": WRONG, "detail": fault}
        if "shelve" in request:
            shelf.put(request["shelve"], kernel)
            return {"status": OK, "fingerprint": key[1], "build_seconds": process_time() - start}
        if "keep" in request:
            run.kept[where, trace] = kernel
        kernels.append(kernel)
    if "keep" in request or "untimed" in request:
        return {"status": OK}
    each = request.get("seconds_each")
    enough = max(HOPELESS * rival, timing.TRIAL_SECONDS)
    if (
        each is None
        and checker.run_seconds > (min(enough, LONG_RUN) if target.backend == "cpu" else enough)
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


def _compile(request: Message) -> Message:
    try:
        schedule = Schedule.from_json(_workload(request["workload"]), *request["traces"])
        kernel = lowered(schedule, target_from_json(request["target"]))
        assert isinstance(kernel, CpuKernel)
        fingerprint = kernel.fingerprint
        parts = kernel.parts(with_image=fingerprint not in request["compile"])
    except Exception:  # the trial meets it again, and reports it
        return {}
    return {"kernel": parts, "fingerprint": fingerprint}


def handle(request: Message, begin: Begin) -> Message:
    """Answers one request, and calls `begin` with the name of each phase."""
    intrinsic.trusted.update(request["trusted"])
    if "compile" in request:
        return _compile(request)
    begin("reference")
    try:
        task, target = _task(request["workload"]), target_from_json(request["target"])
        task.checker.standard(any(map(has_relaxed_step, request["traces"])))  # in this phase's time
        if BACKENDS[target.backend].on_device:
            begin("device")
        checker = task.bench(target.backend)
    except (Error, MemoryError) as error:
        return {"error": str(error) or "the workload is too large for memory"}
    try:
        return _trial(request, begin, checker, target)
    except (DeviceError, OutOfMemory) as error:
        return {"status": CRASH, "detail": str(error)}
    except InputError as error:  # of the shelf
        return {"error": str(error)}


def _answer_requests(receive: Receive, send: Send) -> None:
    mark: Message = {}

    def reply(message: Message) -> None:
        send(message | {"clock": perf_counter()})

    def begin(phase: str) -> None:
        mark.update(phase=phase, cpu=process_time())
        reply(mark)

    class Forwarding(logging.Handler):
        """Sends log messages, such as which lock is being waited for, to the parent."""

        def emit(self, record: logging.LogRecord) -> None:
            reply(mark | {"note": record.getMessage()})

    logging.getLogger("metaschedule").addHandler(Forwarding())
    while True:
        reply(handle(receive(), begin))


def main() -> None:
    """Runs the worker."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.freeze()  # so that no collection walks the imported modules again
    serve(_answer_requests)
