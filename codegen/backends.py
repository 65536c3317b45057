"""The compiler's back ends, and the one place that picks a target's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from metaschedule.codegen.cpu import host
from metaschedule.codegen.cpu.kernel import CpuKernel
from metaschedule.codegen.cpu.rates import measured_host
from metaschedule.codegen.cuda import driver
from metaschedule.codegen.cuda.kernel import CudaKernel
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import FROZEN, Target
from metaschedule.common.errors import one_of


class Backend(NamedTuple):
    """What the compiler has for one kind of processor."""

    kernel: type[Kernel]
    machine: Callable[[], Target]  # describes this machine's processor of that kind
    require_runnable: Callable[[Any], None]  # raises unless that can run a target's code
    precomputes: bool  # whether `Kernel.bind` does the work on constants ahead of the calls


BACKENDS = {
    "cpu": Backend(CpuKernel, measured_host, host.require_runnable, precomputes=True),
    "cuda": Backend(CudaKernel, driver.gpu, driver.require_runnable, precomputes=False),
}


def lowered(schedule: Schedule, target: Target, *parts: Any) -> Kernel:
    """A kernel whose code LLVM has not compiled yet, unless a CPU kernel's `parts` are given."""
    return BACKENDS[target.backend].kernel(schedule, target, *parts)


def machine_for(target: Target) -> Target:
    """The processor of this machine that would run the target's code."""
    return BACKENDS[target.backend].machine()


def require_runnable(target: Target) -> None:
    """Raises `InputError` unless this machine can run the target's code."""
    BACKENDS[target.backend].require_runnable(target)


def as_target(given: Target | str) -> Target:
    """Returns the target that a name stands for.

    Args:
        given: `"cpu"` is this machine, and `"cpu-256"` and `"cpu-128"` are the same with vectors
            of at most that many bits. `"cuda"` is its first GPU. The frozen targets `"x86-avx2"`,
            `"x86-avx512"`, `"arm-neon"`, `"cuda:sm_80"` and `"cuda:sm_90"` mean the same on every
            machine. A `Target` is returned as it is.

    Returns:
        The description of that processor.

    Raises:
        InputError: If the name is unknown, or it is `"cuda"` and no GPU can be used.
    """
    if isinstance(given, Target):
        return given
    name = one_of("target", given, ["cpu", "cpu-256", "cpu-128", "cuda", *FROZEN])
    if name in FROZEN:
        return FROZEN[name]
    if name in BACKENDS:
        return BACKENDS[name].machine()
    return measured_host(int(name.removeprefix("cpu-")))
