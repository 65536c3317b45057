"""What the kernels of every back end have in common."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError


class Binding(ABC):
    """A kernel with its constants. It is called like one, on the other inputs."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.workload = kernel.workload

    @abstractmethod
    def __call__(self, *inputs: Any, out: Any = None) -> Any: ...

    def emulate(self, *inputs: Any, out: Any = None) -> Any:
        """Runs a CUDA kernel on the host, for its values only."""
        return self.kernel.emulate(*inputs, out=out)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a binding cannot be pickled or copied; do that to its kernel, and bind it"
        )

    def __repr__(self) -> str:
        return f"<Binding of {self.workload} for {self.kernel.target}>"


class Kernel(ABC):
    """A compiled schedule: `kernel(a, b)` returns the result, and `kernel(a, b, out=c)` fills `c`.

    Several outputs come, and are given, as a tuple. Arrays in any memory order, or that overlap,
    give the right result, through copies. Any DLPack tensor in the CPU's memory will do for one.
    """

    scratch_bytes: int
    _machine: ClassVar[Callable[[], Target]]  # describes this machine's processor of its kind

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
    def __call__(self, *inputs: Any, out: Any = None) -> Any: ...

    @abstractmethod
    def _bound(self, constants: list[Array]) -> Binding: ...

    def bind(self, /, *constants: Any, **named: Any) -> Binding:
        """Does now all that depends on the constants alone, which come in the order of the inputs
        or by name. Later writes to them do not reach the binding."""
        workload = self.workload
        names = [workload.names[tensor] for tensor in workload.constants]
        if len(constants) > len(names) or named.keys() != set(names[len(constants) :]):
            wanted = f"takes the constants {', '.join(names)}, each once"
            got = ", ".join([f"{len(constants)} by position", *named])
            none = "takes nothing, since no input is marked with constant=True"
            raise InputError(f"bind {wanted if names else none}; got {got}")
        given = [*constants, *[named[name] for name in names[len(constants) :]]]
        return self._bound(workload.checked_inputs(given, workload.constants))

    def emulate(self, *inputs: Any, out: Any = None) -> Any:
        """Runs a CUDA kernel on the host, for its values only."""
        raise InputError(f"only a CUDA kernel is emulated, and this one is for {self.target}")

    def export(self, folder: str | os.PathLike[str], name: str = "kernel") -> tuple[Path, Path]:
        """Writes `<name>.o` and `<name>.h`, for a C program, and returns their paths."""
        raise InputError(
            f"only a CPU kernel is exported, and this one is for {self.target}; "
            'a CUDA kernel\'s code is its source("ptx")'
        )

    @property
    def fingerprint(self) -> str:
        """The same for schedules that lower to the same code."""
        return hashlib.sha256(self.source("llvm").encode()).hexdigest()[:32]

    def __reduce__(self) -> tuple[Callable[..., Kernel], tuple[Any, ...]]:
        """One for this machine is built again for whichever machine loads it."""
        target = self.target
        own = target.name == target.backend and target == type(self)._machine()
        return _rebuilt, (type(self), self.schedule, None if own else target)

    def __repr__(self) -> str:
        return f"<Kernel of {self.workload} for {self.target}>"


def _rebuilt(kind: type[Kernel], schedule: Schedule, target: Target | None) -> Kernel:
    return kind(schedule, target or kind._machine())
