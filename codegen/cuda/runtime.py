"""Loads PTX, holds buffers and launches, through PyCUDA.

All of it happens on the default stream of the first device's primary context, which PyTorch uses
too. That context is current only inside `current()`: one that is left pushed aborts at exit.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from metaschedule.codegen.cuda import driver
from metaschedule.codegen.cuda.emit import Dispatch
from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.errors import Error, InputError

ALIGNMENT = 256  # of each buffer, as of the driver's own allocations
DEFAULT_SHARED_BYTES = 48 * 1024  # a function must ask for any more
_first_use = threading.RLock()  # a finaliser may want it while it is held


class DeviceError(Error, RuntimeError):
    """The GPU's driver refused a kernel, or a kernel failed as it ran.

    After a kernel has failed, CUDA is unusable in this process.
    """


class OutOfMemory(InputError):
    """The GPU has too little free memory."""


def _keep_for_ever(thing: object) -> None:
    """Leaks an object: PyCUDA's destructors abort if the driver refuses them, as after a fork."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@cache
def _primary_context() -> Any:
    cuda = driver.cuda()
    try:
        context = cuda.Device(0).retain_primary_context()
    except cuda.Error as error:
        raise InputError(
            f"the GPU cannot be used ({error}): see in `nvidia-smi` if another process has it"
        ) from None
    _keep_for_ever(context)
    return context


@contextmanager
def current() -> Iterator[Any]:
    """Gives `pycuda.driver`, ready for this thread, and turns its errors into ours."""
    cuda = driver.cuda()
    with _first_use:
        context = _primary_context()
    try:
        context.push()
        try:
            yield cuda
        finally:
            context.pop()
    except cuda.MemoryError as error:
        raise OutOfMemory(f"the GPU is out of memory ({error})") from None
    except cuda.Error as error:
        raise DeviceError(" ".join(str(error).split())) from None


def _unload(functions: list[Any]) -> None:
    """With no context current, PyCUDA frees a module only in the thread that made the context."""
    try:
        with current():
            functions.clear()
    except Error:
        _keep_for_ever(functions)


class Module:
    """PTX that the driver has compiled. It stays on the device for as long as this object lives."""

    def __init__(self, ptx: str, launches: Sequence[Dispatch]) -> None:
        self._launches = launches
        self._functions: list[Any] = []  # they hold PyCUDA's module
        with current() as cuda:
            weakref.finalize(self, _unload, self._functions)
            module = cuda.module_from_buffer(ptx.encode())
            self._functions += [module.get_function(each.function) for each in launches]
            del module
            for function, each in zip(self._functions, launches, strict=True):
                function.prepare("P" * len(each.arguments))
                if each.shared_bytes > DEFAULT_SHARED_BYTES:
                    limit = cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                    function.set_attribute(limit, each.shared_bytes)

    def launch(self, addresses: Sequence[int]) -> None:
        """Queues the launches, inside `current()`, and does not wait for them."""
        for function, each in zip(self._functions, self._launches, strict=True):
            arguments = [addresses[position] for position in each.arguments]
            function.prepared_call(each.grid, each.block, *arguments, shared_size=each.shared_bytes)


def _starts(sizes: Sequence[int], gap: int) -> list[int]:
    """Where each buffer starts, and then where the last gap ends."""
    steps = [-(-(size + gap) // ALIGNMENT) * ALIGNMENT for size in (0, *sizes)]
    return list(accumulate(steps))


@contextmanager
def allocated(sizes: Sequence[int], gap: int = 0) -> Iterator[list[int]]:
    """The addresses of buffers of `sizes` bytes, with `gap` spare bytes on both sides of each.

    The context is current for as long as they are held.
    """
    *starts, total = _starts(sizes, gap)
    with current() as cuda:
        try:
            memory = cuda.mem_alloc(total)
        except cuda.MemoryError:
            raise OutOfMemory(
                f"the GPU is out of memory: the buffers need {total / 2**20:,.1f} MiB, "
                f"and {cuda.mem_get_info()[0] / 2**20:,.1f} MiB is free"
            ) from None
        try:
            yield [int(memory) + start for start in starts]
        finally:
            memory.free()


def upload(addresses: Sequence[int], arrays: Sequence[Array]) -> None:
    """Copies contiguous arrays to the first of `addresses`."""
    for address, array in zip(addresses, arrays, strict=False):
        driver.cuda().memcpy_htod(address, array)


def download(address: int, shape: Sequence[int], dtype: str) -> Array:
    """Waits, with the GIL released, for all that has been queued."""
    array = np.empty(shape, dtype)
    driver.cuda().memcpy_dtoh(array, address)
    return array
