"""Records in an SQLite file. Each is committed as it is made, and processes may share the file."""

from __future__ import annotations

import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from metaschedule.codegen.documents import Size, number
from metaschedule.codegen.errors import InputError
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.files import why_unwritable
from metaschedule.cost_model.records import (
    MAX_SECONDS,
    Record,
    stored_fields,
    stored_record,
    target_from_json,
    target_to_json,
)

APPLICATION_ID = int.from_bytes(b"MSGY")
FORMAT = 1
ROW_SIZE = Size(mebibytes=64, values=1_000_000)
BUSY_SECONDS = 60
ATTEMPT_SECONDS = 1  # SQLite waits for a lock in C, where Ctrl-C is not heard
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
T = TypeVar("T")

# Held while a file is open. SQLite in a forked child would for ever wait for a transaction that it
# had inherited, and closing any descriptor of a file drops the whole process's locks on it.
_in_use = threading.RLock()
os.register_at_fork(
    before=_in_use.acquire, after_in_parent=_in_use.release, after_in_child=_in_use.release
)


def _target_key(target: Target) -> str:
    """A frozen target's times belong to the machine that took them."""
    here = target.machine().key
    return target.key if target.key == here else f"{target.key} on {here}"


def _select(workload: Workload, target: Target, key: str, db: sqlite3.Connection) -> list[Record]:
    rows = db.execute(
        "SELECT id, trace, seconds, status, rules, decisions, detail, retimed FROM records "
        "WHERE workload = ? AND target = ? ORDER BY id",
        (workload.key, key),
    )
    records = []
    for row, trace, seconds, status, rules, text, *rest in rows:
        try:
            decisions = ROW_SIZE.parsed(text)
            record = stored_record(
                workload, target, trace, seconds, status, rules, decisions, *rest
            )
        except ValueError as error:
            raise sqlite3.DataError(f"in the record whose id is {row}, {error}") from None
        record.id = row
        records.append(record)
    return records


def _no_recursion(action: int, *_: str | None) -> int:
    """A view or a trigger in the file could otherwise run for ever."""
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_RECURSIVE else sqlite3.SQLITE_OK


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
        self._transact(self._create, may_create=True)

    def _create(self, db: sqlite3.Connection) -> None:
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

    def _transact(self, work: Callable[[sqlite3.Connection], T], may_create: bool = False) -> T:
        """Commits all that `work` does, or none. While the file is locked, it starts over."""
        address = f"{self.path.as_uri()}?mode={'rwc' if may_create else 'rw'}"
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                with (
                    _in_use,
                    closing(sqlite3.connect(address, ATTEMPT_SECONDS, uri=True)) as db,
                    db,
                ):
                    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, ROW_SIZE.nbytes)
                    db.set_authorizer(_no_recursion)
                    return work(db)
            except (sqlite3.Error, UnicodeDecodeError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._unusable(self._cause(code, may_create) or error) from None
            time.sleep(0.001)  # another thread's turn

    def _cause(self, code: int, may_create: bool) -> str | None:
        """Where SQLite's own words would not name it."""
        if code == sqlite3.SQLITE_BUSY:
            return f"another process has kept it locked for {BUSY_SECONDS} s"
        if code == sqlite3.SQLITE_TOOBIG:
            return f"a row is too long; the limit is {ROW_SIZE.mebibytes} MiB"
        if code == sqlite3.SQLITE_AUTH:
            return "it has a recursive view or trigger"
        if code == sqlite3.SQLITE_IOERR:
            return "disk I/O error; the disk may be full, or a quota or size limit reached"
        if code not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            return None
        if not may_create and not os.path.exists(self.path):
            return "it has been removed"
        return why_unwritable(self.path)

    def _unusable(self, cause: object) -> InputError:
        return InputError(f"cannot use the database {self.path}: {cause}")

    @property
    def is_writable(self) -> bool:
        return not why_unwritable(self.path)

    def require_writable(self) -> None:
        """Before measuring what could not be kept."""
        if cause := why_unwritable(self.path):
            raise self._unusable(cause)

    @staticmethod
    def is_sqlite(path: Path) -> bool:
        if not os.access(path, os.R_OK) or not path.is_file():
            return False
        with _in_use, path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"

    def add(self, *records: Record) -> None:
        """In one transaction."""
        numbers = self._transact(lambda db: [self._insert(db, record) for record in records])
        for record, row in zip(records, numbers, strict=True):
            record.id = row

    @staticmethod
    def _insert(db: sqlite3.Connection, record: Record) -> int | None:
        workload, target = record.workload, _target_key(record.target)
        db.execute(
            "INSERT OR IGNORE INTO workloads VALUES (?, ?, ?)",
            (workload.key, workload.name, workload.to_json()),
        )
        db.execute(
            "INSERT OR IGNORE INTO targets VALUES (?, ?)", (target, target_to_json(record.target))
        )
        *fields, decisions, detail = stored_fields(record)
        return db.execute(
            "INSERT INTO records (workload, target, trace, seconds, status, rules, decisions, "
            "detail) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (workload.key, target, *fields, ROW_SIZE.checked(json.dumps(decisions)), detail),
        ).lastrowid

    def save_retimed(self, record: Record) -> None:
        if record.retimed is not None:
            number("a record's second time", record.retimed, 0, MAX_SECONDS)
        update = "UPDATE records SET retimed = ? WHERE id = ?"
        self._transact(lambda db: db.execute(update, (record.retimed, record.id)))

    def records(self, workload: Workload, target: Target) -> list[Record]:
        """The trials of a workload on a target, as timed by this kind of machine, oldest first."""
        return self._transact(partial(_select, workload, target, _target_key(target)))

    def everything(self) -> list[Record]:
        """All the trials, by workload and target. Writers get their turns in between."""
        query = (
            "SELECT name, definition, description, workload, target, min(id) FROM records "
            "LEFT JOIN workloads ON workload = workloads.key "
            "LEFT JOIN targets ON target = targets.key "
            "GROUP BY workload, target ORDER BY min(id)"
        )
        records: list[Record] = []
        count = "SELECT count(trace) FROM records NOT INDEXED"
        (least,) = self._transact(lambda db: db.execute(count).fetchone())
        tasks = self._transact(lambda db: db.execute(query).fetchall())
        for name, text, description, digest, key, row in tasks:
            try:
                if text is None or description is None:
                    raise InputError("its workload or its target is missing")
                workload, target = Workload.from_json(text, name), target_from_json(description)
                if workload.key != digest:
                    raise InputError("its workload's definition does not match its key")
            except InputError as error:
                raise self._unusable(f"in the record whose id is {row}, {error}") from None
            records += self._transact(partial(_select, workload, target, key))
        if len(records) < least:
            raise self._unusable(
                f"it is damaged: {len(records)} of its {least} records can be found"
            )
        return records
