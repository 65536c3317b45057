"""`tune`: runs an agent against the hardware, and returns the fastest kernel that it finds."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from metaschedule.agents import Agent, Search, as_agent
from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import Error, InputError, whole_number
from metaschedule.common.formatting import printable
from metaschedule.cost_model.measuring.cluster.client import Cluster
from metaschedule.cost_model.measuring.machines import Local, Machines, measure_each
from metaschedule.cost_model.measuring.measure import NoKernelError, measurer
from metaschedule.cost_model.measuring.retakes import retake
from metaschedule.cost_model.model import ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database, LostDatabaseError
from metaschedule.cost_model.records.history import best_of, doubtful, surest_seconds
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.search.trials import Proposer, Trial, measure_all
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.workloads.compiling import Schedule, build
from metaschedule.workloads.names import as_workload

FINALISTS, FINALIST_MARGIN = 8, 1.25


@dataclass(frozen=True)
class TuneResult:
    """`seconds` is the winner's time when the finalists were timed again, interleaved.

    If other work on the machine disturbed that timing, it is the time of the winner's own trial.
    `disturbed` says whether that one was disturbed too.
    """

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
    def disturbed(self) -> bool:
        """Whether `seconds` is unreliable, because the machine was busy whenever it was taken."""
        return self.best.disturbed

    @property
    def disturbed_trials(self) -> int:
        """How many trials have a time that is marked as disturbed."""
        return sum(record.disturbed for record in self.history)

    @property
    def fastest_trial_seconds(self) -> float:
        """The least time of any trial, which the progress bar shows. It is partly luck."""
        return min(record.seconds for record in self.history)

    def _origin(self) -> str:
        """Where `seconds` comes from, and why the progress bar's best is another figure."""
        if self.disturbed:
            return "disturbed by other work on the machine, so the true time is probably shorter"
        if not self.best.retimed:
            return "from its trial alone; other work disturbed the longer timing of the finalists"
        return (
            "from a second, longer timing of the finalists; the fastest trial's "
            f"{self.fastest_trial_seconds * 1e6:,.2f} µs was the luckiest of many short ones"
        )

    @property
    def failures(self) -> dict[str, int]:
        """How many trials failed, by cause."""
        return dict(Counter(record.status for record in self.history if not record.ok))

    @printable
    def __str__(self) -> str:
        return "\n".join([
            str(self.schedule),
            "",
            f"workload  {self.workload} on {self.best.target}",
            f"best      {self.seconds * 1e6:,.2f} µs, {self.gflops:,.1f} GFLOP/s",
            f"timing    {self._origin()}",
            f"trials    {len(self.history)}, of which {self.new_trials} are new",
            f"failures  {_causes(self.history) or 'none'}",
            *disturbance_lines([self]),
        ])  # fmt: skip

    def __repr__(self) -> str:
        return f"<TuneResult of {self.workload}: {self.seconds:.3g} s, {len(self.history)} trials>"


def disturbance_lines(results: Sequence[TuneResult]) -> list[str]:
    """What a summary says of disturbed times: nothing, if there are none that matter."""
    count = sum(len(doubtful(each.history)) for each in results)
    advice = "run again on a calm machine, with a database, to take them again"
    return [f"disturbed {count} of the trials' times; {advice}"] if count else []


def _causes(history: Sequence[Record]) -> str:
    failed = [record for record in history if not record.ok]
    examples = {record.status: record.detail for record in reversed(failed)}
    counts = Counter(record.status for record in failed).most_common()
    return "; ".join(f"{count} {status} ({examples[status]})" for status, count in counts)


def machines_for(target: Target | str, ray: str | None) -> Machines:
    if ray is not None:
        return Cluster(ray, target)
    measurer().hold(machine := Local(target))
    return machine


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


def retake_trials(search: Search, machines: Machines, database: Database | None) -> list[Record]:
    """Takes a search's disturbed times again, if the machine is calm. Returns the records that are
    now clean."""
    store = database if database and database.is_writable else None
    corrected = retake(doubtful(search.history), partial(measure_each, machines), store)
    search.reconsider(corrected)
    return corrected


def winner_of(
    history: Sequence[Record],
    machines: Machines,
    database: Database | None = None,
    finalists: int = FINALISTS,
    seconds_each: float = 0.1,
    beaten: Container[int | None] = (),
) -> Record:
    """The best of many noisy times is partly luck, so the leaders run again, longer.

    `beaten` has the ids of the trials that an earlier search passed over. If that left only its
    winner, the winner is checked and stands. A disturbed timing of the leaders decides nothing.
    """
    left = sorted((r for r in history if r.ok), key=lambda r: min(r.seconds, r.retimed or math.inf))
    standing = [record for record in left if record.id not in beaten]
    settled = best_of(standing) if all(record.retimed for record in standing) else None
    if settled and machines.check(settled.schedule).ok:
        return settled
    while left:
        close = [r for r in left[:finalists] if r.seconds <= FINALIST_MARGIN * left[0].seconds]
        times = machines.compare([record.schedule for record in close], seconds_each)
        passed = [(record, time) for record, time in zip(close, times, strict=True) if time.ok]
        is_clean = not any(time.disturbed for time in times)
        for record, time in passed:
            if record.correct(time) and database:
                database.save_corrected(record)
            if is_clean:
                record.retimed = time.seconds
                if database:
                    database.save_retimed(record)
        failed = [record for record, time in zip(close, times, strict=True) if not time.ok]
        left = [record for record in left if record not in failed]
        if not passed:
            continue
        winner, rivals = min(passed, key=lambda each: each[1].seconds)[0], history
        if not is_clean:
            winner = best_of([record for record in left if record in standing]) or winner
            rivals = [record for record in history if record not in left]
        if database:
            database.save_winner(winner, rivals)
        return winner
    if database:
        database.save_winner(None, history)
    causes = _causes(history) or "the kernels failed when they were timed again"
    raise NoKernelError(f"none of {len(history)} trials gave a working kernel: {causes}")


def result_of(
    search: Search, earlier: int, machines: Machines, database: Database | None
) -> TuneResult:
    """`earlier` of its trials came from the database."""
    history, beaten = search.history, database.beaten(search.history) if database else set()
    beaten -= {record.id for record in retake_trials(search, machines, database)}
    store = database if database and database.is_writable else None
    winner = winner_of(history, machines, store, beaten=beaten)
    return TuneResult(
        winner, surest_seconds(winner), history, len(history) - earlier, search.queries
    )


@contextmanager
def handing_over(history: list[Record], database: Database | None) -> Iterator[None]:
    """Whatever ends a search early carries its trials, and says where they are stored.

    If the database is lost they are written to a new one.
    """
    try:
        yield
    except (KeyboardInterrupt, Error) as stop:
        vars(stop)["history"] = history
        if database and history:
            if isinstance(stop, LostDatabaseError) or not database.path.exists():
                stop.add_note(_rescued(history, database))
            elif kept := sum(record.id is not None for record in history):
                stop.add_note(f"{kept} finished trials are in {database.path}")
        raise


def _rescued(history: Sequence[Record], database: Database) -> str:
    try:
        path = database.rescue(history)
    except InputError as error:
        return f"{len(history)} finished trials could not be saved elsewhere: {error}"
    return f"{len(history)} finished trials were saved to {path}; give that database to resume"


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
        earlier = store.resume([workload], space.target) if store else []
        if store and len(earlier) < trials:
            store.require_writable()
        search = Search(space, model, trials, queries, [seed, len(earlier)])
        for record in earlier:
            search.add(record)
        report(search.history)
        with handing_over(search.history, store):
            if search.trials_left:
                retake_trials(search, machines, store)
            run_trials(search, searcher, store, lambda: report(search.history), machines)
            result = result_of(search, len(earlier), machines, store)
    if model is cost_model:  # the caller keeps it, so it should have the last trials too
        search.teach_model()
    return result
