"""Makes one object file of kernels' code, the thread pool, and a C function for each entry."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from metaschedule.codegen.cpu import machine, runtime
from metaschedule.codegen.cpu.emit import Code
from metaschedule.codegen.cpu.entries import PACK, PAGE, PARAMETERS
from metaschedule.codegen.cpu.export import processor
from metaschedule.codegen.cpu.export.files import MARK
from metaschedule.codegen.cpu.export.interface import STATUSES, Function
from metaschedule.codegen.ir.module import text_of
from metaschedule.codegen.target import CpuTarget

MAX_THREADS = 256
SPARES = 256  # scratch is kept for this many calls at once
# All but the kernel's own code runs on any processor, so that it can refuse the wrong one.
_BASELINES = {"x86_64": ("x86-64", "+sse2,+xsave"), "aarch64": ("generic", "+neon")}
_SIGNATURE = re.compile(r"^define [^(]*\([^)]*\)", re.MULTILINE)


def _cleared(function: Function) -> str:
    """Zeroes the block first, so that the same constants always give the same bytes."""
    return f"""
define internal i64 @cleared{PARAMETERS} {{
  %block.at = getelementptr ptr, ptr %arguments, i64 {len(function.parameters) - 1}
  %block = load ptr, ptr %block.at
  call void @llvm.memset.p0.i64(ptr %block, i8 0, i64 {function.parameters[-1].nbytes}, i1 false)
  %status = call i64 @{PACK}{PARAMETERS}
  ret i64 %status
}}"""


def c_function(function: Function, code: Code) -> str:
    """Returns the IR of one public C function. Packing is rare, so it keeps no scratch."""
    _, entry, parameters = function
    count, read = len(parameters), sum(not each.written for each in parameters)
    callee, slots = ("cleared", 0) if entry == PACK else (entry, SPARES)
    shared, own = code.scratch[entry]
    sizes = ", ".join(f"i64 {each.nbytes}" for each in parameters)
    stores = "".join(
        f"  %at{n} = getelementptr ptr, ptr %list, i64 {n}\n  store ptr %given{n}, ptr %at{n}\n"
        for n in range(count)
    )
    return f"""
@sizes.{entry} = private constant [{count} x i64] [{sizes}]
@spares.{entry} = internal global [{slots} x ptr] zeroinitializer, align 128
declare i64 @{entry}{PARAMETERS}
{_cleared(function) if entry == PACK else ""}
define i32 @c.{entry}({", ".join(f"ptr %given{n}" for n in range(count))}) {{
  %list = alloca [{count} x ptr]
{stores}  %status = call i32 @enter(ptr @{callee}, ptr %list, ptr @sizes.{entry}, i64 {read},
    i64 {count}, i64 {shared}, i64 {own}, ptr @spares.{entry}, i64 {slots})
  ret i32 %status
}}"""


def _common(target: CpuTarget) -> str:
    """Returns the IR that is the same in every export for an architecture."""
    values = {"THREADS": MAX_THREADS, "PAGE": PAGE, "HUGE_PAGE": runtime.HUGE_PAGE} | STATUSES
    parts = (runtime.template(f"export/{name}") for name in ("enter.ll", "quota.ll"))
    enter = "\n".join(each.substitute(values) for each in parts)
    return f"{runtime.pool_source(target.arch, MAX_THREADS)}\n{enter}"


def _defined(module: Any) -> dict[str, Any]:
    values = (*module.functions, *module.global_variables)
    return {each.name: each for each in values if not each.is_declaration}


def object_file(
    name: str, target: CpuTarget, around: Sequence[str], modules: Mapping[str, str],
    public: Mapping[str, str],
) -> bytes:  # fmt: skip
    """Links and compiles an export. Local symbols end in its name, for profilers.

    `around` is IR that must run on any processor. `modules` has the IR that is for the target,
    each under a suffix that its symbols get. `public` gives the C names of the functions to export.
    """
    common, (cpu, features) = _common(target), _BASELINES[target.arch]
    first = _SIGNATURE.sub(r"\g<0> #0", "\n".join([common, processor.source(target), *around])) + (
        f'\nattributes #0 = {{ nounwind "target-cpu"="{cpu}" "target-features"="{features}" }}'
        f'\n!llvm.ident = !{{!0}}\n!0 = !{{!"{MARK} as {name}"}}\n'
    )
    version = hashlib.sha256(common.encode()).hexdigest()[:8]  # different pools must not merge
    weak = {each: f"metaschedule_{each}_{version}" for each in ("pool", "cores")}
    weak |= {each: f"metaschedule_{each}" for each in ("limit", "limit_threads")}
    with llvm.create_context() as context, llvm.parse_assembly(first, context) as module:
        for suffix, text in modules.items():
            with llvm.parse_assembly(text, context) as linked:
                for old, value in _defined(linked).items():
                    value.name = old + suffix
                module.link_in(linked)
        defined = _defined(module)
        for old, value in defined.items():
            value.name = weak.get(old, f"{old}.of.{name}")
            value.linkage = "weak_any" if old in weak else "internal"
        for old, new in public.items():
            defined[old].name, defined[old].linkage = new, "external"
        ir = text_of(module)
    return bytes(machine.compile_ir(ir, target))
