import hashlib
import itertools

import pytest

import metaschedule as ms
from metaschedule.workloads.names import SPLITS, networks
from support import assert_right
from support.shapes import shape

DIGESTS = {
    "train": "03029f4258023ce6",
    "validation": "29a23fc8bb8c1cd2",
    "test": "1e0447ea1cd92cb6",
}


@pytest.mark.parametrize(("split", "least"), [("train", 300), ("validation", 40), ("test", 40)])
def test_a_split_is_frozen(split, least):
    members = ms.dataset(f"{split}-v1")
    assert len(set(members)) == len(members) >= least
    assert (
        hashlib.sha256("".join(w.key for w in members).encode()).hexdigest()[:16] == DIGESTS[split]
    )
    assert ms.dataset(f" {split.upper()}\n") == members


def test_no_shape_or_network_is_on_two_sides():
    for one, other in itertools.combinations([*SPLITS, "suite"], 2):
        assert not set(map(shape, ms.dataset(one))) & set(map(shape, ms.dataset(other)))
        names = [{name.split(",")[0] for name in networks(each)} for each in (one, other)]
        assert names[0] & names[1] <= {"awkward"}


def test_transposed_convolutions_are_in_the_test_split_alone():
    counts = [sum("_transpose(" in w.name for w in ms.dataset(split)) for split in SPLITS]
    assert counts[:2] == [0, 0] and counts[2] >= 4


def test_the_shipped_policys_kernels_are_right():
    from metaschedule.agents import Policy

    for workload in ms.dataset("validation")[::5]:
        assert_right(Policy.pretrained().play(ms.Space(workload)).schedule)
