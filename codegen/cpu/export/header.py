"""The C header of an export."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

from metaschedule.codegen.cpu.emit import Code
from metaschedule.codegen.cpu.export import processor
from metaschedule.codegen.cpu.export.files import MARK
from metaschedule.codegen.cpu.export.interface import STATUSES, Function
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget

# With no star, nothing opens or closes a comment; with no question mark, there is no trigraph.
_ESCAPES = str.maketrans({"*": r"\x2a", "?": r"\x3f"})


def _quoted(text: str) -> str:
    """Quotes text for a C comment: one line of ASCII that does not end in a backslash."""
    return ascii(text).translate(_ESCAPES)


def header(workload: Workload, target: CpuTarget, functions: Sequence[Function], code: Code) -> str:
    from jinja2 import StrictUndefined, Template

    tensors = zip(functions[0].parameters, workload.inputs + workload.outputs, strict=True)
    template = Template(
        (resources.files(__package__) / "template.h").read_text("utf-8"),
        trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined,
    )  # fmt: skip
    text: str = template.render(
        mark=MARK, name=functions[0].name, quoted=_quoted, workload=workload, target=target,
        needs=processor.checked_sets(target), statuses=STATUSES, functions=functions, code=code,
        tensors=[(parameter.identifier, tensor) for parameter, tensor in tensors],
    )  # fmt: skip
    return text
