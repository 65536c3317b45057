"""A kernel as an object file and a C header, for a Linux program that has no Python in it."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from metaschedule.codegen.cpu.emit import Code
from metaschedule.codegen.cpu.export import files, header, linking
from metaschedule.codegen.cpu.export.interface import functions_of
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import InputError


def export(
    workload: Workload, target: CpuTarget, code: Code, folder: str | os.PathLike[str], name: str
) -> tuple[Path, Path]:
    if sys.platform != "linux":
        raise InputError("an exported kernel is for Linux, and is exported there too")
    functions = functions_of(workload, code.packed_bytes, name)
    image = linking.object_file(code, functions, target)
    text = header.header(workload, target, functions, code)
    first, second = files.write_all(folder, {f"{name}.o": image, f"{name}.h": text.encode()})
    return first, second
