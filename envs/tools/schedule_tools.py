"""`ScheduleTools`: one episode of the open space, with a budget of measurements, as text."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from metaschedule.codegen.backends import as_target, lowered
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import Error, ScheduleError, one_of, whole_number
from metaschedule.common.formatting import counted, figure, in_units, listed, visible
from metaschedule.cost_model.measuring.measure import measurer, require_measurable
from metaschedule.cost_model.model import ModelSource, as_cost_model
from metaschedule.cost_model.records.record import OK
from metaschedule.envs.measured_times import schedule_key
from metaschedule.envs.reward import MODES, Ending, Outcome, Scorer
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.draft import Draft, Rejected
from metaschedule.envs.space.open.moves import OFFERED
from metaschedule.envs.space.space import Space
from metaschedule.envs.text import describe_target, describe_workload
from metaschedule.envs.tools.editing import Progress, Refused, loop_names
from metaschedule.envs.tools.legal_moves import legal_moves
from metaschedule.envs.tools.syntax import parse_calls
from metaschedule.workloads.compiling import Schedule
from metaschedule.workloads.names import as_workload
from metaschedule.workloads.syntax import Malformed

_GUIDE = {
    "split": "split(loop, factor): makes the loops <loop>_0 and, of `factor` iterations, <loop>_1",
    "reorder": "reorder(loop, loop, ...): puts those loops in that order, outermost first",
    "fuse": "fuse(loop, loop, ...): joins adjacent loops",
    "parallel": "parallel(loop): shares a loop among the cores",
    "bind": 'bind(loop, tag): gives a loop to "blockIdx.x", "threadIdx.x", their y and z, or '
    '"vthread"',
    "vectorize": "vectorize(loop): runs a loop in vector lanes",
    "unroll": "unroll(loop) or unroll(loop, factor): copies a loop's body",
    "cache": "cache(tensor): adds a stage that copies what this one reads, or holds its results",
    "set_scope": 'set_scope(scope): keeps the stage in "global", "shared" or "local" memory',
    "pack": "pack(loop, factor, to): stores an unscheduled stage in blocks of `factor` along "
    "`loop`, and moves the axis over the blocks to the place of `to`",
    "rfactor": "rfactor(loop, axis): adds a stage of partial results over a reduction loop",
    "inline": "inline(): substitutes the stage into its consumers",
    "compute_at": "compute_at(host, loop): computes this producer inside a loop of another stage",
    "reverse_compute_at": "reverse_compute_at(host, loop): computes this consumer inside a loop "
    "of its producer",
    "add_unit_loop": "add_unit_loop(): adds an outer loop of one iteration",
    "to_dot": "to_dot(kind): turns a sum of products of 8-bit integers into dot products of words",
    "widen": "widen(tensor): adds a stage that converts a narrow tensor, such as one of float16",
}


def _new_names(before: Schedule, after: Schedule) -> list[str]:
    old, lines = loop_names(before), []
    for stage, loops in loop_names(after).items():
        if stage not in old:
            lines.append(f"New stage {stage}, with the loops {', '.join(loops)}.")
        elif added := [loop for loop in loops if loop not in old[stage]]:
            lines.append(f"New loops of {stage}: {', '.join(added)}.")
    return lines


def _candidate(space: Space, schedule: Schedule) -> Candidate:
    """Finishes a schedule as an episode of `space` would, which on a GPU may reject it."""
    draft = Draft(schedule.copy(), space.target)
    try:
        for postprocessor in space.rules.postprocessors:
            postprocessor(draft)
    except (Rejected, ScheduleError) as error:
        return Candidate(draft.schedule, space.target, rejection=str(error.args[0]))
    return Candidate(draft.schedule, space.target, impatient=space.rules.impatient)


def _result(outcome: Outcome) -> str:
    if outcome.status != OK or math.isinf(outcome.seconds):
        cause = outcome.candidate.rejection or outcome.status.replace(OK, "it cannot be launched")
        return f"The schedule failed ({visible(cause, 500)}). Reward: 0."
    value, unit = in_units(outcome.seconds)
    how = "Measured" if outcome.seconds == outcome.measured_seconds else "Predicted"
    busy = ", on a busy machine" * (outcome.disturbed and how == "Measured")
    return f"{how} time: {figure(value)} {unit}{busy}. Reward: {outcome.reward:.3f}."


class ScheduleTools:
    """Tools with which a language model schedules a workload, in the open search space.

    It has the shape that TRL's `environment_factory` takes: the trainer calls `reset`, and the
    other public methods, `apply`, `undo` and `measure`, are the model's tools. All return text.
    What the model types is parsed and never run, and can only change the schedule.

    Args:
        workload: A `Workload` or its string, for each episode whose `reset` names no other.
        target: `"cpu"`, `"cuda"`, or a frozen target such as `"cuda:sm_90"`.
        reward: Where the times come from: `"measure"`, `"model"` or `"hybrid"`, as in
            `MetaSchedule-v0`.
        measurements: How often an episode may call `measure`.
        cost_model: `"pretrained"`, `"cold"`, a path, or a model object.

    Raises:
        InputError: An argument is invalid, or the reward needs measurements that this machine
            cannot make.
    """

    def __init__(
        self,
        workload: Workload | str = "matmul(m=512, n=512, k=512)",
        target: Target | str = "cpu",
        reward: str = "measure",
        measurements: int = 8,
        cost_model: ModelSource = "pretrained",
    ) -> None:
        self._workload, self._target = as_workload(workload), as_target(target)
        self._budget = whole_number("measurements", measurements)
        mode, model = one_of("reward", reward, MODES), as_cost_model(cost_model, self._target)
        self._scorer = Scorer(mode, model, None)
        self._rng = np.random.default_rng(0)  # for the hybrid reward's choice of what to measure
        self._begin(self._workload)

    def _begin(self, workload: Workload) -> None:
        if self._scorer.mode != "model":
            require_measurable(workload, self._target)
        self._space = Space(workload, self._target, "open")
        self._history = [Progress(Schedule(workload), self._target, (), {})]
        self._outcomes: dict[object, Outcome] = {}
        self._measurements_left = self._budget

    def reset(self, workload: Workload | str | None = None, **columns: Any) -> str:
        """Starts an episode, from the plain loop nest and with a full budget. It is not a tool.

        Args:
            workload: The workload of this one episode. TRL passes a dataset's column of that name.
            **columns: The rest of the dataset's row, which is ignored.

        Returns:
            The task: the workload, the target, the primitives and the loop nest.

        Raises:
            InputError: The workload is invalid. The episode is then left as it was.
        """
        self._begin(self._workload if workload is None else as_workload(workload))
        guide = [text for name, text in _GUIDE.items() if name in OFFERED[self._target.backend]]
        example = legal_moves(self._now.game().position, primitive="split").partition("\n")[0]
        times = "predicted" if self._scorer.mode == "model" else "measured"
        times += " or predicted" * (self._scorer.mode == "hybrid")
        return "\n".join([
            "Make this tensor program as fast as you can, by transforming its loops.",
            describe_workload(self._space.workload),
            describe_target(self._target),
            "",
            f"Give `apply` one or more calls on a stage, such as {example.partition('  #')[0]}. "
            f"`undo` takes back the last `apply`. `measure` gives the schedule's {times} time. "
            "Your reward is that of the best schedule for which you call `measure`.",
            *[f"- {line}" for line in guide],
            "",
            self._state(),
        ])  # fmt: skip

    def apply(self, calls: str) -> str:
        """Transforms the loop nest. If any of the calls is refused, none is applied.

        Args:
            calls: One or more calls of primitives, one on each line, such as C.split("i", 8).

        Returns:
            The new loop nest, or else the cause of the refusal and some legal calls.
        """
        try:
            parsed = parse_calls(calls)
            now, idle = self._now.after(parsed)
        except Malformed as error:
            return self._refusal(Refused(visible(error, 500), None, None))
        except Refused as error:
            return self._refusal(error)
        lines = [f"Applied {counted(len(parsed), 'call')}."]
        if idle:
            lines.append(f"No effect: {listed([call.text for call in idle])}.")
        lines += _new_names(self._now.schedule, now.schedule)
        self._history.append(now)
        return "\n".join([*lines, self._state()])

    def undo(self) -> str:
        """Takes back the last successful apply. It gives back no measurement.

        Returns:
            The loop nest as it was before.
        """
        if len(self._history) == 1:
            return "Refused: there is nothing to undo."
        self._history.pop()
        return f"Undone.\n{self._state()}"

    def measure(self) -> str:
        """Scores the present schedule. Every call uses up one of the episode's measurements.

        Returns:
            The measured or predicted time, and the reward.
        """
        if not self._measurements_left:
            return f"Refused: no measurements are left, of {self._budget}. The reward is final."
        self._measurements_left -= 1
        candidate = _candidate(self._space, self._now.schedule)
        is_repeat = (key := self._key(candidate)) in self._outcomes
        if not is_repeat:
            (self._outcomes[key],) = self._scorer.score([Ending(self._space, candidate, self._rng)])
            if self._scorer.measurements:
                measurer().hold(self)
        repeat = "This kernel has been scored before, and its result stands.\n" * is_repeat
        left = counted(self._measurements_left, "measurement")
        result = _result(self._outcomes[key])
        return f"{repeat}{result}\nBest reward: {self.reward:.3f}. {left} left."

    @property
    def reward(self) -> float:
        """The highest reward that `measure` has given in this episode, or 0. It times nothing."""
        return best.reward if (best := self.best) else 0.0

    @property
    def best(self) -> Outcome | None:
        """The outcome behind `reward`, with its `schedule` and times. `None` if none has worked."""
        working = [each for each in self._outcomes.values() if math.isfinite(each.seconds)]
        return min(working, key=lambda each: each.seconds, default=None)

    @property
    def schedule(self) -> Schedule:
        """A copy of the schedule as it is now."""
        return self._now.schedule.copy()

    @property
    def measurements_left(self) -> int:
        """How often `measure` may still be called in this episode."""
        return self._measurements_left

    @property
    def _now(self) -> Progress:
        return self._history[-1]

    def _key(self, candidate: Candidate) -> object:
        """Timing is noisy, so schedules that lower to the same code must share one result."""
        if self._scorer.mode != "model" and candidate.rejection is None:
            with suppress(Error):  # the measurement meets it again, and reports it
                return lowered(candidate.schedule, self._target).fingerprint
        return schedule_key(candidate)

    def _state(self) -> str:
        moves = counted(self._now.game().moves_left, "move")
        left = f"{moves} and {counted(self._measurements_left, 'measurement')} left."
        return f"Loop nest:\n{self._now.schedule}\n{left}"

    def _refusal(self, error: Refused) -> str:
        game = self._now.game()
        if game.moves_left:
            moves = legal_moves(game.position, error.stage, error.primitive, self._now.variables)
            advice = f"Some legal calls:\n{moves}"
        else:
            advice = "No moves are left. You can still undo or measure."
        return f"Refused: {error}.\nNothing has changed. {advice}"
