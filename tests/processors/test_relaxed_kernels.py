"""Winograd's algorithm is right on other processors."""

import numpy as np
import pytest
from processors.guest import HASWELL, NEON, assert_all_right

import metaschedule as ms
from metaschedule.envs.space.openings import openings


@pytest.mark.parametrize("processor", [NEON, HASWELL], ids=str)
def test_the_favourite_of_each_algorithm(processor, tmp_path):
    workload = ms.workload("conv_bn_relu(h=7, w=6, ci=10, co=13, padding=1)").with_constants("W")
    found = openings(ms.Space(workload, processor.target, "relaxed"), np.random.default_rng(0))
    relaxed = [e.candidate.schedule for e in found if e.candidate.schedule.trace.is_relaxed]
    assert_all_right(processor, relaxed, tmp_path)
