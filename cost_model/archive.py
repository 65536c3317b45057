"""Many records in one compact file, to publish or to train on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.database import Database
from metaschedule.cost_model.files import Kind, PathLike
from metaschedule.cost_model.records import OK, Record, target_from_json, target_to_json

ARCHIVE = Kind("archive of records", 1)


def records_to_data(records: Sequence[Record], *first: Target) -> dict[str, Any]:
    """`first` go in front of the records' own targets."""
    workloads = {w: n for n, w in enumerate(dict.fromkeys(r.workload for r in records))}
    targets = {t: n for n, t in enumerate(dict.fromkeys([*first, *(r.target for r in records)]))}
    return {
        "targets": [target_to_json(each) for each in targets],
        "workloads": [[each.name, each.to_json()] for each in workloads],
        "records": [
            [workloads[r.workload], targets[r.target], r.trace, r.seconds if r.ok else None,
             r.status, r.rules, r.decisions, r.detail]
            for r in records
        ],
    }  # fmt: skip


def records_from_data(data: dict[str, Any]) -> list[Record]:
    targets = [target_from_json(each) for each in data["targets"]]
    workloads = [Workload.from_json(text, name) for name, text in data["workloads"]]

    def record(
        w: int, t: int, trace: str, seconds: float, status: str = OK, rules: str = "",
        decisions: dict[str, Any] | None = None, detail: str = "",
    ) -> Record:  # fmt: skip
        if status == OK and not 0 < seconds < math.inf:
            raise ValueError("a time is not a positive number")
        seconds = seconds or math.inf
        return Record(
            workloads[w], targets[t], trace, status, seconds, detail, rules, decisions or {}
        )

    return [record(*each) for each in data["records"]]


def save_records(path: PathLike, records: Sequence[Record]) -> None:
    """Writes an archive: JSON, compressed if the name ends in `.xz`."""
    ARCHIVE.write(path, records_to_data(records))


def load_records(path: PathLike) -> list[Record]:
    """All the records of an archive, or of a database."""
    if Database.is_sqlite(Path(path).expanduser()):
        return Database(path).everything()
    with ARCHIVE.read(path) as data:
        return records_from_data(data)
