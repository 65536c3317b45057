"""Who takes part in a comparison, and one run of one of them."""

from __future__ import annotations

import copy
import hashlib
import os
import pkgutil
import runpy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metaschedule.agents import PPO, Agent, Search, as_agent
from metaschedule.agents.rounds import InRounds
from metaschedule.codegen.errors import InputError
from metaschedule.cost_model.machines import Local
from metaschedule.cost_model.measure import MeasurementError, NoKernelError, measurer
from metaschedule.cost_model.model import CostModel, ModelSource
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.space import Space
from metaschedule.tuning import run_trials, winner_of

FINISHED, RAISED, OVERSPENT, NO_KERNEL = "ok", "raised", "overspent", "no_kernel"
FINALISTS, FINALIST_SECONDS = 4, 0.02


@dataclass(frozen=True)
class Entrant:
    """An agent with a cost model or a budget of its own. None means the comparison's.

    `agent` is whatever `tune` takes, or a class or function that makes one for each run.
    """

    agent: Any
    cost_model: ModelSource | None = None
    trials: int | None = None
    queries: float | None = None  # `math.inf` for no limit

    @staticmethod
    def parse(text: str) -> Entrant:
        """`AGENT` or `AGENT@MODEL`. An agent may also be `module:name` or `file.py:name`."""
        agent, _, model = (part.strip() for part in text.partition("@"))
        source, colon, name = agent.rpartition(":")
        if not colon or os.path.exists(agent):
            return Entrant(agent, model or None)
        try:
            if source.endswith(".py"):
                return Entrant(runpy.run_path(source)[name], model or None)
            return Entrant(pkgutil.resolve_name(agent), model or None)
        except Exception as error:
            raise InputError(f"cannot load the agent {agent}: {error!r}") from None

    def maker(self) -> Callable[[], Agent]:
        given = self.agent
        if isinstance(given, type) or (callable(given) and not hasattr(given, "propose")):
            return lambda: as_agent(given())
        agent = as_agent(given)
        return lambda: agent


def agent_digest(given: Any) -> str:
    """Changes with a built-in agent's settings or policy, or with the file of a user's."""
    agent = as_agent(given) if isinstance(given, str | os.PathLike) else given
    parts: list[object] = [getattr(agent, "__qualname__", type(agent).__qualname__)]
    if isinstance(agent, InRounds):
        parts.append(agent)
    if isinstance(agent, PPO):
        parts += [each.tobytes() for each in agent.policy.layers.values()]
    if code := getattr(getattr(agent, "propose", agent), "__code__", None):
        source = Path(code.co_filename)
        parts.append(source.read_bytes() if source.is_file() else code.co_code)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass
class Run:
    """One entrant's search on one workload, with one seed."""

    agent: str
    seed: int
    status: str
    detail: str
    trials: list[float | None]  # each one's seconds; None where it failed
    predicted: list[float | None]  # the same, by the model that the run began with
    queries: int
    wall_seconds: float
    trace: str | None = None  # of the winner
    seconds: float | None = None  # the winner's, when it was timed in turns with the other runs'
    digest: str = ""  # of the agent and its model


def run(
    label: str, make: Callable[[], Agent], space: Space, model: CostModel, trials: int,
    queries: int | None, seed: int,
) -> Run:  # fmt: skip
    """Whatever the agent does wrong is the run's status."""
    # Workloads that ask alike must not get the same luck.
    seeds = [seed, int(space.workload.key[:8], 16)]
    search = Search(space, model, trials, queries, seeds)
    history, status, detail, trace = search.history, FINISHED, "", None
    measurer().forget()
    start, sent, guesses = time.perf_counter(), measurer().kernels, list[float]()
    try:
        search = Search(space, copy.deepcopy(model), trials, queries, seeds)
        history = search.history
        run_trials(search, make(), None, lambda: None)
        timed = [Candidate(r.schedule, r.target, r.decisions) for r in history if r.ok]
        guesses = list(map(float, model.predict(timed))) if timed else []
    except (Exception, SystemExit) as error:
        if type(error) is MeasurementError:
            raise  # the machine's fault
        status, detail = RAISED, f"{type(error).__name__}: {error}".partition("\n")[0]
    wall, sent = time.perf_counter() - start, measurer().kernels - sent
    if search.overspent:
        status, detail = OVERSPENT, f"it asked for more than its {queries} queries"
    elif sent > trials:
        status, detail = OVERSPENT, f"it timed {sent} kernels, and had {trials} trials"
    if status == FINISHED:
        try:
            trace = winner_of(history, Local(space.target), None, FINALISTS, FINALIST_SECONDS).trace
        except NoKernelError as error:
            status, detail = NO_KERNEL, str(error)
    predicted = [guesses.pop(0) if record.ok and guesses else None for record in history]
    seconds = [record.seconds if record.ok else None for record in history]
    return Run(label, seed, status, detail, seconds, predicted, search.queries, wall, trace)
