"""`Space.from_unit`."""

import itertools
import math

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.envs.episode import Episode
from metaschedule.envs.space.unit_cube import UnitCube
from support.searches import TARGET, branching, space_of

SPACES = [
    ("C2D:2", TARGET, "default"),
    ("SFM:0", TARGET, "default"),
    ("GMM:0", TARGET, "legacy"),
    ("softmax(m=64, n=512)", "cuda:sm_80", "default"),
    ("matmul(m=48, n=2000, k=16)", TARGET, "open"),
    ("elementwise(shape=64)", "cuda:sm_80", "open"),
]


def point_of(space, candidate):
    known = space.unit_cube.coordinates_of(candidate)
    return [known.get(name, 0.5) for name in space.unit_cube.axes]


@pytest.mark.parametrize(("workload", "target", "rules"), SPACES)
def test_every_sample_has_a_point_and_the_weights_play_no_part(workload, target, rules):
    space, rng = ms.Space(workload, target, rules), np.random.default_rng(0)
    for each in space.samples(rng, 8) + space.samples(rng, 12, weighted=False):
        assert space.from_unit(point_of(space, each)).decisions == each.decisions
    other = ms.Space(workload, target, rules, hints=False)
    for x in (np.zeros(space.dimensions), [1] * space.dimensions, rng.random(space.dimensions)):
        assert other.from_unit(x).decisions == space.from_unit(x).decisions


def test_nearby_points_share_most_decisions():
    space, rng = ms.Space("C2D:2", TARGET), np.random.default_rng(0)
    points = rng.random((50, space.dimensions))

    def changes(others):
        pairs = zip(map(space.from_unit, points), map(space.from_unit, others), strict=True)
        return np.mean([len(one.key - other.key) for one, other in pairs])

    near = (points + rng.normal(0, 0.01, points.shape)).clip(0, 1)
    assert changes(near) < 1 and changes(rng.random(points.shape)) > 8


def test_a_coordinate_keeps_its_meaning_when_earlier_answers_change():
    space = space_of(branching)
    assert list(space.unit_cube.axes) == ["side", "size", "part"] and space.dimensions == 3
    sizes = [
        [space.from_unit([side, size, 0]).decisions["size"] for size in (0, 0.3, 0.6, 1)]
        for side in (0, 1)
    ]
    assert sizes == [[1, 2, 4, 4], [2, 2, 4, 8]]
    assert space.from_unit([1, 0.6, 0]).rejection == "not 4"


@pytest.mark.parametrize("known", [{"side": ["left", "right"]}, {"side": ["right"], "size": [2]}])
def test_all_schedules_are_reached_even_if_the_probes_missed_decisions_and_choices(known):
    space = space_of(branching)
    space.unit_cube = UnitCube(known)
    grid = itertools.product(np.linspace(0, 1, 50 if len(known) == 1 else 17), repeat=len(known))
    assert len({space.from_unit(x).key for x in grid}) == 10


def test_an_open_space_reaches_a_long_episode_and_an_unusual_factor():
    space = ms.Space("matmul(m=2000, n=256, k=256)", TARGET, "open")
    expert = ms.Space(space.workload, TARGET).sample(np.random.default_rng(0)).schedule
    unusual = ms.Schedule(space.workload)
    unusual["C"].split("i", factor=1237)
    for schedule in (expert, unusual):
        wanted = Episode(space, space.imitate(schedule)).candidate
        assert space.from_unit(point_of(space, wanted)).decisions == wanted.decisions
    assert list(space.unit_cube.coordinates_of(wanted)) == [
        "0.primitive", "0.loop", "0.value", "1.primitive",
    ]  # fmt: skip


def test_a_rule_beside_the_open_one_gets_its_coordinates_too():
    opened = ms.Space("GMM:0", TARGET, "open")
    space = ms.Space("GMM:0", TARGET, [*opened.rules.rules, branching])
    assert list(space.unit_cube.axes) == [*opened.unit_cube.axes, "side", "size", "part"]


def test_a_space_with_nothing_to_decide_has_one_dimension():
    space = space_of(lambda draft: None)
    assert space.dimensions == 1 and space.from_unit([0.3]).decisions == {}


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ([0.5] * 4, "got 4"),
        ([], "got 0"),
        (0.5, r"got the shape \(\)"),
        ([[0.5] * 3], r"got the shape \(1, 3\)"),
        ([0, math.nan, 0], r"x\[1\] is nan"),
        ([0, 0, 1.0001], r"x\[2\] is 1.0001"),
        ([-math.inf, 0, 0], r"x\[0\] is -inf"),
        (["0.5"] * 3, "not all numbers"),
        ([0, None, 0], "not all numbers"),
        ([0, [0, 0], 0], "inhomogeneous"),
    ],
)
def test_a_bad_point_is_refused(x, cause):
    with pytest.raises(ms.InputError, match=f"x must be 3 numbers from 0 to 1.*{cause}"):
        space_of(branching).from_unit(x)
