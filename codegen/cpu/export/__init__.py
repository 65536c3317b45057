"""A kernel as an object file and a C header, for a Linux program that has no Python in it."""

from __future__ import annotations

import os
from pathlib import Path

from metaschedule.codegen.cpu.emit import Code
from metaschedule.codegen.cpu.export import files, header, linking
from metaschedule.codegen.cpu.export.interface import arguments_of, functions_of, require_exportable
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget


def export(
    workload: Workload, target: CpuTarget, code: Code, folder: str | os.PathLike[str], name: str
) -> tuple[Path, Path]:
    require_exportable(name)
    arguments = arguments_of(workload)
    functions = functions_of(arguments, code.packed_bytes, name)
    around = [linking.c_function(each, code) for each in functions]
    public = {f"c.{each.entry}": each.name for each in functions}
    image = linking.object_file(name, target, around, {"": code.ir}, public)
    text = header.render(
        "kernel.h", name, target, arguments, workload=workload, functions=functions, code=code
    )
    first, second = files.write_all(folder, {f"{name}.o": image, f"{name}.h": text})
    return first, second
