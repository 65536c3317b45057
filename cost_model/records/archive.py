"""Many records in one compact file, to publish or to train on."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.documents import entry, items, string
from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind, PathLike
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import (
    Record,
    stored_fields,
    stored_record,
    target_from_json,
    target_to_json,
)

ARCHIVE = Kind("archive of records", 1)
LIMITS = {"targets": 10_000, "workloads": 100_000, "records": 4_000_000}


def records_to_data(records: Sequence[Record], *first: Target) -> dict[str, Any]:
    """`first` go in front of the records' own targets."""
    workloads = {w: n for n, w in enumerate(dict.fromkeys(r.workload for r in records))}
    targets = {t: n for n, t in enumerate(dict.fromkeys([*first, *(r.target for r in records)]))}
    data = {
        "targets": [target_to_json(each) for each in targets],
        "workloads": [[each.name, each.to_json()] for each in workloads],
        "records": [[workloads[r.workload], targets[r.target], *stored_fields(r)] for r in records],
    }
    _lists(data)
    return data


def _lists(data: dict[str, Any]) -> list[list[Any]]:
    return [items(f"`{key}`", data[key], limit) for key, limit in LIMITS.items()]


def records_from_data(data: dict[str, Any]) -> list[Record]:
    descriptions, definitions, rows = _lists(data)
    targets = [target_from_json(each) for each in descriptions]
    pairs = (items("each of `workloads`", each, 2, 2) for each in definitions)
    workloads = [Workload.from_json(text, string("a name", name)) for name, text in pairs]
    records: list[Record] = []
    try:
        for row in rows:
            w, t, *rest = items("it", row, 9, 4)
            task = entry("its workload", workloads, w), entry("its target", targets, t)
            records.append(stored_record(*task, *rest))
    except InputError as error:
        raise InputError(f"in record {len(records) + 1}, {error}") from None
    return records


def save_records(path: PathLike, records: Sequence[Record]) -> None:
    """Writes an archive: JSON, compressed if the name ends in `.xz`."""
    ARCHIVE.write(path, records_to_data(records))


def load_records(path: PathLike) -> list[Record]:
    """All the records of an archive, or of a database."""
    if Database.is_sqlite(Path(path).expanduser()):
        return Database(path).everything()
    with ARCHIVE.read(path) as data:
        return records_from_data(data)
