"""A kernel as an object file and a C header, for a Linux program that has no Python in it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from metaschedule.codegen.cpu.emit import Code
from metaschedule.codegen.cpu.export import files, linking, processor
from metaschedule.codegen.cpu.export.interface import STATUSES, Function, functions_of
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget
from metaschedule.common.errors import InputError

# With no star, nothing opens or closes a comment; with no question mark, there is no trigraph.
_ESCAPES = str.maketrans({"*": r"\x2a", "?": r"\x3f"})


def _quoted(text: str) -> str:
    """Quotes text for a C comment: one line of ASCII that does not end in a backslash."""
    return ascii(text).translate(_ESCAPES)


def _header(
    workload: Workload, target: CpuTarget, functions: Sequence[Function], code: Code
) -> str:
    from jinja2 import StrictUndefined, Template

    tensors = zip(functions[0].parameters, workload.inputs + workload.outputs, strict=True)
    template = Template(
        (resources.files(__package__) / "template.h").read_text("utf-8"),
        trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined,
    )  # fmt: skip
    text: str = template.render(
        mark=files.MARK, name=functions[0].name, quoted=_quoted, workload=workload, target=target,
        needs=processor.checked_sets(target), statuses=STATUSES, functions=functions, code=code,
        tensors=[(parameter.identifier, tensor) for parameter, tensor in tensors],
    )  # fmt: skip
    return text


def export(
    workload: Workload, target: CpuTarget, code: Code, folder: str | os.PathLike[str], name: str
) -> tuple[Path, Path]:
    if sys.platform != "linux":
        raise InputError("an exported kernel is for Linux, and is exported there too")
    functions = functions_of(workload, code.packed_bytes, name)
    image = linking.object_file(code, functions, target)
    text = _header(workload, target, functions, code)
    first, second = files.write_all(folder, {f"{name}.o": image, f"{name}.h": text.encode()})
    return first, second
