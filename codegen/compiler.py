"""`build` turns a schedule into a kernel that is called like a function."""

from __future__ import annotations

from typing import Any, Protocol

from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.codegen.cuda.kernel import CudaKernel
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import CudaTarget, Target, as_target


class Scheduled(Protocol):
    @property
    def schedule(self) -> Schedule: ...


def lowered(schedule: Schedule, target: Target) -> Kernel:
    """A kernel that LLVM has not seen yet."""
    if isinstance(target, CudaTarget):
        return CudaKernel(schedule, target)
    return CpuKernel(schedule, target)


def build(schedule: Schedule | Scheduled | Workload | str, target: Target | str = "cpu") -> Kernel:
    """Compiles a schedule, that of a candidate or a record, or a workload as it stands.

    Any frozen target builds on any machine.
    """
    source: Any = getattr(schedule, "schedule", schedule)
    given = source if isinstance(source, Schedule) else Schedule(source)
    kernel = lowered(given, as_target(target))
    kernel.compile()
    return kernel
