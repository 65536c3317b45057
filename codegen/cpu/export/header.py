"""Writes an export's C header, from `kernel.h` or `model.h`, which both extend `template.h`."""

from __future__ import annotations

from collections.abc import Sequence

from metaschedule.codegen.cpu.export import files, processor
from metaschedule.codegen.cpu.export.interface import STATUSES, Argument, parameters_of
from metaschedule.codegen.cpu.runtime import template
from metaschedule.codegen.target import CpuTarget

# With no star, nothing opens or closes a comment; with no question mark, there is no trigraph.
_ESCAPES = str.maketrans({"*": r"\x2a", "?": r"\x3f"})


def _quoted(text: str) -> str:
    """Quotes text for a C comment: one line of ASCII that does not end in a backslash."""
    return ascii(text).translate(_ESCAPES)


def render(
    kind: str, name: str, target: CpuTarget, arguments: Sequence[Argument], **values: object
) -> bytes:
    """Fills in the template `kind`, which takes `values` besides what every header has."""
    from jinja2 import Environment, FunctionLoader, StrictUndefined

    templates = Environment(
        loader=FunctionLoader(lambda file: template(f"export/{file}").template),
        trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined,
    )  # fmt: skip
    identifiers = [each.identifier for each in parameters_of(arguments)]
    text: str = templates.get_template(kind).render(
        values, mark=files.MARK, name=name, quoted=_quoted, target=target, statuses=STATUSES,
        needs=processor.checked_sets(target), tensors=[*zip(identifiers, arguments, strict=True)],
    )  # fmt: skip
    return text.encode()
