"""Cuts a space down to a size that can be measured whole, by keeping some choices of each decision.

The rules and their order stay as they are. A decision keeps first the answer of the best schedule
that a search has found, then the one that the rules weigh most, and then those that best stand for
the rest. The decisions that move the predicted time most keep the most choices. A hard
table keeps instead the choices that slow the best schedule most, so that few schedules are fast.
"""

from __future__ import annotations

import bisect
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from metaschedule.cost_model.model import CostModel
from metaschedule.envs.space.actions import ACTIONS
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Asking, Choice, Decision, Draft
from metaschedule.envs.space.space import Space
from metaschedule.envs.tables.table import HARD_SPEED, Table

Kept: TypeAlias = Mapping[str, Sequence[Choice]]  # the choices that stay, by the decision's name
Slowdowns: TypeAlias = Mapping[tuple[str, Choice], float]  # logarithms, by decision and choice
SAMPLES, PROBES = 600, 300  # episodes to learn the decisions from, and to estimate a size
HARD_MARGIN = 0.02  # so that sampled episodes, too, show that a table is hard
LEAST_COST = 0.02  # so that decisions that cost nothing share what room is left


class ReducedSpace(Space):
    """A space whose decisions offer only their `kept` choices. If none of those is legal, a
    decision takes the size nearest to the first, or else its own first choice."""

    def __init__(self, full: Space, kept: Kept) -> None:
        super().__init__(full.workload, full.target, full.rules)
        self.kept = kept

    @property
    def compiled(self) -> None:
        return None

    def _reduced(self, decision: Decision) -> Decision:
        kept, choices = self.kept.get(decision.name, ()), decision.choices
        places = [n for n, each in enumerate(choices) if each in kept]
        if not places and kept and all(type(each) is int for each in (kept[0], *choices)):
            gaps = [abs(math.asinh(each) - math.asinh(int(kept[0]))) for each in choices]
            places = [gaps.index(min(gaps))]
        places, weights = places or [0], decision.weights
        return decision._replace(
            choices=[choices[n] for n in places], weights=weights and [weights[n] for n in places]
        )

    def decide(self, draft: Draft) -> Asking[Candidate]:
        questions, answer, asked = super().decide(draft), None, list[Decision]()
        while True:
            try:
                decision = self._reduced(questions.send(answer))
            except StopIteration as stop:
                made: Candidate = stop.value
                return Candidate(made.schedule, made.target, made.decisions, made.rejection, asked)
            if len(decision.choices) == 1:
                answer = decision.choices[0]
            else:
                asked.append(decision._replace(effect=None, size=None))
                answer = yield decision


def _size(candidates: Sequence[Candidate]) -> float:
    """Knuth's estimate of a tree's leaves, from uniformly random paths."""
    return statistics.fmean(math.prod(len(d.choices) for d in each.asked) for each in candidates)


def _heaviest(decision: Decision) -> Any:
    return decision.choices[int(np.argmax(decision.weights or [0]))]


def _typical(
    choices: Sequence[Choice], counts: Counter[Choice], first: Sequence[Choice]
) -> list[Choice]:
    """Orders a decision's choices, so that any number of the first ones stand for all of them.

    Each is placed at its quantile among the sampled answers. The next to be kept is the one that
    leaves those answers nearest to a kept one.
    """
    shares = np.array([counts[each] for each in choices], float)
    places = np.cumsum(shares) - shares / 2
    gaps = np.abs(places[:, None] - places)
    order = list(dict.fromkeys(choices.index(each) for each in first))
    while len(order) < min(len(choices), ACTIONS):
        costs = (np.minimum(gaps, gaps[order].min(0, initial=math.inf)) * shares).sum(1)
        costs[order] = math.inf
        order.append(int(costs.argmin()))
    return [choices[n] for n in order]


def _influence(samples: Sequence[Candidate], model: CostModel) -> dict[str, float]:
    """The spread of the logarithm of the predicted time that each decision's answer explains."""
    groups: dict[str, dict[Choice, list[float]]] = defaultdict(lambda: defaultdict(list))
    for candidate, seconds in zip(samples, model.predict(samples).tolist(), strict=True):
        for decision in candidate.asked if math.isfinite(seconds) else ():
            groups[decision.name][candidate.decisions[decision.name]].append(math.log(seconds))
    found = {}
    for name, by_answer in groups.items():
        means = [statistics.fmean(each) for each in by_answer.values() for _ in each]
        found[name] = float(np.std(means)) * math.sqrt(len(means) / len(samples))
    return found


def slowdowns(
    full: Space, best: Candidate, time: Callable[[Sequence[Candidate]], Sequence[float]]
) -> Slowdowns:
    """Measures what each choice costs if it takes the place of the best schedule's answer."""
    rng = np.random.default_rng(0)
    changes = [(each.name, choice) for each in best.asked for choice in each.choices]
    neighbours = [full.replay(best.decisions | {name: choice}, rng) for name, choice in changes]
    own, *others = time([best, *neighbours])
    pairs = zip(changes, others, strict=True)
    return {key: max(math.log(seconds / own), 0) for key, seconds in pairs if seconds < math.inf}


def reduction(
    full: Space, best: Candidate, model: CostModel, size: int, costs: Slowdowns | None = None
) -> tuple[Kept, float]:
    """Returns the choices to keep for about `size` schedules, and the size of the full space.

    `best` is among the schedules that stay. With `costs`, the costliest choices stay with it.
    """
    samples = full.samples(np.random.default_rng(0), SAMPLES, weighted=False)
    heaviest, influence = full.build(_heaviest), _influence(samples, model)
    counts: dict[str, Counter[Choice]] = defaultdict(Counter)
    for candidate in (best, heaviest, *samples):
        for decision in candidate.asked:
            counts[decision.name][candidate.decisions[decision.name]] += 1
    weighed = {each.name for each in heaviest.asked if len(set(each.weights or ())) > 1}
    # The model may be wrong, so every decision has some claim to a further choice.
    floor, ranked, claims = statistics.fmean(influence.values() or [0]) + 1e-9, {}, []
    for name, taken in counts.items():
        anchors = [best, heaviest] if name in weighed else [best]
        first = [each.decisions[name] for each in anchors if each.decisions.get(name) in taken]
        are_sizes = all(type(each) is int for each in taken)
        head, *rest = _typical(sorted(taken, key=int if are_sizes else str), taken, first)
        worth = dict.fromkeys(rest, influence.get(name, 0) + floor)
        if costs is not None:
            worth = {each: costs.get((name, each), 0) + LEAST_COST for each in rest}
        ranked[name] = [head, *sorted(rest, key=worth.__getitem__, reverse=True)]
        claims += [(-worth[each] / n, name) for n, each in enumerate(ranked[name][1:], 1)]
    growth = [name for _, name in sorted(claims)]

    def kept(steps: int) -> Kept:
        grown = Counter(growth[:steps])
        return {name: each[: 1 + grown[name]] for name, each in ranked.items()}

    @cache
    def size_at(steps: int) -> float:
        space = ReducedSpace(full, kept(steps))
        return _size(space.samples(np.random.default_rng(0), PROBES, weighted=False))

    above = bisect.bisect(range(len(growth)), float(size), key=size_at)
    nearest = [n for n in (above, max(above - 1, 0)) if size_at(n) > 1]
    return kept(min(nearest, key=lambda n: abs(math.log(size_at(n) / size)))), _size(samples)


def near_misses(table: Table, best: Mapping[str, Choice]) -> set[tuple[str, Choice]]:
    """The answers without which a measured table would be hard, or as near to that as it gets.

    Each time, the one goes that gains most for the schedules that it costs. The optimum and `best`
    stay, and no decision loses its last choice, so every schedule that is left has been timed.
    """
    offered, staying = set[tuple[str, Choice]](), set(best.items())
    for node, seconds in zip(table.leaf_nodes.tolist(), table.seconds.tolist(), strict=True):
        answers, asked = table.path(node)
        offered.update(own := {(each.name, answers[each.name]) for each in asked})
        staying |= answers.items() - (set() if seconds == table.optimum else own)

    def excess(without: set[tuple[str, Choice]]) -> float:
        by_action, by_schedule = table.uniform_speeds(without)
        return max(by_action + HARD_MARGIN - HARD_SPEED, 0) + max(by_schedule - HARD_SPEED, 0)

    dropped: set[tuple[str, Choice]] = set()
    while now := excess(dropped):
        size, gains = np.count_nonzero(table.chances(False, dropped)), {}
        for answer in sorted(offered - staying - dropped, key=str):
            chances = table.chances(False, dropped | {answer})
            if math.isclose(chances.sum(), 1) and (lost := size - np.count_nonzero(chances)):
                gains[answer] = (now - excess(dropped | {answer})) / lost
        if max(gains.values(), default=0) <= 0:
            break
        dropped.add(max(gains, key=gains.__getitem__))
    return dropped
