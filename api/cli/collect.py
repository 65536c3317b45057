"""`metaschedule collect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from metaschedule.cli.options import Dataset, Model, RuleSetName, TargetName, count_option
from metaschedule.cli.progress import progress
from metaschedule.common.errors import InputError
from metaschedule.cost_model.records.archive import ARCHIVE, load_records, save_records
from metaschedule.cost_model.records.record import Record
from metaschedule.tuning import collect as collection


def collect(
    dataset: Dataset = "train",
    database: Annotated[Path, typer.Option(help="The database to fill.")] = Path("records.db"),
    trials: Annotated[int, count_option("Records for each workload, with those stored.")] = 128,
    target: TargetName = "cpu",
    rules: RuleSetName = "default",
    cost_model: Model = "cold",
    seed: int = 0,
    archive: Annotated[Path | None, typer.Option(help="An archive to add the records to.")] = None,
) -> None:
    """Measure random and searched schedules, to fit a cost model to. A later run resumes."""
    if archive:
        ARCHIVE.require_writable(archive)
        if archive.expanduser().resolve() == database.expanduser().resolve():
            raise InputError("the archive and the database must be different files")

    def archived() -> list[Record]:
        return load_records(archive) if archive and archive.expanduser().exists() else []

    archived()  # refuses a damaged archive early; it is read again later, as it may have grown
    with progress("trial") as show:
        new = collection.collect(dataset, database, trials, target, rules, cost_model, seed, show)
    records = load_records(database)
    if archive:
        both = {(r.workload, r.target, r.trace, r.seconds): r for r in archived() + records}
        save_records(archive, [each for each in both.values() if not each.disturbed])
    failed = sum(not record.ok for record in records)
    print(f"{database} holds {len(records):,} records: {new:,} are new, and {failed:,} failed")
