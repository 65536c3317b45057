"""Tells whether other work on the machine has disturbed a timing, and takes the timing again.

A steady load gives steady wrong times, so the spread of the times shows nothing. The evidence is
the operating system's own account of the interval:

- The calling thread never sleeps while a kernel runs. Any wall time that is not its processor time
  went to another process, to a hypervisor, or to a container's CPU quota.
- On Linux, each thread of the pool has a count of the time that it was ready and had no core.
- On Linux, the idle time of each logical CPU shows work on the SMT siblings of our cores, which
  slows a thread without ever making it wait.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from metaschedule.codegen.cpu.host import host
from metaschedule.common.errors import InputError

TOLERANCE, TOLERANCE_VARIABLE = 0.1, "METASCHEDULE_LOAD_TOLERANCE"
QUEUE_SECONDS = 0.005  # how long a thread that still waits for a core is watched
SIBLING_COST = 0.35  # the share of a core's speed that a busy SMT sibling takes
TICK_SECONDS = 0.01  # the resolution of a CPU's idle time
LONGEST_PAUSE = 0.05  # seconds before a retake; long enough for idle times to show a load
PATIENCE_SECONDS = 1.0  # the most that is spent on retakes in one go
CALM_REFILL, BUSY_REFILL = 0.25, 0.03  # the share of the time that goes back into that allowance
PROC, CPUS = Path("/proc"), Path("/sys/devices/system/cpu")


def tolerance() -> float:
    """The share of its processor time that a timing may lose and still count as clean."""
    text = os.environ.get(TOLERANCE_VARIABLE, "").strip()
    try:
        share = float(text or TOLERANCE)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise InputError(f"{TOLERANCE_VARIABLE} must be above 0 and at most 1, got {text!r}")
    return share


class _Account(NamedTuple):
    """The seconds that a thread has had a core, and that it has waited for one."""

    ran: float = 0.0
    waited: float = 0.0


def _read(thread: str, name: str) -> bytes:
    """Reads a thread's file in /proc. Empty if the thread has ended or there is no such file."""
    try:
        with open(f"{PROC}/self/task/{thread}/{name}", "rb", buffering=0) as file:
            return file.read(1024)
    except OSError:
        return b""


def _account(thread: str) -> _Account:
    return _Account(*(int(each) / 1e9 for each in _read(thread, "schedstat").split()[:2]))


def _status(thread: str) -> list[bytes]:
    """The fields of a thread's `stat` file that follow its name."""
    return _read(thread, "stat").rpartition(b")")[2].split()


def _is_runnable(thread: str) -> bool:
    return _status(thread)[:1] == [b"R"]


def _other_threads() -> dict[str, _Account]:
    folder, own = PROC / "self/task", str(threading.get_native_id())
    threads = os.listdir(folder) if folder.is_dir() else []
    return {each: _account(each) for each in threads if each != own}


@cache
def _clock_step() -> float:
    """The resolution of a thread's processor time. Some sandboxes count it in whole ticks."""
    first = time.thread_time()
    while (now := time.thread_time()) == first:
        pass
    return now - first


class ThreadWatch:
    """Measures how long this process's threads wait for a core. Make it on the calling thread."""

    def __init__(self) -> None:
        self._step, self._threads = _clock_step(), _other_threads()
        self._start, self._ran = time.perf_counter(), time.thread_time()

    def lost_share(self) -> float:
        """The share of the processor time that the threads have wanted and not got."""
        ran, wall = time.thread_time() - self._ran, time.perf_counter() - self._start
        own = lost = max(wall - ran - self._step, 0)
        deadline = time.perf_counter() + QUEUE_SECONDS
        for thread, now in _other_threads().items():
            before, waited = self._threads.get(thread, _Account()), now.waited
            # A wait is counted only when it ends, so a thread that is starved shows none yet.
            unknown = wall - (sum(now) - sum(before))
            while now.ran + now.waited > 0 and unknown > wall / 2 and _is_runnable(thread):
                if time.perf_counter() > deadline:
                    waited += unknown
                    break
                time.sleep(2e-4)
                waited = _account(thread).waited
            ran, lost = ran + now.ran - before.ran, lost + waited - before.waited
        # Every call waits for the calling thread, so many other threads must not dilute its loss.
        return max(own / wall / 2, lost / max(ran + lost, wall))


@cache
def _shared_cores() -> list[frozenset[int]]:
    """The logical CPUs of each core that this process may use. Empty if no core has several."""
    cores: set[frozenset[int]] = set()
    with suppress(OSError, AttributeError):  # other systems than Linux do not say
        for cpu in os.sched_getaffinity(0):
            mask = int(
                (CPUS / f"cpu{cpu}/topology/thread_siblings").read_text().replace(",", ""), 16
            )
            cores.add(frozenset(n for n in range(mask.bit_length()) if mask >> n & 1))
    return list(cores) if any(len(core) > 1 for core in cores) else []


def _unused_seconds() -> list[float]:
    """The time that each logical CPU of the shared cores was idle, waiting for I/O, or stolen."""
    names = {f"cpu{cpu}" for core in _shared_cores() for cpu in core}
    rows = map(str.split, (PROC / "stat").read_text().splitlines()) if names else ()
    return [sum(int(row[n]) for n in (4, 5, 8)) * TICK_SECONDS for row in rows if row[0] in names]


class SiblingWatch:
    """Watches other processes' work on this one's cores, where a core has several logical CPUs."""

    def __init__(self) -> None:
        self._unused = sum(_unused_seconds())
        self._start, self._ran = time.perf_counter(), time.process_time()

    def lost_share(self) -> float:
        """The share of their speed that a kernel's threads have lost to that work."""
        if not (unused := _unused_seconds()):
            return 0.0
        wall, ran = time.perf_counter() - self._start, time.process_time() - self._ran
        rounding = 1.5 * TICK_SECONDS * math.sqrt(len(unused))  # 3.7 standard deviations
        others = len(unused) - (sum(unused) - self._unused + ran + rounding) / wall
        threads = host().cores
        sharing = others - (len(_shared_cores()) - threads)  # the scheduler fills idle cores first
        return SIBLING_COST * min(max(sharing / threads, 0), 1)


@contextmanager
def _threads_apart() -> Iterator[None]:
    """If two of a kernel's threads last ran on one CPU, gives each thread its own for the block.

    Linux can leave them together for a second while another CPU is free. That is no load that
    would pass, so waiting does not help.
    """
    others = {str(each.native_id) for each in threading.enumerate()}  # which run no kernels
    threads = [str(threading.get_native_id()), *(_other_threads().keys() - others)]
    places = {int(each): int(cpu) for each in threads for cpu in _status(each)[36:37]}
    if len(used := set(places.values())) == len(places):
        yield
        return
    allowed, taken = os.sched_getaffinity(0), set[int]()
    cores = _shared_cores() or [frozenset([cpu]) for cpu in allowed]
    free = [min(core & allowed) for core in cores if not core & used]
    try:
        for thread, cpu in places.items():
            if cpu not in taken or free:
                taken.add(place := free.pop() if cpu in taken else cpu)
                with suppress(OSError):
                    os.sched_setaffinity(thread, [place])
        yield
    finally:
        for thread in places:
            with suppress(OSError):
                os.sched_setaffinity(thread, allowed)


class Patience:
    """An allowance of time for retakes, which outlasts a brief load but not a lasting one."""

    def __init__(self) -> None:
        self._seconds, self._since = PATIENCE_SECONDS, time.perf_counter()
        self._disturbed = False  # whether the last attempt was disturbed

    def time(
        self, take: Callable[[], list[float]], siblings: SiblingWatch, tolerated: float
    ) -> tuple[list[float], bool]:
        """Calls `take` until its times are clean, or the allowance is spent.

        Returns the times and whether they are disturbed. A load mostly adds to a time, so disturbed
        ones are the least of all attempts.
        """
        refill = BUSY_REFILL if self._disturbed else CALM_REFILL
        earned = refill * (time.perf_counter() - self._since)
        allowance = min(self._seconds + earned, PATIENCE_SECONDS)
        attempts: list[list[float]] = []
        while True:
            with _threads_apart() if self._disturbed else nullcontext():
                threads = ThreadWatch()
                attempts.append(take())
                lost, shared = threads.lost_share(), siblings.lost_share()
            self._disturbed, self._since = max(lost, shared) > tolerated, time.perf_counter()
            if len(attempts) == 1:
                deadline = self._since + allowance
            if not self._disturbed or deadline - self._since < LONGEST_PAUSE:
                break
            siblings = SiblingWatch()
            pause = LONGEST_PAUSE if shared > tolerated else 1e-3 * len(attempts) ** 2
            time.sleep(min(pause, LONGEST_PAUSE))
        self._seconds = deadline - self._since
        if self._disturbed:
            return [min(each) for each in zip(*attempts, strict=True)], True
        return attempts[-1], False


@cache
def warn_once() -> None:
    """Tells the user that times are being marked, the first time that it is called."""
    logging.getLogger("metaschedule").warning(
        "Other work on the measuring machine is disturbing the timings. Such times are unreliable: "
        "they are marked as disturbed, train no cost model, and are taken again when it is calm."
    )
