"""Many records in one compact file, to publish or to train on."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.documents import Text, convert, entry
from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind, PathLike
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import Record
from metaschedule.cost_model.records.stored import (
    record_from_row,
    record_to_row,
    target_from_json,
    target_to_json,
)

ARCHIVE = Kind("archive of records", 1)


class Archive(Struct):
    """Stored records. A row is the positions of its workload and its target, and then a trial."""

    targets: Annotated[list[str], Meta(max_length=10_000)]  # descriptions
    workloads: Annotated[list[tuple[Text, str]], Meta(max_length=100_000)]  # names and definitions
    records: Annotated[list[Any], Meta(max_length=4_000_000)]

    @staticmethod
    def of(records: Sequence[Record], *first_targets: Target) -> Archive:
        """Raises `InputError` if the records could not be read back."""
        all_targets = [*first_targets, *(r.target for r in records)]
        workloads = {w: n for n, w in enumerate(dict.fromkeys(r.workload for r in records))}
        targets = {t: n for n, t in enumerate(dict.fromkeys(all_targets))}
        rows = [[workloads[r.workload], targets[r.target], *record_to_row(r)] for r in records]
        contents = {
            "targets": [target_to_json(each) for each in targets],
            "workloads": [(each.name, each.to_json()) for each in workloads],
            "records": rows,
        }
        return convert(contents, Archive)

    def take_records(self) -> list[Record]:
        """Converts the rows, and frees each at once, which saves memory and garbage collections."""
        targets = [target_from_json(text) for text in self.targets]
        workloads = [Workload.from_json(text, name) for name, text in self.workloads]
        records: list[Record] = []
        self.records.reverse()
        try:
            while self.records:
                row = self.records.pop()
                if not isinstance(row, list) or not 4 <= len(row) <= 9:
                    raise InputError("it must be a list of 4 to 9 fields")
                workload = entry("its workload", workloads, row[0])
                target = entry("its target", targets, row[1])
                records.append(record_from_row(workload, target, row[2:]))
        except InputError as error:
            raise InputError(f"in record {len(records) + 1}, {error}") from None
        return records


def save_records(path: PathLike, records: Sequence[Record]) -> None:
    """Writes records to an archive, which is one JSON file.

    Args:
        path: The file to write or replace. It is compressed if its name ends in `.xz`.
        records: Trials of any workloads and targets. Their `retimed` and `id` are not kept.

    Raises:
        InputError: The file cannot be written, a record is invalid, or the archive would be too
            large to read. An existing file is then left as it was.
    """
    ARCHIVE.write(path, Archive.of(records))


def load_records(path: PathLike) -> list[Record]:
    """Reads all the records of an archive or of a database.

    Args:
        path: A file that `save_records` wrote, or a `Database`'s.

    Returns:
        An archive's records in their saved order, or a database's by workload and target.

    Raises:
        InputError: The file is missing, damaged, of another kind or from a newer release.
    """
    if Database.is_sqlite(Path(path).expanduser()):
        return Database(path).everything()
    with ARCHIVE.read(path, Archive) as archive:
        return archive.take_records()
