from collections import Counter

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents.curriculum import POOL, Curriculum, new_workload
from metaschedule.agents.training import Training, train
from metaschedule.workloads.generator.held_out import has_held_out_shape

KNOWN = ms.dataset("train")[::20]


def test_new_workloads_are_varied_bounded_and_never_held_out():
    rng = np.random.default_rng(0)
    near = [ms.workload("matmul(m=128, n=128, k=128)"), *ms.dataset("test")[:5]]
    made = [new_workload(near, rng, 1e8) for _ in range(150)]
    assert not any(map(has_held_out_shape, made)) and max(each.flops for each in made) <= 1e8
    assert len({each.key for each in made}) > 120
    assert 10 < sum(bool(each.constants) for each in made) < 60


def test_resizing_makes_skinny_products_of_a_square_one():
    rng, known = np.random.default_rng(0), [ms.workload("matmul(m=200, n=300, k=400)")]
    made = [new_workload(known, rng) for _ in range(100)]
    shapes = [each.outputs[0].shape for each in made if each.name.startswith("matmul(m=")]
    assert 30 < len(shapes) < 70 and any(max(each) > 20 * min(each) for each in shapes)


def test_the_share_of_new_workloads_and_how_often_each_returns():
    rng, curriculum = np.random.default_rng(0), Curriculum(KNOWN, 0.25)
    assert 0.15 < np.mean([curriculum.draw(rng) not in KNOWN for _ in range(200)]) < 0.35
    new = Counter(each for _ in range(6000) if (each := curriculum(rng)) not in KNOWN)
    assert POOL / 4 < len(new) < POOL and np.mean(list(new.values())) > 20


@pytest.mark.parametrize("share", [-0.1, 50, "half", True, float("nan")])
def test_a_bad_share_is_refused(share, tmp_path):
    with pytest.raises(ms.InputError, match="generated must be a share"):
        train(KNOWN, tmp_path, 1, generated=share)


def test_a_run_with_new_workloads_resumes_only_with_the_same_share(tmp_path):
    given = {"targets": ["x86-avx2"], "settings": Training(8, 16, 64), "cost_model": "cold"}
    train(KNOWN, tmp_path, 128, generated=0.5, **given)
    seen = []
    train(KNOWN, tmp_path, 256, generated=0.5, on_update=lambda n, _: seen.append(n), **given)
    assert seen == [256]
    with pytest.raises(ms.InputError, match="differs in generated"):
        train(KNOWN, tmp_path, 512, **given)
