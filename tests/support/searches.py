"""Searches on a made-up machine, so that nothing depends on the real one's speed."""

import metaschedule as ms
from metaschedule.agents import Search, as_agent
from metaschedule.envs.search.trials import Proposer, measure_all
from metaschedule.envs.task_machines import PredictingMachine

TARGET = "x86-avx2"


class Formula:
    """A cost model that is a function of a candidate's decisions."""

    def __init__(self, seconds):
        self.seconds = seconds

    def predict(self, candidates):
        return [self.seconds(each.decisions) for each in candidates]


def searched(agent, space, trials, queries=None, seed=0, model=None, earlier=()):
    """Returns the finished `Search`. `model` gives the times, and answers the queries too."""
    model = model or ms.CostModel(space.target)
    search = Search(space, model, trials, queries, seed, earlier)
    take = Proposer(search, as_agent(agent)).take_if_due
    measure_all(take, PredictingMachine(space.target, model), lambda record: None)
    return search


def space_of(rule, hints=True):
    """A space whose decisions leave a small product as it is."""
    return ms.Space("matmul(m=8, n=8, k=8)", TARGET, ms.rules.RuleSet([rule], ()), hints)


def branching(draft):
    """Has 10 schedules, of which one is rejected."""
    if (yield ms.Decision("side", "order", ("left", "right"), (1, 3))) == "left":
        size = yield ms.Decision("size", "tile", (1, 2, 4), (1, 8, 2))
        yield ms.Decision("part", "tile", range(1, size + 1))
    elif (yield ms.Decision("size", "tile", (2, 4, 8), (4, 1, 2))) == 4:
        raise ms.rules.Rejected("not 4")
