"""Adapting a cost model to a machine."""

import json

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.tuning import calibrate as calibration
from support import command
from support.made_up import TARGET, records, samples, true_seconds

SEEN = [
    e
    for m in (96, 200, 320)
    for n in (128, 250, 384)
    for e in records(samples(f"matmul(m={m}, n={n}, k=256)", 48))
]
UNSEEN = samples("matmul(m=160, n=288, k=192)", 60)


@pytest.fixture(scope="module")
def calibrated():
    return ms.CostModel(TARGET, ms.CostModel.pretrained(TARGET).prior.calibrated(SEEN))


def test_it_learns_how_a_machine_differs_for_workloads_that_it_did_not_measure(calibrated):
    before, after = (
        ms.evaluate_model(e, records(UNSEEN)).pairwise for e in ("pretrained", calibrated)
    )
    assert after > max(before + 0.1, 0.8)
    assert abs(np.log(calibrated.predict(UNSEEN) / true_seconds(UNSEEN)).mean()) < 0.3


def test_its_file_outlives_a_change_of_features_and_refuses_damage(calibrated, tmp_path):
    calibrated.save(path := tmp_path / "here.json")
    wanted, data = calibrated.predict(UNSEEN), json.loads(path.read_text())
    np.testing.assert_array_equal(ms.CostModel.load(path).predict(UNSEEN), wanted)
    data["prior"]["features"] -= 1
    data["prior"]["errors"] = data["prior"]["spread"]
    path.write_text(json.dumps(data))
    np.testing.assert_array_equal(ms.CostModel.load(path).predict(UNSEEN), wanted)
    data["prior"]["features"] += 1
    data["prior"]["calibration"]["zlib"] = data["prior"]["calibration"]["zlib"][8:]
    path.write_text(json.dumps(data))
    with pytest.raises(ms.InputError, match="damaged"):
        ms.CostModel.load(path)


def test_the_command_measures_the_training_split_and_resumes(tmp_path):
    for trials in (24, 48):
        said = command("calibrate", "--seconds", "0.01", "--database", "a.db", cwd=tmp_path).stdout
        found = ms.load_records(tmp_path / "a.db")
        assert "here.json is calibrated" in said and len(found) == trials
    assert {each.workload for each in found} <= set(ms.dataset("train"))
    model, shipped = ms.CostModel.load(tmp_path / "here.json"), ms.CostModel.pretrained()
    assert (model.predict(found) != shipped.predict(found)).all()


def test_a_busy_machine_gives_an_error_and_no_model(monkeypatch):
    slowed = ms.Measurement("ok", 1.0, disturbed=True)
    monkeypatch.setattr(BatchMeasurer, "measure", lambda _, batch: [slowed] * len(batch))
    with pytest.raises(ms.MeasurementError, match="only 0 of 24 trials have clean times") as error:
        ms.calibrate(1e-3)
    assert len(error.value.history) == calibration.RANDOM + calibration.FAVOURITES


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), 3601, "2", True])
def test_bad_seconds_are_refused(seconds):
    with pytest.raises(ms.InputError, match="seconds must be above 0 and at most 3,600"):
        ms.calibrate(seconds)
