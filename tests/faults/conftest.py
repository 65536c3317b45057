"""Real processes to signal, and forked children in which a test may spoil its surroundings."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import suppress

import psutil
import pytest

from metaschedule.cost_model.measuring.measure import measurer
from support import faults

PATIENCE = 120  # seconds, for what should take one or two
PRELUDE = f"""
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
import os; os.isatty = lambda descriptor: descriptor == 2  # so that `err` gets the progress bar
import metaschedule as ms
from metaschedule.cost_model.measuring import measure
measure.WORKER = {faults.WORKER!r}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch, faulty_worker):
    """Has the workers' journal, and a machine lock that no other test waits for."""
    path = tmp_path_factory.mktemp("faults")
    monkeypatch.setenv("FAULTS_FOLDER", str(path))
    monkeypatch.setenv("TMPDIR", str(path))
    return path


class Processes:
    """Starts scripts. Their workers are known by the folder, which is on their command line."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, script, *args):
        """Its output goes to the files `out` and `err`."""
        paths = os.pathsep.join([*filter(None, sys.path), str(self.folder / "mark")])
        every_count = {"TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            process = subprocess.Popen(
                [sys.executable, "-c", PRELUDE + script, *map(str, args)],
                stdout=out, stderr=err, cwd=self.folder, start_new_session=True,
                env=os.environ | every_count | {"PYTHONPATH": paths},
            )  # fmt: skip
        self.started.append(process)
        return process

    def command(self, *args):
        return self.start("from metaschedule.cli.app import main; main()", *args)

    def text(self, name):
        return (self.folder / name).read_text(errors="replace")

    def workers(self):
        mark = str(self.folder / "mark")
        return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]

    def wait_for(self, condition, pause=0.005):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert time.monotonic() < deadline, f"it never happened\n{self.text('err')}"
            time.sleep(pause)
        return result

    def wait_until_spinning(self):
        """Returns the worker, once it is well inside a kernel that hangs."""
        self.wait_for(lambda: "check" in [e.get("phase") for e in faults.journal(self.folder)[-1:]])
        (worker,) = self.workers()
        began = worker.cpu_times().user
        self.wait_for(lambda: worker.cpu_times().user > began + 0.1)
        return worker

    def ctrl_c(self, process):
        """As a terminal sends it. Returns the exit status."""
        os.killpg(process.pid, signal.SIGINT)
        return process.wait(PATIENCE)

    def assert_none_left(self):
        self.wait_for(lambda: not self.workers(), 0.05)


@pytest.fixture
def processes(folder):
    processes = Processes(folder)
    yield processes
    for process in processes.started:
        with suppress(ProcessLookupError, PermissionError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for worker in processes.workers():
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def _in_children(*functions):
    def run(function, pipe):
        try:
            outcome = "returned", function()
        except pytest.skip.Exception as error:
            outcome = "skipped", str(error)
        except BaseException:
            outcome = "raised", traceback.format_exc()
        measurer().close()
        pipe.send(outcome)

    context, children, results = multiprocessing.get_context("fork"), [], []
    try:
        for function in functions:
            ours, theirs = context.Pipe(duplex=False)
            children.append((context.Process(target=run, args=(function, theirs)), ours))
            with warnings.catch_warnings(action="ignore"), theirs:  # a fork beside threads
                children[-1][0].start()
        for _, pipe in children:
            assert pipe.poll(PATIENCE), "the child hangs"
            how, result = pipe.recv()
            if how == "skipped":
                pytest.skip(result)
            assert how == "returned", result
            results.append(result)
    finally:
        for child, pipe in children:
            child.kill()
            child.join()
            pipe.close()
    return results


@pytest.fixture
def in_children():
    """Runs each function in a fork of this process, all at once, and gives their results."""
    return _in_children
