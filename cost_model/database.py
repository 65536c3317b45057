"""Records in an SQLite file. Each is committed as it is made, and processes may share the file."""

from __future__ import annotations

import json
import math
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from metaschedule.codegen.errors import InputError
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.records import Record, target_from_json, target_to_json

APPLICATION_ID = int.from_bytes(b"MSGY")
FORMAT = 1
BUSY_SECONDS = 60
_SCHEMA = (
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
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


def _target_key(target: Target) -> str:
    """A frozen target's times belong to the machine that took them."""
    here = target.machine().key
    return target.key if target.key == here else f"{target.key} on {here}"


def _select(db: sqlite3.Connection, workload: Workload, target: Target, key: str) -> list[Record]:
    rows = db.execute(
        "SELECT trace, status, seconds, detail, rules, decisions, retimed, id FROM records "
        "WHERE workload = ? AND target = ? ORDER BY id",
        (workload.key, key),
    )
    return [
        Record(workload, target, trace, status, math.inf if seconds is None else seconds,
               detail, rules, json.loads(decisions), *rest)
        for trace, status, seconds, detail, rules, decisions, *rest in rows
    ]  # fmt: skip


class Database:
    """Opens or creates the file. It keeps no connection, so it may be copied, forked or pickled."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InputError(f"database must be a path, got {path!r}")
        self.path = Path(path).expanduser().absolute()
        if not self.path.parent.is_dir():
            raise InputError(
                f"cannot use the database {path}: there is no folder {self.path.parent}"
            )
        with self._connect() as db:
            if self._is_blank(db):
                db.execute("BEGIN IMMEDIATE")
                for statement in _SCHEMA if self._is_blank(db) else ():
                    db.execute(statement)

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        """Raises if the file holds anything but records of a format that this release knows."""
        owner, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if self.path.stat().st_size == 1:  # SQLite takes any one-byte file for an empty database
            raise sqlite3.DatabaseError("file is not a database")
        if owner != APPLICATION_ID and (owner or version or tables):
            raise sqlite3.DatabaseError("it is another program's SQLite file")
        if version > FORMAT:
            raise sqlite3.DatabaseError(
                f"its format, {version}, is from a newer release; this one reads up to {FORMAT}"
            )
        return not owner

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, BUSY_SECONDS)) as db, db:
                yield db
        except (sqlite3.Error, json.JSONDecodeError) as error:
            raise InputError(f"cannot use the database {self.path}: {error}") from None

    @staticmethod
    def is_sqlite(path: Path) -> bool:
        if not os.access(path, os.R_OK) or not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"

    def add(self, *records: Record) -> None:
        """In one transaction."""
        with self._connect() as db:
            for record in records:
                self._insert(db, record)

    @staticmethod
    def _insert(db: sqlite3.Connection, record: Record) -> None:
        workload, target = record.workload, _target_key(record.target)
        db.execute(
            "INSERT OR IGNORE INTO workloads VALUES (?, ?, ?)",
            (workload.key, workload.name, workload.to_json()),
        )
        db.execute(
            "INSERT OR IGNORE INTO targets VALUES (?, ?)", (target, target_to_json(record.target))
        )
        record.id = db.execute(
            "INSERT INTO records (workload, target, rules, decisions, trace, status, seconds, "
            "detail) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (workload.key, target, record.rules, json.dumps(record.decisions), record.trace,
             record.status, record.seconds if record.ok else None, record.detail),
        ).lastrowid  # fmt: skip

    def save_retimed(self, record: Record) -> None:
        with self._connect() as db:
            db.execute("UPDATE records SET retimed = ? WHERE id = ?", (record.retimed, record.id))

    def records(self, workload: Workload, target: Target) -> list[Record]:
        """The trials of a workload on a target, as timed by this kind of machine, oldest first."""
        with self._connect() as db:
            return _select(db, workload, target, _target_key(target))

    def everything(self) -> list[Record]:
        """All the trials, by workload and target."""
        with self._connect() as db:
            tasks = db.execute(
                "SELECT name, definition, description, target FROM records "
                "JOIN workloads ON workload = workloads.key JOIN targets ON target = targets.key "
                "GROUP BY workload, target ORDER BY min(id)"
            ).fetchall()
            return [
                record
                for name, definition, description, key in tasks
                for record in _select(
                    db, Workload.from_json(definition, name), target_from_json(description), key
                )
            ]
