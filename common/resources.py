"""The cores, caches and memory that this process may use, which may be a part of the machine's."""

from __future__ import annotations

import os
from pathlib import Path

import psutil

from metaschedule.common import cgroups
from metaschedule.common.errors import InputError

ROOT = Path("/")  # where /proc and /sys are


def _allowed_processors() -> list[Path]:
    """The folders that describe the logical processors in the affinity mask, in their order."""
    has_mask = hasattr(os, "sched_getaffinity")
    numbers = os.sched_getaffinity(0) if has_mask else range(os.cpu_count() or 1)
    return [ROOT / f"sys/devices/system/cpu/cpu{n}" for n in sorted(numbers)]


def usable_cores() -> int:
    """The physical cores in the affinity mask, and no more than a CPU quota can keep running.

    A fractional quota is rounded down: one more thread would be stopped in every period.
    """
    allowed = _allowed_processors()
    siblings = {tuple(cgroups.read_lines(e / "topology/thread_siblings_list")) for e in allowed}
    cores = len(siblings)
    if () in siblings:  # the system does not say which processors share a core
        cores = min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))
    return max(int(min(cores, cgroups.cpu_quota(ROOT))), 1)


def cache_sizes(defaults: tuple[int, int, int]) -> tuple[int, int, int]:
    """The bytes in the three levels of data cache of the first allowed core.

    Some virtual machines leave out a level or its size, which then comes from `defaults`.
    """
    sizes = list(defaults)
    for folder in _allowed_processors()[0].glob("cache/index*"):
        match [cgroups.read_lines(folder / name) for name in ("level", "type", "size")]:
            case [["1" | "2" | "3" as level], ["Data" | "Unified"], [size]] if size.endswith("K"):
                sizes[int(level) - 1] = int(size[:-1]) * 1024 or defaults[int(level) - 1]
    return sizes[0], sizes[1], sizes[2]


def available_memory() -> int:
    """The bytes that the process can still take, from the machine and within its container."""
    return int(min(psutil.virtual_memory().available, cgroups.memory_left(ROOT)))


def require_memory(what: str, nbytes: int) -> None:
    """Raises `InputError` unless that many bytes are available."""
    available = available_memory()
    if nbytes > available:
        limited = cgroups.memory_left(ROOT) < psutil.virtual_memory().available
        note = " under the memory limit of this container or job" if limited else ""
        raise InputError(
            f"{what} is too large for memory: it needs {nbytes / 2**30:,.1f} GiB, "
            f"and {available / 2**30:,.1f} GiB is available{note}"
        )
