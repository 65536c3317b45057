"""Keeps all other checks and timings off the GPU while a kernel is timed, across processes."""

from __future__ import annotations

import fcntl
import os
import tempfile
import time
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import TextIO

from metaschedule.common import locks


def lock_path() -> Path:
    return Path(tempfile.gettempdir(), f"metaschedule-{os.getuid()}-gpu.lock")


def _take(kind: int, path: Path, seconds: float) -> TextIO:
    """The file is open only while it is locked, so that a waiter is not taken for a holder."""
    deadline = time.monotonic() + seconds
    while True:
        file = path.open("a")
        with suppress(BlockingIOError):
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            return file
        file.close()
        if time.monotonic() >= deadline:
            raise TimeoutError
        time.sleep(0.001)


def device_lock(alone: bool) -> AbstractContextManager[object]:
    """A timing holds the lock `alone`. Checks share it, so that a hung one blocks no other."""
    return locks.acquired(lock_path(), partial(_take, fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
