"""A database is removed, or overwritten by a copy of another, while a run uses it."""

import re
import shutil
from dataclasses import replace

import pytest

import metaschedule as ms
from support.stored import HOST, add, doubling

SMALL = "matmul(m=24, n=40, k=16)"


def other_database(path):
    add(ms.Database(path), doubling("other"), [1.0] * 6)
    return path


def rescued(error):
    (note,) = error.__notes__
    return re.fullmatch(r"\d+ finished trials were saved to (.*); give that .*", note)[1]


@pytest.mark.parametrize("when", [2, 3])  # before another trial, or before the finalists
@pytest.mark.parametrize("fault", ["removed", "other", "older", "emptied", "folder"])
def test_no_trial_is_lost_and_no_other_record_is_written_to(tmp_path, fault, when):
    path, older = tmp_path / "folder/a.db", tmp_path / "older.db"
    path.parent.mkdir()
    spoil = {
        "removed": path.unlink,
        "folder": lambda: shutil.rmtree(path.parent),
        "emptied": lambda: path.write_bytes(b""),
        "other": lambda: shutil.copy(other_database(tmp_path / "b.db"), path),
        "older": lambda: shutil.copy(older, path),
    }[fault]
    left = []

    def on_trial(history):
        if len(history) == 1:
            shutil.copy(path, older)
        if len(history) == when:
            spoil()
            left.append(path.exists() and path.read_bytes())

    cause = {"other": "replaced", "older": "replaced", "emptied": "no such table"}
    with pytest.raises(ms.InputError, match=cause.get(fault, "it has been removed")) as caught:
        ms.tune(SMALL, 3, "random", database=path, on_trial=on_trial)
    assert left == [path.exists() and path.read_bytes()]
    kept = ms.Database(rescued(caught.value)).records(ms.workload(SMALL), HOST)
    assert [(r.trace, r.seconds) for r in kept] == [
        (r.trace, r.seconds) for r in caught.value.history
    ]
    assert len(kept) == 3


def test_collect_rescues_the_workloads_that_it_had_finished(tmp_path):
    def on_progress(done, total):
        if done == 2:
            (tmp_path / "a.db").unlink(missing_ok=True)

    with pytest.raises(ms.InputError, match="it has been removed") as caught:
        ms.collect([SMALL, "softmax(m=8, n=24)"], tmp_path / "a.db", 2, on_progress=on_progress)
    assert len(ms.load_records(rescued(caught.value))) == 2


def test_an_id_is_trusted_only_for_the_same_trial_on_the_same_target(tmp_path):
    workload, elsewhere = doubling("double"), replace(HOST, cores=HOST.cores + 1)
    add(ms.Database(tmp_path / "a.db"), workload, [1.0])
    add(ms.Database(tmp_path / "b.db"), workload, [1.0], elsewhere)
    add(ms.Database(tmp_path / "c.db"), workload, [1.0], first=3)
    (record,) = ms.load_records(tmp_path / "a.db")
    for name in ("b.db", "c.db"):
        store = ms.Database(tmp_path / name)
        for write in (store.save_retimed, store.save_corrected, lambda r: store.save_winner(r, [])):  # noqa: B023
            with pytest.raises(ms.InputError, match="it has been replaced"):
                write(record)


def test_a_run_on_other_cores_is_told_of_the_stored_trials(tmp_path, caplog):
    elsewhere = replace(HOST, cores=HOST.cores + 1)
    add(ms.Database(tmp_path / "a.db", elsewhere), ms.workload(SMALL), [1.0] * 3, elsewhere)
    for _ in range(2):  # the second has its own to go on from
        ms.tune(SMALL, 1, "random", database=tmp_path / "a.db")
    (message,) = caplog.messages
    assert f"3 for '{elsewhere.key}'" in message and f'whose target is "{HOST.key}"' in message
