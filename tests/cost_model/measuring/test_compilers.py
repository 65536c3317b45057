from dataclasses import replace

import numpy as np
import psutil
import pytest

import metaschedule as ms
from metaschedule.codegen.backends import lowered
from metaschedule.cost_model.measuring import measure
from metaschedule.cost_model.measuring.compilers import planning
from support import faults

SMALL = "matmul(m=16, n=16, k=16)"


@pytest.fixture
def measurer(faulty_worker, monkeypatch):
    """One that believes in two cores."""
    monkeypatch.setattr(measure, "host", lambda: replace(ms.target("cpu"), cores=2))
    return measure.measurer()


def workers():
    return [each for each in psutil.Process().children() if "main()" in " ".join(each.cmdline())]


def test_a_kernel_from_parts_is_the_same_kernel():
    schedule = ms.Space(SMALL).sample(np.random.default_rng(0)).schedule
    first, a = lowered(schedule, ms.target("cpu")), np.ones((16, 16), "float32")
    for with_image in (True, False):
        again = lowered(schedule, first.target, *first.parts(with_image))
        assert ("image" in vars(again)) == with_image
        assert (again.image, again.scratch_bytes) == (first.image, first.scratch_bytes)
        np.testing.assert_array_equal(again(a, a), a @ a)


def test_planned_candidates_are_compiled_ahead_and_still_checked(measurer, monkeypatch):
    plan = ms.Space(SMALL).samples(np.random.default_rng(0), 6)
    marks = faults.IS_WRONG, faults.DOES_NOT_COMPILE, faults.CRASHES
    plan += [ms.Candidate(faults.marked(ms.Schedule(SMALL), e), ms.target("cpu")) for e in marks]
    sent, exchange = [], measurer._exchange
    monkeypatch.setattr(measurer, "_exchange", lambda r, *e: sent.append(r) or exchange(r, *e))
    with planning(plan):
        statuses = [measurer.measure(each).status for each in plan]
    assert statuses == ["ok"] * 6 + ["wrong_result", "compile_error", "crash"]
    assert [bool(each["compiled"][0]) for each in sent] == [True] * 7 + [False, True]


def test_a_dead_or_stuck_compiler_costs_no_trial_and_none_is_left(measurer):
    space, rng = ms.Space("matmul(m=64, n=64, k=64)"), np.random.default_rng(0)
    for harm in (psutil.Process.kill, psutil.Process.suspend, None):
        with planning(plan := space.samples(rng, 16)):  # of which at least 8 must differ
            assert measurer.measure(plan[0]).ok
        assert len(workers()) == 2
        if harm:
            harm(psutil.Process(measurer._compilers.processes[0].process.pid))
            with planning(plan := space.samples(rng, 3)):
                assert all(measurer.measure(each, timeout=2).ok for each in plan)
    measurer.close()
    assert not workers()


def test_a_search_plans_its_rounds(measurer, monkeypatch):
    sizes, compile_ = [], measurer._compilers.compile
    monkeypatch.setattr(
        measurer._compilers, "compile", lambda *e: sizes.append(len(e[2])) or compile_(*e)
    )
    ms.tune("matmul(m=64, n=64, k=64)", 32)
    assert sizes[0] == 8 and not workers()
