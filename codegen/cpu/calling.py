"""Calls machine code from Python, with as little in between as can be."""

from __future__ import annotations

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from metaschedule.codegen.cpu.runtime import aligned_bytes, aligned_empty, runtime
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload

_CONTIGUOUS_ALIGNED, _WRITEABLE = 0x101, 0x400  # NumPy's flag bits
_SCRATCH_IN_USE = 2  # its place in an entry's header
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


def run(address: int, arrays: Sequence[Array], scratch: Array) -> None:
    """Calls an entry on contiguous arrays, as they are."""
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    _Function(address)(pointers, scratch.ctypes.data, runtime().launch)


class Entry:
    """A way into code that is loaded, with its scratch, described as `call.ll` wants it."""

    def __init__(self, address: int, tensors: Sequence[Tensor], scratch_bytes: int) -> None:
        self.address = address
        self.scratch = aligned_bytes(scratch_bytes)
        self.scratch[:] = 0  # idle lanes read padding, and a denormal there would be slow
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


def _free_all_scratch() -> None:
    """In the child of a fork, where the threads that were using it are gone."""
    for entry in _all_entries:
        entry.header[_SCRATCH_IN_USE] = 0


_all_entries: weakref.WeakSet[Entry] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_all_scratch)


class Calling(ABC):
    """The call of a kernel or of a binding. It releases the GIL, and threads may share it."""

    workload: Workload

    def _takes(self, inputs: Sequence[Tensor], first: tuple[Array, ...] = ()) -> None:
        """The entry gets `first` in front of the caller's arrays."""
        self._inputs, self._arity, self._first = inputs, len(inputs), first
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
        if len(inputs) != self._arity or not call(self._first + inputs + outputs):
            views = self.workload.views(inputs, self._inputs), self.workload.views(outputs)
            if not call((*self._first, *views[0], *views[1])):
                self._call_with_copies(*views)
        return outputs[0] if self._single else outputs

    def _call_with_copies(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        workload, entry = self.workload, self._entry
        arrays = *self._first, *workload.checked_inputs(inputs, self._inputs)
        workload.checked_outputs(outputs)
        if entry.call((*arrays, *outputs)):
            return
        results = [np.empty(tensor.shape, tensor.dtype) for tensor in workload.outputs]
        if not entry.call((*arrays, *results)):  # another thread has the scratch
            run(entry.address, [*arrays, *results], aligned_bytes(entry.scratch.nbytes))
        for given, result in zip(outputs, results, strict=True):
            np.copyto(given, result)
