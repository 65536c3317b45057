"""The LLVM IR of users' intrinsics: checks its form, and links it into a kernel's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import llvmlite.binding as llvm

from metaschedule.codegen.ir.module import text_of
from metaschedule.codegen.schedule.intrinsic import Intrinsic, trusted
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import InputError, ScheduleError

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


def standalone_ir(intrinsic: Intrinsic) -> str:
    with llvm.create_context() as context, _parsed(intrinsic, context) as module:
        return text_of(module)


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
