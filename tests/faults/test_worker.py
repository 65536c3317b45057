"""The worker is killed, or dies, under a parent that lives on."""

import os
import resource
import signal
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

import metaschedule as ms
from metaschedule.cost_model.measuring import measure
from support import faults

GOOD = ms.Schedule("matmul(m=16, n=16, k=16)")


def test_a_kill_in_any_phase_is_not_put_down_to_the_candidate(folder):
    phases = ["start", "reference", "lower", "compile", "check", "time", "reply"]
    for phase, number in zip(phases, [SIGKILL, SIGTERM, SIGINT] * 3, strict=False):
        faults.leave_signal(folder, phase, number)
        (result,) = ms.measure([GOOD])
        assert result.ok, result
        assert not list(folder.glob(f"{phase}.*"))


def test_a_candidate_that_is_killed_twice_or_faults_once_has_crashed(folder):
    faults.leave_signal(folder, "check", SIGKILL, times=2)
    assert ms.measure([GOOD])[0][::2] == ("crash", f"check: {signal.strsignal(SIGKILL)}")
    faults.leave_signal(folder, "time", signal.SIGSEGV)
    assert ms.measure([GOOD])[0][::2] == ("crash", f"time: {signal.strsignal(signal.SIGSEGV)}")


def test_a_reference_that_is_always_killed_ends_the_run_and_spends_no_trials(folder):
    faults.leave_signal(folder, "reference", SIGKILL, times=8)
    with pytest.raises(ms.MeasurementError, match="could not start: Killed") as caught:
        ms.tune(GOOD.workload, 4, "random", database=folder / "a.db")
    assert "out of memory" in str(caught.value)
    assert ms.load_records(folder / "a.db") == []


def test_an_exception_in_the_worker_is_named():
    (result,) = ms.measure([faults.marked(GOOD, faults.RAISES)])
    assert (result.status, result.detail) == ("crash", "check: exit status 1: MemoryError")


def test_what_the_workers_libraries_print_is_no_reply_and_never_blocks_it(monkeypatch):
    noise = "import os; [os.write(fd, b'hello\\n' * 10_000) for fd in (1, 2) * 10]"
    monkeypatch.setattr(measure, "WORKER", f"{noise}; {measure.WORKER}")
    assert ms.measure([GOOD])[0].ok


def test_an_interrupted_request_does_not_answer_the_next(monkeypatch):
    send = measure.Process.send

    def interrupted(*args):
        send(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(measure.Process, "send", interrupted)
        ms.measure([GOOD])
    assert ms.measure([faults.marked(GOOD, faults.IS_WRONG)])[0].status == "wrong_result"


def test_a_worker_that_cannot_be_started_is_an_error(in_children):
    def child():
        free = [os.dup(0) for _ in range(3)]
        for each in free:
            os.close(each)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1] + 1, limits[1]))
        with pytest.raises(ms.MeasurementError, match="could not start: Too many open files"):
            ms.measure([GOOD])

    in_children(child)
