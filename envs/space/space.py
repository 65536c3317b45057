"""One definition of a search space, which serves sampling, mutation, replay and the environment."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, ScheduleError, whole_number
from metaschedule.envs.space.actions import actions_for
from metaschedule.envs.space.candidate import Candidate, pick
from metaschedule.envs.space.cpu.compiled.rules import joined
from metaschedule.envs.space.cpu.compiled.space import CompiledCandidate, CompiledSpace
from metaschedule.envs.space.draft import Asking, Choice, Decision, Draft, Rejected
from metaschedule.envs.space.open.coordinates import move_axes
from metaschedule.envs.space.open.game import Game, game_of
from metaschedule.envs.space.open.imitation import imitation
from metaschedule.envs.space.open.rule import ChoosePrimitives
from metaschedule.envs.space.presets import Rules, as_rule_set, compiled_space_of
from metaschedule.envs.space.unit_cube import UnitCube, probed
from metaschedule.workloads.compiling import Schedule, Scheduled
from metaschedule.workloads.names import as_workload

ATTEMPTS = 64  # at a candidate that is not rejected
BATCH = 1024  # candidates in one call of compiled code, which Ctrl-C has to wait for
NOT_RELAXED = (
    "the schedule uses a relaxed primitive, which rounds differently; to allow that, use "
    'rules="relaxed", or set `is_relaxed = True` on your own rule'
)


def _plain(decision: Decision, answer: Any) -> Choice:
    if isinstance(answer, np.generic):
        answer = answer.item()
    if not isinstance(answer, int | str):
        raise InputError(f"the choices of {decision.name} must be integers or strings: {answer!r}")
    return answer


class _PlayedCandidate(Candidate):
    """A candidate of the open space, whose questions are worked out when they are first read."""

    _space: Space

    @cached_property
    def asked(self) -> Sequence[Decision]:
        return self._space.build(lambda each: self.decisions[each.name]).asked


class Space:
    """The schedules that some rules can make of a workload, on a target.

    Args:
        workload: A workload, or its string.
        target: A target, or its name.
        rules: `"default"`, `"relaxed"`, `"legacy"`, `"open"`, a list of rules or a `RuleSet`.
        hints: With `False`, the rules' weights are hidden: no decision has any, so sampling, replay
            and mutation take each of its choices equally often.

    Raises:
        InputError: An argument names nothing, or a rule is not callable.
    """

    def __init__(
        self,
        workload: Workload | str,
        target: Target | str = "cpu",
        rules: Rules = "default",
        hints: bool = True,
    ) -> None:
        self.workload = as_workload(workload)
        self.target = as_target(target)
        self.rules = as_rule_set(rules, self.target, hints)

    @property
    def compiled(self) -> CompiledSpace | None:
        """The same space in compiled code. There is one for the default rules on a CPU, unless the
        workload has a scan or a chain of stencils."""
        return compiled_space_of(self.workload, self.target, self.rules)

    def new_draft(self) -> Draft:
        """Returns what the first rule starts from."""
        return Draft(Schedule(self.workload), self.target)

    def decide(self, draft: Draft) -> Asking[Candidate]:
        """Runs the rules, pausing at each decision that has more than one choice."""
        decisions: dict[str, Choice] = {}
        asked: list[Decision] = []
        rejection: str | None
        try:
            for rule in joined(self.rules.rules, draft):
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
                        if not self.rules.hints:
                            decision = decision._replace(weights=None)
                        # Without its functions, which would keep the whole draft alive.
                        asked.append(decision._replace(effect=None, size=None))
                        answer = yield decision
                    else:
                        answer = decision.choices[0]
                    plain = type(answer) is int or type(answer) is str
                    decisions[decision.name] = answer if plain else _plain(decision, answer)
        except (Rejected, ScheduleError) as error:
            rejection = str(error.args[0])
        else:
            rejection = self._postprocess(draft)
        return Candidate(
            draft.schedule, self.target, decisions, rejection, asked, self.rules.impatient
        )

    def _postprocess(self, draft: Draft) -> str | None:
        """Finishes a draft's schedule. Returns why it is rejected, if it is."""
        try:
            for postprocessor in self.rules.postprocessors:
                postprocessor(draft)
        except (Rejected, ScheduleError) as error:
            return str(error.args[0])
        return (
            NOT_RELAXED if draft.schedule.trace.is_relaxed and not self.rules.is_relaxed else None
        )

    def _played(self, game: Game) -> Candidate:
        draft, made = Draft(game.schedule, self.target), object.__new__(_PlayedCandidate)
        rejection = self._postprocess(draft)
        vars(made).update(
            schedule=draft.schedule, target=self.target, decisions=game.decisions,
            rejection=rejection, impatient=self.rules.impatient, _space=self,
        )  # fmt: skip
        return made

    def _answered(
        self, questions: Asking[Candidate], choose: Callable[[Decision], Any]
    ) -> Candidate:
        answer = None
        while True:
            try:
                decision = questions.send(answer)
            except StopIteration as stop:
                candidate: Candidate = stop.value
                return candidate
            answer = choose(decision)

    def checked(self, candidate: CompiledCandidate) -> Candidate:
        """Returns a candidate of `compiled`, or what the rules make of its decisions on a real
        schedule if it is so near a limit that they may reject it."""
        if candidate.is_certain:
            return candidate
        answers = candidate.decisions
        return self._answered(self.decide(self.new_draft()), lambda each: answers[each.name])

    def build(self, choose: Callable[[Decision], Any]) -> Candidate:
        """Returns the candidate that results when `choose` answers each decision.

        Args:
            choose: Takes a `Decision`, and returns one of its choices.
        """
        if compiled := self.compiled:
            return self.checked(cast(CompiledCandidate, self._answered(compiled.decide(), choose)))
        return self._answered(self.decide(self.new_draft()), choose)

    def _draw(self, rng: np.random.Generator, count: int, weighted: bool) -> list[Candidate]:
        if isinstance(rng, np.random.Generator) and (compiled := self.compiled):
            return [self.checked(each) for each in compiled.samples(rng, count, weighted)]

        def choose(decision: Decision) -> Any:
            return pick(decision.choices, decision.weights if weighted else None, rng)

        return [self.build(choose) for _ in range(count)]

    def samples(
        self, rng: np.random.Generator, count: int, weighted: bool = True
    ) -> list[Candidate]:
        """Draws random candidates, as that many calls of `sample` would, but faster.

        Args:
            rng: The source of randomness.
            count: How many to draw. They need not be distinct.
            weighted: Whether to follow the rules' weights. Otherwise all choices are equal.

        Returns:
            The candidates. One is rejected only if 64 attempts in a row were. Under the default
            rules on a CPU, a candidate's `schedule` is built when it is first read, and a cost
            model does not need it.

        Raises:
            InputError: `count` is not a whole number.
        """
        found, misses = list[Candidate](), 0
        count = whole_number("count", count, 0)
        while len(found) < count:
            for each in self._draw(rng, min(count - len(found), BATCH), weighted):
                misses = 0 if each.rejection is None else (misses + 1) % ATTEMPTS
                if not misses:
                    found.append(each)
        return found

    def sample(self, rng: np.random.Generator, weighted: bool = True) -> Candidate:
        """Returns one random candidate; see `samples`."""
        return self.samples(rng, 1, weighted)[0]

    def replay(
        self, decisions: Mapping[str, Choice], rng: np.random.Generator | None = None
    ) -> Candidate:
        """Returns the candidate with these decisions.

        Args:
            decisions: The answers, by the names of their decisions.
            rng: If it is given, a size that is no longer legal becomes the nearest that is, and
                any other missing answer is sampled.

        Raises:
            InputError: Without `rng`, an answer is missing or is not one of the choices.
        """
        if (compiled := self.compiled) and (found := compiled.replay(decisions, rng)):
            return self.checked(found)
        if self.rules.is_open and (game := game_of(self.workload, self.target, decisions)):
            return self._played(game)

        def choose(decision: Decision) -> Any:
            wanted = decisions.get(decision.name, decision.omitted if decisions else None)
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
        """Returns a legal neighbour of `candidate`, or `candidate` itself if none is found."""
        mutators = [mutator for mutator, _ in self.rules.mutators]
        weights = [weight for _, weight in self.rules.mutators]
        for _ in range(ATTEMPTS if mutators and (self.rules.is_open or candidate.asked) else 0):
            mutator = pick(mutators, weights, rng)
            if changes := mutator(candidate, rng):
                child = self.replay(candidate.decisions | changes, rng)
                if child.rejection is None and not child.decides_as(candidate):
                    return child
            elif len(mutators) > 1:  # it has nothing to change here
                position = mutators.index(mutator)
                del mutators[position], weights[position]
        return candidate

    def imitate(self, schedule: Schedule | Scheduled) -> list[int]:
        """Returns the actions with which an episode of the open space makes a given schedule.

        The result has the same loops, in the same order and places, though some are named
        differently. A split's factor is cut down to its loop's extent. `decompose_reduction` is
        left out, and so are scopes on a CPU.

        Args:
            schedule: A schedule of this workload, or a candidate or a record that has one.

        Returns:
            The action for each step of `MetaSchedule-v0`, to the end of the episode.

        Raises:
            InputError: These are not the open rules, the schedule is of another workload, or one
                of its steps has no legal moves. The error names that step.
        """
        given = getattr(schedule, "schedule", schedule)
        if not self.rules.is_open:
            raise InputError(f'imitate needs rules="open", and these are {self.rules.name!r}')
        if not isinstance(given, Schedule):
            raise InputError(f"imitate takes a schedule, got {type(given).__name__}")
        if given.workload != self.workload:
            raise InputError(f"that is a schedule of {given.workload}, not of {self.workload}")
        candidate = self.replay(imitation(Game(self.workload, self.target), given).decisions)
        return [
            action
            for each in candidate.asked
            for index in [each.choices.index(candidate.decisions[each.name])]
            for action in actions_for(index, len(each.choices))
        ] or [0]

    @cached_property
    def unit_cube(self) -> UnitCube:
        """The coordinates of `from_unit`. Its `axes` has the name of the decision behind each."""
        has_moves = ChoosePrimitives() in self.rules.rules
        return UnitCube(
            probed(self.build, move_axes(self.workload, self.target) if has_moves else {})
        )

    @property
    def dimensions(self) -> int:
        """How many numbers `from_unit` takes: one for each decision that the rules may ask, or
        five for each move that an open episode may make."""
        return self.unit_cube.dimensions

    def from_unit(self, x: ArrayLike) -> Candidate:
        """Returns the candidate at a point of the unit cube, for a black-box optimiser.

        Each coordinate answers one decision, whose sizes grow along it. Where earlier answers rule
        out the choice at a coordinate, the nearest legal one is taken. The result depends on
        nothing else, not even on the rules' weights.

        Args:
            x: `dimensions` numbers from 0 to 1, both included.

        Returns:
            The candidate, which may have a `rejection`. A cost model then predicts infinity.

        Raises:
            InputError: `x` has another length, or an entry that is NaN or out of range.
        """
        return self.build(self.unit_cube.chooser(self.unit_cube.checked(x).__getitem__))

    def __repr__(self) -> str:
        hidden = "" if self.rules.hints else ", without hints"
        return f"<Space of {self.workload} on {self.target}, {self.rules.name} rules{hidden}>"
