"""The agents "greedy", "descent" and "optuna"."""

import sys

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.agents import AGENTS, Descent, as_agent
from support.searches import TARGET, Formula, branching, searched, space_of


def five_sizes(draft):
    for name in "abcde":
        yield ms.Decision(name, "tile", range(12))


BOWL = Formula(lambda answers: 1.0 + sum((each - 8) ** 2 for each in answers.values()))


def answers(search):
    return [tuple(record.decisions.values()) for record in search.history]


def test_greedy_takes_the_heaviest_choices_and_then_departs_from_them_by_weight():
    found = answers(searched("greedy", space_of(branching), 5))
    assert found[:4] == [("right", 2), ("right", 8), ("left", 2, 1), ("left", 2, 2)]
    assert found[4] == ("left", 4, 1)
    assert answers(searched("greedy", space_of(branching, hints=False), 1)) == [("left", 1, 1)]


def test_greedy_begins_with_the_episode_that_follows_the_prior():
    space = ms.Space("C2D:2", TARGET)
    heaviest = space.build(lambda each: each.choices[np.argmax(each.weights or [1])])
    assert searched("greedy", space, 1).history[0].decisions == heaviest.decisions


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("hints", [True, False])
def test_an_agent_tries_all_of_a_small_space_once_across_a_resumption(agent, hints):
    space = space_of(branching, hints)
    earlier = searched(agent, space, 4).history
    working = [e for e in searched(agent, space, 30, earlier=earlier).history if e.ok]
    assert len(working) == len({str(each.decisions) for each in working}) == 9


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("target", [TARGET, "cuda:sm_80"])
def test_an_agent_searches_the_open_space(agent, target):
    search = searched(agent, ms.Space("elementwise(shape=4096)", target, "open"), 6, 12)
    assert len(search.tried) == 6 and all(record.ok for record in search.history)


def test_descent_adds_one_open_move_at_a_time():
    space, flat = ms.Space("GMM:0", TARGET, "open"), Formula(lambda answers: 1.0)
    plain = searched("greedy", space, 1, model=flat).history
    assert plain[0].decisions == {"0.primitive": "stop"}
    moves = searched("descent", space, 6, 0, model=flat, earlier=plain).history[1:]
    assert [record.decisions["1.primitive"] for record in moves] == ["stop"] * 5


@pytest.mark.parametrize("queries", [0, None])
def test_descent_changes_one_decision_of_its_best_at_a_time_and_reaches_the_bottom(queries):
    search = searched(Descent(patience=1000), space_of(five_sizes), 70, queries, model=BOWL)
    for n, record in enumerate(search.history[1:], 1):
        best = min(search.history[:n], key=lambda each: each.seconds)
        if best.seconds > 1:
            assert len(record.decisions.items() - best.decisions.items()) == 1
    assert search.best_seconds == 1 and bool(search.queries) == (queries is None)


def test_descent_starts_again_when_it_is_stuck():
    flat = Formula(lambda answers: 1.0)
    found = np.array(answers(searched(Descent(patience=3), space_of(five_sizes), 5, 0, model=flat)))
    assert (found != found[0]).sum(1)[:4].tolist() == [0, 1, 1, 1] and (
        found[4] != found[0]
    ).sum() > 1


def test_optuna_learns_from_the_times_and_prints_nothing(capfd):
    ours, theirs = (
        [searched(agent, space_of(five_sizes), 40, None, seed, BOWL).history for seed in range(3)]
        for agent in ("optuna", "random")
    )
    late = [np.median([r.seconds for run in runs for r in run[20:]]) for runs in (ours, theirs)]
    assert late[0] < 0.5 * late[1] and capfd.readouterr() == ("", "")


def test_optuna_names_its_extra_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ms.InputError, match=r"pip install 'metaschedule-gym\[optuna\]'"):
        as_agent(" Optuna")
    with pytest.raises(ms.InputError, match="needs optuna"):
        ms.compare(["random", "optuna"], "GMM:0", reward="model")
