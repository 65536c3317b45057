import fcntl
import tempfile

import pytest

import metaschedule as ms
from metaschedule.codegen.cuda import runtime
from metaschedule.cost_model.measuring.checks.device import DeviceChecker
from metaschedule.cost_model.measuring.checks.host import Checker
from metaschedule.cost_model.measuring.device_lock import lock_path
from support.on_gpu import threaded


def others_may():
    """Whether another process could now check a kernel, and whether it could time one."""
    found = []
    for kind in (fcntl.LOCK_SH, fcntl.LOCK_EX):
        with lock_path().open("a") as file:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                found.append(True)
            except BlockingIOError:
                found.append(False)
    return found


@pytest.mark.usefixtures("fake_gpu")
def test_checks_share_the_device_and_a_timing_has_it_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    kernel, seen = ms.build(threaded(), "cuda"), []
    checker, launch = DeviceChecker(Checker(kernel.workload)), runtime.Module.launch
    monkeypatch.setattr(
        runtime.Module, "launch", lambda *a: (seen.append(others_may()), launch(*a))
    )
    assert checker.fault(kernel) is None
    assert seen and all(each == [True, False] for each in seen)
    seen.clear()
    with checker.calls([kernel]) as (call,):
        call()
    assert [*seen, others_may()] == [[False, False], [True, True]]
