import json
import math
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import metaschedule as ms
from support import DATA, assert_right

WORKLOAD = "matmul(m=40, n=56, k=24)"
HOST = ms.target("cpu")
WINNERS_1 = [1, 9]  # what `tune` returned when it wrote tuned-1.sqlite


def tuning(path, trials, *more):
    command = [sys.executable, "-m", "metaschedule", "tune", WORKLOAD, "--agent=random", "--json"]
    command += [f"--trials={trials}", f"--database={path}", *more]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def stored(path):
    return ms.Database(path).records(ms.workload(WORKLOAD), HOST)


def test_records_come_back_by_workload_and_target(tmp_path):
    database = ms.Database(tmp_path / "it's a; file?.db")
    candidate = ms.Space(WORKLOAD).sample(np.random.default_rng(0))
    good = ms.Record.of(candidate, ms.Measurement("ok", 1e-5), "default")
    bad = replace(good, status="crash", seconds=math.inf, detail="'); DROP TABLE records; --")
    elsewhere = replace(good, target=replace(HOST, cores=HOST.cores + 1))
    for record in (good, elsewhere, bad, replace(good, workload=ms.workload("GMM:0"))):
        database.add(record)
    first, second = stored(database.path)
    assert (first.seconds, first.decisions) == (1e-5, candidate.decisions)
    assert str(first.schedule) == str(candidate.schedule)
    assert (second.status, second.seconds, second.detail) == ("crash", math.inf, bad.detail)


def test_two_processes_share_one_file(tmp_path):
    processes = [tuning(tmp_path / "shared.db", 12, f"--seed={seed}") for seed in (1, 2)]
    summaries = [json.loads(process.communicate()[0]) for process in processes]
    assert len(stored(tmp_path / "shared.db")) == sum(s["new_trials"] for s in summaries) >= 12


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def newer(path):
    ms.Database(path)
    run_sql(path, "PRAGMA user_version = 2")


def truncated(path):
    ms.Database(path)
    path.write_bytes(path.read_bytes()[:150])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("my thesis\n" * 100), "not a database"),
        (lambda path: path.write_text("\n"), "not a database"),
        (lambda path: run_sql(path, "CREATE TABLE notes (text)"), "another program's"),
        (newer, "its format, 2, is from a newer release"),
        (truncated, "malformed"),
    ],
)
def test_other_files_are_refused_and_left_as_they_are(tmp_path, make, message):
    path = tmp_path / "file.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(ms.InputError, match=message):
        ms.tune(WORKLOAD, trials=1, database=path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_paths_that_cannot_be_files(tmp_path):
    with pytest.raises(ms.InputError, match="there is no folder"):
        ms.Database(tmp_path / "missing" / "a.db")
    with pytest.raises(ms.InputError, match="it is not a file"):
        ms.Database(tmp_path)


def test_format_1_opens_whole(tmp_path):
    """The files under tests/data are never rewritten: a new format gets new ones beside them."""
    path = tmp_path / "old.db"
    run_sql(path, (DATA / "records-1.sql").read_text().replace("THIS MACHINE", HOST.key))
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT key, name, definition FROM workloads").fetchall()
    assert len(rows) == 4
    for key, name, definition in rows:
        workload = ms.Workload.from_json(definition)
        assert workload.key == key == ms.workload(name).key
        records = ms.Database(path).records(workload, HOST)
        assert [record.rules for record in records] == ["default"] * 2 + ["legacy"] * 2
        for record in records:
            assert_right(record.schedule)
    assert len(ms.CostModel.load(DATA / "model-1.json").records) == 4


def test_a_file_from_before_models_and_winners_is_read_as_it_is_and_takes_them(tmp_path):
    path = Path(shutil.copy(DATA / "tuned-1.sqlite", tmp_path))
    for create in (True, False):
        store = ms.Database(path, create=create)
        histories = store.histories()
        assert [len(each.records) for each in histories] == [6, 4] and store.models() == []
        assert [each.best.id for each in histories] == WINNERS_1
    assert path.read_bytes() == (DATA / "tuned-1.sqlite").read_bytes()
    before = [vars(record) for record in store.everything()]
    store.save_tasks("net", [(each.workload, 2) for each in histories])
    store.save_winner(histories[0].records[0], histories[0].records)
    assert [vars(record) for record in store.everything()] == before
    assert len(store.models()) == store.histories()[0].best.id == 1


def test_a_model_is_saved_once_and_never_mixed_with_its_namesake(tmp_path):
    store = ms.Database(tmp_path / "a.db")
    a, b, c = (ms.workload(f"matmul(m={m}, n=8, k=8)") for m in (3, 1, 2))
    name = "'); DROP TABLE tasks; --\0模型"
    store.save_tasks(name, [(a, 1), (b, np.int64(2)), (a.name, 3)])
    before = store.path.read_bytes()
    store.save_tasks(name, [(b, 2), (a, 4)])
    assert store.path.read_bytes() == before
    store.save_tasks(name, [(a, 4), (c, 2)])
    store.save_tasks(name, [(a, 4), (b, 3)])
    store.save_tasks("caf\udce9", [(a, 4), (b, 2)])
    assert ms.Database(store.path).models() == [
        (name, [(a, 4), (b, 2)]),
        (name, [(a, 4), (c, 2)]),
        (name, [(a, 4), (b, 3)]),
        ("caf\\udce9", [(a, 4), (b, 2)]),
    ]
    assert store.everything() == []


@pytest.mark.parametrize(
    ("name", "tasks", "message"),
    [
        ("", [(WORKLOAD, 1)], "a model's name"),
        ("net", [], "at least one task"),
        ("net", [(WORKLOAD, 1), ("GMM:0", 0)], "count must be positive"),
        ("net", [(WORKLOAD, 2**63)], "count must be an integer <= 9223372036854775807"),
    ],
)
def test_a_bad_model_saves_nothing(tmp_path, name, tasks, message):
    store = ms.Database(tmp_path / "a.db")
    with pytest.raises(ms.InputError, match=message):
        store.save_tasks(name, tasks)
    assert store.models() == []


@pytest.mark.parametrize("damage", ["UPDATE tasks SET count = 'many'", "DELETE FROM workloads"])
def test_a_damaged_model_is_named(tmp_path, damage):
    store = ms.Database(tmp_path / "a.db")
    store.save_tasks("net", [(WORKLOAD, 1)])
    run_sql(store.path, damage)
    with pytest.raises(ms.InputError, match="in the model whose id is 1, a task's"):
        store.models()


def test_times_go_under_the_machine_that_took_them(tmp_path):
    node, frozen = replace(HOST, cores=HOST.cores + 1), ms.target("x86-avx2")
    remote, workload = ms.Database(tmp_path / "a.db", machine=node), ms.workload(WORKLOAD)
    remote.add(*(ms.Record(workload, target, "", "ok", 1.0) for target in (node, frozen)))
    assert remote.targets() == {node.key: node, f"{frozen.key} on {node.key}": frozen}
    assert len(remote.records(workload, frozen)) == 1
    assert ms.Database(remote.path).records(workload, frozen) == []


def test_reading_creates_nothing(tmp_path):
    with pytest.raises(ms.InputError, match="there is no such file"):
        ms.Database(tmp_path / "a.db", create=False)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "a.db").touch()
    store = ms.Database(tmp_path / "a.db", create=False)
    assert (store.histories(), store.models(), store.targets()) == ([], [], {})
    assert store.path.read_bytes() == b""
