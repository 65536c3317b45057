"""Loads the native runtime (the thread pool, the call stub and the steps), and allocates memory."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from importlib import resources
from string import Template
from typing import NamedTuple, cast

import numpy as np
from llvmlite.binding import ffi

from metaschedule.codegen.cpu import machine
from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.language.dtypes import BYTES, Array
from metaschedule.codegen.target import CpuTarget

SPIN_NANOSECONDS = 500_000  # how long an idle thread stays awake for the next job
CHUNKS_PER_THREAD = 8
WORTH_ALIGNING = 256 * 1024  # bytes; for less, aligning costs more than it saves
HUGE_PAGE = 2 * 1024 * 1024
_RELAX = {  # (declaration, call): a hint that the thread is spinning
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.isb(i32)", "call void @llvm.aarch64.isb(i32 15)"),
}

# The lock that llvmlite takes for every call into LLVM. A fork waits for it, since its holder would
# not exist in the child. It is also held while code is loaded, so that code is loaded only once.
LLVM_LOCK = ffi.lib._lock._lock


def _after_fork() -> None:
    LLVM_LOCK.release()
    if sys.version_info < (3, 12):  # where a cached property has one lock for all instances
        modules = [m for name, m in list(sys.modules.items()) if name.startswith("metaschedule.")]
        for kind in {v for module in modules for v in vars(module).values() if isinstance(v, type)}:
            for each in vars(kind).values():
                if isinstance(each, cached_property):
                    vars(each)["lock"] = threading.RLock()


os.register_at_fork(
    before=LLVM_LOCK.acquire, after_in_parent=LLVM_LOCK.release, after_in_child=_after_fork
)

_METH_O = 8
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Runtime(NamedTuple):
    launch: int  # an address
    run_steps: int  # likewise
    method: _MethodDef
    library: object  # kept for good: its threads run until the process ends

    def caller(self, description: int) -> Callable[[tuple[object, ...]], bool]:
        """Returns `call.ll` as a Python built-in, for the `Entry` header at this address."""
        function = _new_builtin(ctypes.addressof(self.method), description, None)
        return cast(Callable[[tuple[object, ...]], bool], function)


def template(name: str) -> Template:
    """Reads one of this package's text files."""
    return Template((resources.files(__package__) / name).read_text("utf-8"))


def pool_source(arch: str, threads: int) -> str:
    declaration, relax = _RELAX[arch]
    return f"{declaration}\n" + template("pool.ll").substitute(
        THREADS=threads,
        CLOCK=time.CLOCK_MONOTONIC,
        RELAX=relax,
        SPIN_NANOSECONDS=SPIN_NANOSECONDS,
        CHUNKS_PER_THREAD=CHUNKS_PER_THREAD,
    )


def source(target: CpuTarget) -> str:
    pool_and_steps = pool_source(target.arch, target.cores) + template("steps.ll").template
    return pool_and_steps + template("call.ll").substitute(
        HEADER_BYTES=object.__basicsize__,
        TYPE_OFFSET=object.__basicsize__ - 8,
        NDARRAY=id(np.ndarray),
    )


@cache
def runtime() -> Runtime:
    """Compiles and loads the runtime, once. The first caller must hold `LLVM_LOCK`."""
    library = machine.load(
        machine.compile_ir(source(host()), host()), "call", "launch", "run_steps", "forget_threads"
    )
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library["forget_threads"]))
    method = _MethodDef(b"call", library["call"], _METH_O, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # built-ins point at it until the very end
    return Runtime(library["launch"], library["run_steps"], method, library)


def aligned_bytes(nbytes: int, alignment: int = 4096) -> Array:
    """Allocates aligned memory, without initialising it."""
    raw = np.empty(nbytes + alignment, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % alignment
    return raw[start : start + nbytes]


def zeroed_pages(nbytes: int) -> Array:
    """Allocates zeros that start on a page. Large ones get huge pages, if the system has them.

    That saves misses in the TLB, and spreads the memory evenly over the sets of the caches.
    """
    if nbytes < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        block = aligned_bytes(nbytes)
        block[:] = 0
        return block
    try:
        pages = mmap.mmap(-1, (nbytes // HUGE_PAGE + 2) * HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes: {error.strerror}") from None
    with suppress(OSError):  # Linux may be built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(pages, np.uint8)
    start = -raw.ctypes.data % HUGE_PAGE
    return raw[start : start + nbytes]


def aligned_empty(shape: tuple[int, ...], dtype: str) -> Array:
    """Like `numpy.empty`, but starting on a cache line, so that no vector straddles two."""
    nbytes = math.prod(shape) * BYTES[dtype]
    if nbytes < WORTH_ALIGNING:
        return np.empty(shape, dtype)
    return aligned_bytes(nbytes, 64).view(dtype).reshape(shape)
