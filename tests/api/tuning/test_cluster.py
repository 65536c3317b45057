import os
import socket
import sqlite3
import sys
import tempfile
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import metaschedule as ms
from metaschedule.agents import runs_ahead
from metaschedule.cost_model.measuring.cluster import client, node, relay
from metaschedule.cost_model.records.stored import target_from_json
from support import command, faults, ray_cluster

SMALL, OTHER = "matmul(m=24, n=40, k=56)", "softmax(m=8, n=40)"
needs_cores = pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity") or ms.target("cpu").cores < 2,
    reason="nodes of two kinds are made by giving some of them one core",
)


@pytest.fixture
def cluster(monkeypatch):
    for name, value in ray_cluster.client_settings().items():
        monkeypatch.setenv(name, value)
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        closing(ray_cluster.LocalCluster(Path(folder))) as started,
    ):
        yield started


def results(cluster):
    return [entry for entry in faults.journal(cluster.folder) if "trace" in entry]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@needs_cores
def test_nodes_of_one_kind_share_the_trials_while_one_is_killed_and_one_joins(
    cluster, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(client, "_here", lambda: "a machine of its own")
    doomed, _, odd = cluster.add(1), cluster.add(1), cluster.add()
    monkeypatch.delitem(sys.modules, "ray", raising=False)  # another test may have imported it
    most_in_flight, before = [0], set()

    def workers():
        return {entry["worker"] for entry in results(cluster)}

    class Drives:
        """Goes on until both nodes have worked, and then until the newcomer has."""

        @runs_ahead
        def propose(self, search):
            for candidate in search.fresh_samples():
                most_in_flight.append(search.in_flight)
                if not before and len(workers()) == 2:
                    before.update(workers())
                    cluster.kill(doomed)
                    cluster.add(1)
                if before and workers() - before:
                    return
                yield candidate

    path = tmp_path / "a.db"
    result = ms.tune_tasks([(SMALL, 2), OTHER], 5000, Drives(), database=path, ray=cluster.address)
    assert len(workers()) == 3 and max(most_in_flight) > 2
    steps = [
        e.get("phase", "end") for e in faults.journal(cluster.folder) if not e.get("finalists")
    ]
    overlaps = "".join(e for e in steps if e in ("lower", "end")).count("lowerlower")
    assert overlaps <= 1  # the killed trial has no end
    assert all(record.ok for record in result.history)
    assert sorted({e["trace"] for e in results(cluster)}) == sorted(
        {r.trace for r in result.history}
    )
    assert {record.target.cores for record in ms.load_records(path)} == {1}
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT key FROM targets").fetchall() == [(result.target.key,)]
    assert not ms.Database(path).records(ms.workload(SMALL), ms.target("cpu"))
    assert f"{odd[:8]}) is left out: it is {ms.target('cpu').key}" in caplog.text
    assert f"{doomed[:8]}) is lost" in caplog.text
    assert "ray" not in sys.modules


@needs_cores
def test_failures_are_statuses_and_losing_the_last_node_is_an_error(cluster, tmp_path):
    only, path = cluster.add(), tmp_path / "a.db"

    def kill_in_the_hang():
        wait_for(
            lambda: [e.get("phase") for e in faults.journal(cluster.folder)].count("check") == 4
        )
        cluster.kill(only)

    class Scripted:
        def propose(self, search):
            for mark in (faults.CRASHES, faults.IS_WRONG, 1, faults.HANGS):
                schedule = faults.marked(ms.Schedule(SMALL), mark)
                yield ms.Candidate(schedule, search.space.target, {"mark": mark})
                assert search.history[-1].decisions == {"mark": mark}

    killer = threading.Thread(target=kill_in_the_hang)
    killer.start()
    with pytest.raises(ms.MeasurementError, match=rf"no node is left.*{only[:8]}") as caught:
        ms.tune(SMALL, 9, Scripted(), database=path, ray=f" {cluster.address} ")
    killer.join()
    assert [record.status for record in caught.value.history] == ["crash", "wrong_result", "ok"]
    worker = results(cluster)[-1]["worker"]
    wait_for(lambda: not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie")
    assert ms.tune(SMALL, 3, database=path).new_trials == 0  # the node was of this machine's kind

    (tmp_path / "metaschedule.py").write_text("raise ModuleNotFoundError('not installed')")
    bare = cluster.add(first_on_path=tmp_path)
    run = command("tune", SMALL, "--ray", cluster.address, "--database=b.db", cwd=cluster.folder)
    assert run.returncode == 1 and not (cluster.folder / "b.db").exists()
    assert f"{bare[:8]}) cannot be used: it needs metaschedule-gym" in run.stderr


def test_a_node_refuses_another_release_and_a_target_that_it_cannot_run():
    assert "and this machine has 0.0" in node.describe({"release": "0.0", "name": "cpu"})["broken"]
    foreign = "arm-neon" if ms.target("cpu").arch == "x86_64" else "x86-avx2"
    assert "cannot run" in node.describe({"release": node.release(), "name": foreign})["unfit"]


def test_an_unreachable_cluster_or_a_bad_address_makes_no_file(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ms.MeasurementError, match=f"cannot reach the Ray cluster at {address}"):
            ms.tune(SMALL, database=tmp_path / "a.db", ray=address)
    for bad in ("", "local", f"ray://{address}", "127.0.0.1:99999", 6379):
        with pytest.raises(ms.InputError, match="ray must be auto, or HOST:PORT"):
            ms.tune_tasks([SMALL], database=tmp_path / "a.db", ray=bad)
    assert not list(tmp_path.iterdir())


def test_nodes_that_differ_only_in_their_measured_rates_are_of_one_kind(monkeypatch):
    here, sent = ms.target("cpu"), []
    targets = [replace(here, rates=here.rates._replace(hertz=n * 1e9)) for n in (2, 3, 4)]
    hub = relay._Relay(SimpleNamespace(remote=lambda actor: actor), {}, sent.append)
    for name, target in zip("abc", targets, strict=True):
        monkeypatch.setattr(node, "as_target", lambda _, target=target: target)
        monkeypatch.setattr(node, "machine_for", lambda target: target)
        hub.nodes[name] = relay._Node(name, name, False, None)
        hub.described(hub.nodes[name], node.describe({"release": node.release(), "name": "cpu"}))
    hub.dispatch()
    assert list(hub.nodes) == list("abc")
    assert [target_from_json(each) for each in sent[0]["kind"]] == [targets[0]] * 2
