"""What the kernels of every back end have in common."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from metaschedule.codegen.errors import InputError
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import Target, as_target


class Kernel(ABC):
    """A compiled schedule: `kernel(a, b)` returns the result, and `kernel(a, b, out=c)` fills `c`.

    Several outputs come, and are given, as a tuple. Arrays in any memory order, or that overlap,
    give the right result, through copies.
    """

    scratch_bytes: int

    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule = schedule.copy()
        self.workload = schedule.workload
        self.target = target

    @abstractmethod
    def source(self, kind: str = "llvm") -> str:
        """The code as `"llvm"` IR or as `"asm"`, which for CUDA is `"ptx"`."""

    @abstractmethod
    def compile(self) -> None:
        """Runs LLVM, which works for any target on any machine."""

    @abstractmethod
    def load(self) -> None:
        """Compiles the code and readies it to run now, rather than at the first call."""

    @abstractmethod
    def __call__(self, *inputs: Array, out: Any = None) -> Any: ...

    def emulate(self, *inputs: Array, out: Any = None) -> Any:
        """Runs a CUDA kernel on the host, for its values only."""
        raise InputError(f"only a CUDA kernel is emulated, and this one is for {self.target}")

    @property
    def fingerprint(self) -> str:
        """The same for schedules that lower to the same code."""
        return hashlib.sha256(self.source("llvm").encode()).hexdigest()[:32]

    def _checked(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Array]:
        """The inputs, contiguous, if all the arguments are what the workload takes."""
        workload = self.workload
        arrays = workload.checked_inputs(inputs)
        if len(outputs) != len(workload.outputs):
            raise InputError(f"`out` must hold {len(workload.outputs)} arrays, got {len(outputs)}")
        for n, (tensor, given) in enumerate(zip(workload.outputs, outputs, strict=True)):
            if not workload.checked_array("output", tensor, given).flags.writeable:
                raise InputError(f"output {workload.names[tensor]} is read-only")
            if any(np.shares_memory(given, other) for other in outputs[:n]):
                raise InputError(f"output {workload.names[tensor]} overlaps another output")
        return arrays

    def __reduce__(self) -> tuple[Callable[..., Kernel], tuple[Any, ...]]:
        """One for this machine is built again for whichever machine loads it."""
        target = self.target
        own = target.name in ("cpu", "cuda") and target == target.machine()
        return _rebuilt, (type(self), self.schedule, target.name if own else target)

    def __repr__(self) -> str:
        return f"<Kernel of {self.workload} for {self.target}>"


def _rebuilt(kind: type[Kernel], schedule: Schedule, target: Target | str) -> Kernel:
    return kind(schedule, as_target(target))
