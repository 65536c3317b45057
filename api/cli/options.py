"""The arguments and options that several commands take."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from metaschedule.codegen.target import FROZEN
from metaschedule.common.errors import InputError
from metaschedule.workloads.arguments import parse_integer
from metaschedule.workloads.syntax import GROUPED, unquoted


def count_option(description: str) -> Any:
    """An option for an integer, which may be written as in 1,024 or 4e6."""

    def parse(text: object) -> int:
        try:
            return parse_integer("it", str(text))
        except InputError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(help=description, metavar="INTEGER", parser=parse)


def allow_local_modules(*agents: str) -> None:
    """Lets `module:name` be found in the working folder.

    Other agents must not put that folder on the path, where a stray `pandas.py` would be run in
    place of a library's optional import.
    """
    if any(":" in each for each in agents):
        sys.path.append(os.getcwd())


TARGETS = f"cpu, cpu-256 or cpu-128 (with shorter vectors), cuda, or one of {', '.join(FROZEN)}."
Dataset = Annotated[str, typer.Argument(help="train, validation, test, suite, or one workload.")]
TargetName = Annotated[str, typer.Option(help=TARGETS)]
RuleSetName = Annotated[
    str, typer.Option(help="default; relaxed, which may round differently; legacy; or open.")
]
Relaxed = Annotated[
    bool | None,
    typer.Option(help="Allow relaxed kernels. By default, if every search had --rules relaxed."),
]
Hints = Annotated[bool, typer.Option(help="Show the rules' sampling weights to the agent.")]
Model = Annotated[str, typer.Option(help="pretrained, cold, or a saved model's path.")]
Dims = Annotated[
    list[str] | None, typer.Option(help="A model's symbolic dimension, as in batch=1. Repeat it.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Folder = Annotated[Path, typer.Option(help="The results' folder. A later run resumes from it.")]
ReadDatabase = Annotated[Path, typer.Argument(help="A database of trials, which is only read.")]
_DIMENSION = re.compile(rf"[,;\s]*([^=,\s][^=]*?)\s*=\s*({GROUPED}(?![^,;\s])|[^=,;\s]+)")


def dimensions(options: Sequence[str] | None) -> dict[str, int]:
    """Parses the values of `--dim`, such as `["batch=1", "rows = 2, columns=3"]`."""
    dims: dict[str, int] = {}
    for option in options or ():
        text = unquoted(option.strip())
        pairs = list(_DIMENSION.finditer(text))
        if not pairs or "".join(each[0] for each in pairs).strip(", ") != text.strip(", "):
            raise InputError(f"--dim takes the like of batch=1 or batch=1,rows=8; got {option!r}")
        for name, typed in (each.groups() for each in pairs):
            name = unquoted(name)
            size = parse_integer(f"--dim {name}", typed)
            if dims.setdefault(name, size) != size:
                raise InputError(f"--dim gives {name} two sizes, {dims[name]} and {size}")
    return dims
