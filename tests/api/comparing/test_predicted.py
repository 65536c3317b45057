"""`compare(reward="model")`."""

import csv
import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents import AGENTS
from metaschedule.cost_model.measuring.measure import Measurer
from support.searches import TARGET, Formula

WORKLOAD = "matmul(m=96, n=80, k=64)"


def compare(agents, workloads=WORKLOAD, **settings):
    settings = {"trials": 4, "queries": 16, "seeds": 1, "target": TARGET} | settings
    return ms.compare(agents, workloads, **{"reward": "model"} | settings)


@pytest.mark.parametrize("target", [TARGET, "arm-neon", "cuda:sm_90"])
def test_each_time_is_the_models_and_nothing_runs(target, monkeypatch):
    monkeypatch.setattr(Measurer, "run", None)
    monkeypatch.setattr(subprocess, "Popen", None)
    (runs,) = compare(["random", "evolution", "evolution@cold"], target=target).runs.values()
    winners = [ms.Schedule.from_json(ms.workload(WORKLOAD), run.trace) for run in runs]
    expected = ms.CostModel.pretrained(target).predict(winners)
    assert [run.seconds for run in runs] == pytest.approx(expected, rel=1e-9)
    assert all(run.seconds == min(run.trials) and len(run.trials) == 4 for run in runs)
    assert [run.queries for run in runs] == [0, 16, 16]


def test_every_output_says_that_it_is_predicted(tmp_path):
    board = compare(["random", "greedy"], folder=tmp_path)
    assert (
        board.predicted
        and "| predicted speed |" in str(board)
        and "measured speed" not in str(board)
    )
    assert "All times are predicted" in (tmp_path / "table.md").read_text()
    results = json.loads((tmp_path / "results.json").read_text())
    assert (
        results["settings"]["reward"] == "model" and "predicted" in results["settings"]["machine"]
    )
    (saved,) = (json.loads(path.read_text()) for path in tmp_path.glob("runs/*.json"))
    rows = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert [e["times"] for e in (*results["runs"], *saved["runs"], *rows)] == ["predicted"] * 6


def test_a_folder_keeps_to_its_reward_and_its_hints_and_an_earlier_one_resumes(tmp_path):
    measured = {"folder": tmp_path / "a", "target": "cpu", "trials": 1, "reward": "measure"}
    board = compare(["random"], **measured)
    stored = json.loads((path := tmp_path / "a/settings.json").read_text())
    del stored["reward"], stored["hints"]
    path.write_text(json.dumps(stored))
    for change, cause in [({"reward": "model"}, "reward"), ({"hints": False}, "hints")]:
        with pytest.raises(ms.InputError, match=f"differ in {cause}"):
            compare(["random"], **measured | change)
    assert not board.predicted and compare(["random"], **measured).settings == board.settings
    board = compare(["random"], folder=tmp_path / "b", target="cpu", hints=False)
    assert compare(["random"], folder=tmp_path / "b", target="cpu", hints=False).runs == board.runs
    with pytest.raises(ms.InputError, match="differ in reward"):
        compare(["random"], **measured | {"folder": tmp_path / "b"})


def test_runs_are_made_again_when_the_judge_changes(tmp_path):
    for seconds in (2.0, 3.0):
        judge = Formula(lambda decisions, seconds=seconds: seconds)
        (runs,) = compare(["random@cold"], folder=tmp_path, cost_model=judge).runs.values()
        assert runs[0].seconds == seconds


@pytest.mark.parametrize("seconds", [math.nan, math.inf, 0, -1])
def test_an_impossible_prediction_fails_its_trial(seconds, tmp_path):
    board = compare(["random"], cost_model=Formula(lambda decisions: seconds), folder=tmp_path)
    assert board.standings[0].failures == {"no_kernel": 1} and "predicts" in str(board)


def test_a_predicted_trial_cannot_be_stored_and_the_given_model_learns_nothing(tmp_path):
    class Keeps:
        def propose(self, search):
            for candidate in search.fresh_samples():
                search.predict([candidate])
                yield candidate
                kept.extend(search.history[-1:])

    kept, model, database = [], ms.CostModel(TARGET), ms.Database(tmp_path / "trials.db")
    compare([Keeps, ms.Entrant("evolution", model)], cost_model=model, trials=8)
    assert kept and not model.records
    for store in (lambda: database.add(*kept), lambda: ms.save_records(tmp_path / "a.json", kept)):
        with pytest.raises(ms.InputError, match="predicted by a cost model, and not measured"):
            store()


def test_an_unknown_reward_is_refused():
    with pytest.raises(ms.InputError, match="unknown reward 'hybrid'"):
        compare(["random"], reward="hybrid")


# Runs the command line on a made-up processor, which must not be asked about at all.
ELSEWHERE = """
import os, sys
import llvmlite.binding
from metaschedule.cli.app import main
from metaschedule.codegen.cpu import host
if sys.argv.pop(1) == "elsewhere":
    host.host.cache_clear()
    llvmlite.binding.get_host_cpu_name = None
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the process's cores")
def test_the_files_do_not_depend_on_the_host(tmp_path):
    simd = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    hosts = {
        "here": {"PYTHONHASHSEED": "1"},
        "elsewhere": {
            "PYTHONHASHSEED": "2",
            "NPY_DISABLE_CPU_FEATURES": " ".join(simd),
            "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-FMA4,-AVX2,-AVX",
            "OPENBLAS_CORETYPE": "Nehalem" if os.uname().machine == "x86_64" else "ARMV8",
        },
    }
    agents = [x for each in (*AGENTS, "evolution@cold") for x in ("--agent", each)]
    arguments = ["compare", "C2D:2", *agents, "--reward", "model", "--target", TARGET]
    arguments += ["--trials", "12", "--queries", "96", "--seeds", "2"]
    for name, variables in hosts.items():
        line = [sys.executable, "-c", ELSEWHERE, name, *arguments, "--output", name]
        done = subprocess.run(line, env=os.environ | variables, cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.count(b"| 0 |\n") == len(AGENTS) + 1
    for file in ("table.md", "results.csv", "results.json", "settings.json"):
        assert (tmp_path / "here" / file).read_text() == (tmp_path / "elsewhere" / file).read_text()


def test_the_speed_of_an_unknown_agent_is_an_error():
    board = ms.compare(["random"], "matmul(m=8, n=8, k=8)", trials=1, seeds=1, reward="model")
    assert board.speed("random").mean == 1
    for labels in (["randm"], ["random", "ppo"]):
        with pytest.raises(ms.InputError, match=f"no agent '{labels[-1]}'; they are: random"):
            board.speed(*labels)


@pytest.mark.parametrize(("reward", "runs"), [("measure", 1), ("model", 2)])
def test_new_rates_repeat_only_a_run_whose_times_are_predicted(tmp_path, reward, runs):
    here = ms.target("cpu")
    for target in here, replace(here, rates=here.rates._replace(hertz=1.1 * here.rates.hertz)):
        given = {"trials": 1, "seeds": 1, "folder": tmp_path, "target": target, "reward": reward}
        ms.compare(["greedy"], "matmul(m=8, n=16, k=24)", **given)
    (path,) = (tmp_path / "runs").glob("*.json")
    assert len(json.loads(path.read_text())["runs"]) == runs
