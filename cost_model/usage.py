"""Counts the model queries and the measurements that an agent makes, by whatever route.

An agent may load a cost model of its own, or step its own environment. While a meter runs, every
query and measurement counts: those of this process, on any thread, and those of its
`multiprocessing` children, which report theirs through a temporary file.
"""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

_QUERY, _KERNEL = b"q", b"k"  # a child appends one byte to the file for each


class Account(Protocol):
    """A budget of queries, such as a search's."""

    queries: int

    def spend(self, count: int) -> None:
        """Counts that many queries, or raises if the budget does not allow them."""


class Meter:
    """Charges queries to `account`, and counts in `kernels` what is sent to the hardware."""

    def __init__(self, account: Account) -> None:
        self.account, self.kernels = account, 0
        self._path = _reports_to(os.getpid())
        self._path.touch(0o600)
        self._read = self._path.stat().st_size

    def collect(self) -> None:
        """Adds what child processes have used since the last call. It may exceed the budget."""
        with _lock, self._path.open("rb") as file:
            file.seek(self._read)
            reported = file.read()
            self._read += len(reported)
            self.account.queries += reported.count(_QUERY)
            self.kernels += reported.count(_KERNEL)


_meters: list[Meter] = []  # more than one only if an agent runs a comparison of its own
_lock = threading.RLock()  # guards the counts
_turn = threading.RLock()  # threads take turns to meter, or they would pay for each other
_exempt = ContextVar("exempt", default=False)


def _after_fork() -> None:
    global _meters, _lock, _turn
    _meters, _lock, _turn = [], threading.RLock(), threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def _reports_to(pid: int | None) -> Path:
    """The file of that process's meter. Only processes of one family can work out its name."""
    family = bytes(multiprocessing.current_process().authkey)
    name = hashlib.sha256(family + str(pid).encode()).hexdigest()[:24]
    return Path(tempfile.gettempdir(), f"metaschedule-{name}.usage")


def _report(marks: bytes) -> None:
    if parent := multiprocessing.parent_process():
        with suppress(FileNotFoundError):  # the parent runs no meter
            descriptor = os.open(_reports_to(parent.pid), os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "ab") as file:
                file.write(marks)


@contextmanager
def metering(account: Account) -> Iterator[Meter]:
    """Runs a meter for as long as the block lasts."""
    with _turn:
        _meters.append(meter := Meter(account))
        try:
            yield meter
        finally:
            _meters.pop()
            meter.collect()
            if not _meters:  # an enclosing meter reads the same file
                _reports_to(os.getpid()).unlink(missing_ok=True)


@contextmanager
def exempt() -> Iterator[None]:
    """No meter counts what this thread does in the block."""
    token = _exempt.set(True)
    try:
        yield
    finally:
        _exempt.reset(token)


def charge(count: int, account: Account | None = None) -> None:
    """Charges `count` queries, to `account` and to any meter."""
    with _lock:
        if not _exempt.get():
            for meter in _meters:
                if meter.account is not account:
                    meter.account.spend(count)
            _report(_QUERY * count)
        if account:
            account.spend(count)


@contextmanager
def querying(count: int, account: Account | None = None) -> Iterator[None]:
    """Charges the queries of the prediction in the block. A model that asks other models in there
    is not charged again."""
    charge(count, account)
    with exempt():
        yield


def count_kernels(count: int) -> None:
    """Tells any meter that this many kernels go to the hardware."""
    if not _exempt.get():
        with _lock:
            for meter in _meters:
                meter.kernels += count
        _report(_KERNEL * count)
