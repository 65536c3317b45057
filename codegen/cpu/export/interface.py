"""An export's C functions, with names that are safe in C, in C++ and for the linker."""

from __future__ import annotations

import ctypes
import math
import re
import reprlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.cpu.entries import BOUND, PACK, WHOLE
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import InputError, fresh_name

MAX_NAME, MAX_PARAMETER = 200, 40  # characters
STATUSES = {
    "OK": 0,
    "NULL_POINTER": 1,
    "NO_MEMORY": 2,
    "WRONG_PROCESSOR": 3,
    "OVERLAP": 4,
    "BAD_INDEX": 5,
    "UNREADABLE_WEIGHTS": 6,
    "TRUNCATED_WEIGHTS": 7,
    "WRONG_WEIGHTS": 8,
}
_C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    contract_assert decltype default delete do double dynamic_cast else enum explicit export extern
    false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
    operator or or_eq private protected public register reinterpret_cast requires restrict return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void
    volatile while xor xor_eq
"""
_RESERVED = re.compile(  # by the languages, by POSIX, by <stdint.h>, and by these headers
    r"_.*|.*__.*|.*_t|pthread_.*|(?i:metaschedule).*|.*_PACKED_BYTES"
    r"|(U?INT\w*|SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)_(MAX|MIN|WIDTH|C)"
    r"|main|std|linux|unix|NULL|EOF|assert|errno|offsetof|atexit|at_quick_exit"
)


class Argument(NamedTuple):
    """A tensor that the caller of an exported function passes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    written: bool
    constant: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Parameter(NamedTuple):
    identifier: str
    element: str  # its type in C
    nbytes: int
    written: bool

    def __str__(self) -> str:
        return f"{'' if self.written else 'const '}{self.element} *{self.identifier}"


class Function(NamedTuple):
    name: str
    entry: str
    parameters: list[Parameter]  # those that are written come last

    def __str__(self) -> str:
        return f"int {self.name}({', '.join(map(str, self.parameters))})"


def problem_with_name(name: object) -> str | None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        return "it is no C identifier, which is ASCII letters, digits and _, with no digit first"
    if len(name) > MAX_NAME:
        return f"it has {len(name):,} characters, and the limit is {MAX_NAME}"
    if name in _KEYWORDS.split():
        return "it is a keyword of C or C++"
    if _RESERVED.fullmatch(name):
        return "that name is reserved in C or C++"
    if hasattr(ctypes.CDLL("libm.so.6"), name):  # which also looks in libc
        return "the C library has that symbol, and calls to it would reach the kernel"
    return None


def require_exportable(name: str) -> None:
    if sys.platform != "linux":
        raise InputError("an exported kernel is for Linux, and is exported there too")
    if cause := problem_with_name(name):
        raise InputError(f"cannot export under the name {reprlib.repr(name)}: {cause}")


def arguments_of(workload: Workload) -> list[Argument]:
    return [
        Argument(workload.names[each], each.dtype, each.shape, each.body is not None, each.constant)
        for each in workload.inputs + workload.outputs
    ]


def parameters_of(arguments: Sequence[Argument]) -> list[Parameter]:
    """Names the parameters. Their prefix avoids keywords, and the macros of other headers."""
    found: dict[str, Parameter] = {}
    for each in arguments:
        words = re.findall("[A-Za-z0-9]+", each.name[-MAX_PARAMETER:]) or ["tensor"]
        identifier = fresh_name("_".join(["out" if each.written else "in", *words]), found)
        element = _C_TYPES.get(each.dtype, f"{each.dtype}_t")
        found[identifier] = Parameter(identifier, element, each.nbytes, each.written)
    return list(found.values())


def functions_of(arguments: Sequence[Argument], packed_bytes: int, name: str) -> list[Function]:
    """Returns the function that takes all tensors and, with constants, `_pack` and `_run`."""
    parameters = parameters_of(arguments)
    whole, pairs = Function(name, WHOLE, parameters), [*zip(arguments, parameters, strict=True)]
    constants = [each for tensor, each in pairs if tensor.constant]
    if not constants:
        return [whole]
    others = [each for tensor, each in pairs if not tensor.constant]
    block = Parameter("packed", "void", packed_bytes, written=False)
    return [
        whole,
        Function(f"{name}_pack", PACK, [*constants, block._replace(written=True)]),
        Function(f"{name}_run", BOUND, [block, *others]),
    ]
