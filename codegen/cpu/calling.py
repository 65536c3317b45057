"""Calls machine code from Python with as little overhead as possible.

The fast path is the native stub in `call.ll`, which checks the arrays and runs the kernel. If it
refuses them, `Calling._converted` tries again on views, and then on copies.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from metaschedule.codegen.cpu.runtime import aligned_bytes, aligned_empty, runtime, zeroed_pages
from metaschedule.codegen.language import gathers
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload

_CONTIGUOUS_ALIGNED, _WRITEABLE = 0x101, 0x400  # NumPy's flag bits
_SCRATCH_IN_USE = 2  # the position of this flag in an entry's header
_Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


def run(address: int, arrays: Sequence[Array], scratch: Array) -> int:
    """Calls an entry on contiguous arrays, as they are, and returns the status of its gathers."""
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    return int(_Function(address)(pointers, scratch.ctypes.data, runtime().launch))


class Entry:
    """A loaded entry point and its scratch memory, described in the layout that `call.ll` reads."""

    def __init__(self, address: int, tensors: Sequence[Tensor], scratch_bytes: int) -> None:
        self.address = address
        self.scratch = zeroed_pages(scratch_bytes)  # idle lanes read padding: no slow denormals
        self.shapes = [np.array(tensor.shape, np.int64) for tensor in tensors]
        flags = [_CONTIGUOUS_ALIGNED | _WRITEABLE * (t.body is not None) for t in tensors]
        rows = [
            (id(np.dtype(tensor.dtype)), shape.size, shape.ctypes.data, tensor.nbytes, required)
            for tensor, shape, required in zip(tensors, self.shapes, flags, strict=True)
        ]
        self.arguments = np.array(rows, np.uint64)
        self.header = (ctypes.c_uint64 * 6)(
            address, self.scratch.ctypes.data, 0, sum(t.body is None for t in tensors),
            len(tensors), self.arguments.ctypes.data,
        )  # fmt: skip
        self.call = runtime().caller(ctypes.addressof(self.header))
        _all_entries.add(self)

    def status(self, arrays: tuple[Array, ...]) -> int | None:
        """Runs the code, and returns the status of its gathers; None if it refuses the arrays."""
        outcome = self.call(arrays)
        return 0 if outcome is True else outcome or None


def _free_all_scratch() -> None:
    """Runs in the child of a fork, where the threads that were using the scratch are gone."""
    for entry in _all_entries:
        entry.header[_SCRATCH_IN_USE] = 0


_all_entries: weakref.WeakSet[Entry] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_all_scratch)


class Calling(ABC):
    """Makes a kernel or a binding callable. A call releases the GIL, and is thread-safe."""

    workload: Workload

    def _takes(self, inputs: Sequence[Tensor]) -> None:
        self._inputs, self._arity = inputs, len(inputs)
        self._first: tuple[Array, ...] = ()  # arrays that are passed before the caller's
        self._single = len(self.workload.outputs) == 1

    @abstractmethod
    def _load_entry(self) -> Entry: ...

    @cached_property
    def _entry(self) -> Entry:
        return self._load_entry()

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        call = self._entry.call
        if out is None:
            made = [aligned_empty(t.shape, t.dtype) for t in self.workload.outputs]
            out = made[0] if self._single else tuple(made)
        several = type(out) is not np.ndarray and isinstance(out, tuple | list)
        outputs = tuple(out) if several else (out,)
        outcome = len(inputs) == self._arity and call(self._first + inputs + outputs)
        if outcome is not True and (status := outcome or self._converted(inputs, outputs)):
            self._report(status)
        return outputs[0] if self._single else outputs

    def _report(self, status: int) -> None:
        """Raises the error of a gather whose index was out of range."""
        raise gathers.error_of(status, self.workload.names)

    def _converted(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        """Runs on views of arrays that the stub refused, or on copies. Returns the status."""
        workload, entry = self.workload, self._entry
        inputs, outputs = workload.views(inputs, self._inputs), workload.views(outputs)
        if (status := entry.status((*self._first, *inputs, *outputs))) is not None:
            return status
        arrays = *self._first, *workload.checked_inputs(inputs, self._inputs)
        workload.checked_outputs(outputs)
        if (status := entry.status((*arrays, *outputs))) is not None:
            return status
        results = [np.empty(tensor.shape, tensor.dtype) for tensor in workload.outputs]
        if (status := entry.status((*arrays, *results))) is None:  # another thread has the scratch
            status = run(entry.address, [*arrays, *results], aligned_bytes(entry.scratch.nbytes))
        if not status:
            for given, result in zip(outputs, results, strict=True):
                np.copyto(given, result)
        return status
