"""One definition of a search space, which serves sampling, mutation, replay and the environment."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping
from typing import Any

import numpy as np

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, ScheduleError
from metaschedule.envs.space.candidate import Candidate, pick
from metaschedule.envs.space.draft import Asking, Choice, Decision, Draft, Rejected
from metaschedule.envs.space.presets import Rules, as_rule_set
from metaschedule.workloads.compiling import Schedule
from metaschedule.workloads.names import as_workload

ATTEMPTS = 64  # at a candidate that is not rejected


def _plain(decision: Decision, answer: Any) -> Choice:
    if isinstance(answer, np.generic):
        answer = answer.item()
    if not isinstance(answer, int | str):
        raise InputError(f"the choices of {decision.name} must be integers or strings: {answer!r}")
    return answer


class Space:
    """The schedules that `rules` can make of a workload, on a target."""

    def __init__(
        self, workload: Workload | str, target: Target | str = "cpu", rules: Rules = "default"
    ) -> None:
        self.workload = as_workload(workload)
        self.target = as_target(target)
        self.rules = as_rule_set(rules, self.target)

    def new_draft(self) -> Draft:
        return Draft(Schedule(self.workload), self.target)

    def decide(self, draft: Draft) -> Asking[Candidate]:
        """Runs the rules, pausing at each decision that has more than one choice."""
        decisions: dict[str, Choice] = {}
        asked: list[Decision] = []
        rejection = None
        try:
            for rule in self.rules.rules:
                questions, answer = rule(draft), None
                if questions is not None and not isinstance(questions, Generator):
                    raise InputError(f"{rule!r} must return None, or be a generator")
                while questions is not None:
                    try:
                        decision = questions.send(answer)
                    except StopIteration:
                        break
                    if not isinstance(decision, Decision) or not len(decision.choices):
                        raise InputError(
                            f"{rule!r} must yield a Decision with choices: {decision!r}"
                        )
                    if decision.name in decisions:
                        raise InputError(f"{rule!r} asks for {decision.name!r} a second time")
                    if len(decision.choices) > 1:
                        # Without its effect, which would keep the whole draft alive.
                        asked.append(Decision(*decision[:6], None, decision.group))
                        answer = yield decision
                    else:
                        answer = decision.choices[0]
                    plain = type(answer) is int or type(answer) is str
                    decisions[decision.name] = answer if plain else _plain(decision, answer)
            for postprocessor in self.rules.postprocessors:
                postprocessor(draft)
        except (Rejected, ScheduleError) as error:
            rejection = str(error.args[0])
        return Candidate(draft.schedule, self.target, decisions, rejection, asked)

    def build(self, choose: Callable[[Decision], Any]) -> Candidate:
        """The candidate that results when `choose` answers each decision."""
        questions, answer = self.decide(self.new_draft()), None
        while True:
            try:
                decision = questions.send(answer)
            except StopIteration as stop:
                candidate: Candidate = stop.value
                return candidate
            answer = choose(decision)

    def sample(self, rng: np.random.Generator, weighted: bool = True) -> Candidate:
        """A random candidate, by the rules' weights or with all choices equal.

        It is a rejected one only if `ATTEMPTS` in a row were.
        """
        for _ in range(ATTEMPTS):
            candidate = self.build(
                lambda each: pick(each.choices, each.weights if weighted else None, rng)
            )
            if candidate.rejection is None:
                break
        return candidate

    def replay(
        self, decisions: Mapping[str, Choice], rng: np.random.Generator | None = None
    ) -> Candidate:
        """The candidate with these decisions.

        With `rng`, a size that is no longer legal becomes the nearest that is, and any other
        missing answer is sampled. Without it, either is an error.
        """

        def choose(decision: Decision) -> Any:
            wanted = decisions.get(decision.name)
            if wanted in decision.choices:
                return wanted
            if rng is None:
                choices = list(decision.choices)
                raise InputError(f"{decision.name} must be one of {choices}, got {wanted!r}")
            if isinstance(wanted, int) and all(type(each) is int for each in decision.choices):
                return min(decision.choices, key=lambda n: abs(math.asinh(n) - math.asinh(wanted)))
            return pick(decision.choices, decision.weights, rng)

        return self.build(choose)

    def mutate(self, candidate: Candidate, rng: np.random.Generator) -> Candidate:
        """A legal neighbour of `candidate`, or `candidate` itself if none is found."""
        mutators = [mutator for mutator, _ in self.rules.mutators]
        weights = [weight for _, weight in self.rules.mutators]
        for _ in range(ATTEMPTS if candidate.asked and mutators else 0):
            mutator = pick(mutators, weights, rng)
            if changes := mutator(candidate, rng):
                child = self.replay(candidate.decisions | changes, rng)
                if child.rejection is None and child.decisions != candidate.decisions:
                    return child
            elif len(mutators) > 1:  # it has nothing to change here
                position = mutators.index(mutator)
                del mutators[position], weights[position]
        return candidate

    def __repr__(self) -> str:
        return f"<Space of {self.workload} on {self.target}, {self.rules.name} rules>"
