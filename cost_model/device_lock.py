"""Keeps all other checks and timings off the GPU while a kernel is timed, across processes."""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def lock_path() -> Path:
    return Path(tempfile.gettempdir(), f"metaschedule-{os.getuid()}-gpu.lock")


@contextmanager
def device_lock(alone: bool) -> Iterator[None]:
    """Checks share it, so that a kernel that hangs in one holds up no other."""
    with lock_path().open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
