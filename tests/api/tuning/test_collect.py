from contextlib import closing

import psutil
import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.cost_model.measuring.checks.host import checking_bytes
from metaschedule.cost_model.measuring.measure import Measurer
from support import command, faults

TWO = ["matmul(m=24, n=40, k=56)", "elementwise(shape=4, ops=relu)"]


def test_a_batch_gives_each_its_own_status_and_time(faulty_worker):
    slow = ms.Schedule("matmul(m=96, n=96, k=96)")
    marks = (1, faults.CRASHES, 1, faults.IS_WRONG, faults.DOES_NOT_COMPILE, 1, faults.CRASHES)
    batch = [ms.Candidate(faults.marked(slow, mark), ms.target("cpu")) for mark in marks]
    measurer = BatchMeasurer()
    results = measurer.measure([*batch, ms.Candidate(slow, ms.target("cpu"), rejection="no")])
    measurer.close()
    assert [each.status for each in results] == [
        "ok", "crash", "ok", "wrong_result", "compile_error", "ok", "crash", "rejected",
    ]  # fmt: skip
    assert all((0 < each.seconds < 10) == each.ok for each in results)


def test_a_spell_of_slowness_in_most_passes_is_no_part_of_a_time(monkeypatch):
    times = iter([3.0, 1.0, 2.0])
    monkeypatch.setattr(Measurer, "prepare", lambda *_: ms.Measurement("ok"))
    monkeypatch.setattr(Measurer, "compare", lambda *_, **__: [ms.Measurement("ok", next(times))])
    (result,) = BatchMeasurer().measure([ms.Candidate(ms.Schedule(TWO[0]), ms.target("cpu"))])
    assert result.seconds == 1.0


def test_an_interrupted_collection_resumes(tmp_path):
    def interrupt(done, total):
        if done >= 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ms.collect(TWO, tmp_path / "a.db", 12, on_progress=interrupt)
    before = [record.trace for record in ms.load_records(tmp_path / "a.db")]
    assert ms.collect(TWO, tmp_path / "a.db", 12) == 13 - len(before)  # the second has one schedule
    after = ms.load_records(tmp_path / "a.db")
    assert [record.trace for record in after[:6]] == before and all(r.ok for r in after)
    assert len({frozenset(record.decisions.items()) for record in after}) == 13
    assert ms.collect(TWO, tmp_path / "a.db", 12) == 0


def test_the_commands_collect_fit_and_tune(tmp_path):
    options = "--trials", "10", "--target", "cpu-128", "--archive", "a.json.xz"
    assert "10 are new" in command("collect", TWO[0], *options, cwd=tmp_path).stdout
    assert ms.load_records(tmp_path / "a.json.xz")[0].target.vector_bytes == 16
    assert "20 records" in command("fit", "a.json.xz", "records.db", cwd=tmp_path).stdout
    tuned = command("tune", TWO[0], "--trials", "2", "--cost-model", "model.json", cwd=tmp_path)
    assert "GFLOP/s" in tuned.stdout
    command("collect", TWO[1], "--database", "b.db", "--archive", "a.json.xz", cwd=tmp_path)
    assert len(ms.load_records(tmp_path / "a.json.xz")) == 11
    for args in (["fit", "a.json.xz", "--output"], ["collect", TWO[0], "--archive"]):
        refused = command(*args, "records.db", cwd=tmp_path)
        assert refused.returncode == 1 and "it is left as it is" in refused.stderr
    assert len(ms.load_records(tmp_path / "records.db")) == 10


def test_a_batch_starts_no_more_workers_than_fit_in_memory(monkeypatch):
    candidates = [ms.Candidate(ms.Schedule(TWO[0]), ms.target("cpu"))] * 3
    room = 2 * checking_bytes(ms.workload(TWO[0])) - 1
    monkeypatch.setattr("metaschedule.cost_model.measuring.batch.available_memory", lambda: room)
    before = set(psutil.Process().children())
    with closing(BatchMeasurer(passes=1, workers=3)) as batch:
        assert [each.ok for each in batch.measure(candidates)] == [True] * 3
        assert len(set(psutil.Process().children()) - before) == 1
