"""Hands a module's text to LLVM."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm


def compiled(ir: str, machine: Any, assembly: bool) -> Any:
    """An object file's bytes, or its assembly text."""
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + ir, context) as module:
        module.verify()
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)
