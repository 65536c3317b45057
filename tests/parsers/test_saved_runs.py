"""What a comparison resumes from."""

import json

import pytest
from hypothesis import event, given
from msgspec.structs import asdict

import metaschedule as ms
from metaschedule.comparing.entrants import Run
from metaschedule.comparing.leaderboard import Leaderboard
from metaschedule.comparing.saved_runs import load_runs
from parsers.mutation import dice, examples, spoiled_json
from parsers.readers import attempt, same

TRACE = '{"format":1,"steps":[]}'
RUNS = [
    Run("a", 0, "ok", "", [2e-6, None], [1e-6, None], 8, 1.5, TRACE, 2e-6, "d"),
    Run("a", 1, "ok", "", [3e-6], [float("inf")], 8, 1.5, TRACE, 4e-6, "d"),
    Run("b", 0, "raised", "ValueError: no", [], [], 0, 0.1, None, None, ""),
]
SAMPLE = {"kind": "metaschedule list of runs", "format": 1, "runs": list(map(asdict, RUNS))}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "runs.json"


def test_two_runs_are_not_taken_for_one(path):
    path.write_text(json.dumps(SAMPLE))
    assert list(load_runs(path).values()) == RUNS
    path.write_text(json.dumps(SAMPLE).replace('"seed": 1', '"seed": 0'))
    with pytest.raises(ms.InputError, match="two runs of one agent with one seed"):
        load_runs(path)


@examples(150)
@given(dice.map(lambda rng: spoiled_json(rng, SAMPLE)))
def test_runs_that_are_read_make_a_leaderboard(path, text):
    path.write_bytes(text)
    runs = list((attempt(load_runs, path) or {}).values())
    event("accepted" if runs else "refused")
    if runs:
        # Older files lack these.
        unmarked = {"search_disturbed": False, "seconds_disturbed": False, "times": "measured"}
        assert same(list(map(asdict, runs)), [unmarked | run for run in json.loads(text)["runs"]])
        agents = {run.agent: {"trials": 2} for run in runs}
        board = Leaderboard({}, agents, {ms.workload("GMM:0"): runs})
        assert len(str(board).encode().splitlines()) == 2 + len(agents) and board._csv()
        assert all(0 < each.mean <= 1 for agent in agents for each in board.curve(agent) if each)
