"""From LLVM IR to machine code, and from machine code to addresses in this process."""

from __future__ import annotations

import itertools
import sys
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.ir.module import compiled
from metaschedule.codegen.target import CpuTarget

_libraries = itertools.count()


@cache
def _machine(target: CpuTarget, level: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    here = host()
    triple = llvm.get_process_triple()
    if target.arch != here.arch:
        triple = f"{target.arch}-unknown-linux-gnu" if sys.platform == "linux" else target.arch
    features = ",".join(f"+{name}" for name in target.features)
    if target.features == here.features:  # a virtual machine may hide some of its model's features
        hidden = (name for name, on in llvm.get_host_cpu_features().items() if not on)
        features = ",".join([*(f"-{name}" for name in hidden), features])
    if target.arch == "x86_64":  # LLVM would end the process over a processor that it does not know
        features += ",+64bit"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=features, opt=level, reloc="pic", codemodel="small"
    )


def compile_ir(ir: str, target: CpuTarget, assembly: bool = False, quickly: bool = False) -> Any:
    """Returns an object file's bytes, or assembly text. `quickly` turns LLVM's optimisation off."""
    return compiled(ir, _machine(target, 0 if quickly else 2), assembly)


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(image: bytes, *symbols: str) -> Any:
    """Maps an object file. The result gives each symbol's address, and keeps the code alive."""
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_linker(), f"library{next(_libraries)}")
