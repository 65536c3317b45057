"""Kills at random moments of `metaschedule tune --database`. `METASCHEDULE_KILLS` says how many.

Two witnesses say what was finished, and neither reads the database: the progress bar's count, and
the worker's journal of its results. The parent had taken all of those but perhaps the last.
"""

import itertools
import json
import os
import random
import re
import sqlite3
import time
from contextlib import closing, suppress
from signal import SIGINT, SIGKILL, SIGTERM

import numpy as np
import psutil
import pytest

import metaschedule as ms
from support import faults

WORKLOAD = "matmul(m=24, n=40, k=56)"
NEW_TRIALS = 8
STAGES = ["start-up", "trials", "trials", "finalists"]
VICTIMS = ["both", "parent", "worker"]


def results(folder):
    return [entry for entry in faults.journal(folder) if "trace" in entry]


def possible_histories(folder):
    """Each worker's results, with or without its last, which may have been on its way."""
    histories = [[]]
    for _, entries in itertools.groupby(results(folder), lambda entry: entry["worker"]):
        own = [(entry["trace"], entry["status"], *entry["seconds"]) for entry in entries]
        histories = [history + more for history in histories for more in (own, own[:-1])]
    return histories


def wait_for_a_moment(processes, process, stage, victim, rng):
    def wait_for(condition):
        processes.wait_for(lambda: condition() or process.poll() is not None, 0.001)

    def worker_exists():
        return processes.text("err") and psutil.Process(process.pid).children()

    if stage == "start-up":  # the parent's imports, the database's making, or the worker's start
        begun = [lambda: True, (processes.folder / "run.db").exists, worker_exists]
        wait_for(worker_exists if victim == "worker" else rng.choice(begun))
        time.sleep(rng.random() ** 3 * 0.6)
    elif stage == "trials":  # short delays fall in the commit
        count = rng.choice(range(NEW_TRIALS, 0, -1))
        wait_for(lambda: len(results(processes.folder)) >= count)
        time.sleep(rng.random() ** 3 * 0.05)
    else:
        wait_for(lambda: any(entry.get("finalists") for entry in faults.journal(processes.folder)))
        time.sleep(rng.random() * 0.4)


def kill(processes, process, victim, number):
    """Returns whether there was anything to kill."""
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None and not processes.text("out"):
            workers = [] if victim == "parent" else psutil.Process(process.pid).children()
            for worker in workers:
                worker.send_signal(number)
            if victim != "worker":
                process.send_signal(number)
            return bool(workers) or victim != "worker"
    return False


@pytest.mark.parametrize("seed", range(int(os.environ.get("METASCHEDULE_KILLS", 4))))
def test_a_kill_at_any_moment_loses_no_finished_trial(processes, folder, monkeypatch, seed):
    rng, path = random.Random(seed), folder / "run.db"
    stage, victim = STAGES[seed % 4], VICTIMS[seed % 3]
    number, agent = rng.choice([SIGKILL, SIGTERM, SIGINT]), rng.choice(["random", "evolution"])
    earlier = []
    if rng.random() < 0.5:
        candidate = ms.Space(WORKLOAD).sample(np.random.default_rng(1000 + seed))
        earlier.append(ms.Record.of(candidate, ms.Measurement("ok", 1.0), "default"))
    total = len(earlier) + NEW_TRIALS
    for _ in range(50):
        for name in ("run.db", "run.db-journal", "journal"):
            (folder / name).unlink(missing_ok=True)
        if earlier:
            ms.Database(path).add(*earlier)
        options = f"--trials={total}", f"--agent={agent}", f"--seed={seed}", "--database=run.db"
        process = processes.command("tune", WORKLOAD, "--json", *options)
        wait_for_a_moment(processes, process, stage, victim, rng)
        if kill(processes, process, victim, number):
            break
        assert process.wait(120) == 0, processes.text("err")
    else:
        pytest.fail("every run ended before it could be killed")
    by_then = len(results(folder))
    status = process.wait(120)
    processes.assert_none_left()
    log = processes.text("err")
    in_commit = (folder / "run.db-journal").exists()

    records = ms.Database(path).records(ms.workload(WORKLOAD), ms.target("cpu"))
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("PRAGMA foreign_key_check").fetchall() == []
    kept = [(record.trace, record.status, record.seconds) for record in records]
    before = [(record.trace, record.status, record.seconds) for record in earlier]
    counted = [int(n) for n in re.findall(rf" (\d+)/{total} ", log)]
    assert kept in [before + history for history in possible_histories(folder)]
    assert len(kept) >= max([len(earlier), *counted])
    if victim == "worker":
        assert status == 0, log
        summary = json.loads(processes.text("out"))
        assert (summary["trials"], summary["failures"], max(counted)) == (total, {}, total)
    elif by_then:
        assert len(results(folder)) <= by_then + 1
        assert "Traceback" not in log or "Exception ignored" in log
    if by_then > 1:
        assert counted

    monkeypatch.setattr("metaschedule.tuning.finalists.FINALIST_MARGIN", 1)
    resumed = ms.tune(WORKLOAD, len(kept) + 1, "random", seed=seed, database=path)
    assert resumed.new_trials == 1 and not resumed.failures
    assert [record.trace for record in resumed.history[:-1]] == [each[0] for each in kept]
    print(f"\nkill: {stage} {victim} {number.name} exit={status} kept={len(kept)} {in_commit=}")
