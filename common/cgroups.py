"""The limits that Linux's control groups, versions 1 and 2, put on this process.

Containers, systemd and batch schedulers all set theirs this way. A group's limit also binds the
groups below it, so the tightest one on the way up counts. `root` is where `/proc` and `/sys` are.
"""

from __future__ import annotations

import math
import os
import re
from functools import cache
from pathlib import Path, PurePosixPath

_NO_MEMORY_LIMIT = 2**62  # version 1 writes a number just under 2**63 for none


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a file in `/proc` or `/sys`, or no lines if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[float]:
    """Reads the numbers in files. "No limit" ("max" or -1, by the version) becomes infinity."""
    words = [word for path in paths for line in read_lines(path) for word in line.split()]
    return [int(word) if word.isdecimal() else math.inf for word in words]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _groups(controller: str, root: Path) -> list[Path]:
    """Returns the folders of the process's group and of its ancestors, where they are mounted."""
    paths = {}
    for line in read_lines(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    folders = []
    for line in read_lines(root / "proc/self/mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, options = system.partition(" ")[0], system.rpartition(" ")[2].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            top, place = map(_unescaped, mount.split(" ")[3:5])
            # A container may have only its own group mounted, and know it by another path.
            below = paths[kind].relative_to(top) if paths[kind].is_relative_to(top) else Path()
            inside = [] if ".." in below.parts else [below, *below.parents]
            folders += [root / place.lstrip("/") / each for each in inside or [Path()]]
    return folders


def cpu_quota(root: Path) -> float:
    """How many processors' time the process may use, such as 1.5. Infinite if there is no quota."""
    least = math.inf
    for group in _groups("cpu", root):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match _numbers(*(group / name for name in names)):
            case [quota, period] if 0 < period < math.inf:
                least = min(least, quota / period)
    return least


def _memory_statistics(group: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in read_lines(group / "memory.stat"))
    return {key: int(value) for key, _, value in pairs if value.isdecimal()}


@cache
def _memory_limits(root: Path) -> dict[Path, float]:
    """Returns each limited group's limit. It is cached, since every kernel checks the memory."""
    limits = {}
    for group in _groups("memory", root):
        own = _numbers(*(group / f"memory.{name}" for name in ("max", "high", "limit_in_bytes")))
        inherited = _memory_statistics(group).get("hierarchical_memory_limit", math.inf)
        limits[group] = min([*own, inherited])
    return {group: limit for group, limit in limits.items() if limit < _NO_MEMORY_LIMIT}


def memory_left(root: Path) -> float:
    """How many more bytes the process may take. Infinite if there is no limit."""
    least = math.inf
    for group, limit in _memory_limits(root).items():
        used = sum(_numbers(group / "memory.current", group / "memory.usage_in_bytes"))
        # The kernel drops cached files before it ends a process.
        statistics, lists = _memory_statistics(group), ("active_file", "inactive_file")
        cached = sum(statistics.get(f"total_{name}", statistics.get(name, 0)) for name in lists)
        least = min(least, max(limit - max(used - cached, 0), 0))
    return least
