"""Files that an earlier release wrote. They are never rewritten: a new format gets new ones."""

from pathlib import Path

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents import Policy
from metaschedule.envs.observation import SIZES
from support import assert_right

DATA = Path(__file__).parents[1] / "data"


def test_an_archive_of_format_1_opens_whole():
    records = ms.load_records(DATA / "archive-1.json.xz")
    assert len(records) == 10
    assert sum(record.seconds for record in records) == pytest.approx(9.2188865e-05)
    assert_right(records[-1].schedule)


def test_a_fitted_model_of_format_1_knows_its_records():
    records = ms.load_records(DATA / "archive-1.json.xz")
    fitted = ms.CostModel.load(DATA / "fitted-model-1.json.xz")
    misses = [
        np.abs(np.log(model.predict([r.schedule for r in records]) / [r.seconds for r in records]))
        for model in (fitted, ms.CostModel(fitted.target))
    ]
    assert misses[0].mean() < misses[1].mean()


def test_a_policy_of_format_1_gives_the_same_logits():
    observation = {key: np.linspace(0.1, 1, size, dtype="float32") for key, size in SIZES.items()}
    logits = Policy.load(DATA / "policy-1.json").logits(observation)
    np.testing.assert_allclose(logits[:3], [-0.59154, -0.46106, -0.35498], atol=1e-4)
