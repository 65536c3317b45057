"""Picks a good and simple schedule of each workload, for a policy to learn from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from metaschedule.agents.curriculum import Curriculum
from metaschedule.agents.graph_policy.mistakes import Demonstration, with_mistakes
from metaschedule.agents.graph_policy.ordering import in_teaching_order
from metaschedule.agents.policy import Guidance, Policy
from metaschedule.codegen.language.definition import definitions_of
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import CpuTarget, Target
from metaschedule.common.errors import InputError
from metaschedule.cost_model.model import CostModel
from metaschedule.envs.space.candidate import pick
from metaschedule.envs.space.open.game import Game
from metaschedule.envs.space.open.imitation import imitation
from metaschedule.envs.space.space import Space

CORES = (1, 2, 4, 6, 16, 32, 64)
HOTTEST = 3.0  # the highest temperature at which the default rules' policy draws a schedule


@dataclass(frozen=True)
class Teacher:
    """What is demonstrated. Each share is of all demonstrations.

    Attributes:
        other_cores_share: Those on a target with another number of cores.
        mistaken_share: Those with mistakes to recover from.
        samples: How many schedules the default rules' policy draws, and how many their weights do.
        finalists: How many of those are turned into moves, from the best by the cost model on.
        step_cost: By this share of its predicted time, a finalist counts as slower for each step.
    """

    other_cores_share: float = 0.15
    mistaken_share: float = 0.25
    samples: int = 32
    finalists: int = 5
    step_cost: float = 0.004

    def game(
        self, workload: Workload, target: Target, model: CostModel, rng: np.random.Generator
    ) -> Game | None:
        """Plays the best of some schedules of the default rules, if the open space has any.

        None of them fuses a chain of products. That takes dozens of moves which pay only together,
        and a policy that makes only some of them is far slower than one that makes none.
        """
        unchained = {f"{name}.chain": 0 for name in definitions_of(workload)}
        temperatures = np.linspace(0, HOTTEST, self.samples)
        space, guidance = Space(workload, target), [Guidance(e, unchained) for e in temperatures]
        drawn = Policy.pretrained().play_many(space, guidance, rng)
        by_weights = space.samples(rng, self.samples)
        drawn += [each for each in by_weights if not any(map(each.decisions.get, unchained))]
        candidates = list({each.key: each for each in drawn if not each.rejection}.values())
        seconds, finalists = np.asarray(model.predict(candidates)), list[tuple[float, Game]]()
        for n in np.argsort(seconds, kind="stable")[: self.finalists]:
            with suppress(InputError):
                game = imitation(Game(workload, target), candidates[n].schedule)
                finalists.append((seconds[n] * (1 + self.step_cost) ** len(game.decisions), game))
        return in_teaching_order(min(finalists, key=lambda e: e[0])[1]) if finalists else None

    def demonstrations(
        self, curriculum: Curriculum, targets: Sequence[Target], model: CostModel, count: int,
        rng: np.random.Generator,
    ) -> Iterator[Demonstration]:  # fmt: skip
        """Yields one for each of `count` workloads, but for those that have no `game`."""
        for _ in range(count):
            target = pick(targets, None, rng)
            if rng.random() < self.other_cores_share and isinstance(target, CpuTarget):
                target = replace(target, cores=pick(CORES, None, rng))
            if game := self.game(curriculum.draw(rng), target, model, rng):
                is_mistaken = rng.random() < self.mistaken_share
                yield with_mistakes(game, rng) if is_mistaken else Demonstration(game)
