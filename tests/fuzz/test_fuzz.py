"""A seeded minute of fuzzing."""

import inspect

import pytest

from metaschedule.codegen.schedule.trace import SCHEDULE_PRIMITIVES, STAGE_PRIMITIVES

from . import corners, gpu_moves, moves
from .campaign import Campaign
from .sandbox import Sandbox


@pytest.mark.parametrize(("backend", "count"), [("cpu", 600), ("cuda", 300)])
def test_random_schedules_of_random_graphs_are_right_or_refused(backend, count):
    with Sandbox() as sandbox:
        campaign = Campaign(sandbox, 0, [backend] * 5)
        if failure := next(campaign.run(count), None):
            pytest.fail(f"this script fails:\n\n{failure}", pytrace=False)
    assert campaign.total.built.total() > 8 * count, f"shallow schedules:\n{campaign.summary()}"
    assert set(campaign.total.corners) == set(corners.of(backend))


def test_every_primitive_has_a_move():
    source = inspect.getsource(moves) + inspect.getsource(gpu_moves)
    assert not [
        name for name in STAGE_PRIMITIVES + SCHEDULE_PRIMITIVES if f".{name}(" not in source
    ]
