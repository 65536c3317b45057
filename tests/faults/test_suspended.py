"""Another run holds a lock, and is suspended or merely slow."""

import os
import signal
import tempfile
import threading

import pytest

import metaschedule as ms
from metaschedule.common import locks
from metaschedule.cost_model.measuring.device_lock import device_lock
from metaschedule.cost_model.measuring.measure import machine_lock

HOLD = """
import time
from metaschedule.cost_model.measuring.device_lock import device_lock
with measure.machine_lock(), device_lock(alone=True):
    print("held", flush=True)
    time.sleep(300)
"""


@pytest.fixture
def holder(processes, folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(locks, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(locks, "QUIET_SECONDS", 0)
    process = processes.start(HOLD)
    processes.wait_for(lambda: processes.text("out"))
    return process


def test_a_suspended_holder_is_named_once_and_not_waited_for(holder, caplog):
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    assert all(each.ok for each in ms.measure([ms.Schedule("matmul(m=8, n=8, k=8)")] * 2))
    with device_lock(alone=True):
        pass
    named = [f"held by the suspended process {holder.pid} (" in each for each in caplog.messages]
    assert named == [True, True]  # one for each lock


def test_a_running_holder_is_named_and_waited_for(holder, processes, caplog):
    taken = threading.Event()

    def take():
        with machine_lock():
            taken.set()

    threading.Thread(target=take, daemon=True).start()
    processes.wait_for(lambda: f"which is held by process {holder.pid} (" in caplog.text)
    assert not taken.is_set()
    holder.kill()
    processes.wait_for(taken.is_set)
