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
    """A kernel with its constant inputs, which `Kernel.bind` returns.

    It is called like the kernel, on the other inputs. It cannot be pickled or copied.

    Attributes:
        kernel: The kernel that it came from.
        workload: What it computes.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.workload = kernel.workload

    @abstractmethod
    def __call__(self, *inputs: Any, out: Any = None) -> Any: ...

    def emulate(self, *inputs: Any, out: Any = None) -> Any:
        """Does what `Kernel.emulate` does, on the inputs that are not constant."""
        return self.kernel.emulate(*inputs, out=out)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a binding cannot be pickled or copied; do that to its kernel, and bind it"
        )

    def __repr__(self) -> str:
        return f"<Binding of {self.workload} for {self.kernel.target}>"


class Kernel(ABC):
    """A compiled schedule, which `build` returns.

    `kernel(a, b)` returns the result, and `kernel(a, b, out=c)` fills `c`. Several outputs are
    returned, and given, as a tuple. An array may be NumPy's, or any DLPack tensor in the CPU's
    memory. Arrays that are not contiguous, or that overlap, are copied as needed. A call raises
    `InputError` if an array has the wrong shape or type, or if this machine cannot run the code.

    Attributes:
        schedule: A copy of the schedule that it was built from.
        workload: What it computes.
        target: What it was compiled for.
        scratch_bytes: The memory that a call needs for intermediate results.
    """

    scratch_bytes: int
    _machine: ClassVar[Callable[[], Target]]  # describes this machine's processor of its kind

    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule = schedule.copy()
        self.workload = schedule.workload
        self.target = target

    @abstractmethod
    def source(self, kind: str = "llvm") -> str:
        """Returns the generated code as text.

        Args:
            kind: `"llvm"` for LLVM IR, or `"asm"` for assembly, which on a GPU is also `"ptx"`.

        Raises:
            InputError: If `kind` is none of those.
        """

    @abstractmethod
    def compile(self) -> None:
        """Has LLVM generate the machine code, which works for any target on any machine."""

    @abstractmethod
    def load(self) -> None:
        """Compiles and loads the code now, rather than at the first call.

        Raises:
            InputError: If this machine cannot run the target's code.
        """

    @abstractmethod
    def __call__(self, *inputs: Any, out: Any = None) -> Any: ...

    @abstractmethod
    def _bound(self, constants: list[Array]) -> Binding: ...

    def bind(self, /, *constants: Any, **named: Any) -> Binding:
        """Fixes the constant inputs. On a CPU, the work that needs only them is done now, once.

        Later writes to the given arrays do not reach the binding.

        Args:
            *constants: Arrays for the constant inputs, in the order of the workload's inputs.
            **named: Arrays for the remaining constant inputs, by name.

        Returns:
            A binding, which is called on the other inputs.

        Raises:
            InputError: If a constant is missing, is given twice, or has the wrong shape or type.
        """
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
        """Runs a CUDA kernel's PTX on the CPU. That gives its values, and says nothing of its time.

        Args:
            *inputs: The arrays that a call takes.
            out: An array, or a tuple of them, to fill with the result.

        Returns:
            What a call returns.

        Raises:
            KernelFault: If threads race, diverge at a barrier, read memory that was never written,
                or make an access that is misaligned or out of bounds.
            InputError: If the kernel is for a CPU, or an array does not suit it.
        """
        raise InputError(f"only a CUDA kernel is emulated, and this one is for {self.target}")

    def export(self, folder: str | os.PathLike[str], name: str = "kernel") -> tuple[Path, Path]:
        """Writes a CPU kernel as an object file and a header, for a C program.

        Args:
            folder: Where to write `<name>.o` and `<name>.h`.
            name: The name of the C function.

        Returns:
            The paths of the object file and of the header.

        Raises:
            InputError: If the kernel is for a GPU, the name does not suit C, or the files cannot
                be written.
        """
        raise InputError(
            f"only a CPU kernel is exported, and this one is for {self.target}; "
            'a CUDA kernel\'s code is its source("ptx")'
        )

    @property
    def fingerprint(self) -> str:
        """A digest of the LLVM IR, which is the same for schedules that lower to the same code."""
        return hashlib.sha256(self.source("llvm").encode()).hexdigest()[:32]

    def __reduce__(self) -> tuple[Callable[..., Kernel], tuple[Any, ...]]:
        """A kernel for `"cpu"` or `"cuda"` is built again for whichever machine unpickles it."""
        target = self.target
        own = target.name == target.backend and target.key == type(self)._machine().key
        return _rebuilt, (type(self), self.schedule, None if own else target)

    def __repr__(self) -> str:
        return f"<Kernel of {self.workload} for {self.target}>"


def _rebuilt(kind: type[Kernel], schedule: Schedule, target: Target | None) -> Kernel:
    return kind(schedule, target or kind._machine())
