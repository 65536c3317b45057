"""The parent is killed, or gets Ctrl-C."""

import os
import signal
import sqlite3
import threading
from contextlib import closing, contextmanager

import gymnasium as gym
import psutil
import pytest
from filelock import FileLock, Timeout

import metaschedule as ms
from metaschedule.cli.progress import progress
from metaschedule.cost_model.measuring import measure
from metaschedule.cost_model.measuring.batch import BatchMeasurer
from metaschedule.cost_model.records import database
from support import faults

SMALL = "matmul(m=24, n=40, k=56)"
HANG_BESIDE_A_FORK = f"""
import os, time
from support import faults
hanging = faults.marked(ms.Schedule({SMALL!r}), faults.HANGS)
signal.signal(signal.SIGUSR1, lambda *_: os.fork() or (print("here", flush=True), time.sleep(300)))
measure.TIMEOUT_SECONDS = 300
measure.Measurer().measure(ms.Candidate(hanging, ms.target("cpu")))
"""


def test_a_killed_parent_frees_the_lock_and_ends_its_hung_worker_though_a_fork_lives_on(
    processes, folder
):
    parent = processes.start(HANG_BESIDE_A_FORK)
    processes.wait_until_spinning()
    parent.send_signal(signal.SIGUSR1)
    processes.wait_for(lambda: processes.text("out"))
    (fork,) = set(psutil.Process(parent.pid).children()) - set(processes.workers())
    try:
        lock = FileLock(folder / f"metaschedule-{os.getuid()}.lock")
        with pytest.raises(Timeout):
            lock.acquire(0)
        parent.kill()
        processes.assert_none_left()
        with lock.acquire(60):
            assert fork.status() != psutil.STATUS_ZOMBIE
    finally:
        fork.kill()


@contextmanager
def ctrl_c_when(processes, condition):
    """Sends this process the signal, and expects its exception."""

    def send():
        processes.wait_for(condition)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as caught:
        threading.Thread(target=send, daemon=True).start()
        yield caught


def checks(folder):
    return sum(entry.get("phase") == "check" for entry in faults.journal(folder))


class HangsAtTheThird:
    def propose(self, search):
        for mark in (1, faults.IS_WRONG, faults.HANGS):
            schedule = faults.marked(ms.Schedule(SMALL), mark)
            yield ms.Candidate(schedule, search.space.target, {"mark": mark})


def test_ctrl_c_in_tune_ends_a_hung_kernel_and_hands_over_the_trials(
    in_children, processes, folder
):
    def child():
        with ctrl_c_when(processes, lambda: checks(folder) == 3) as caught:
            ms.tune(SMALL, 9, HangsAtTheThird(), database=folder / "a.db")
        assert not psutil.Process().children()
        assert caught.value.__notes__ == [f"2 finished trials are in {folder / 'a.db'}"]
        return [record.status for record in caught.value.history]

    assert in_children(child) == [["ok", "wrong_result"]]
    assert [record.status for record in ms.load_records(folder / "a.db")] == ["ok", "wrong_result"]


def test_ctrl_c_in_a_batch_does_not_wait_for_hung_kernels(in_children, processes, folder):
    def child():
        measure.TIMEOUT_SECONDS = 10_000
        hanging = ms.Candidate(faults.marked(ms.Schedule(SMALL), faults.HANGS), ms.target("cpu"))
        with ctrl_c_when(processes, lambda: checks(folder)), closing(BatchMeasurer()) as batch:
            batch.measure([hanging] * 8)
        assert not psutil.Process().children()

    in_children(child)


def test_ctrl_c_in_a_step_leaves_the_environment_usable(in_children, processes, folder):
    def rule(draft):
        stage = draft.schedule["C"]
        stage.split(stage.fuse(), (yield ms.Decision("mark", "tile", (1, faults.HANGS))))

    def child():
        rules = ms.rules.RuleSet([rule], [])
        env = gym.make("MetaSchedule-v0", workload=SMALL, rules=rules, database=folder / "a.db")
        env.reset(seed=0)
        with ctrl_c_when(processes, lambda: checks(folder)):
            env.step(1)
        assert not psutil.Process().children()
        env.reset()
        return env.step(0)[4]["status"], env.unwrapped.measurements

    assert in_children(child) == [("ok", 1)]
    assert [record.decisions for record in ms.load_records(folder / "a.db")] == [{"mark": 1}]


def test_ctrl_c_ends_a_wait_for_a_locked_database(in_children, processes, folder):
    store, waiting = ms.Database(folder / "a.db"), threading.Event()

    def child():
        database.BUSY_SECONDS = 10_000
        with closing(sqlite3.connect(store.path)) as other:
            other.execute("BEGIN EXCLUSIVE")
            threading.Timer(0.2, waiting.set).start()
            with ctrl_c_when(processes, waiting.is_set):
                store.everything()

    in_children(child)


def test_ctrl_c_on_the_command_line_prints_the_best_so_far(processes):
    process = processes.command("tune", SMALL, "--agent=random", "--trials=100000")
    processes.wait_for(lambda: " 3/100000" in processes.text("err"))
    assert processes.ctrl_c(process) == 130
    assert processes.text("err").splitlines()[-1] == "interrupted"
    assert "Traceback" not in processes.text("err")
    assert "for " in processes.text("out") and "GFLOP/s" in processes.text("out")
    assert not processes.workers()


def test_ctrl_c_in_collect_keeps_the_finished_batches(processes, folder):
    script = "from metaschedule.cli import app, collect; collect.collection.BATCH = 3; app.main()"
    process = processes.start(script, "collect", SMALL, "--trials=100000", "--database=a.db")
    processes.wait_for(lambda: " 3/100000" in processes.text("err"))
    assert processes.ctrl_c(process) == 130
    interrupted, kept = processes.text("err").splitlines()[-2:]
    assert interrupted == "interrupted" and "finished trials are in" in kept
    assert not processes.workers()
    records = ms.load_records(folder / "a.db")
    assert len(records) >= 3 and all(record.ok for record in records)


def test_a_ctrl_c_that_lands_in_a_finaliser_still_ends_a_command(in_children):
    class Swallows:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def child():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), progress("trial") as show:
            Swallows()
            show(1, 2)

    in_children(child)
