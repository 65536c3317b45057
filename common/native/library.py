"""Loads the compiled library, after building it if this version of the code has none yet."""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import logging
import os
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import astuple, is_dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from types import CodeType
from typing import Any

import llvmlite.binding as llvm

from metaschedule.common.cache import cached
from metaschedule.common.native import marks, memory

FAILED = -(2**63)
ENTRIES: list[Callable[..., Any]] = []
_logger = logging.getLogger("metaschedule")
_linked: list[Any] = []


def symbol_of(function: Callable[..., Any]) -> str:
    return f"entry.{function.__module__}.{function.__name__}"


def _meaning(code: CodeType, scope: dict[str, Any]) -> Iterator[object]:
    """What decides the machine code of a function, with the constants that it names."""
    yield code.co_code, code.co_names, code.co_varnames
    for each in code.co_consts:
        yield from _meaning(each, scope) if isinstance(each, CodeType) else [each]
    modules = [vars(scope[e]) for e in code.co_names if inspect.ismodule(scope.get(e))]
    for value in (each.get(name) for each in (scope, *modules) for name in code.co_names):
        if callable(value):
            yield getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        elif isinstance(value, int | float | tuple | list) or is_dataclass(value):
            yield value


def version() -> str:
    """A digest of all that decides the machine code. It is the library's name in the cache."""
    parts: list[object] = [llvm.get_process_triple(), llvm.llvm_version_info]
    parts += [metadata.version("numba")]
    parts += [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    parts += [(kind.__name__, str(inspect.signature(kind))) for kind in marks.CLASSES]
    for each in sorted([*marks.FUNCTIONS, *marks.CONSTANTS], key=symbol_of):
        parts += [symbol_of(each), each.__annotations__, each.__defaults__, each in ENTRIES]
        parts += _meaning(each.__code__, each.__globals__)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _built() -> bytes:
    """The builder ignores the user's settings for Numba, and keeps assertions under `python -O`."""
    script = f"import sys; sys.path[:] = sys.argv[3:]; from {__package__} import builder"
    script += "; builder.write(*sys.argv[1:3])"
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "PYTHONOPTIMIZE"))}
    with TemporaryDirectory() as folder:
        path, expected = Path(folder, "library.o"), "" if sys.flags.optimize else version()
        command = [sys.executable, "-P", "-c", script, str(path), expected, *map(str, sys.path)]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=kept)
        if done.returncode:
            raise RuntimeError(
                f"compiling the search's inner loops failed, with exit status {done.returncode}:\n"
                + done.stderr.decode(errors="replace")
            )
        return path.read_bytes()


def _object_code() -> bytes:
    notice = "Compiling the search's inner loops. That takes up to half a minute, once."
    return cached(f"{version()}.library", _built, lambda: _logger.warning(notice))


def _loaded() -> Any:
    """Threads that come here together may each link a copy. All of them then use the first."""
    if not _linked:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_object_img(_object_code()).add_current_process()
        for symbol in ("start", *map(symbol_of, ENTRIES)):
            builder.export_symbol(symbol)
        library = builder.link(llvm.create_lljit_compiler(use_jit_link=True), "compiled")
        ctypes.PYFUNCTYPE(None)(library["start"])()
        _linked.append(library)
    return _linked[0]


def words_at(address: int, count: int) -> tuple[int, ...]:
    """The first fields of an object in compiled code."""
    return struct.unpack(f"{count}q", ctypes.string_at(address, count * memory.WORD))


def items_at(address: int, code: str) -> tuple[Any, ...]:
    """The items of a list in compiled code: integers for the code "q", and floats for "d"."""
    size, _, items = words_at(address, 3)
    return struct.unpack(f"{size}{code}", ctypes.string_at(items, size * memory.WORD))


class Arena:
    """Owns a `memory.Arena`, at `address`."""

    def __init__(self) -> None:
        self._fields = (ctypes.c_int64 * 3)(*astuple(memory.Arena()))
        self.address = ctypes.addressof(self._fields)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if (chunk := self._fields[2]) and not is_finalizing():
            _release.call(0, chunk)  # with no `Thread`, since this one's may be going too


class _Thread(threading.local):
    """Owns each thread's `memory.Thread`."""

    def __init__(self) -> None:
        self.arenas = scratch, lasting = Arena(), Arena()
        self.fields = (ctypes.c_int64 * 4)(scratch.address, scratch.address, lasting.address, 0)
        self.address = ctypes.addressof(self.fields)


_thread = _Thread()


class Entry:
    """Calls a compiled function from Python. Objects and arrays are given, and come back, as
    addresses. A `concurrent` one lets other Python threads run."""

    def __init__(self, function: Callable[..., Any], concurrent: bool = False) -> None:
        ENTRIES.extend([function] * (function not in ENTRIES))
        self.function, self.concurrent = function, concurrent
        self.call: Callable[..., int] = self._link

    def _link(self, *arguments: Any) -> int:
        make = ctypes.CFUNCTYPE if self.concurrent else ctypes.PYFUNCTYPE
        kind = make(ctypes.c_int64, *[ctypes.c_void_p] * (1 + self.function.__code__.co_argcount))
        self.call = kind(_loaded()[symbol_of(self.function)])
        return int(self.call(*arguments))

    def __call__(self, *arguments: Any) -> int:
        result: int = self.call(_thread.address, *arguments)
        if result == FAILED:
            raise RuntimeError(f"{self.function.__name__} failed, or ran out of memory")
        return result


_release = Entry(memory.release)
