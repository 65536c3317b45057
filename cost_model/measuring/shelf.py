"""A folder of checked CPU kernels, from which they are timed many times with no more compiling.

Each file is named by its kernel's fingerprint, so schedules with the same code share one. The
measuring worker writes and reads them.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget, Target
from metaschedule.common.errors import InputError
from metaschedule.workloads.compiling import Schedule


class Shelved(NamedTuple):
    """What became of a schedule that was to go on the shelf."""

    status: str
    detail: str = ""
    fingerprint: str = ""  # of its code, if that is correct
    build_seconds: float = 0.0  # of processor time; 0 if the code was there already


def has(folder: str, fingerprint: str) -> bool:
    return Path(folder, fingerprint).exists()


def put(folder: str, kernel: Kernel) -> None:
    """Writes the machine code. Another worker sees either the whole file or none."""
    assert isinstance(kernel, CpuKernel)
    _, *parts = kernel.parts(with_image=True)  # the IR is not needed again
    unfinished = Path(folder, f".{os.getpid()}")
    try:
        unfinished.write_text(json.dumps(parts))
        unfinished.replace(Path(folder, kernel.fingerprint))
    except OSError as error:
        raise InputError(f"cannot keep a kernel in {folder}: {error.strerror}") from None


def take(folder: str, fingerprint: str, workload: Workload, target: Target) -> Kernel:
    """The kernel, which can be called, though its `schedule` is not the one that made it."""
    assert isinstance(target, CpuTarget)
    path = Path(folder, fingerprint)
    try:
        return CpuKernel(Schedule(workload), target, "", *json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError):
        raise InputError(f"the kernel {path} is missing or damaged") from None
