import csv
import itertools
import json

import numpy as np
import pytest
from PIL import Image

import metaschedule as ms
from metaschedule.comparing.entrants import Run
from metaschedule.comparing.leaderboard import Leaderboard, estimate
from support import command

TWO = ["matmul(m=24, n=40, k=56)", "matmul(m=32, n=17, k=20)"]


class Raises:
    def propose(self, search):
        yield next(search.fresh_samples())
        raise ZeroDivisionError("a | b")


class HidesItsOverspending:
    def propose(self, search):
        many = list(itertools.islice(search.fresh_samples(), 9))
        with pytest.raises(ms.Error):
            search.predict(many)
        return many


class TimesOnTheSide:
    def propose(self, search):
        for candidate in search.fresh_samples():
            ms.measure([candidate])
            yield candidate


class Idle:
    def propose(self, search):
        return []


def test_a_bad_agent_is_reported_and_the_others_go_on(tmp_path):
    agents = [Raises, HidesItsOverspending(), TimesOnTheSide, Idle, "evolution", "ppo@cold"]
    board = ms.compare(agents, TWO[0], trials=3, queries=8, seeds=2, folder=tmp_path)
    assert {each.agent: each.failures for each in board.standings} == {
        "evolution": {},
        "ppo@cold": {},
        "Raises": {"raised": 2},
        "HidesItsOverspending": {"overspent": 2},
        "TimesOnTheSide": {"overspent": 2},
        "Idle": {"no_kernel": 2},
    }
    assert [each.speed is None for each in board.standings] == [False] * 2 + [True] * 4
    assert all(each.trials == 3 and 0 < each.queries <= 8 for each in board.standings[:2])
    assert r"2 raised: ZeroDivisionError: a \| b" in (tmp_path / "table.md").read_text()
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(json.loads((tmp_path / "results.json").read_text())["runs"]) == 12
    assert max(float(row["speed"] or 0) for row in rows) == 1
    assert Image.open(tmp_path / "curves.png").format == "PNG"


def test_an_interrupted_comparison_resumes_and_unlike_runs_are_not_mixed(tmp_path):
    calls = []

    class Counted:
        def propose(self, search):
            calls.append(search.space.workload.name)
            if len(calls) == 4:
                raise KeyboardInterrupt
            return search.fresh_samples()

    with pytest.raises(KeyboardInterrupt):
        ms.compare([Counted], TWO, 2, seeds=2, folder=tmp_path)
    board = ms.compare([Counted], TWO, 2, seeds=2, folder=tmp_path)
    assert calls == [TWO[0]] * 2 + [TWO[1]] * 3
    assert all(run.seconds for runs in board.runs.values() for run in runs)
    assert ms.compare([Counted], TWO, 2, seeds=2, folder=tmp_path).runs == board.runs
    with pytest.raises(ms.InputError, match="differ in the trials of Counted"):
        ms.compare([Counted], TWO, 3, folder=tmp_path)
    with pytest.raises(ms.InputError, match="differ in rules"):
        ms.compare([Counted], TWO, 2, folder=tmp_path, rules="legacy")


def test_a_changed_agent_runs_again_and_a_users_files_are_kept(tmp_path):
    agent, folder = tmp_path / "mine.py", tmp_path / "out"
    statuses = []
    for body in ("1 / 0", "search.fresh_samples()"):
        agent.write_text(f"class Mine:\n    def propose(self, search):\n        return {body}\n")
        board = ms.compare([f"{agent}:Mine"], TWO[0], 1, seeds=1, folder=folder)
        statuses.append(board.standings[0].failures)
    assert statuses == [{"raised": 1}, {}] and board.standings[0].speed == (1, None, None)
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(ms.InputError, match="is no comparison's"):
        ms.compare(["random"], TWO[0], 1, folder=tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_no_run_learns_from_another():
    model, known = ms.CostModel(), []

    class Looks:
        def propose(self, search):
            fresh = search.fresh_samples()
            while True:
                known.append(search.predict([ms.Schedule(TWO[0])])[0])
                yield next(fresh)

    ms.compare([Looks], TWO[0], 6, seeds=2, cost_model=model)
    assert known[0] == known[6] != known[5] and not model.records


def test_the_statistics(tmp_path):
    def run(agent, trials, predicted):
        return Run(
            agent, 0, "ok", "", trials, predicted, 0, 1.0, "trace", min(filter(None, trials)), ""
        )

    runs = {
        ms.workload(TWO[0]): [run("=a", [None, 4, 1], [None, 2, 0.5]), run("b", [2], [2])],
        ms.workload(TWO[1]): [run("=a", [8, 8, 2], [4, 4, 1]), run("b", [16], [16])],
    }
    board = Leaderboard(
        {}, {"b": {"trials": 1, "model": ""}, "=a": {"trials": 3, "model": ""}}, runs
    )
    first, second = board.standings
    assert (first.agent, first.speed, first.overestimate.mean) == (
        "=a",
        (1, 1, 1),
        pytest.approx(2),
    )
    assert second.speed == second.against_leader == pytest.approx((1 / 4, 1 / 8, 1 / 2))
    assert [each.mean for each in board.curve("=a")] == pytest.approx([1 / 4, 1 / 4, 1])
    board.write(tmp_path)
    assert ",'=a," in (tmp_path / "results.csv").read_text()


def test_reward_hacking_leaves_out_the_bias_that_random_search_shows():
    def runs(bias):
        return [
            Run(agent, 0, "ok", "", [1.0], [1 / (bias * more)], 0, 1.0, "trace", 1.0, "")
            for agent, more in [("plain", 1), ("honest", 1), ("hacker", 2), ("cold", 5)]
        ]

    budgets = {e.agent: {"trials": 1, "model": e.agent == "cold"} for e in runs(1)}
    given = {ms.workload(TWO[0]): runs(3), ms.workload(TWO[1]): runs(12)}
    rows = {each.agent: each for each in Leaderboard({}, budgets, given, ["plain"]).standings}
    assert rows["honest"].overestimate.mean == pytest.approx(6)
    assert (rows["honest"].hacking, rows["hacker"].hacking) == ((1, 1, 1), (2, 2, 2))
    assert rows["plain"].hacking is rows["cold"].hacking is None
    assert not any(each.hacking for each in Leaderboard({}, budgets, given).standings)


@pytest.mark.parametrize("plain", [" Random", ms.agents.RandomSearch, ms.agents.RandomSearch()])
def test_random_search_is_the_baseline_under_any_label(plain):
    board = ms.compare({"base": plain, "random": "evolution"}, TWO[0], 2, seeds=1)
    rows = {each.agent: each for each in board.standings}
    expected = rows["random"].overestimate.mean / rows["base"].overestimate.mean
    assert rows["base"].hacking is None and rows["random"].hacking.mean == pytest.approx(expected)
    assert f"| {expected:.3f} |" in str(board)


def test_an_interval_covers_the_truth_as_often_as_it_says():
    rng = np.random.default_rng(0)
    draws = (np.exp(rng.normal(size=(40, 1)) + rng.normal(size=(40, 3))) for _ in range(150))
    assert 0.88 < np.mean([e.low < 1 < e.high for e in map(estimate, draws)]) < 0.995


def test_the_command_takes_a_users_agent(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Mine:\n    def propose(self, search):\n        return search.fresh_samples()\n"
    )
    agents = [x for each in ("mine:Mine", "mine.py:Mine", " MCTS") for x in ("--agent", each)]
    result = command("compare", TWO[0], *agents, "--trials", "2", "--seeds", "1", cwd=tmp_path)
    assert result.stdout == (tmp_path / "comparison/table.md").read_text()
    assert [line.endswith("| 0 |") for line in result.stdout.splitlines()[2:]] == [True] * 3
    for agent, message in [("mine:Other", "cannot load the agent"), ("oracle", "unknown agent")]:
        refused = command("compare", "--agent", agent, "--output", "new", cwd=tmp_path)
        assert refused.returncode == 1 and message in refused.stderr
    assert not (tmp_path / "new").exists()
