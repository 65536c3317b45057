"""The model learns from made-up times here, so that nothing depends on the machine's speed."""

import json
import math
import pickle

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cost_model import model as model_module
from metaschedule.cost_model.features.cpu.footprint import Move, stream_of
from metaschedule.cost_model.features.rows import extract
from support.shapes import EVERY_SHAPE

TARGET = "x86-avx2"
SPACE = ms.Space("matmul(m=256, n=256, k=256)", TARGET)


def made_up_seconds(candidate):
    d = candidate.decisions
    return 1e-3 * d["C.unroll"] ** 0.5 * (2 if d["C.depth"] > 64 else 1) * d["C.registers.j"] / 8


def records(candidates):
    return [ms.Record.of(c, ms.Measurement("ok", made_up_seconds(c))) for c in candidates]


def samples(count, seed):
    rng = np.random.default_rng(seed)
    return [SPACE.sample(rng) for _ in range(count)]


def accuracy(model, candidates):
    truth, guess = np.array([made_up_seconds(c) for c in candidates]), model.predict(candidates)
    ordered = truth[:, None] < truth * 0.99
    return (guess[:, None] < guess)[ordered].mean()


def test_with_no_data_each_good_step_is_predicted_to_help():
    s = ms.Schedule("matmul(m=1024, n=1024, k=1024)")
    io, jo, ii, ji = s["C"].tile("i", "j", 6, 16)
    s["C"].reorder(jo, io, "k", ii, ji)
    steps = [s.copy()]

    def pack():
        cache = s.cache_read("B", "global", "C")
        s[cache].vectorize(s[cache].transform_layout(lambda k, j: (j // 16, k, j % 16))[-1])
        s[cache].compute_at("C", jo)

    for improve in (
        lambda: s["C"].vectorize(ji),
        lambda: s["C"].unroll(ii),
        lambda: s["C"].parallel(jo),
        pack,
    ):
        improve()
        steps.append(s.copy())
    seconds = ms.CostModel(TARGET).predict(steps)
    assert (np.diff(seconds) < 0).all()
    assert 1 < seconds[-1] / SPACE.target.roofline_seconds(s.workload) < 2


def test_ranking_of_unseen_schedules_improves_with_records():
    model, unseen = ms.CostModel(TARGET), samples(80, seed=1)
    before = accuracy(model, unseen)
    model.update(records(samples(300, seed=2)))
    assert before < 0.7 and accuracy(model, unseen) > 0.9


def test_refits_get_rarer_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(model_module, "MAX_RECORDS", 64)
    model, counts = ms.CostModel(TARGET), []
    for record in records(samples(40, seed=0)) * 10:
        model.update([record])
        counts.append(model.refits)
    assert counts[-1] - counts[199] < counts[199] / 2
    assert 32 <= len(model.records) <= 64


def test_failures_teach_nothing_and_rejections_are_infinite():
    model, (candidate,) = ms.CostModel(TARGET), samples(1, seed=0)
    model.update([ms.Record.of(candidate, ms.Measurement("crash"))] * 10)
    rejected = ms.Candidate(candidate.schedule, candidate.target, rejection="no")
    assert not model.records
    assert np.isfinite(model.predict([rejected, candidate])).tolist() == [False, True]
    assert model.predict([]).shape == (0,)


def test_a_saved_model_predicts_the_same(tmp_path):
    model, unseen = ms.CostModel(TARGET), samples(10, seed=1)
    model.update(records(samples(30, seed=2)))
    model.save(tmp_path / "model.json")
    for twin in (ms.CostModel.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.predict(unseen), model.predict(unseen))
    data = json.loads((tmp_path / "model.json").read_text())
    for text, message in [
        ("[1]", "another kind"),
        ("{", "Expecting"),
        (json.dumps(data | {"format": 2}), "newer"),
    ]:
        (tmp_path / "bad").write_text(text)
        with pytest.raises(ms.InputError, match=message):
            ms.CostModel.load(tmp_path / "bad")


def test_footprints_count_overlap_lines_and_conflicts():
    window = stream_of(4, [Move(0, 1, 30), Move(1, 1, 3)], 2).table
    assert [each.run for each in window] == [32 * 4, 3 * 4, 4]
    for pitch, room in [(1024, 100 * 4096), (1040, 100 * 64)]:
        panel = stream_of(4, [Move(0, pitch, 100), Move(1, 1, 16)], 2).table[0]
        assert (panel.nbytes, panel.room) == (100 * 64, room)


@pytest.mark.parametrize("rules", ["default", "legacy"])
def test_every_schedule_has_a_finite_row_of_one_length(rules):
    rng, lengths = np.random.default_rng(0), set()
    for workload in EVERY_SHAPE:
        space = ms.Space(workload, TARGET, rules)
        for _ in range(4):
            seconds, row = extract(space.sample(rng, weighted=False).schedule, space.target)
            assert seconds > 0 and all(map(math.isfinite, [seconds, *row]))
            lengths.add(len(row))
    assert len(lengths) == 1
