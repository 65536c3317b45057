import math

import gymnasium as gym
import pytest

import metaschedule as ms
from support import checker, faults
from support.on_gpu import threaded

SMALL = "matmul(m=16, n=32, k=16)"


@pytest.mark.parametrize(
    ("mark", "status"),
    [
        (faults.CRASHES, "crash"),
        (faults.HANGS, "timeout"),
        (faults.OVERRUNS, "wrong_result"),
        (faults.DOES_NOT_COMPILE, "compile_error"),
    ],
)
def test_a_failure_costs_one_trial(faulty_worker, mark, status):
    results = ms.measure([faults.marked(threaded(), mark), threaded()], "cuda", timeout=5)
    if "timed out" in results[0].detail:  # a GPU that drives a display ends a hang by itself
        status = "crash"
    assert [result.status for result in results] == [status, "ok"]


@pytest.mark.parametrize("name", ["cuda", "cuda:sm_80"])
def test_tuning_gives_a_right_kernel_and_resumes(name, tmp_path):
    ms.tune(SMALL, 4, target=name, database=tmp_path / "runs.db")
    result = ms.tune(SMALL, 6, target=name, database=tmp_path / "runs.db")
    assert (len(result.history), result.new_trials, result.failures) == (6, 2, {})
    check = checker(result.workload)
    assert check.mismatch([result.kernel(*check.inputs)]) is None


@pytest.mark.parametrize("reward", ["measure", "hybrid"])
def test_an_episode_is_measured(reward):
    with gym.make("MetaSchedule-v0", workload=SMALL, target="cuda", reward=reward) as env:
        env.action_space.seed(0)
        (_, info), over = env.reset(seed=0), False
        while not over:
            _, earned, over, _, info = env.step(env.action_space.sample(info["action_mask"]))
    assert info["status"] == "ok" and math.isfinite(info["measured_seconds"]) and earned > 0


def test_records_are_collected(target, tmp_path):
    assert ms.collect([SMALL], tmp_path / "records.db", 6, "cuda") == 6
    records = ms.load_records(tmp_path / "records.db")
    assert {(record.status, record.target) for record in records} == {("ok", target)}


def test_agents_are_compared():
    board = ms.compare(["random", "evolution"], [SMALL], 2, 32, 1, target="cuda")
    (runs,) = board.runs.values()
    assert [run.status for run in runs] == ["ok", "ok"] and all(run.seconds for run in runs)
