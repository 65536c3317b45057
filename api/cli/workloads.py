"""`metaschedule workloads`."""

from __future__ import annotations

import inspect
from typing import Annotated

import typer

from metaschedule.workloads.names import SUITE, networks
from metaschedule.workloads.operators.registry import OPERATORS


def workloads(
    dataset: Annotated[str | None, typer.Argument(help="List this dataset instead.")] = None,
) -> None:
    """List the operators and the cases of the suite."""
    if dataset:
        for network, texts in networks(dataset).items():
            print(network, *texts, sep="\n    ")
        return
    for name, function in sorted(OPERATORS.items()):
        parameters = inspect.signature(function).parameters.values()
        print(f"{name}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})")
        print(f"    {inspect.getdoc(function)}")
    print()
    for case, text in SUITE.items():
        print(f"{case}  {text}")
