"""Episodes that `support.episodes` recorded before the rules were compiled. Stored decisions and
trained policies depend on their staying the same, so the file is never recorded again."""

import json
import lzma

import numpy as np
import pytest

from support import DATA, episodes

RECORDED = json.loads(lzma.decompress((DATA / "episodes-1.json.xz").read_bytes()))


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda each: f"episode-{each['case'][-1]}")
def test_the_same_actions_give_the_same_episode(recorded):
    now = episodes.played(*recorded["case"])
    assert now["questions"] == recorded["questions"]
    assert now["trace"] == recorded["trace"]
    np.testing.assert_allclose(now["observations"], recorded["observations"], rtol=0, atol=2e-6)
