"""Sends candidates to the worker process, and turns whatever happens there into a status."""

from __future__ import annotations

import atexit
import itertools
import logging
import math
import os
import signal
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from metaschedule.codegen.backends import as_target, require_runnable
from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule import intrinsic
from metaschedule.codegen.target import Target
from metaschedule.common import locks
from metaschedule.common.errors import Error, InputError
from metaschedule.cost_model.measuring import compilers, disturbance
from metaschedule.cost_model.measuring.backends import BACKENDS
from metaschedule.cost_model.measuring.checks.host import require_checkable
from metaschedule.cost_model.measuring.patience import options_for
from metaschedule.cost_model.measuring.process import Message, Process
from metaschedule.cost_model.measuring.shelf import Shelved
from metaschedule.cost_model.records.record import (
    CRASH,
    OK,
    REJECTED,
    TIMEOUT,
    Measurable,
    Measurement,
    Plain,
)
from metaschedule.cost_model.records.stored import target_to_json
from metaschedule.cost_model.usage import count_kernels
from metaschedule.workloads.compiling import Schedule

TIMEOUT_SECONDS = 10.0  # to compile, and for one run of a small workload
STAGES_PER_LIMIT = 10  # with more stages, the limit on compiling grows in proportion
SLOWEST = 200  # times the roofline, which a large workload's one run may take by default
START_SECONDS = 120.0  # for the worker to start; the reference of a large workload gets more
LAUNCH_SECONDS = 2.0  # for a first launch on a device, with its copies
RUNS_WHILE_TIMING = 6
WORKER = "from metaschedule.cost_model.measuring.worker import main; main()"
# Signals that a faulty kernel raises. Any other signal comes from outside.
_FAULTS = {signal.Signals[f"SIG{name}"] for name in ("SEGV", "BUS", "ILL", "FPE", "ABRT", "TRAP")}
_STARTING = ("reference", "device")  # phases in which no candidate has a part
_COMPILING = ("lower", "compile")  # phases whose limits are in processor time
MOST_WAITS = 10  # times such a limit, in wall time, for a worker that is starved of the processor


class MeasurementError(Error, RuntimeError):
    """Nothing can be measured: the set-up is broken, or every candidate has failed."""


class NoKernelError(MeasurementError):
    """A search has ended, and none of its trials gave a working kernel."""


def require_measurable(workload: Workload, target: Target) -> None:
    """Raises unless this machine can run the target's code, and has the memory to check it."""
    require_runnable(target)
    require_checkable(workload)


def _limits(workload: Workload, target: Target, timeout: float | None) -> dict[str, float]:
    """The seconds that each phase may take, for one kernel."""
    backend = BACKENDS[target.backend]
    run = max(TIMEOUT_SECONDS, SLOWEST * target.roofline_seconds(workload))
    size = max(len(workload.stages) / STAGES_PER_LIMIT, 1)
    copies = workload.nbytes / backend.bytes_per_second
    reference = (host() if backend.on_device else target).roofline_seconds(workload)
    return {
        "reference": START_SECONDS + 50 * SLOWEST * reference,
        "device": START_SECONDS,
        "lower": timeout or size * TIMEOUT_SECONDS,
        "compile": timeout or size * backend.compile_factor * TIMEOUT_SECONDS,
        "check": timeout or run + copies,
        "time": RUNS_WHILE_TIMING * (timeout or run) + copies,
    }


def machine_lock() -> AbstractContextManager[object]:
    """Lets one process measure at a time. Compiling counts, since it would disturb a timing."""
    try:
        folder = os.environ.get("TMPDIR", "/tmp")  # `gettempdir` passes over one that is full
        if not os.access(folder, os.W_OK):
            folder = tempfile.gettempdir()
        path = Path(folder, f"metaschedule-{os.getuid()}.lock")
        return locks.acquired(
            path, lambda file, seconds: FileLock(file).acquire(seconds, poll_interval=0.003)
        )
    except OSError as error:
        raise MeasurementError(
            f"cannot take the lock that keeps timings apart: {error}; set TMPDIR to another folder"
        ) from None


def _reply(worker: Process, limit: float, mark: Message) -> Message:
    """The message after `mark`. A busy machine must not turn a slow compilation into a timeout."""
    for _ in range(MOST_WAITS):
        with suppress(TimeoutError):
            return worker.receive(limit)
        if mark.get("phase") not in _COMPILING or worker.cpu_seconds() - mark["cpu"] >= 0.9 * limit:
            break
    raise TimeoutError


def warn_if_disturbed(results: list[Measurement]) -> list[Measurement]:
    """Returns `results`. The first disturbed one in a process causes a warning."""
    if any(each.disturbed for each in results):
        disturbance.warn_once()
    return results


_measurers: weakref.WeakSet[Measurer] = weakref.WeakSet()
_spawning = threading.RLock()  # a fork waits, or it would keep a channel open that it cannot find


def _after_fork() -> None:
    _spawning.release()
    for each in _measurers:
        each._disown()


os.register_at_fork(
    before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_after_fork
)


class Measurer:
    """Measures one candidate at a time on the machine, whichever process or thread asks."""

    def __init__(self, lock: Callable[[], AbstractContextManager[object]] = machine_lock) -> None:
        self._worker: Process | None = None
        self._compilers = compilers.Compilers()
        self._lock = lock
        self._run = 0
        self.disturbances = 0  # how many requests have given disturbed times
        self._mutex = threading.RLock()
        self.phases: Counter[str] = Counter()  # seconds in each phase of all the trials so far
        self._aborted = False
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        _measurers.add(self)

    def start(self) -> None:
        """Starts the worker without waiting for it, so that it imports while the caller works."""
        with self._mutex:
            self._idle_worker()

    def _idle_worker(self) -> Process:
        if self._worker and (self._worker.busy or self._worker.process.poll() is not None):
            self.close()
        try:
            with _spawning:
                if self._aborted:
                    raise MeasurementError("measuring has been aborted")
                self._worker = self._worker or Process(WORKER)
        except OSError as error:
            raise MeasurementError(
                f"the measuring worker could not start: {error.strerror}"
            ) from None
        return self._worker

    def _compile_ahead(
        self, request: Message, following: Iterable[str], limits: dict[str, float]
    ) -> None:
        """Compiles a request's traces and the `following` ones, if several processes can."""
        pool, start = self._compilers, time.perf_counter()
        others = min(host().cores, compilers.MOST_PROCESSES) - 1
        if not others or pool.has(request, request["traces"][0]):
            return
        traces = list(dict.fromkeys([*request["traces"], *following]))
        worker = self._idle_worker()
        if len(traces) >= compilers.FEWEST_AHEAD + len(request["traces"]) - 1:
            with _spawning, suppress(OSError):
                while len(pool.processes) < others and not self._aborted:
                    pool.processes.append(Process(WORKER))
        if len(traces) > 1 and pool.processes:
            try:
                limit = limits["lower"] + limits["compile"]
                pool.compile(worker, request, traces, START_SECONDS, limit)
            finally:
                if any(each.busy for each in (worker, *pool.processes)):
                    self.close()
            self.phases["compile"] += time.perf_counter() - start  # type: ignore[assignment]

    def _exchange(
        self, request: Message, limits: dict[str, float], may_repeat: bool = True
    ) -> Message:
        """Sends a request and awaits its result. Retries once if the worker was killed."""
        worker, phase, marks = self._idle_worker(), "reference", list[Message]()
        try:
            worker.send(request)
            while "phase" in (reply := _reply(worker, limits[phase], marks[-1] if marks else {})):
                phase = reply["phase"]
                marks.append(reply)
                if "note" in reply:
                    logging.getLogger("metaschedule").warning("%s", reply["note"])
            worker.busy = False
        except (TimeoutError, EOFError) as error:
            hung = isinstance(error, TimeoutError)
            cause = f"over {limits[phase]:.3g} s" if hung else worker.cause_of_death()
            self.close()
            number = -worker.process.returncode
            from_outside = number > 0 and number not in _FAULTS
            if may_repeat and not hung and (phase in _STARTING or from_outside):
                return self._exchange(request, limits, may_repeat=False)
            if phase not in _STARTING:
                return {"status": TIMEOUT if hung else CRASH, "detail": f"{phase}: {cause}"}
            if number == signal.SIGKILL and not hung:
                cause += " twice; the machine may be out of memory"
            raise MeasurementError(f"the measuring worker could not start: {cause}") from None
        except BaseException:
            self.close()  # interrupted, perhaps because the kernel hangs
            raise
        for mark, following in itertools.pairwise([*marks, reply]):
            self.phases[mark["phase"]] += following["clock"] - mark["clock"]
        if "error" in reply:
            raise InputError(reply["error"])
        if reply["status"] == CRASH:
            self.close()  # a fault on the device leaves CUDA unusable in its process
            reply["detail"] = f"{phase}: {reply['detail']}"
        return reply

    def _request(
        self, workload: Workload, traces: Sequence[str], target: Target, timeout: float | None,
        options: Message, following: Iterable[str],
    ) -> Message:  # fmt: skip
        limits = _limits(workload, target, timeout)
        limits["time"] = (limits["time"] + 2 * options.get("seconds_each", 0)) * len(traces)
        if patience := min(options.get("patience", 0), limits["check"]):
            options = options | {"patience": patience}
            if BACKENDS[target.backend].on_device:  # where only the worker's end stops a kernel
                limits["check"] = min(limits["check"], patience + LAUNCH_SECONDS)
            else:
                limits["check"] += MOST_WAITS * patience
        request: Message = {
            "workload": workload.to_json(),
            "target": target_to_json(target),
            "traces": list(traces),
            "run": self._run,
            "trusted": list(intrinsic.trusted),
            "tolerance": disturbance.tolerance(),
        }
        with self._mutex, self._lock():
            count_kernels(len(traces))
            if not self._worker or workload.key not in self._worker.resident:
                require_measurable(workload, target)
            require_runnable(target)
            if not BACKENDS[target.backend].on_device and not {"keep", "shelved"} & set(options):
                self._compile_ahead(request, following, limits)
            request["compiled"] = self._compilers.take(request)
            reply = self._exchange(request | options, limits)
            if self._worker and self._worker.needs_replacing(workload):
                self.close()
        return reply

    def run(
        self, workload: Workload, traces: Sequence[str], target: Target, options: dict[str, float],
        timeout: float | None = None, following: Iterable[str] = (),
    ) -> list[Measurement]:  # fmt: skip
        """Measures traces with a request's `options`. If one of several fails, each runs alone.

        `following` are the traces that will be measured next, and may be compiled now.
        """
        reply = self._request(workload, traces, target, timeout, options, following)
        if reply["status"] == OK:
            times, disturbed = reply.get("seconds", [math.inf]), reply.get("disturbed", False)
            self.disturbances += disturbed
            return [Measurement(OK, seconds, "", disturbed) for seconds in times]
        if len(traces) == 1:
            return [Measurement(reply["status"], detail=reply["detail"])]
        return [self.run(workload, [each], target, options, timeout)[0] for each in traces]

    def measure(
        self, candidate: Measurable, rival: float | None = None, timeout: float | None = None
    ) -> Measurement:
        """Compiles, checks and times. A clear loser to the time `rival` is timed only briefly."""
        options = options_for(candidate, rival)
        if timeout:  # which is then the only limit
            options.pop("patience", None)
        return self._one(candidate, timeout, options)

    def prepare(self, candidate: Measurable) -> Measurement:
        """Compiles and checks, with no timing. The worker keeps the kernel for `compare`."""
        options = options_for(candidate, None)
        options.pop("rival", None)
        return self._one(candidate, None, options | {"keep": True})

    def check(self, schedule: Schedule, target: Target) -> Measurement:
        """Compiles and checks, with no timing, and keeps nothing."""
        return self._one(Plain(schedule, target, {}), None, {"untimed": True})

    def shelve(self, workload: Workload, trace: str, target: Target, folder: Path) -> Shelved:
        """Compiles and checks for a CPU, and keeps the code in `folder` for `time_shelved`."""
        reply = self._request(workload, [trace], target, None, {"shelve": str(folder)}, ())
        return Shelved(**{key: reply[key] for key in Shelved._fields if key in reply})

    def time_shelved(
        self, workload: Workload, fingerprints: Sequence[str], target: Target, folder: Path
    ) -> list[Measurement]:
        """Times each of those kernels briefly, one after another."""
        options = {"shelved": str(folder), "seconds_each": 0}
        reply = self._request(workload, fingerprints, target, None, options, ())
        if reply["status"] != OK:
            raise MeasurementError(f"kernels that had passed their check failed: {reply['detail']}")
        return [Measurement(OK, each, "", reply["disturbed"]) for each in reply["seconds"]]

    def forget(self) -> None:
        """Makes the worker drop the kernels that it keeps and the times that it remembers."""
        self._run += 1
        self._compilers.forget()

    def _one(
        self, candidate: Measurable, timeout: float | None, options: dict[str, float]
    ) -> Measurement:
        if candidate.rejection is not None:
            return Measurement(REJECTED, detail=candidate.rejection)
        workload, trace = candidate.schedule.workload, candidate.schedule.trace.to_json()
        following = compilers.planned_after(candidate)
        results = self.run(workload, [trace], candidate.target, options, timeout, following)
        return warn_if_disturbed(results)[0]

    def compare(
        self, schedules: Sequence[Schedule], target: Target, seconds_each: float = 0.1
    ) -> list[Measurement]:
        """Checks schedules of one workload, and times them interleaved for `seconds_each`."""
        traces = [schedule.trace.to_json() for schedule in schedules]
        return self.run(schedules[0].workload, traces, target, {"seconds_each": seconds_each})

    def _processes(self) -> list[Process]:
        return [each for each in (self._worker, *self._compilers.processes) if each]

    def abort(self) -> None:
        """From another thread: makes the measurement under way raise, and every later one."""
        with _spawning:
            self._aborted = True
            for each in self._processes():
                each.process.kill()

    def hold(self, user: object) -> None:
        """Keeps the worker from `release` by others, until `user` releases it or is collected."""
        with self._mutex:
            self._users.add(user)

    def release(self, user: object) -> None:
        """Ends the worker unless another user holds it. Either way its kept times are dropped."""
        with self._mutex:
            self._users.discard(user)
            self.forget()
            if not self._users:
                self.close()

    def close(self) -> None:
        """Ends the worker. The next measurement starts another."""
        with self._mutex:
            if self._worker:
                self._worker.stop()
            self._worker = None
            self._compilers.close()

    def _disown(self) -> None:
        """In the child of a fork: the worker is the parent's."""
        for each in self._processes():
            each.release()
            each.process.returncode = 0
        self._compilers = compilers.Compilers()
        self._worker, self._mutex = None, threading.RLock()
        self._users.clear()


@cache
def measurer() -> Measurer:
    """The measurer that the whole process shares."""
    shared = Measurer()
    atexit.register(shared.close)
    return shared


def measure(
    candidates: Iterable[Measurable | Schedule],
    target: Target | str = "cpu",
    timeout: float | None = None,
) -> list[Measurement]:
    """Compiles, checks and times schedules on this machine, in a worker process.

    A timing that other work disturbs is taken again. If the load lasts, it is marked `disturbed`.

    Args:
        candidates: Candidates of a search space, or plain schedules.
        target: The target of the plain schedules. A candidate has its own.
        timeout: The most seconds for compiling, and for one run. The default grows with the size
            of the workload.

    Returns:
        A measurement for each candidate, in order. A candidate's failure is its `status`.

    Raises:
        InputError: If an argument is invalid, or a workload is too large for memory.
        MeasurementError: If the worker process cannot start.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InputError(f"timeout must be a positive number of seconds, got {timeout!r}")
    if not isinstance(candidates, Iterable):
        raise InputError(f"measure takes a list of candidates, got {type(candidates).__name__}")
    given = [Plain(e, as_target(target), {}) if isinstance(e, Schedule) else e for e in candidates]
    for each in given:
        if not hasattr(each, "rejection"):
            raise InputError(f"measure takes candidates or schedules, got {type(each).__name__}")
    return [measurer().measure(each, timeout=timeout) for each in given]
