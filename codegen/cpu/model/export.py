"""A planned model as an object file, a C header and a file of weights.

The file holds the constants as the model has them, and the object packs them when it loads it. So
a model is exported for any processor without running its code.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metaschedule.codegen.cpu.emit import Code
from metaschedule.codegen.cpu.entries import BOUND, PACK, PARAMETERS, rounded_up
from metaschedule.codegen.cpu.export import files, header, linking
from metaschedule.codegen.cpu.export.interface import (
    STATUSES,
    Argument,
    Function,
    Parameter,
    parameters_of,
    require_exportable,
)
from metaschedule.codegen.cpu.model.plan import Plan, Table, consecutive
from metaschedule.codegen.cpu.runtime import HUGE_PAGE, template
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.bounds import LINE
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.resources import require_memory

_MARK = f"{files.MARK}\0".encode()
_HEADER_BYTES = LINE  # the mark, and a digest of the rest


def _weights_file(plan: Plan, title: str) -> tuple[Array, Table]:
    """Returns the file's bytes, and the table that packs them."""
    sizes = {
        constant: tensor.nbytes
        for kernel, constants in plan.blocks
        for constant, tensor in zip(constants, kernel.workload.constants, strict=True)
    }
    _, *starts, end = consecutive([_HEADER_BYTES, *sizes.values()])
    require_memory(title, end)
    data, offsets = np.zeros(end, np.uint8), dict(zip(sizes, starts, strict=True))
    for constant, start in offsets.items():
        data[start : start + sizes[constant]] = constant.read().reshape(-1).view(np.uint8)
    first = _MARK + hashlib.sha256(data.data).digest()
    data[: len(first)] = list(first)
    return data, plan.packing(offsets)


def _loader(data: Array, packed_bytes: int) -> str:
    running_sums = np.cumsum(data.view(np.int64))  # which wrap around, as the loader's do
    alignment = HUGE_PAGE if packed_bytes >= HUGE_PAGE // 2 else LINE
    return template("model/weights.ll").substitute(
        STATUSES,
        HEADER=", ".join(f"i8 {byte}" for byte in data[:_HEADER_BYTES]),
        HEADER_BYTES=_HEADER_BYTES,
        FILE_BYTES=data.size,
        SUM=running_sums[-1],
        SUM_OF_SUMS=running_sums.sum(),
        ALIGNMENT=alignment,
        PACKED_BYTES=rounded_up(packed_bytes, alignment),
    )


def _entry(name: str, table: Table, callees: Sequence[str]) -> str:
    """An entry point like a kernel's, which runs the steps of a table."""
    words, entries = (f"i64 {e}" for e in table.words), (f"ptr @{e}" for e in callees)
    declarations = "\n".join(f"declare i64 @{each}{PARAMETERS}" for each in callees)
    return f"""{declarations}
@table.{name} = private constant [{len(table.words)} x i64] [{", ".join(words)}]
@entries.{name} = private constant [{len(callees)} x ptr] [{", ".join(entries)}]

define i64 @{name}{PARAMETERS} {{
  %reached = alloca i64
  %status = call i64 @run_steps(ptr %arguments, ptr %scratch, ptr %launch, ptr @table.{name},
    ptr @entries.{name}, ptr %reached, ptr null)
  ret i64 %status
}}
"""


def export(
    plan: Plan, title: str, arguments: Sequence[Argument], target: CpuTarget,
    folder: str | os.PathLike[str], name: str,
) -> list[Path]:  # fmt: skip
    """Writes the three files. `arguments` describes those of the plan, in their order."""
    require_exportable(name)
    data, packing = _weights_file(plan, title)
    tables = {PACK: packing, BOUND: plan.running()}
    kernels = dict.fromkeys(call.bound.kernel for call in plan.calls)
    # A bare number would clash with the names that LLVM's linker makes up.
    suffixes = {kernel: f".kernel{n}" for n, kernel in enumerate(kernels)}
    parts = [f"declare i64 @run_steps({', '.join(['ptr'] * 7)})"] + [
        _entry(entry, table, [own + suffixes[kernel] for kernel, own in table.entries])
        for entry, table in tables.items()
    ]
    packed_bytes = max(plan.packed_bytes, LINE)
    code = Code("\n".join(parts), {entry: e.arena for entry, e in tables.items()}, packed_bytes)
    block = Parameter("weights", f"{name}_weights", packed_bytes, written=False)
    stored = Parameter("stored", "void", data.size, written=False)
    pack = Function("", PACK, [stored, block._replace(written=True)])
    run = Function(f"{name}_run", BOUND, [block, *parameters_of(arguments)])
    around = [
        *(linking.c_function(each, code) for each in (pack, run)),
        template("steps.ll").template,
        _loader(data, packed_bytes),
    ]
    public = {"c.load": f"{name}_load", f"c.{BOUND}": run.name, "c.free": f"{name}_free"}
    modules = {"": code.ir} | {suffix: kernel.code.ir for kernel, suffix in suffixes.items()}
    text = header.render(
        "model.h", name, target, arguments, title=title, run=run, code=code, file_bytes=data.size
    )
    return files.write_all(folder, {
        f"{name}.o": linking.object_file(name, target, around, modules, public),
        f"{name}.h": text,
        f"{name}.weights": data.data,
    })  # fmt: skip
