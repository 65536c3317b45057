"""The evidence of a disturbed timing, from made-up accounts of the system and from a real load."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring import disturbance, measure
from metaschedule.cost_model.measuring.disturbance import (
    TOLERANCE,
    Patience,
    SiblingWatch,
    ThreadWatch,
)


class System:
    """Clocks and a /proc that change only when a test says so."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.wall, self.cpu = folder, 0.0, 0.0
        clocks = SimpleNamespace(
            perf_counter=lambda: self.wall, thread_time=lambda: self.cpu,
            process_time=lambda: self.cpu, sleep=self.passes,
        )  # fmt: skip
        monkeypatch.setattr(disturbance, "time", clocks)
        monkeypatch.setattr(disturbance, "_clock_step", lambda: 0.0)
        monkeypatch.setattr(disturbance, "PROC", folder)
        monkeypatch.setattr(disturbance, "CPUS", folder)
        monkeypatch.setattr(disturbance, "_shared_cores", disturbance._shared_cores.__wrapped__)

    def passes(self, wall, cpu=0.0):
        self.wall, self.cpu = self.wall + wall, self.cpu + cpu

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def thread(self, number, ran, waited, state):
        self.write(f"self/task/-{number}/schedstat", f"{1e9 + ran * 1e9:.0f} {waited * 1e9:.0f} 7")
        self.write(f"self/task/-{number}/stat", f"{number} (a) R (b) {state} 1 1")

    def idle(self, seconds):
        rows = [f"cpu{n} 5 0 5 {each * 100:.0f} 0 0 0 0 0 0" for n, each in enumerate(seconds)]
        self.write("stat", "\n".join(["cpu  1 1 1 1 1 1 1 1 1 1", *rows, "ctxt 9"]))


@pytest.fixture
def system(tmp_path, monkeypatch):
    return System(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("own", "others", "share"),
    [
        (1.0, [(1.0, 0.0, "R")], 0),  # a parallel kernel on a calm machine
        (1.0, [(0.0, 0.0, "S")] * 3, 0),  # a serial one, beside a pool that sleeps
        (1.0, [(0.1, 0.9, "R")], 0.45),  # a thread of the pool waits for its core
        (1.0, [(0.0, 0.0, "R")], 0.5),  # and never gets it
        (0.5, [(1.0, 0.0, "R")] * 15, 0.25),  # the caller waits, and so does every call
        (0.5, [], 0.5),  # there is no /proc
    ],
)
def test_the_share_of_processor_time_that_was_lost(system, own, others, share):
    for number in range(len(others)):
        system.thread(number, 0, 0, "S")
    watch = ThreadWatch()
    system.passes(1.0, own)
    for number, account in enumerate(others):
        system.thread(number, *account)
    assert watch.lost_share() == pytest.approx(share)


def test_a_processor_clock_that_counts_in_ticks_is_no_evidence(system, monkeypatch):
    monkeypatch.setattr(disturbance, "_clock_step", lambda: 0.01)
    watch = ThreadWatch()
    system.passes(0.009, 0)
    assert watch.lost_share() == 0


@pytest.mark.parametrize(
    ("allowed", "threads", "busy", "is_disturbed"),
    [
        (range(16), 8, [], False),
        (range(16), 8, [8], False),  # one sibling in eight
        (range(16), 8, range(8, 16), True),
        (range(16), 2, range(2, 6), False),  # a quota of two cores, and idle ones are left
        (range(2), 2, [8, 9], True),  # the siblings are outside the affinity mask
        (range(2), 2, [4, 5, 6, 7, 12, 13], False),  # and so is all the load
    ],
)
def test_work_on_smt_siblings(system, monkeypatch, allowed, threads, busy, is_disturbed):
    for cpu in range(16):
        system.write(f"cpu{cpu}/topology/thread_siblings", f"0000,{0x101 << cpu % 8:08x}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    monkeypatch.setattr(disturbance, "host", lambda: SimpleNamespace(cores=threads))
    system.idle([0] * 16)
    watch = SiblingWatch()
    system.passes(0.05, 0.05 * threads)
    system.idle([0.05 * (cpu >= threads and cpu not in busy) for cpu in range(16)])
    assert (watch.lost_share() > TOLERANCE) == is_disturbed


def test_threads_that_were_left_on_one_cpu_are_kept_apart_for_a_retake(system, monkeypatch):
    masks, own = {}, threading.get_native_id()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", masks.__setitem__, raising=False)
    for thread, cpu in ((own, 1), (-1, 1), (-2, 0)):
        system.write(f"self/task/{thread}/stat", f"{thread} (a) S {'0 ' * 35}{cpu}")

    def take():
        apart = masks == {own: [1], -1: [2], -2: [0]}
        system.passes(0.01, 0.01 if apart else 0.005)
        return [1 if apart else 2]

    assert Patience().time(take, SiblingWatch(), TOLERANCE) == ([1], False)
    assert list(masks.values()) == [{0, 1, 2}] * 3


def timings(system, count, is_busy):
    """Trials that compile for 50 ms and are timed for 10. Under load a call takes twice as long."""
    patience = Patience()

    def take():
        slowdown = 1 + is_busy(system.wall)
        system.passes(0.01, 0.01 / slowdown)
        return [slowdown]

    for _ in range(count):
        system.passes(0.05, 0.05)
        yield patience.time(take, SiblingWatch(), TOLERANCE)


def test_brief_loads_are_waited_out(system):
    results = timings(system, 300, lambda now: now % 5 < 0.4)
    assert list(results) == [([1], False)] * 300


def test_a_lasting_load_is_marked_and_costs_few_retakes(system):
    results = list(timings(system, 1000, lambda now: now < 40))
    assert results[:600] == [([2], True)] * 600 and results[-300:] == [([1], False)] * 300
    assert system.wall < 1000 * 0.06 * 1.05


@pytest.mark.parametrize("text", ["0", "2", "nan", "high"])
def test_a_tolerance_that_is_no_share_is_refused(monkeypatch, text):
    monkeypatch.setenv(disturbance.TOLERANCE_VARIABLE, text)
    with pytest.raises(ms.InputError, match="METASCHEDULE_LOAD_TOLERANCE must be above 0"):
        ms.measure([ms.Schedule("matmul(m=8, n=8, k=8)")])


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
def test_real_busy_loops_on_the_workers_core_mark_its_times(monkeypatch):
    """Whatever else runs on the machine can only add to their effect."""
    pin = f"import os; os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])"
    impatient = "import metaschedule.cost_model.measuring.disturbance as d; d.PATIENCE_SECONDS = 0"
    monkeypatch.setattr(measure, "WORKER", f"{pin}; {impatient}; {measure.WORKER}")
    monkeypatch.delenv(disturbance.TOLERANCE_VARIABLE)
    measurer, target = measure.Measurer(), ms.target("cpu")
    schedule = ms.Schedule("matmul(m=64, n=64, k=64)")
    assert measurer.check(schedule, target).ok
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    try:
        for loop in loops:
            os.sched_setaffinity(loop.pid, [max(os.sched_getaffinity(0))])
        (result,) = measurer.compare([schedule], target, seconds_each=0.2)
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()
        measurer.close()
    assert result.ok and result.disturbed


def test_compiling_may_take_as_long_as_the_workload_is_large():
    tensor = first = ms.placeholder((8,), name="X")
    for _ in range(300):
        tensor = ms.compute((8,), (lambda source: lambda i: source[i] + 1)(tensor))
    small, large = ms.workload("softmax(m=8, n=8)"), ms.Workload([first], [tensor])
    limits = [measure._limits(each, ms.target("cpu"), None) for each in (small, large)]
    assert [(each["lower"], each["compile"]) for each in limits] == [(10, 10), (300, 300)]
    assert measure._limits(large, ms.target("cpu"), 2)["compile"] == 2


@pytest.mark.parametrize(("phase", "cpu_seconds", "times_out"), [
    ("compile", 3, False), ("compile", 10, True), ("check", 3, True),
])  # fmt: skip
def test_time_without_a_core_does_not_count_against_compiling(phase, cpu_seconds, times_out):
    late = [TimeoutError, None]

    def receive(seconds):
        if error := late.pop(0):
            raise error
        return {"status": "ok"}

    worker = SimpleNamespace(receive=receive, cpu_seconds=lambda: 100 + cpu_seconds)
    if times_out:
        with pytest.raises(TimeoutError):
            measure._reply(worker, 10, {"phase": phase, "cpu": 100})
    else:
        assert measure._reply(worker, 10, {"phase": phase, "cpu": 100}) == {"status": "ok"}
