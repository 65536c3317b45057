"""Waits for the file locks that keep timings apart, but never for a process that is suspended."""

from __future__ import annotations

import logging
import os
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil

LOOK_SECONDS = 3.0  # of waiting, between looks at who holds a lock
QUIET_SECONDS = 10.0  # of waiting for a process that is running, before the user is told
T = TypeVar("T")
_suspended: dict[Path, list[psutil.Process]] = {}  # the holders that were passed over last time


def holders(path: Path) -> list[psutil.Process]:
    """The other processes that have a file open, as far as this user may see them."""
    real, found = os.path.realpath(path), []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and any(f.path == real for f in process.open_files()):
                found.append(process)
    return found


def is_suspended(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def described(processes: list[psutil.Process]) -> str:
    """The first of them by its number and its command, for a message."""
    for process in processes:
        with suppress(psutil.Error):
            command = textwrap.shorten(" ".join(process.cmdline()), 120)
            return f"{'the suspended ' * is_suspended(process)}process {process.pid} ({command})"
    return "another process"


@cache
def _say_once(message: str) -> None:
    logging.getLogger("metaschedule").warning("%s", message)


def acquired(path: Path, take: Callable[[Path, float], T]) -> T:
    """Returns `take(path, seconds)`, which raises `TimeoutError` if the lock stays taken that long.

    A suspended holder uses no core, so there is no need to wait for it. Those who pass it over take
    turns on a second lock, which is named after it.
    """
    start = time.monotonic()
    while True:
        known = [each for each in _suspended.pop(path, []) if is_suspended(each)]
        with suppress(TimeoutError):
            return take(path, 0 if known else LOOK_SECONDS)
        found = known or holders(path)
        if found and all(map(is_suspended, found)):
            _suspended[path] = found
            _say_once(f"The lock {path} is held by {described(found)}. Going on without it.")
            return acquired(path.with_suffix(f".{found[0].pid}.lock"), take)
        if time.monotonic() - start >= QUIET_SECONDS:
            _say_once(f"Waiting for the lock {path}, which is held by {described(found)}.")
