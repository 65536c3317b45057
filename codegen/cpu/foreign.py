"""The LLVM IR of users' intrinsics: checks its form, tries it out, and links it into a kernel's."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from metaschedule.codegen.cpu import machine
from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.ir.module import text_of
from metaschedule.codegen.language.dtypes import FLOATS, Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.schedule.intrinsic import Intrinsic, trusted
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import InputError, ScheduleError
from metaschedule.common.resources import require_memory

_FAMILIES = {"llvm.x86.": "x86_64", "llvm.aarch64.": "aarch64"}
_WITH_AVX = ("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2")
# A tile may start at any element, so every access is rewritten to assume no alignment.
_ALIGNED = re.compile(r"^(\s*(?:%\S+ = load|store) (?!atomic).*, align) \d+", re.MULTILINE)
_ALIGNED_POINTER = re.compile(r"(\bptr[^,()%@\n]*? align) \d+")


def symbol_of(intrinsic: Intrinsic) -> str:
    return f"intrinsic.{intrinsic.digest}"


def _parameters(intrinsic: Intrinsic) -> list[tuple[str, str]]:
    """Each tensor's address, and the stride of each of its dimensions but the last."""
    workload, found = intrinsic.workload, []
    for tensor in workload.inputs + workload.outputs:
        name = workload.names[tensor]
        found.append(("ptr", name))
        found += [("i64", f"{name}.stride{dim}") for dim in range(len(tensor.shape) - 1)]
    return found


def _rename(module: Any, intrinsic: Intrinsic) -> None:
    """Renames every symbol that the module defines, so that none can clash when it is linked."""
    name, symbol = intrinsic.name, symbol_of(intrinsic)
    values = (*module.functions, *module.global_variables)
    defined = {each.name: each for each in values if not each.is_declaration}
    wanted, entry = _parameters(intrinsic), defined.get(name)
    if entry is None or str(entry.global_value_type) != f"void ({', '.join(t for t, _ in wanted)})":
        listed = ", ".join(f"{kind} %{each}" for kind, each in wanted)
        raise InputError(f"the code of {name} must have: define void @{name}({listed})")
    for number, value in enumerate(defined.values()):
        value.name = symbol if value is entry else f"{symbol}.{number}"
    entry.linkage = "external"
    if b"noinline" not in b" ".join(entry.attributes):
        entry.add_function_attribute("alwaysinline")


@contextmanager
def _parsed(intrinsic: Intrinsic, context: Any) -> Iterator[Any]:
    """Parses and checks an intrinsic's code. The module is closed before its context is."""
    with ExitStack() as stack:
        try:
            text = text_of(intrinsic.code)
            with llvm.parse_assembly(text, context) as given:
                given.verify()
                text = _ALIGNED_POINTER.sub(r"\1 1", _ALIGNED.sub(r"\1 1", str(given)))
            module = stack.enter_context(llvm.parse_assembly(text_of(text), context))
        except RuntimeError as error:
            reason = f"the code of {intrinsic.name} is not valid LLVM IR: {str(error).strip()}"
            raise InputError(reason) from None
        _rename(module, intrinsic)
        yield module


def missing_features(intrinsic: Intrinsic, target: CpuTarget) -> list[str]:
    """Returns the instruction sets that `target` lacks. LLVM would abort the process over one."""
    with llvm.create_context() as context, _parsed(intrinsic, context) as module:
        called = [each.name for each in module.functions]
    archs = {arch for start, arch in _FAMILIES.items() if any(e.startswith(start) for e in called)}
    if archs and not intrinsic.requires:
        raise InputError(
            f"{intrinsic.name} uses instructions of {min(archs)}, so name their sets, as LLVM "
            'does, in `requires`: for example ["avx2"] or ["dotprod"]'
        )
    present = target.features + _WITH_AVX * ("avx" in target.features)
    return [*(archs - {target.arch}), *[e for e in intrinsic.requires if e not in present]]


def linked(ir: str, intrinsics: Sequence[Intrinsic], target: CpuTarget) -> str:
    if not intrinsics:
        return ir
    for each in intrinsics:
        if each.digest not in trusted:
            raise ScheduleError(
                f"the code of the intrinsic {each.name} comes from a trace, and no file may bring "
                "code to run. If you trust it, first make the same ms.TensorIntrinsic yourself"
            )
        if missing := missing_features(each, target):
            raise ScheduleError(f"{each.name} needs {', '.join(missing)}, which {target} lacks")
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        for each in intrinsics:
            with _parsed(each, context) as own:
                module.link_in(own)
            module.get_function(symbol_of(each)).linkage = "internal"
        return text_of(module)


MARGIN = 64  # elements before and after each array
_COMBINE: dict[object, Any] = {"add": np.add, "max": np.maximum, "min": np.minimum}


def _strided_tile(tensor: Tensor, rng: np.random.Generator, signed: bool) -> tuple[Array, Array]:
    """Returns random memory, and a tile inside it that has gaps between its rows."""
    wider = [extent + int(rng.integers(1, 4)) for extent in tensor.shape]
    values = rng.integers(1, 9, int(np.prod(wider)) + 2 * MARGIN)
    if signed and tensor.dtype in ("int8", "uint8"):
        values = rng.integers(0, 256, values.size)
    elif signed:
        values *= rng.choice([-1, 1], values.size)
    memory = (values / 4 if tensor.dtype in FLOATS else values).astype(tensor.dtype)
    corner: Any = (*map(slice, tensor.shape), ...)
    return memory, memory[MARGIN:-MARGIN].reshape(wider)[corner]


def _try_out(intrinsic: Intrinsic) -> None:
    workload, symbol, name = intrinsic.workload, symbol_of(intrinsic), intrinsic.name
    require_memory(name, 16 * workload.nbytes)
    with llvm.create_context() as context, _parsed(intrinsic, context) as module:
        ir = text_of(module)
    try:
        code = machine.load(machine.compile_ir(ir, host()), symbol)
    except RuntimeError as error:
        raise InputError(f"the code of {name} calls what this process lacks: {error}") from None
    rng = np.random.default_rng(0)
    for signed in (False, True):
        pairs = [_strided_tile(each, rng, signed) for each in workload.inputs + workload.outputs]
        *inputs, result = tiles = [tile for _, tile in pairs]
        before, old = [memory.copy() for memory, _ in pairs], result.copy()
        wanted = workload.reference(*inputs)
        if reducer := intrinsic.definition.reducer:
            wanted = _COMBINE[reducer](old, wanted)
        args = [n for e in tiles for n in (e.ctypes.data, *np.array(e.strides[:-1]) // e.itemsize)]
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(args))(code[symbol])(*map(int, args))
        slack = 4e-3 * (result.dtype.kind == "f")
        got, result[...] = result.copy(), old
        if not all(map(np.array_equal, before, [memory for memory, _ in pairs])):
            raise InputError(f"the code of {name} writes outside its result")
        if (wrong := ~np.isclose(got, wanted, slack, slack, equal_nan=True)).any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            held = f", since it held {old[at]} and the code must go on from that" if reducer else ""
            raise InputError(
                f"the code of {name} is not its workload: result{list(map(int, at))} is {got[at]}, "
                f"and should be {wanted[at]}{held}"
            )


def admit(intrinsic: Intrinsic) -> None:
    """Lets kernels call the intrinsic's code. If this machine can run it, it must first agree."""
    if not missing_features(intrinsic, host()):
        _try_out(intrinsic)
    trusted.add(intrinsic.digest)
