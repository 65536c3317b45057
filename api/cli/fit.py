"""`metaschedule fit`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from metaschedule.cli.progress import progress
from metaschedule.common.errors import InputError
from metaschedule.cost_model.features.rows import CPU, layout_of
from metaschedule.cost_model.model import MODEL, CostModel
from metaschedule.cost_model.prior import Prior
from metaschedule.cost_model.records.archive import load_records


def fit(
    sources: Annotated[list[Path], typer.Argument(help="Databases and archives of records.")],
    output: Annotated[Path, typer.Option(help="The model file to write.")] = Path("model.json"),
    shipped: Annotated[bool, typer.Option(help="For a release: leave the records out.")] = False,
) -> None:
    """Fit a cost model, like the shipped one, to measured records."""
    MODEL.require_writable(output)
    records = [record for source in sources for record in load_records(source) if record.is_clean]
    if shipped and any(layout_of(record.target) is not CPU for record in records):
        raise InputError("--shipped is for CPU records; a GPU model keeps its own, to be refitted")
    with progress("record") as show:
        prior = Prior.fit(records, show)
    model = CostModel(records[0].target, replace(prior, records=None) if shipped else prior)
    model.save(output)
    print(f"{output} is fitted to {len(records):,} records")
