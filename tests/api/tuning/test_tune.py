import gc
import json
import math

import numpy as np
import psutil
import pytest

import metaschedule as ms
from metaschedule import rules as R
from metaschedule.agents import AGENTS
from support import command, faults, random_inputs

SMALL = "dense(m=24, n=40, k=56)"


@pytest.mark.parametrize("agent", ["random", " Evolution ", "annealing", "mcts", "ppo"])
def test_tuning_gives_a_right_kernel_and_leaves_no_worker(agent):
    gc.collect()  # an earlier test's open environment would rightly keep the worker
    result = ms.tune(SMALL, trials=6, agent=agent, queries=60)
    a, b, bias = random_inputs(result.workload)
    np.testing.assert_allclose(result.kernel(a, b, bias), np.maximum(a @ b + bias, 0), atol=1e-4)
    assert len(result.history) == result.new_trials == 6 and result.best in result.history
    assert 0 < result.seconds == result.best.retimed < math.inf
    assert not [p for p in psutil.Process().children() if "main()" in " ".join(p.cmdline())]


def test_a_run_resumes_even_under_other_rules(tmp_path):
    first = ms.tune(SMALL, trials=4, database=tmp_path / "a.db", rules="legacy")
    second = ms.tune(SMALL, trials=9, database=tmp_path / "a.db")
    third = ms.tune(SMALL, trials=2, database=tmp_path / "a.db")
    assert [r.trace for r in second.history[:4]] == [r.trace for r in first.history]
    assert (second.new_trials, third.new_trials, len(third.history)) == (5, 0, 9)


def test_a_users_model_needs_only_predict():
    class Shortest:
        def predict(self, candidates):
            return [1e-6 * len(candidate.schedule.trace) for candidate in candidates]

    assert ms.tune(SMALL, trials=4, cost_model=Shortest(), queries=40).queries > 0


class Scripted:
    def __init__(self, *marks):
        self.marks = marks

    def propose(self, search):
        for mark in self.marks:
            schedule = faults.marked(ms.Schedule(search.space.workload), mark)
            yield ms.Candidate(schedule, search.space.target, {"mark": mark})


def test_the_search_outlives_failures_and_reports_them_by_cause(faulty_worker):
    result = ms.tune(SMALL, 10, Scripted(faults.CRASHES, faults.IS_WRONG, 1, faults.CRASHES))
    assert result.best is result.history[2]
    assert result.failures == {"crash": 2, "wrong_result": 1}
    assert "2 crash (check: Segmentation fault" in str(result)
    with pytest.raises(ms.MeasurementError, match=r"none of 1 trials .* 1 wrong_result"):
        ms.tune(SMALL, 10, Scripted(faults.IS_WRONG))


@pytest.mark.parametrize("agent", AGENTS)
def test_a_space_that_is_tiny_or_all_rejected_ends_the_search(agent):
    def three(draft):
        draft.schedule["C"].split("i", (yield ms.Decision("rows", "tile", (1, 2, 3))))

    def never(draft):
        raise R.Rejected("not today")

    assert len(ms.tune(SMALL, 100, agent, rules=[three]).history) == 3
    with pytest.raises(ms.MeasurementError, match=r"rejected \(not today\)"):
        ms.tune(SMALL, 100, agent, rules=R.RuleSet([three], [never]))


def test_the_command_prints_a_summary_and_resumes(tmp_path):
    first = command("tune", SMALL.upper(), "--trials", "4", "--database", "a.db", cwd=tmp_path)
    for text in ("in vectorize(", "GFLOP/s", "failures  none"):
        assert text in first.stdout
    assert "4/4" not in first.stderr  # the bar is for terminals
    second = command("tune", SMALL, "--trials", "6", "--database", "a.db", "--json", cwd=tmp_path)
    summary = json.loads(second.stdout)
    assert (summary["workload"], summary["trials"], summary["new_trials"]) == (SMALL, 6, 2)
    assert summary["seconds"] > 0
    assert ms.Schedule.from_json(SMALL, json.dumps(summary["trace"])).trace
    assert "matmul(m, n, k, " in command("workloads", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nope(m=1)"], "unknown operator 'nope'"),
        (["matmul(m=1"], "malformed workload"),
        (["matmul(m=0, n=1, k=1)"], "m must be positive"),
        (["matmul(m=900000, n=900000, k=900000)"], "too large for memory"),
        ([SMALL, "--target", "tpu"], "unknown target 'tpu'"),
        ([SMALL, "--agent", "oracle"], "unknown agent 'oracle'"),
        ([SMALL, "--rules", "mine"], "unknown rule set 'mine'"),
        ([SMALL, "--trials", "0"], "trials must be positive"),
        ([SMALL, "--database", "notes.txt"], "not a database"),
    ],
)
def test_bad_input_on_the_command_line(tmp_path, args, message):
    (tmp_path / "notes.txt").write_text("keep me")
    result = command("tune", "--database", "new.db", "--json", *args, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr and len(result.stderr.splitlines()) == 1
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("notes.txt", "keep me")]
