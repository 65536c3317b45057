import math
import tracemalloc

import numpy as np
import psutil
import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring import measure, timing
from support import faults

SMALL = "matmul(m=16, n=16, k=16)"


def worker():
    (process,) = [p for p in psutil.Process().children() if "main()" in " ".join(p.cmdline())]
    return process


def test_a_failure_is_a_status_and_the_next_candidate_runs(faulty_worker):
    good = ms.Schedule(SMALL)
    marks = [faults.CRASHES, faults.IS_WRONG, faults.HANGS, faults.DOES_NOT_COMPILE]
    results = ms.measure(
        [s for mark in marks for s in (faults.marked(good, mark), good)], timeout=3
    )
    assert [r.status for r in results[::2]] == ["crash", "wrong_result", "timeout", "compile_error"]
    assert all(r.seconds == math.inf for r in results[::2])
    assert all(r.status == "ok" and 0 < r.seconds < math.inf for r in results[1::2])
    assert "Segmentation fault" in results[0].detail
    assert results[2].detail.startswith("C[15, 15] is")
    assert results[4].detail == "check: over 3 s"


def test_one_bad_finalist_does_not_fail_the_others(faulty_worker):
    good = ms.Schedule(SMALL)
    results = measure.measurer().compare(
        [good, faults.marked(good, faults.CRASHES)], ms.target("cpu")
    )
    assert [r.status for r in results] == ["ok", "crash"]


def test_a_rejected_candidate_is_not_run():
    candidate = ms.Candidate(ms.Schedule(SMALL), ms.target("cpu"), rejection="too plain")
    assert ms.measure([candidate]) == [ms.Measurement("rejected", math.inf, "too plain")]


def test_a_worker_killed_while_idle_costs_nothing():
    candidate = ms.Space(SMALL).sample(np.random.default_rng(0))
    ms.measure([candidate])
    first = worker()
    first.kill()
    while first.status() != psutil.STATUS_ZOMBIE or first.num_threads() > 1:
        pass
    assert ms.measure([candidate])[0].ok


def test_the_worker_is_replaced_before_its_leaks_add_up(monkeypatch):
    measure.measurer().close()
    monkeypatch.setattr("metaschedule.cost_model.measuring.process.MAX_REQUESTS", 2)
    ms.measure([ms.Schedule(SMALL)])
    first = worker()
    assert all(result.ok for result in ms.measure([ms.Schedule(SMALL)] * 2))
    assert worker() != first and not first.is_running()


def test_a_search_starts_its_worker_before_its_agent_thinks():
    measure.measurer().close()
    started = []

    class Agent:
        def propose(self, search):
            started.append(worker())
            yield search.space.sample(search.rng)
            assert worker() == started[0]

    assert ms.tune(SMALL, 1, Agent()).best.ok and not started[0].is_running()


def test_a_broken_set_up_is_an_error_and_no_status(monkeypatch):
    measure.measurer().close()
    monkeypatch.setattr(measure, "WORKER", "import no_such_module")
    with pytest.raises(ms.MeasurementError, match=r"could not start.*no_such_module"):
        ms.measure([ms.Schedule(SMALL)])


def test_a_workload_too_large_for_memory_is_refused_before_anything_is_allocated():
    huge = "matmul(m=500000, n=500000, k=500000)"
    tracemalloc.start()
    for attempt in (lambda: ms.measure([ms.Schedule(huge)]), lambda: ms.tune(huge)):
        with pytest.raises(ms.InputError, match="too large for memory"):
            attempt()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


class Clock:
    """Time that passes only in calls."""

    def __init__(self, monkeypatch):
        self.now, self.calls = 0.0, 0
        monkeypatch.setattr(timing, "perf_counter", lambda: self.now)

    def taking(self, seconds):
        def call():
            self.calls += 1
            self.now += seconds(self.calls, self.now)

        return call


def test_timing_ignores_a_cold_start_and_an_outlier(monkeypatch):
    call = Clock(monkeypatch).taking(lambda n, _: 5e-3 if n in (1, 300) else 1e-5)
    assert timing.time_call(call) == pytest.approx(1e-5)


def test_a_clear_loser_is_timed_briefly(monkeypatch):
    clock = Clock(monkeypatch)
    assert timing.time_call(clock.taking(lambda *_: 0.02), rival=0.001) == pytest.approx(0.02)
    assert clock.calls == 1


def test_taking_turns_is_fair_when_the_machine_slows_down(monkeypatch):
    clock = Clock(monkeypatch)
    calls = [clock.taking(lambda _, now, s=s: s * (1 + now)) for s in (1.1e-4, 1e-4)]
    slow, fast = timing.time_interleaved(calls, seconds_each=0.5)
    assert slow / fast == pytest.approx(1.1, rel=0.02)
