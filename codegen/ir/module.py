"""Compiles a module's IR text with LLVM."""

from __future__ import annotations

import re
from typing import Any

import llvmlite.binding as llvm

UNROLL_HINT = "llvm.loop.unroll.count"
_HEADER = re.compile(r"^(target |source_filename|; ModuleID).*\n", re.MULTILINE)


def text_of(module: Any) -> str:
    """A module, or its text, without the lines that tie it to a machine or a file."""
    return _HEADER.sub("", str(module))


def _run_passes(module: Any, machine: Any, ir: str) -> None:
    """Runs only the passes that the IR asks for: inlining of intrinsics, and hinted unrolling."""
    inlines, unrolls = "alwaysinline" in ir, UNROLL_HINT in ir
    if not inlines and not unrolls:
        return
    passes = llvm.create_new_module_pass_manager()
    if unrolls:
        passes.add_loop_unroll_pass()
    if inlines:
        passes.add_always_inliner_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def compiled(ir: str, machine: Any, assembly: bool) -> Any:
    """An object file's bytes, or its assembly text."""
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + ir, context) as module:
        module.verify()
        _run_passes(module, machine, ir)
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)
