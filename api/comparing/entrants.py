"""The entrants of a comparison, and how one run of an entrant is made and accounted for."""

from __future__ import annotations

import copy
import os
import pkgutil
import runpy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import numpy as np
from msgspec import Meta

from metaschedule.agents import AGENTS, Agent, RandomSearch, Search, as_agent
from metaschedule.agents.actor import is_policy
from metaschedule.common.documents import Count, Document, Text, dumps
from metaschedule.common.errors import InputError
from metaschedule.cost_model import usage
from metaschedule.cost_model.measuring.machines import Local
from metaschedule.cost_model.measuring.measure import MeasurementError, NoKernelError, measurer
from metaschedule.cost_model.model import CostModel, ModelSource
from metaschedule.cost_model.records.record import MAX_SECONDS, Measurable
from metaschedule.cost_model.records.stored import Seconds, SecondsOrZero
from metaschedule.envs.search.trials import Proposer, measure_all
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space
from metaschedule.envs.tables.space import TableSpace
from metaschedule.envs.tables.stand_ins import TableMachine
from metaschedule.envs.task_machines import PredictingMachine
from metaschedule.tuning.finalists import failure_causes, winner_of

Status = Literal["ok", "raised", "overspent", "no_kernel"]
FINISHED, RAISED, OVERSPENT, NO_KERNEL = get_args(Status)
FINALISTS, FINALIST_SECONDS = 4, 0.02
_Prediction = float | Annotated[int, Meta(ge=1, le=int(MAX_SECONDS))]  # a user's model may give NaN


def imported(agent: str) -> Any:
    """The object that `module:name` or `file.py:name` stands for. Any other text stays text."""
    source, colon, name = agent.strip().rpartition(":")
    if not colon or os.path.exists(agent):
        return agent
    try:
        if source.endswith(".py"):
            return runpy.run_path(source)[name]
        return pkgutil.resolve_name(agent.strip())
    except Exception as error:
        raise InputError(f"cannot load the agent {agent}: {error!r}") from None


@dataclass(frozen=True)
class Entrant:
    """An agent in a comparison, with a cost model or a budget of its own.

    Attributes:
        agent: Whatever `tune` takes as an agent, or else a class, or a function with no arguments,
            that makes one for each run.
        cost_model: The agent's cost model, or None for the comparison's.
        trials: How many schedules a run may measure, or None for the comparison's budget.
        queries: How many predictions a run may ask for, or None likewise; `math.inf` for no limit.
    """

    agent: Any
    cost_model: ModelSource | None = None
    trials: int | None = None
    queries: float | None = None

    @staticmethod
    def parse(text: str) -> Entrant:
        """Reads an entrant as the command line spells it.

        Args:
            text: `AGENT` or `AGENT@MODEL`. An agent is a built-in one's name, a policy's path,
                `module:name` or `file.py:name`. The last two run that module's code.

        Returns:
            An entrant with the comparison's budgets.

        Raises:
            InputError: The module, the file or the name in it cannot be loaded.
        """
        agent, _, model = (part.strip() for part in text.partition("@"))
        return Entrant(imported(agent), model or None)

    @property
    def is_random(self) -> bool:
        """Whether it is the built-in random search."""
        given = self.agent
        maker = AGENTS.get("".join(given.split()).lower()) if isinstance(given, str) else given
        return RandomSearch in (maker, type(given))

    def maker(self) -> Callable[[], Agent]:
        """Returns a function that gives each run its agent: a new one if `agent` makes agents."""
        given = self.agent
        is_agent = hasattr(given, "propose") or is_policy(given)
        if isinstance(given, type) or (callable(given) and not is_agent):
            return lambda: as_agent(given())
        agent = as_agent(given)
        return lambda: agent


class Run(Document):
    """One entrant's search on one workload, with one seed. A comparison's folder stores these."""

    agent: Text
    seed: Count
    status: Status
    detail: Text  # the cause of a failure
    # Each trial's time. It is None if the trial failed, or if the agent measured it by itself.
    trials: Annotated[list[Seconds | None], Meta(max_length=1_000_000)]
    predicted: list[_Prediction | None]  # for each trial, by the model that the run began with
    queries: Count
    wall_seconds: SecondsOrZero  # 0 with predicted times, and simulated on a table
    trace: Text | None  # of the winner; on a table, its decisions
    seconds: Seconds | None  # the winner's time, interleaved with the other runs' winners
    digest: Text  # of the agent, its cost model and the rules
    search_disturbed: bool = False  # other work disturbed a timing, which may have misled the agent
    seconds_disturbed: bool = False  # other work disturbed the timing that gave `seconds`
    times: Literal["measured", "predicted", "table"] = "measured"  # what `trials` and `seconds` are

    @property
    def disturbed(self) -> bool:
        """Whether the run's figures are spoiled by other work on the machine."""
        return self.search_disturbed or self.seconds_disturbed


class _Trials(Local):
    """Measures a run's trials, so that the meter is left with the kernels that the agent times."""

    def send(self, number: int, candidate: Measurable, rival: float) -> None:
        with usage.exempt():
            super().send(number, candidate, rival)


class _PredictedTrials(_Trials, PredictingMachine):
    pass


class _TableTrials(_Trials, TableMachine):
    pass


def run(
    label: str, make: Callable[[], Agent], space: Space, model: CostModel, trials: int,
    queries: int | None, seed: int, digest: str = "", judge: CostModel | None = None,
    noise: bool = False,
) -> Run:  # fmt: skip
    """Makes one run. An agent's error or overspending is not raised, but becomes its status.

    If there is a `judge`, its predictions stand in for measurements, and nothing is timed. Nor is
    anything on a table, where the agent sees recorded timings if there is `noise`, and the run is
    judged by the true times.
    """
    # The workload is part of the seed, or similar workloads would get the same random choices.
    seeds = [seed, int(space.workload.key[:8], 16)]
    search = Search(space, model, trials, queries, seeds)
    status, detail, winner = FINISHED, "", None
    machine = _PredictedTrials(space.target, judge) if judge else _Trials(space.target)
    table = None
    if isinstance(space, TableSpace):
        draws = np.random.default_rng([*seeds, 1]) if noise else None
        machine = table = _TableTrials(space, draws)
    measurer().forget()
    disturbances = measurer().disturbances
    start, guesses = time.perf_counter(), list[float]()
    # How many kernels the agent has timed by itself: in all, and before each trial.
    own_kernels, own_before = 0, list[int]()

    def after_trial(_: object) -> None:
        meter.collect()
        own_before.append(meter.kernels)

    try:
        search = Search(space, copy.deepcopy(model), trials, queries, seeds)
        with usage.metering(search) as meter:
            measure_all(Proposer(search, make()).take_if_due, machine, after_trial)
        own_kernels = meter.kernels
        timed = [
            space.replay(r.decisions) if table else Candidate(r.schedule, r.target, r.decisions)
            for r in search.history
            if r.ok
        ]
        with usage.exempt():
            guesses = list(map(float, model.predict(timed))) if timed and not judge else []
    except (Exception, SystemExit) as error:
        if type(error) is MeasurementError:
            raise  # the machine's fault
        status, detail = RAISED, f"{type(error).__name__}: {error}".partition("\n")[0]
    history, wall = search.history, time.perf_counter() - start
    if search.overspent or search.queries_left < 0:
        status, detail = OVERSPENT, f"it asked for more than its {queries} queries"
    elif (sent := len(history) + own_kernels) > trials:
        status, detail = OVERSPENT, f"it timed {sent} kernels, and had {trials} trials"
    if table:
        for record, true in zip(history, table.true_seconds, strict=False):
            record.seconds = true
    if status == FINISHED and (judge or table):
        if not (winner := min((r for r in history if r.ok), key=lambda r: r.seconds, default=None)):
            status, detail = NO_KERNEL, failure_causes(history) or "it proposed nothing"
    elif status == FINISHED:
        try:
            with usage.exempt():
                winner = winner_of(history, Local(space.target), None, FINALISTS, FINALIST_SECONDS)
        except NoKernelError as error:
            status, detail = NO_KERNEL, str(error)
    # The agent's own measurements take their places among the trials, so its curve pays for them.
    count = len(history) + max([own_kernels, *own_before])
    seconds: list[float | None] = [None] * count
    predicted = seconds.copy()
    for n, (record, own) in enumerate(zip(history, own_before, strict=True)):
        if record.ok:
            seconds[n + own] = record.seconds
            predicted[n + own] = guesses.pop(0) if guesses else None
    trace = (dumps(winner.decisions) if table else winner.trace) if winner else None
    made = Run(
        label, seed, status, detail, seconds, predicted, search.queries, 0, trace, None, digest
    )
    if judge or table:
        made.times = "table" if table else "predicted"
        made.seconds = winner.seconds if winner else None
        made.wall_seconds = table.clock if table else 0
    else:
        made.wall_seconds, made.search_disturbed = wall, measurer().disturbances > disturbances
    return made
