"""Fitted and shipped models, and their files."""

import json
import lzma
import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xgboost

import metaschedule as ms
from metaschedule.cost_model.features import rows as features
from metaschedule.cost_model.forest import Forest
from metaschedule.cost_model.model import SHIPPED
from metaschedule.workloads.generator.held_out import has_held_out_shape
from support import ROOT, packed
from support.made_up import TARGET, records, samples, true_seconds

SHAPES = [f"matmul(m={m}, n={n}, k=256)" for m in (96, 200, 320) for n in (128, 250, 384)]
UNSEEN = samples("matmul(m=160, n=288, k=192)", 60)


def accuracy(guess, truth):
    return (guess[:, None] < guess)[truth[:, None] < 0.95 * truth].mean()


@pytest.fixture(scope="module")
def fitted():
    return ms.CostModel.fit([r for shape in SHAPES for r in records(samples(shape, 40))], TARGET)


@pytest.mark.parametrize("depth", [1, 3, 8])
def test_our_walk_of_the_trees_is_xgboosts(depth):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 6, (400, 7)).astype(np.float32)  # many values fall on a threshold
    labels, weights = rows[:, 0] * rows[:, 3] - np.sin(rows[:, 6]), np.ones(400)
    forest = Forest.train(rows, labels, weights, 21, max_depth=depth)
    settings = {"max_depth": depth, "base_score": np.median(labels), "nthread": 1}
    booster = xgboost.train(settings, xgboost.DMatrix(rows, labels, nthread=1), 21)
    np.testing.assert_allclose(forest(rows), booster.inplace_predict(rows), atol=3e-4)


def test_a_fit_carries_over_to_a_new_workload(fitted):
    truth = true_seconds(UNSEEN)
    assert accuracy(ms.CostModel(TARGET).predict(UNSEEN), truth) < 0.75
    assert accuracy(fitted.predict(UNSEEN), truth) > 0.92


def test_a_machine_that_drifts_while_it_measures_does_not_spoil_a_fit():
    """The records come in the order of one decision, which the drift could be blamed on."""

    def rows(candidate):
        return candidate.decisions["C.registers.i"]

    given = [
        replace(record, seconds=record.seconds * 1.5 ** (n // 16))
        for shape in SHAPES
        for n, record in enumerate(records(sorted(samples(shape, 64), key=rows)))
    ]
    misses = np.log(ms.CostModel.fit(given, TARGET).predict(UNSEEN) / true_seconds(UNSEEN))
    blamed = np.polyfit(np.log([rows(each) for each in UNSEEN]), misses, 1)[0]
    assert blamed < 0.15  # it is 0.21 if only whole workloads are forgiven


def test_uncertainty_is_high_where_the_times_are_erratic():
    def erratic(candidates):
        return np.array([each.decisions["C.unroll"] > 2 for each in candidates])

    known = [each for shape in SHAPES for each in samples(shape, 100)]
    model = ms.CostModel.fit(records(known, noise=0.8 * erratic(known)), TARGET)
    seconds, doubt = model.predict_with_uncertainty(UNSEEN)
    np.testing.assert_array_equal(seconds, model.predict(UNSEEN))
    assert doubt[erratic(UNSEEN)].mean() > 2 * doubt[~erratic(UNSEEN)].mean()


def test_measurements_correct_the_shipped_model_and_stay_with_that_one():
    model, truth = ms.CostModel.pretrained(TARGET), true_seconds(UNSEEN)
    before = model.predict(UNSEEN)
    model.update(records(samples(UNSEEN[0].schedule.workload, 150, seed=1)))
    misses = [np.abs(np.log(each / truth)).mean() for each in (before, model.predict(UNSEEN))]
    assert misses[1] < 0.3 * misses[0]
    np.testing.assert_array_equal(ms.CostModel.pretrained(TARGET).predict(UNSEEN), before)


def test_the_features_are_those_that_their_version_names():
    """If this fails, raise the features' `VERSION`, refit the shipped model, and renew the file."""
    pinned = json.loads((ROOT / "tests/data/features.json").read_text())
    shipped = json.loads(SHIPPED.read_text())["prior"]
    assert features.CPU.version == pinned["version"] == shipped["features"]
    for workload, trace, row in pinned["schedules"]:
        found = features.extract(ms.Schedule.from_json(workload, trace), ms.target(TARGET))
        np.testing.assert_allclose([found.seconds, *found.row], row, rtol=1e-5)


def test_the_published_records_are_of_the_training_split_and_the_shipped_model_knows_them():
    published = [r for path in sorted(ROOT.glob("data/*.json.xz")) for r in ms.load_records(path)]
    timed = sum(record.ok for record in published)
    assert f"{timed:,} timed records" in (ROOT / "docs/training.md").read_text()
    workloads, split = {record.workload for record in published}, set(ms.dataset("train-v1"))
    assert workloads > split
    names = {each.name for each in split}
    others = [each for each in workloads if each.name.partition(" with constant")[0] not in names]
    assert not any(map(has_held_out_shape, others))
    own = [
        r
        for r in published[:200]
        if (r.workload, r.target) == (published[0].workload, published[0].target)
    ]
    truth, candidates = (
        np.array([r.seconds for r in own]),
        [ms.Candidate(r.schedule, r.target) for r in own],
    )
    shipped, cold = (m.predict(candidates) for m in (ms.CostModel.pretrained(), ms.CostModel()))
    assert accuracy(shipped, truth) > max(accuracy(cold, truth), 0.85)


@pytest.mark.parametrize("name", ["model.json", "model.json.xz"])
def test_a_saved_model_predicts_the_same(fitted, tmp_path, name):
    model = pickle.loads(pickle.dumps(fitted))
    model.update(records(UNSEEN[:20], noise=0.3))
    model.save(tmp_path / name)
    twin = ms.CostModel.load(tmp_path / name)
    np.testing.assert_array_equal(*(m.predict_with_uncertainty(UNSEEN) for m in (twin, model)))


@pytest.mark.parametrize("shipped", [False, True])
def test_trees_over_older_features_are_never_used(fitted, tmp_path, shipped):
    model = ms.CostModel.pretrained(TARGET) if shipped else fitted
    model.save(tmp_path / "old.json")
    data = json.loads((tmp_path / "old.json").read_text())
    data["prior"]["features"] -= 1
    data["prior"]["errors"]["base"] = packed(np.array([5.0]))
    (tmp_path / "old.json").write_text(json.dumps(data))
    loaded = ms.CostModel.load(tmp_path / "old.json")
    np.testing.assert_array_equal(loaded.predict(UNSEEN), model.predict(UNSEEN))


class _Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_bad_file_is_refused_with_its_cause(fitted, tmp_path):
    fitted.save(tmp_path / "good")
    text = (tmp_path / "good").read_bytes()

    def changed(**prior):
        data = json.loads(text)
        return json.dumps(data | {"prior": data["prior"] | prior}).encode()

    trees, at = json.loads(text)["prior"]["errors"], text.index(b'"thresholds"') + 200
    for content, message in [
        (b"", "empty"),
        (pickle.dumps(_Bomb(tmp_path / "ran")), "another kind"),
        ((ROOT / "agents/pretrained-cpu.json").read_bytes(), "another kind"),
        (text[: len(text) // 2], "damaged"),
        (lzma.compress(text)[:-40], "damaged"),
        (text[:at] + (b"A" if text[at : at + 1] != b"A" else b"B") + text[at + 1 :], "damaged"),
        (changed(features=features.CPU.version + 1), "newer release"),
        (changed(errors=trees | {"leaves": packed(np.zeros((3, 3), "int32"))}), "misshapen"),
        (changed(errors=trees | {"base": packed(np.array([math.nan]))}), "not finite"),
        (changed(errors=trees | {"leaves": {"shape": [2**40], "zlib": ""}}), "damaged"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ms.InputError, match=message):
            ms.CostModel.load(tmp_path / "bad")
    assert not (tmp_path / "ran").exists()


def test_an_archive_keeps_records_whole(tmp_path):
    given = [*records(UNSEEN[:3]), ms.Record.of(UNSEEN[3], ms.Measurement("crash", detail="why"))]
    ms.save_records(tmp_path / "a.json.xz", given)
    ms.Database(tmp_path / "a.db").add(*given)
    fields = ("workload", "target", "trace", "status", "seconds", "detail", "rules", "decisions")
    for name in ("a.json.xz", "a.db"):
        for old, new in zip(given, ms.load_records(tmp_path / name), strict=True):
            assert [getattr(old, f) for f in fields] == [getattr(new, f) for f in fields]
    with pytest.raises(ms.InputError, match="a fit needs 8 timed records; there are 3"):
        ms.CostModel.fit(given)
