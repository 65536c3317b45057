"""`tune`: runs an agent against the hardware, and returns the fastest kernel that it finds."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property

from metaschedule.agents import Agent, Search, as_agent
from metaschedule.codegen.compiler import build
from metaschedule.codegen.errors import Error, whole_number
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.workload import Workload, as_workload
from metaschedule.codegen.schedule.schedule import Schedule
from metaschedule.codegen.target import Target
from metaschedule.cost_model.cluster.client import Cluster
from metaschedule.cost_model.database import Database
from metaschedule.cost_model.machines import Local, Machines
from metaschedule.cost_model.measure import NoKernelError
from metaschedule.cost_model.model import ModelSource, as_cost_model
from metaschedule.cost_model.records import Record
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.trials import Proposer, Trial, measure_all

FINALISTS, FINALIST_MARGIN = 8, 1.25


@dataclass(frozen=True)
class TuneResult:
    """`seconds` is the winner's time when the finalists were timed again, in turns."""

    best: Record
    seconds: float
    history: list[Record]  # an entry a trial, earlier runs' first
    new_trials: int
    queries: int

    @property
    def workload(self) -> Workload:
        return self.best.workload

    @property
    def schedule(self) -> Schedule:
        return self.best.schedule

    @cached_property
    def kernel(self) -> Kernel:
        return build(self.schedule, self.best.target)

    @property
    def gflops(self) -> float:
        return self.workload.flops / self.seconds / 1e9

    @property
    def failures(self) -> dict[str, int]:
        """How many trials failed, by cause."""
        return dict(Counter(record.status for record in self.history if not record.ok))

    def __str__(self) -> str:
        return "\n".join([
            str(self.schedule),
            "",
            f"workload  {self.workload} on {self.best.target}",
            f"best      {self.seconds * 1e6:,.2f} µs, {self.gflops:,.1f} GFLOP/s",
            f"trials    {len(self.history)}, of which {self.new_trials} are new",
            f"failures  {_causes(self.history) or 'none'}",
        ])  # fmt: skip

    def __repr__(self) -> str:
        return f"<TuneResult of {self.workload}: {self.seconds:.3g} s, {len(self.history)} trials>"


def _causes(history: Sequence[Record]) -> str:
    failed = [record for record in history if not record.ok]
    examples = {record.status: record.detail for record in reversed(failed)}
    counts = Counter(record.status for record in failed).most_common()
    return "; ".join(f"{count} {status} ({examples[status]})" for status, count in counts)


def machines_for(target: Target | str, ray: str | None) -> Machines:
    return Local(target) if ray is None else Cluster(ray, target)


def run_trials(
    search: Search,
    agent: Agent,
    database: Database | None,
    on_trial: Callable[[], object],
    machines: Machines | None = None,
) -> None:
    """Measures what the agent proposes, until the trials are spent or it has no more."""
    proposer = Proposer(search, agent)

    def take() -> Trial | None:
        return proposer.take() if search.trials_left and proposer.is_ready else None

    measure_all(take, machines or Local(search.space.target), database, lambda _: on_trial())


def winner_of(
    history: Sequence[Record],
    machines: Machines,
    database: Database | None = None,
    finalists: int = FINALISTS,
    seconds_each: float = 0.1,
) -> Record:
    """The best of many noisy times is partly luck, so the leaders run again, longer."""
    left = sorted((r for r in history if r.ok), key=lambda r: min(r.seconds, r.retimed or math.inf))
    while left:
        close = [r for r in left[:finalists] if r.seconds <= FINALIST_MARGIN * left[0].seconds]
        times = machines.compare([record.schedule for record in close], seconds_each)
        passed = [(record, time) for record, time in zip(close, times, strict=True) if time.ok]
        for record, time in passed:
            record.retimed = time.seconds
            if database:
                database.save_retimed(record)
        if passed:
            winner = min(passed, key=lambda each: each[1].seconds)[0]
            if database:
                database.save_winner(winner, history)
            return winner
        left = [record for record in left if record not in close]
    if database:
        database.save_winner(None, history)
    causes = _causes(history) or "the kernels failed when they were timed again"
    raise NoKernelError(f"none of {len(history)} trials gave a working kernel: {causes}")


def result_of(
    search: Search, earlier: int, machines: Machines, database: Database | None
) -> TuneResult:
    """`earlier` of its trials came from the database."""
    history = search.history
    winner = winner_of(history, machines, database if database and database.is_writable else None)
    assert winner.retimed is not None
    return TuneResult(winner, winner.retimed, history, len(history) - earlier, search.queries)


@contextmanager
def handing_over(history: list[Record], database: Database | None) -> Iterator[None]:
    """Whatever ends a search early carries its trials."""
    try:
        yield
    except (KeyboardInterrupt, Error) as stop:
        vars(stop)["history"] = history
        if database and (kept := sum(record.id is not None for record in history)):
            stop.add_note(f"{kept} finished trials are in {database.path}")
        raise


def tune(
    workload: Workload | str,
    trials: int = 256,
    agent: Agent | str = "evolution",
    target: Target | str = "cpu",
    seed: int = 0,
    rules: Rules = "default",
    cost_model: ModelSource = "pretrained",
    queries: int | None = None,
    database: str | os.PathLike[str] | None = None,
    on_trial: Callable[[Sequence[Record]], object] | None = None,
    ray: str | None = None,
) -> TuneResult:
    """Searches for a fast schedule.

    Args:
        trials: how many candidates go to the hardware, whatever comes of them. Those already in
            `database` count. The search ends sooner if the space has no more.
        agent: `"random"`, `"evolution"`, `"annealing"`, `"mcts"`, `"ppo"`, a policy file's path,
            or an object with `propose(search)`.
        cost_model: `"pretrained"`, `"cold"`, a path, or a model object.
        queries: the most candidates that the model may score.
        database: an SQLite file that gets each trial as it finishes, and that a run resumes from.
        on_trial: called with the history, at the start and after each trial.
        ray: a Ray cluster's address, or `"auto"`. Its nodes compile and measure, and `target`
            then means theirs.

    If Ctrl-C or an `Error` ends the search, the exception's `history` has the trials so far.
    """
    workload = as_workload(workload)
    trials, seed = whole_number("trials", trials), whole_number("seed", seed, least=0)
    queries = None if queries is None else whole_number("queries", queries, least=0)
    searcher, report = as_agent(agent), on_trial or (lambda _: None)
    with closing(machines_for(target, ray)) as machines:
        space = Space(workload, machines.target, rules)
        machines.require_measurable(workload)
        model = as_cost_model(cost_model, space.target)
        store = None if database is None else Database(database, machine=machines.kind)
        earlier = store.records(workload, space.target) if store else []
        if store and len(earlier) < trials:
            store.require_writable()
        search = Search(space, model, trials, queries, [seed, len(earlier)])
        for record in earlier:
            search.add(record)
        report(search.history)
        with handing_over(search.history, store):
            run_trials(search, searcher, store, lambda: report(search.history), machines)
            result = result_of(search, len(earlier), machines, store)
    if model is cost_model:  # the caller keeps it, so it should have the last trials too
        search.teach_model()
    return result
