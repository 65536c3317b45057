"""Records in an SQLite file. Each is committed as it is made, and processes may share the file."""

from __future__ import annotations

import itertools
import logging
import os
import sqlite3
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from metaschedule.codegen.backends import machine_for
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common import locks
from metaschedule.common.documents import convert, plain
from metaschedule.common.errors import InputError
from metaschedule.common.files import why_unwritable
from metaschedule.cost_model.records import tables
from metaschedule.cost_model.records.history import History, usable
from metaschedule.cost_model.records.record import Record
from metaschedule.cost_model.records.stored import Seconds, SecondsOrZero
from metaschedule.cost_model.records.tables import ROW_SIZE, Model
from metaschedule.workloads.tasks import Task, as_tasks

APPLICATION_ID = int.from_bytes(b"MSGY")
FORMAT = 1
BUSY_SECONDS = 60
ATTEMPT_SECONDS = 1  # SQLite waits for a lock in C, where Ctrl-C is not heard
_SCHEMA = (
    *tables.SCHEMA,
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_DAMAGE = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR)  # or no such table
T = TypeVar("T")

# Held while a file is open. SQLite in a forked child would for ever wait for a transaction that it
# had inherited, and closing any descriptor of a file drops the whole process's locks on it.
_in_use = threading.RLock()
os.register_at_fork(
    before=_in_use.acquire, after_in_parent=_in_use.release, after_in_child=_in_use.release
)


def _no_recursion(action: int, *_: str | None) -> int:
    """Denies recursive queries, with which a view or a trigger in the file could run for ever."""
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_RECURSIVE else sqlite3.SQLITE_OK


class LostDatabaseError(InputError):
    """A database was removed, overwritten or damaged, so what was stored in it may be gone."""


class Database:
    """The records of trials, in an SQLite file that processes may share.

    The object keeps no connection, so it may be copied, forked or pickled. A method waits up to a
    minute for another process's lock, and raises `InputError` if the file cannot be used.

    Args:
        path: The database's file.
        machine: The hardware that takes the times, if it is not this machine's.
        create: Whether to create a missing file. If it is false, opening writes nothing.

    Raises:
        InputError: The file cannot be opened, is another program's, or is from a newer release.
    """

    def __init__(
        self, path: str | os.PathLike[str], machine: Target | None = None, create: bool = True
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InputError(f"database must be a path, got {path!r}")
        self.path, self.machine = Path(path).expanduser().absolute(), machine
        self._last: list[Record] = []  # the last one added; a file that lacks it has been replaced
        if not self.path.parent.is_dir():
            raise InputError(
                f"cannot use the database {path}: there is no folder {self.path.parent}"
            )
        if create:
            self._transact(self._create, may_create=True)
        elif os.path.exists(self.path):
            self._transact(self._is_blank)
        else:
            raise self._unusable("there is no such file")

    def _create(self, db: sqlite3.Connection) -> None:
        if self._is_blank(db):
            db.execute("BEGIN IMMEDIATE")
            for statement in _SCHEMA if self._is_blank(db) else ():
                db.execute(statement)

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        """Whether the file is new. Raises if it is another program's or a newer release's."""
        owner, version, entries = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if self.path.stat().st_size == 1:  # SQLite takes any one-byte file for an empty database
            raise sqlite3.DatabaseError("file is not a database")
        if owner != APPLICATION_ID and (owner or version or entries):
            raise sqlite3.DatabaseError("it is another program's SQLite file")
        if version > FORMAT:
            raise sqlite3.DatabaseError(
                f"its format, {version}, is from a newer release; this one reads up to {FORMAT}"
            )
        return not owner

    def _transact(self, work: Callable[[sqlite3.Connection], T], may_create: bool = False) -> T:
        """Commits all that `work` does, or none. While the file is locked, it starts over."""
        uri = f"{self.path.as_uri()}?mode={'rwc' if may_create else 'rw'}"
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                with _in_use, closing(sqlite3.connect(uri, ATTEMPT_SECONDS, uri=True)) as db, db:
                    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, ROW_SIZE.nbytes)
                    db.set_authorizer(_no_recursion)
                    return work(db)
            except (sqlite3.Error, UnicodeDecodeError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._failure(error, code, may_create) from None
            time.sleep(0.001)  # another thread's turn

    def _change(self, known: Sequence[Record], work: Callable[[sqlite3.Connection], T]) -> T:
        """A transaction that writes, if the file still has the `known` records at their ids."""

        def checked(db: sqlite3.Connection) -> T:
            db.execute("BEGIN IMMEDIATE")
            tables.require_stored(db, [*self._last, *known])
            return work(db)

        return self._transact(checked)

    def _failure(self, error: Exception, code: int, may_create: bool) -> InputError:
        if not may_create and not os.path.exists(self.path):
            return self._unusable("it has been removed", LostDatabaseError)
        if isinstance(error, tables.Replaced):
            cause = "it has been replaced by another file, which lacks trials that it had"
            return self._unusable(cause, LostDatabaseError)
        kind = LostDatabaseError if code in _DAMAGE else InputError
        return self._unusable(self._cause(code) or error, kind)

    def _cause(self, code: int) -> str | None:
        """Explains an error code whose message from SQLite does not name the cause."""
        if code == sqlite3.SQLITE_BUSY:
            holder = locks.described(locks.holders(self.path))
            return f"{holder} has kept it locked for {BUSY_SECONDS} s"
        if code == sqlite3.SQLITE_TOOBIG:
            return f"a row is too long; the limit is {ROW_SIZE.mebibytes} MiB"
        if code == sqlite3.SQLITE_AUTH:
            return "it has a recursive view or trigger"
        if code == sqlite3.SQLITE_IOERR:
            return "disk I/O error; the disk may be full, or a quota or size limit reached"
        if code not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            return None
        return why_unwritable(self.path)

    def _unusable(self, cause: object, kind: type[InputError] = InputError) -> InputError:
        return kind(f"cannot use the database {self.path}: {cause}")

    @property
    def is_writable(self) -> bool:
        """Whether records can be added to the file."""
        return not why_unwritable(self.path)

    def require_writable(self) -> None:
        """Raises `InputError` unless records can be added to the file."""
        if cause := why_unwritable(self.path):
            raise self._unusable(cause)

    @staticmethod
    def is_sqlite(path: Path) -> bool:
        """Whether `path` is a readable SQLite file."""
        if not os.access(path, os.R_OK) or not path.is_file():
            return False
        with _in_use, path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"

    def key(self, target: Target) -> str:
        """The key of a target's records: its own, and that of the timing machine if they differ."""
        timer = (self.machine or machine_for(target)).key
        return target.key if target.key == timer else f"{target.key} on {timer}"

    def add(self, *records: Record) -> None:
        """Stores the records in one transaction, and sets the `id` of each."""
        numbers = self._change(
            [], lambda db: [tables.insert_record(db, r, self.key(r.target)) for r in records]
        )
        for record, row in zip(records, numbers, strict=True):
            record.id = row
        self._last = [replace(each) for each in records[-1:]] or self._last

    def save_retimed(self, record: Record) -> None:
        """Stores the second timing, `retimed`, of a record that is in the database."""
        if record.retimed is not None:
            convert(plain(record.retimed), SecondsOrZero, "a record's second time")
        update = "UPDATE records SET retimed = ? WHERE id = ?"
        self._change([record], lambda db: db.execute(update, (record.retimed, record.id)))

    def save_corrected(self, record: Record) -> None:
        """Stores the time that `Record.correct` has set, unless the stored time is clean."""
        convert(plain(record.seconds), Seconds, "a record's time")
        self._change([record], partial(tables.update_corrected, record))

    def save_winner(self, winner: Record | None, rivals: Sequence[Record]) -> None:
        """Notes that a search chose `winner` over `rivals`. It is None if all have failed."""
        known = [*rivals, winner] if winner else rivals
        self._change(known, partial(tables.insert_winner, winner, rivals))

    def save_unrelaxed(self, winner: Record) -> None:
        """Notes that a search under other rules chose a trial that `rules="relaxed"` had made.

        Such a search may add no trial of its own, but `History.best` must not be relaxed after it.
        """
        self._change([winner], partial(tables.insert_unrelaxed, winner))

    def beaten(self, records: Sequence[Record]) -> set[int]:
        """The ids of those stored records that a finished search had and did not choose."""
        return self._transact(lambda db: tables.beaten(db, records))

    def rescue(self, records: Sequence[Record]) -> Path:
        """Copies the records to a new database, beside this one if possible; returns its path."""
        folder = Path(tempfile.gettempdir()) if why_unwritable(self.path) else self.path.parent
        paths = (folder / f"{self.path.stem}.rescued-{n}.db" for n in itertools.count(1))
        path = next(each for each in paths if not os.path.lexists(each))
        Database(path, self.machine).add(*map(replace, records))
        return path

    def save_tasks(self, name: str, tasks: Iterable[Task | tuple[Workload | str, int]]) -> None:
        """Notes a network's workloads, for reports and exports.

        Args:
            name: The network's name. With other tasks than before, it names another network.
            tasks: `Task`s, or pairs of a workload and how often it runs in one pass of the network.

        Raises:
            InputError: The name is empty, there is no task, or a count is not a positive integer.
        """
        if not isinstance(name, str) or not name:
            raise InputError(f"a model's name must be a string that is not empty, got {name!r}")
        if not (given := list(tasks)):
            raise InputError("a model needs at least one task")
        counts = {task.workload: task.count for task in as_tasks(given)}
        convert(max(counts.values()), tables.TaskCount, "a task's count")
        name = name.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
        self._transact(partial(tables.insert_model, name, counts))

    def models(self) -> list[Model]:
        """The `name` and `tasks` of each network that `save_tasks` has noted, oldest first."""
        return self._transact(tables.models)

    def targets(self) -> dict[str, Target]:
        """The targets that have records, from any machine, by the key of their records."""
        return self._transact(tables.targets)

    def history(self, workload: Workload, target: Target, key: str | None = None) -> History:
        """Reads the trials of a workload on a target.

        Args:
            workload: The workload whose trials are wanted.
            target: The hardware that they were compiled for.
            key: One of the keys of `targets()`. The default is `key(target)`.

        Returns:
            An object whose `records` are the trials, oldest first, and whose `best` is the winner.
        """
        return self._transact(partial(tables.history, workload, target, key or self.key(target)))

    def records(self, workload: Workload, target: Target) -> list[Record]:
        """The trials of a workload on a target, as timed by this kind of machine, oldest first."""
        return self.history(workload, target).records

    def resume(
        self, workloads: Iterable[Workload], target: Target, relaxed: bool = False
    ) -> list[Record]:
        """The `records` of all these workloads, oldest first, for a search to continue from.

        Trials that use a relaxed primitive are left out, unless the search is `relaxed`.

        It logs a warning if a workload has trials only for other targets, as happens when the
        number of usable cores changes.
        """
        found, others = list[Record](), Counter[str]()
        for workload in workloads:
            found += usable(own := self.records(workload, target), relaxed)
            if not own:
                others.update(self._transact(partial(tables.trial_counts, workload)))
        if others:
            logging.getLogger("metaschedule").warning(
                '%s has trials for other targets (%s). They stay there, but do not count for this '
                'run, whose target is "%s": times with other cores or hardware cannot be compared.',
                self.path, "; ".join(f"{n:,} for {key!a}" for key, n in others.items()),
                self.key(target),
            )  # fmt: skip
        return sorted(found, key=lambda record: record.id or 0)

    def histories(self) -> list[History]:
        """The `history` of each workload and target. Other processes may write meanwhile."""
        least = self._transact(tables.count_records)
        histories = [self.history(*each) for each in self._transact(tables.subjects)]
        if (found := sum(len(each.records) for each in histories)) < least:
            raise self._unusable(f"it is damaged: {found} of its {least} records can be found")
        return histories

    def everything(self) -> list[Record]:
        """All the trials in the file, grouped by workload and target."""
        return [record for history in self.histories() for record in history.records]
