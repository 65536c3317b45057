"""The CPU's kernel: a schedule compiled to machine code, and loaded into this process."""

from __future__ import annotations

import math
import os
from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from metaschedule.codegen.cpu import calling, machine
from metaschedule.codegen.cpu.calling import Calling, Entry
from metaschedule.codegen.cpu.emit import Code, emit
from metaschedule.codegen.cpu.entries import BOUND, PACK, WHOLE, Scratch
from metaschedule.codegen.cpu.export import export
from metaschedule.codegen.cpu.host import host, require_runnable
from metaschedule.codegen.cpu.rates import measured_host
from metaschedule.codegen.cpu.runtime import LLVM_LOCK, aligned_bytes, runtime, zeroed_pages
from metaschedule.codegen.kernel import Binding, Kernel
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.expr import walk
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.lowering import lower
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import InputError, one_of
from metaschedule.common.resources import require_memory

# The time of LLVM's optimising back end grows about as the square of each function's length, and
# could be minutes for longer code.
MAX_OPTIMISED_LINES, BRANCH_LINES = 40_000, 25


class CpuKernel(Calling, Kernel):
    """A kernel for a CPU. A call releases the GIL, and threads may share the kernel."""

    target: CpuTarget
    _machine = staticmethod(measured_host)

    def __init__(self, schedule: Schedule, target: CpuTarget, *parts: Any) -> None:
        """`parts` are those of the same kernel, from a process that has made it already."""
        super().__init__(schedule, target)
        if target.arch == "x86_64" and "f16c" not in target.features:
            bodies = (t.body for t in self.workload.stages if t.body is not None)
            if any(node.dtype == "float16" for body in bodies for node in walk(body)):
                raise InputError("float16 needs the F16C instructions, which this processor lacks")
        if parts:
            ir, scratch, packed_bytes, image = parts
            self._code = Code(ir, {name: Scratch(*e) for name, e in scratch.items()}, packed_bytes)
            if image:
                self.image = b64decode(image)
        else:
            self._code = emit(lower(schedule, target), target)
        self.scratch_bytes = self.scratch_of(WHOLE)
        self.packed_bytes = self._code.packed_bytes
        self._entries: dict[str, Entry] = {}
        self._takes(self.workload.inputs)

    def parts(self, with_image: bool) -> list[Any]:
        """What lowering and compiling have made, as values that JSON can hold."""
        return [*self._code, b64encode(self.image).decode() if with_image else None]

    def _compiled(self, assembly: bool = False) -> Any:
        functions = self._code.ir.split("\ndefine ")
        lines = [each.count("\n") + BRANCH_LINES * each.count("\nbr ") for each in functions]
        is_huge = math.hypot(*lines) > MAX_OPTIMISED_LINES
        return machine.compile_ir(self._code.ir, self.target, assembly, quickly=is_huge)

    def scratch_of(self, entry: str) -> int:
        """Returns the bytes of scratch memory that an entry point needs on this machine."""
        return self._code.scratch[entry].total(host().cores)

    @cached_property
    def image(self) -> bytes:
        """The machine code, as an object file."""
        return bytes(self._compiled())

    @cached_property
    def _mapped(self) -> Any:
        """The loaded code. It is loaded under a lock: a second copy would free the first in use."""
        require_runnable(self.target)
        outputs = sum(tensor.nbytes for tensor in self.workload.outputs)
        require_memory(self.workload.name, self.scratch_bytes + outputs)
        self.compile()  # `image` has a lock of its own in Python 3.11, which must come first
        with LLVM_LOCK:
            if "_mapped" not in vars(self):
                runtime()
                self._mapped = machine.load(self.image, *self._code.scratch)
            return self._mapped

    def _entry_to(self, name: str, inputs: Sequence[Tensor]) -> Entry:
        """Returns an entry point. It is cached, so that all bindings share one scratch."""
        address, tensors = self._mapped[name], (*inputs, *self.workload.outputs)
        with LLVM_LOCK:
            if name not in self._entries:
                self._entries[name] = Entry(address, tensors, self.scratch_of(name))
            return self._entries[name]

    def _load_entry(self) -> Entry:
        return self._entry_to(WHOLE, self.workload.inputs)

    def compile(self) -> None:
        _ = self.image

    def load(self) -> None:
        _ = self._mapped if self.workload.constants else self._entry

    def source(self, kind: str = "llvm") -> str:
        """The code as `"llvm"` IR or as `"asm"`."""
        if one_of("kind of source for a CPU kernel", kind, ("llvm", "asm")) == "llvm":
            return self._code.ir
        return str(self._compiled(assembly=True))

    def export(self, folder: str | os.PathLike[str], name: str = "kernel") -> tuple[Path, Path]:
        return export(self.workload, self.target, self._code, folder, name)

    @property
    def code(self) -> Code:
        return self._code

    def address_of(self, entry: str) -> int:
        """Loads the code, and returns the address of an entry point."""
        return int(self._mapped[entry])

    def pack(self, constants: Sequence[Array], block: Array) -> int:
        """Fills a packed block from contiguous constants, and returns the status of its gathers.

        The block should start as zeros: idle lanes read its padding, where a denormal is slow.
        """
        require_memory(self.workload.name, self.scratch_of(PACK))
        return self.run_unchecked([*constants, block], aligned_bytes(self.scratch_of(PACK)), PACK)

    def _bound(self, constants: list[Array]) -> Binding:
        return CpuBinding(self, constants)

    def run_unchecked(self, arrays: Sequence[Array], scratch: Array, entry: str = WHOLE) -> int:
        """Runs an entry on contiguous arrays, with no checks. Returns its gathers' status."""
        return calling.run(self._mapped[entry], arrays, scratch)


class CpuBinding(Calling, Binding):
    """A CPU kernel bound to its constants. It keeps only the packed block, not the constants."""

    kernel: CpuKernel

    def __init__(self, kernel: CpuKernel, constants: list[Array]) -> None:
        super().__init__(kernel)
        self._takes(self.workload.variables)
        if constants:
            require_memory(self.workload.name, kernel.packed_bytes)
            self._first = (zeroed_pages(kernel.packed_bytes),)
            if status := kernel.pack(constants, *self._first):
                self._report(status)
        _ = self._entry

    def _load_entry(self) -> Entry:
        if not self.workload.constants:
            return self.kernel._entry
        block = Tensor("packed", (self.kernel.packed_bytes,), "uint8")
        return self.kernel._entry_to(BOUND, (block, *self.workload.variables))


class TimedBinding(CpuBinding):
    """A binding for timing on random inputs, which ignores gathers that are out of range."""

    @property
    def block(self) -> Array:
        """The packed block that calls read."""
        return self._first[0]

    @block.setter
    def block(self, block: Array) -> None:
        self._first = (block,)

    def _report(self, status: int) -> None:
        pass
