"""`metaschedule tasks`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from metaschedule.cli.options import AsJson, Dims, dimensions
from metaschedule.cli.summaries import listing
from metaschedule.workloads.onnx import tasks_from_onnx


def tasks(
    model: Annotated[str, typer.Argument(help="An ONNX file.")],
    dim: Dims = None,
    as_json: AsJson = False,
) -> None:
    """List a model's tasks, and what they do not cover."""
    found = tasks_from_onnx(model, dims=dimensions(dim))
    print(json.dumps(listing(found)) if as_json else found)
