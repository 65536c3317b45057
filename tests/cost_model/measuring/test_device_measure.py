"""Measurement on the fake PyCUDA, whose clocks are simulated and so the same in every run."""

import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

import metaschedule as ms
from metaschedule.codegen.cuda import runtime
from metaschedule.cost_model.measuring import measure, timing
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.cost_model.measuring.checks.device import DeviceChecker
from metaschedule.cost_model.measuring.checks.host import Checker
from support import faults
from support.on_gpu import threaded

pytestmark = pytest.mark.usefixtures("fake_gpu")
SOFTMAX = threaded("softmax(m=5, n=19)")  # four launches, with scratch between them


def on_device(schedule):
    return DeviceChecker(Checker(schedule.workload)), faults.lowered(schedule, ms.target("cuda"))


@pytest.mark.parametrize(
    ("mark", "fault"),
    [
        (faults.IS_WRONG, "1 of 95 elements are wrong"),
        (faults.OVERRUNS, "it wrote outside a buffer"),
        (faults.OVERRUNS_SCRATCH, "it wrote outside a buffer"),
        (faults.SKIPS_FIRST_LAUNCH, "is nan"),
    ],
)
def test_a_wrong_kernel_is_caught_between_two_right_ones(mark, fault):
    checker, bad = on_device(faults.marked(SOFTMAX, mark))
    good = ms.build(SOFTMAX, "cuda")
    assert checker.fault(good) is None
    assert fault in checker.fault(bad)
    assert checker.fault(good) is None


def test_an_integer_output_that_is_never_written_is_caught():
    x = ms.placeholder((4,), "int32", name="X")
    outputs = [ms.compute((4,), lambda i, n=n: x[i] * 0 + n, name=f"Y{-n}") for n in (-1, -2)]
    schedule = faults.marked(threaded(ms.Workload([x], outputs)), faults.SKIPS_FIRST_LAUNCH)
    checker, kernel = on_device(schedule)
    assert "Y1[0] is 0, not -1" in checker.fault(kernel)


@pytest.mark.parametrize(
    "settings",
    [
        {"launch_seconds": 8e-6},
        {"launch_seconds": 3e-4},
        {"launch_seconds": 1e-6, "queue_depth": 40},
    ],
    ids=["usual", "slow host", "short queue"],
)
def test_a_time_is_the_devices_and_not_the_hosts(fake_gpu, settings):
    fake_gpu(kernel_seconds=2e-6, **settings)
    checker, kernel = on_device(SOFTMAX)
    with checker.calls([kernel, kernel]) as calls:
        times = [timing.time_call(calls[0]), timing.time_briefly(calls[0])]
        times += timing.time_interleaved(calls, 0.01)
    assert times == pytest.approx([4 * 2e-6] * 4)


def test_launches_that_block_are_not_timed_but_the_worker_turns_that_off(fake_gpu, monkeypatch):
    fake_gpu(kernel_seconds=2e-6)
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with pytest.raises(runtime.DeviceError, match="cannot be queued ahead"):
        on_device(SOFTMAX)
    assert ms.measure([SOFTMAX], "cuda:sm_80")[0].seconds == pytest.approx(4 * 2e-6)


def test_a_failure_costs_one_trial(faulty_worker):
    marks = [faults.DOES_NOT_COMPILE, faults.OVERRUNS, faults.CRASHES, faults.HANGS]
    schedules = [each for mark in marks for each in (faults.marked(SOFTMAX, mark), SOFTMAX)]
    results = ms.measure(schedules, "cuda", timeout=3)
    assert [r.status for r in results[::2]] == ["compile_error", "wrong_result", "crash", "timeout"]
    assert all(result.ok for result in results[1::2])
    assert "ptxas error ptxas fatal" in results[0].detail
    assert results[4].detail.startswith("check: ") and "illegal memory" in results[4].detail
    assert results[6].detail == "check: over 3 s"


def test_a_crash_in_a_batch_spares_the_kernels_that_were_ready(faulty_worker):
    schedules = [SOFTMAX, threaded(threads=64), faults.marked(SOFTMAX, faults.CRASHES)]
    with closing(BatchMeasurer(passes=2)) as batch:
        results = batch.measure([ms.Candidate(each, ms.target("cuda")) for each in schedules])
    assert [result.status for result in results] == ["ok", "ok", "crash"]


def test_scratch_that_does_not_fit_fails_only_its_candidate(fake_gpu):
    fake_gpu(memory=24 * 1024)  # the guard bands of the arguments fit, and no others
    (result,) = ms.measure([SOFTMAX], "cuda")
    assert result.status == "crash" and "out of memory" in result.detail


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"busy": True}, "the GPU cannot be used.*busy"),
        ({"has_compiler": False}, "JIT compiler library not found"),
        ({"memory": 1000}, "the GPU is out of memory"),
        ({"dies_at_start": True}, "could not start: Abort"),
    ],
)
def test_a_broken_set_up_is_an_error_and_no_status(fake_gpu, settings, message):
    fake_gpu(**settings)
    with pytest.raises(ms.Error, match=message):
        ms.measure([SOFTMAX], "cuda")


def test_the_limits_allow_for_the_processors_reference_and_the_drivers_compiler():
    workload = ms.workload("matmul(m=4096, n=4096, k=4096, dtype=float16)")
    limits = partial(measure._limits, workload)
    on_gpu, on_cpu = limits(ms.target("cuda:sm_90"), None), limits(ms.target("cpu"), None)
    assert on_gpu["reference"] == on_cpu["reference"]
    assert on_gpu["compile"] > on_cpu["compile"]


ORPHAN = """
import contextlib, sys; sys.path.insert(0, sys.argv[1])
import metaschedule as ms
from metaschedule.cost_model.measuring import measure
from support import faults, on_gpu
measure.WORKER, receive = faults.WORKER, measure.Process.receive
def telling(self, seconds):
    reply = receive(self, seconds)
    print(reply["phase"], flush=True)
    return reply
measure.Process.receive = telling
hanging = faults.marked(on_gpu.threaded(), faults.HANGS)
measure.Measurer(contextlib.nullcontext).measure(ms.Candidate(hanging, ms.target("cuda")))
"""


def test_the_worker_ends_with_its_parent_while_a_kernel_hangs():
    command = [sys.executable, "-c", ORPHAN, str(Path(faults.__file__).parents[1])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        assert "check\n" in iter(parent.stdout.readline, "")
        (worker,) = psutil.Process(parent.pid).children()
        began = worker.cpu_times().user
        while worker.cpu_times().user < began + 0.2:  # until it is surely in the kernel
            time.sleep(0.01)
        parent.kill()
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                worker.kill()
                pytest.fail("the worker outlived its parent")
            time.sleep(0.01)


def test_tuning_collecting_comparing_and_episodes_pass_their_gpu_tests():
    tests = Path(faults.__file__).parents[1] / "gpu" / "test_search.py"
    command = [sys.executable, "-m", "pytest", "-q", tests, "-k", "not failure and not sm_80"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout
