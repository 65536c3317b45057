"""Episodes of the open space, and what two equivalent schedules have in common."""

from collections import defaultdict

import numpy as np

import metaschedule as ms
from metaschedule.envs.episode import Episode


def wild(space, rng, stop=0.3):
    """A candidate whose primitives have random weights, so some episodes repeat a few of them."""
    weights = defaultdict(lambda: rng.exponential() ** 2, stop=stop)

    def choose(decision):
        odds = np.array(
            [weights[e] if decision.kind == "primitive" else 1 for e in decision.choices]
        )
        return decision.choices[rng.choice(len(odds), p=odds / odds.sum())]

    return space.build(choose)


def played(schedule, target="cpu"):
    space = ms.Space(schedule.workload, target, "open")
    episode = Episode(space, (actions := space.imitate(schedule))[:-1])
    assert not episode.done
    assert episode.step(actions[-1]) == actions[-1] and episode.done
    return episode.candidate.schedule


def outline(schedule):
    """Each stage's shape, place and loops, without any name."""
    return [
        (
            nest.stage.definition.shape,
            nest.host and schedule.stages.index(nest.host.stage.name),
            nest.depth,
            [
                (var.extent, loop.reduces, loop.kind, min(loop.unroll_factor or 10**9, var.extent))
                for var, loop in nest.loops
                if var.extent > 1
            ],
        )
        for nest in schedule.nests.all()
    ]
