"""A schedule as machine code, called with as little in between as can be."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from metaschedule.codegen.cpu import machine
from metaschedule.codegen.cpu.emit import emit
from metaschedule.codegen.cpu.runtime import LLVM_LOCK, aligned_bytes, aligned_empty, runtime
from metaschedule.codegen.errors import InputError, one_of
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.expr import walk
from metaschedule.codegen.language.workload import require_memory
from metaschedule.codegen.lowering import lower
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import Target, host

_CONTIGUOUS_ALIGNED, _WRITEABLE = 0x101, 0x400  # NumPy's flag bits
_SCRATCH_IN_USE = 2  # its place in a kernel's header
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class _Loaded:
    """A kernel's code in this process, with its scratch, described as `call.ll` wants it."""

    def __init__(self, kernel: CpuKernel) -> None:
        workload = kernel.workload
        self.mapped = machine.load(kernel.image, "kernel")
        self.entry = _Entry(self.mapped["kernel"])
        self.scratch = aligned_bytes(kernel.scratch_bytes)
        self.scratch[:] = 0  # idle lanes read padding, and a denormal there would be slow
        tensors = workload.inputs + workload.outputs
        self.shapes = [np.array(tensor.shape, np.int64) for tensor in tensors]
        flags = [_CONTIGUOUS_ALIGNED | _WRITEABLE * (t.body is not None) for t in tensors]
        rows = [
            (id(np.dtype(tensor.dtype)), shape.size, shape.ctypes.data, tensor.nbytes, required)
            for tensor, shape, required in zip(tensors, self.shapes, flags, strict=True)
        ]
        self.arguments = np.array(rows, np.uint64)
        self.header = (ctypes.c_uint64 * 6)(
            self.mapped["kernel"], self.scratch.ctypes.data, 0, len(workload.inputs),
            len(tensors), self.arguments.ctypes.data,
        )  # fmt: skip
        self.call = runtime().caller(ctypes.addressof(self.header))
        _all_loaded.add(self)


def _free_all_scratch() -> None:
    """In the child of a fork, where the threads that were using it are gone."""
    for loaded in _all_loaded:
        loaded.header[_SCRATCH_IN_USE] = 0


_all_loaded: weakref.WeakSet[_Loaded] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_all_scratch)


class CpuKernel(Kernel):
    """A call releases the GIL, and threads may share a kernel."""

    def __init__(self, schedule: Schedule, target: Target) -> None:
        super().__init__(schedule, target)
        if target.arch == "x86_64" and "f16c" not in target.features:
            bodies = (t.body for t in self.workload.stages if t.body is not None)
            if any(node.dtype == "float16" for body in bodies for node in walk(body)):
                raise InputError("float16 needs the F16C instructions, which this processor lacks")
        self._code = emit(lower(schedule, target), target)
        self.scratch_bytes = self._code.shared_bytes + host().cores * self._code.thread_bytes
        self._single = len(self.workload.outputs) == 1
        self._arity = len(self.workload.inputs)

    @cached_property
    def image(self) -> bytes:
        """The machine code, as an object file."""
        return bytes(machine.compile_ir(self._code.ir, self.target))

    @cached_property
    def _loaded(self) -> _Loaded:
        """Threads that come at once get the same one: a second would free the first as it ran."""
        self.target.require_runnable()
        outputs = sum(tensor.nbytes for tensor in self.workload.outputs)
        require_memory(self.workload.name, self.scratch_bytes + outputs)
        self.compile()  # `image` has a lock of its own in Python 3.11, which must come first
        with LLVM_LOCK:
            if "_loaded" not in vars(self):
                self._loaded = _Loaded(self)
            return self._loaded

    def compile(self) -> None:
        _ = self.image

    def load(self) -> None:
        _ = self._loaded

    def source(self, kind: str = "llvm") -> str:
        """The code as `"llvm"` IR or as `"asm"`."""
        if one_of("kind of source for a CPU kernel", kind, ("llvm", "asm")) == "llvm":
            return self._code.ir
        return str(machine.compile_ir(self._code.ir, self.target, assembly=True))

    def __call__(self, *inputs: Array, out: Any = None) -> Any:
        call = self._loaded.call
        if out is None:
            made = [aligned_empty(t.shape, t.dtype) for t in self.workload.outputs]
            out = made[0] if self._single else tuple(made)
        several = type(out) is not np.ndarray and isinstance(out, tuple | list)
        outputs = tuple(out) if several else (out,)
        if len(inputs) != self._arity or not call(inputs + outputs):
            self._call_with_copies(inputs, outputs)
        return outputs[0] if self._single else outputs

    def _call_with_copies(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        workload = self.workload
        arrays = self._checked(inputs, outputs)
        results = [np.empty(tensor.shape, tensor.dtype) for tensor in workload.outputs]
        if not self._loaded.call((*arrays, *results)):  # another thread has the scratch
            self.run_unchecked([*arrays, *results], aligned_bytes(self.scratch_bytes))
        for given, result in zip(outputs, results, strict=True):
            np.copyto(given, result)

    def run_unchecked(self, arrays: Sequence[Array], scratch: Array) -> None:
        """Runs on contiguous inputs and outputs, and scratch of `scratch_bytes`, as they are."""
        pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        self._loaded.entry(pointers, scratch.ctypes.data, runtime().launch)
