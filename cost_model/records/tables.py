"""What a database's tables hold, and the statements that read and write their rows."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.documents import Size, convert, prefixed, string
from metaschedule.common.errors import InputError
from metaschedule.cost_model.records.history import History
from metaschedule.cost_model.records.record import OK, Record
from metaschedule.cost_model.records.stored import (
    record_from_row,
    record_to_row,
    target_from_json,
    target_to_json,
)

ROW_SIZE = Size(mebibytes=64, values=1_000_000)
TaskCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]
SCHEMA = (
    "CREATE TABLE workloads (key TEXT PRIMARY KEY, name TEXT NOT NULL, definition TEXT NOT NULL)",
    "CREATE TABLE targets (key TEXT PRIMARY KEY, description TEXT NOT NULL)",
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY,
        workload TEXT NOT NULL REFERENCES workloads,
        target TEXT NOT NULL REFERENCES targets,
        rules TEXT NOT NULL,
        decisions TEXT NOT NULL,
        trace TEXT NOT NULL,
        status TEXT NOT NULL,
        seconds REAL,
        retimed REAL,
        detail TEXT NOT NULL,
        created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
    )""",
    "CREATE INDEX records_by_task ON records (workload, target)",
)
# These tables are created with their first rows, so a file that lacks them is not damaged.
_BEATEN = "CREATE TABLE IF NOT EXISTS beaten (record INTEGER PRIMARY KEY REFERENCES records)"
_DISTURBED = "CREATE TABLE IF NOT EXISTS disturbed (record INTEGER PRIMARY KEY REFERENCES records)"
_UNRELAXED = "CREATE TABLE IF NOT EXISTS unrelaxed (record INTEGER PRIMARY KEY REFERENCES records)"
_MODELS = "CREATE TABLE IF NOT EXISTS models (id INTEGER PRIMARY KEY, name TEXT NOT NULL)"
_TASKS = """CREATE TABLE IF NOT EXISTS tasks (
        model INTEGER NOT NULL REFERENCES models,
        workload TEXT NOT NULL REFERENCES workloads,
        count INTEGER NOT NULL,
        PRIMARY KEY (model, workload)
    )"""


class Replaced(sqlite3.DatabaseError):
    """The file no longer has a record that it had."""


class Model(NamedTuple):
    """A network whose tasks were tuned."""

    name: str
    tasks: list[tuple[Workload, int]]  # with how often each runs in one pass


def _rows(db: sqlite3.Connection, table: str, query: str, *values: object) -> list[Any]:
    """The rows of a query, or no rows if the file does not have `table` yet."""
    exists = db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall()
    return db.execute(query, values).fetchall() if exists else []


def _within(row: str) -> AbstractContextManager[None]:
    return prefixed(f"in {row},", sqlite3.DataError)


def _workload(key: str, name: str, definition: str) -> Workload:
    workload = Workload.from_json(definition, name)
    if workload.key != key:
        raise InputError("its workload's definition does not match its key")
    return workload


def _insert_workload(db: sqlite3.Connection, workload: Workload) -> None:
    db.execute(
        "INSERT OR IGNORE INTO workloads VALUES (?, ?, ?)",
        (workload.key, workload.name, workload.to_json()),
    )


def insert_record(db: sqlite3.Connection, record: Record, key: str) -> int | None:
    _insert_workload(db, record.workload)
    db.execute("INSERT OR IGNORE INTO targets VALUES (?, ?)", (key, target_to_json(record.target)))
    trace, seconds, status, rules, decisions, detail, *disturbed = record_to_row(record)
    text = ROW_SIZE.checked(json.dumps(decisions))
    row = db.execute(
        "INSERT INTO records (workload, target, trace, seconds, status, rules, decisions, "
        "detail) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (record.workload.key, key, trace, seconds, status, rules, text, detail),
    ).lastrowid
    if disturbed:
        db.execute(_DISTURBED)
        db.execute("INSERT OR IGNORE INTO disturbed VALUES (?)", [row])
    return row


def require_stored(db: sqlite3.Connection, records: Iterable[Record]) -> None:
    """Raises `Replaced` unless each record's id still names that record in this file."""
    query = "SELECT workload, trace, status, description FROM records JOIN targets ON target = key"
    for record in records:
        if record.id is not None:
            row = db.execute(f"{query} WHERE id = ?", [record.id]).fetchone()
            if not row or row[:3] != (record.workload.key, record.trace, record.status):
                raise Replaced
            with _within("its targets"):
                if target_from_json(row[3]).key != record.target.key:
                    raise Replaced


def update_corrected(record: Record, db: sqlite3.Connection) -> None:
    """Stores a corrected time, unless another run has given the row a clean one meanwhile."""
    if not _rows(db, "disturbed", "SELECT 1 FROM disturbed WHERE record = ?", record.id):
        return
    db.execute("UPDATE records SET seconds = ? WHERE id = ?", (record.seconds, record.id))
    if not record.disturbed:
        db.execute("DELETE FROM disturbed WHERE record = ?", [record.id])
        _rows(db, "beaten", "DELETE FROM beaten WHERE record = ?", record.id)


def insert_winner(winner: Record | None, rivals: Sequence[Record], db: sqlite3.Connection) -> None:
    db.execute(_BEATEN)
    losers = [[record.id] for record in rivals if record.ok and record.id is not None]
    db.executemany("INSERT OR IGNORE INTO beaten VALUES (?)", losers)
    db.execute("DELETE FROM beaten WHERE record = ?", [winner and winner.id])


def insert_unrelaxed(winner: Record, db: sqlite3.Connection) -> None:
    db.execute(_UNRELAXED)
    db.execute("INSERT OR IGNORE INTO unrelaxed VALUES (?)", [winner.id])


def history(workload: Workload, target: Target, key: str, db: sqlite3.Connection) -> History:
    db.execute("BEGIN")
    where = "WHERE workload = ? AND target = ?"
    columns = "id, trace, seconds, status, rules, decisions, detail, retimed"
    trials = f"SELECT {columns} FROM records {where} ORDER BY id"

    def listed(table: str) -> set[int]:
        query = f"SELECT record FROM records JOIN {table} ON record = id {where}"
        return {row for (row,) in _rows(db, table, query, workload.key, key)}

    rows, disturbed = _rows(db, "records", trials, workload.key, key), listed("disturbed")
    records = []
    for row, trace, seconds, status, rules, text, detail, retimed in rows:
        try:
            decisions, is_disturbed = ROW_SIZE.parsed(text), row in disturbed and status == OK
            trial = [trace, seconds, status, rules, decisions, detail, is_disturbed, retimed]
            record = record_from_row(workload, target, trial)
        except ValueError as error:
            raise sqlite3.DataError(f"in the record whose id is {row}, {error}") from None
        record.id = row
        records.append(record)
    return History(workload, target, key, records, listed("beaten"), bool(listed("unrelaxed")))


def beaten(db: sqlite3.Connection, records: Sequence[Record]) -> set[int]:
    """The ids of those records that a search has passed over."""
    db.execute("BEGIN")
    require_stored(db, records)
    ids = {record.id for record in records}
    return {row for (row,) in _rows(db, "beaten", "SELECT record FROM beaten") if row in ids}


def trial_counts(workload: Workload, db: sqlite3.Connection) -> dict[str, int]:
    """How many trials the workload has under each target's key."""
    query = "SELECT target, count(*) FROM records WHERE workload = ? GROUP BY target"
    return dict(_rows(db, "records", query, workload.key))


def count_records(db: sqlite3.Connection) -> int:
    """Counts the rows of the table itself, so that a damaged index can be noticed."""
    return sum(n for (n,) in _rows(db, "records", "SELECT count(trace) FROM records NOT INDEXED"))


def subjects(db: sqlite3.Connection) -> list[tuple[Workload, Target, str]]:
    """Each workload and target that have records together, with the key of those records."""
    query = (
        "SELECT min(id), workload, name, definition, target, description FROM records "
        "LEFT JOIN workloads ON workload = workloads.key "
        "LEFT JOIN targets ON target = targets.key "
        "GROUP BY workload, target ORDER BY min(id)"
    )
    found = []
    for first, digest, name, definition, key, description in _rows(db, "records", query):
        with _within(f"the record whose id is {first}"):
            if definition is None or description is None:
                raise InputError("its workload or its target is missing")
            workload, target = _workload(digest, name, definition), target_from_json(description)
            found.append((workload, target, string("its target's key", key)))
    return found


def targets(db: sqlite3.Connection) -> dict[str, Target]:
    rows = _rows(db, "targets", "SELECT key, description FROM targets")
    with _within("its targets"):
        return {string("a key", key): target_from_json(text) for key, text in rows}


def insert_model(name: str, counts: dict[Workload, int], db: sqlite3.Connection) -> None:
    """Adds a model, unless it is there with these tasks; then the file is not even locked."""
    wanted = {workload.key: count for workload, count in counts.items()}
    query = "SELECT id, workload, count FROM models JOIN tasks ON model = id WHERE name = ?"

    def is_there() -> bool:
        saved: dict[int, dict[str, int]] = {}
        for model, workload, count in _rows(db, "models", query, name):
            saved.setdefault(model, {})[workload] = count
        return wanted in saved.values()

    if is_there():
        return
    db.execute("BEGIN IMMEDIATE")
    if is_there():
        return
    db.execute(_MODELS)
    db.execute(_TASKS)
    model = db.execute("INSERT INTO models (name) VALUES (?)", [name]).lastrowid
    for workload, count in counts.items():
        _insert_workload(db, workload)
        db.execute("INSERT INTO tasks VALUES (?, ?, ?)", (model, workload.key, count))


def models(db: sqlite3.Connection) -> list[Model]:
    query = (
        "SELECT id, models.name, count, workload, workloads.name, definition FROM models "
        "JOIN tasks ON model = id LEFT JOIN workloads ON workload = key ORDER BY id, tasks.rowid"
    )
    found: dict[int, Model] = {}
    for row, name, count, key, title, definition in _rows(db, "models", query):
        with _within(f"the model whose id is {row}"):
            if definition is None:
                raise InputError("a task's workload is missing")
            task = _workload(key, title, definition), convert(count, TaskCount, "a task's count")
            found.setdefault(row, Model(string("its name", name), [])).tasks.append(task)
    return list(found.values())
