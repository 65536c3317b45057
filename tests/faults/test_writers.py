"""Many processes and threads on one file."""

import multiprocessing
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

import metaschedule as ms
from metaschedule.cli import collect as cli
from metaschedule.cost_model.records import database
from metaschedule.tuning import collect as collection
from support import made_up

(RECORD,) = made_up.records(made_up.samples("matmul(m=24, n=40, k=56)", 1))


def test_eight_writers_create_a_file_at_once_and_lose_nothing(in_children, tmp_path):
    paths = [tmp_path / f"{n}.db" for n in range(3)]
    together = multiprocessing.get_context("fork").Barrier(8)

    def write(writer):
        for path in paths:
            together.wait(120)
            store = ms.Database(path)
            for n in range(5):
                record = replace(RECORD, detail=f"{writer} {n}")
                store.add(record)
                record.retimed = writer + n / 8
                store.save_retimed(record)
                assert record.detail in [each.detail for each in ms.load_records(path)]

    in_children(*(partial(write, writer) for writer in range(8)))
    for path in paths:
        found = sorted((record.detail, record.retimed) for record in ms.load_records(path))
        assert found == [(f"{w} {n}", w + n / 8) for w in range(8) for n in range(5)]
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_writer_outwaits_another_programs_lock_but_not_for_ever(tmp_path, monkeypatch):
    store = ms.Database(tmp_path / "a.db")
    monkeypatch.setattr(database, "ATTEMPT_SECONDS", 0.01)
    with closing(sqlite3.connect(store.path, check_same_thread=False)) as other:
        other.executescript("BEGIN; SELECT * FROM records")  # a reader, which blocks only a commit
        with monkeypatch.context() as patch, pytest.raises(ms.InputError, match="kept it locked"):
            patch.setattr(database, "BUSY_SECONDS", 0.05)
            store.add(RECORD)
        release = threading.Timer(0.2, other.rollback)
        release.start()
        store.add(RECORD)
        release.join()
    assert len(store.everything()) == 1


def test_a_fork_beside_a_writing_thread_can_write(in_children, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 20)
    store, stop = ms.Database(tmp_path / "a.db"), threading.Event()

    def write():
        while not stop.wait(0.002):
            store.add(replace(RECORD))

    with ThreadPoolExecutor(1) as threads:
        writing = threads.submit(write)
        try:
            for _ in range(10):
                in_children(lambda: store.add(replace(RECORD, detail="child")))
        finally:
            stop.set()
    writing.result()
    assert [record.detail for record in store.everything()].count("child") == 10


def test_collect_keeps_what_another_run_has_added_to_its_archive_meanwhile(tmp_path, monkeypatch):
    def collect(dataset, path, *_):
        ms.Database(path).add(replace(RECORD, seconds=1.0))
        ms.save_records(tmp_path / "all.json", [replace(RECORD, seconds=2.0)])
        return 1

    monkeypatch.setattr(collection, "collect", collect)
    cli.collect(database=tmp_path / "a.db", archive=tmp_path / "all.json")
    assert [record.seconds for record in ms.load_records(tmp_path / "all.json")] == [2.0, 1.0]
