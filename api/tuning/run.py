"""The set-up and the steps that `tune`, `tune_tasks` and `collect` share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from metaschedule.agents import Search
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import Error, InputError
from metaschedule.common.files import PathLike
from metaschedule.cost_model.measuring.cluster.client import Cluster
from metaschedule.cost_model.measuring.machines import Local, Machines, measure_each
from metaschedule.cost_model.measuring.measure import measurer
from metaschedule.cost_model.measuring.retakes import retake
from metaschedule.cost_model.model import CostModel, ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database, LostDatabaseError
from metaschedule.cost_model.records.history import RELAXED_RULES, surest_seconds, worth_retiming
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.search.trials import Trial, measure_all
from metaschedule.envs.space.presets import Rules, RuleSet, as_rule_set
from metaschedule.tuning.finalists import winner_of
from metaschedule.tuning.results import TuneResult

OnTrial: TypeAlias = Callable[[Sequence[Record]], object]


@contextmanager
def open_run(
    workloads: Sequence[Workload],
    target: Target | str,
    rules: Rules,
    cost_model: ModelSource,
    database: PathLike | None,
    ray: str | None = None,
    hints: bool = True,
) -> Iterator[TuningRun]:
    """Checks a run's settings and loads its earlier trials. The machines close with the block."""
    machines: Machines = Local(target) if ray is None else Cluster(ray, target)
    with closing(machines):
        if ray is None:
            measurer().hold(machines)
        rules = as_rule_set(rules, machines.target, hints)
        for workload in workloads:
            machines.require_measurable(workload)
        model = as_cost_model(cost_model, machines.target)
        store = None if database is None else Database(database, machine=machines.kind)
        earlier = (
            store.resume(dict.fromkeys(workloads), machines.target, rules.is_relaxed)
            if store
            else []
        )
        yield TuningRun(machines, rules, model, model is cost_model, store, earlier, earlier.copy())


@dataclass(frozen=True)
class TuningRun:
    """The machines, the cost model and the database of one call, and its trials so far."""

    machines: Machines
    rules: RuleSet
    model: CostModel
    caller_keeps_model: bool
    database: Database | None
    earlier: list[Record]  # the trials that came from the database
    history: list[Record]  # those, and then the new ones

    @property
    def target(self) -> Target:
        return self.machines.target

    @property
    def writable_database(self) -> Database | None:
        return self.database if self.database and self.database.is_writable else None

    @contextmanager
    def keeping_trials(self) -> Iterator[None]:
        """Gives an exception that ends the run its `history`, and a note of where that is stored.

        If the database has been lost, the trials are written to a new one.
        """
        history, database = self.history, self.database
        try:
            yield
        except (KeyboardInterrupt, Error) as stop:
            vars(stop)["history"] = history
            if database and history:
                if isinstance(stop, LostDatabaseError) or not database.path.exists():
                    stop.add_note(_rescue(history, database))
                elif kept := sum(record.id is not None for record in history):
                    stop.add_note(f"{kept} finished trials are in {database.path}")
            raise

    @contextmanager
    def searching(
        self,
        searches: Sequence[Search],
        trials_left: int,
        take: Callable[[], Trial | None],
        on_trial: OnTrial | None,
    ) -> Iterator[None]:
        """Measures the trials that `take` gives. The block then collects the results."""
        report = on_trial or (lambda _: None)

        def keep(record: Record) -> None:
            self.history.append(record)
            if self.database:
                self.database.add(record)
            report(self.history)

        if self.database and trials_left:
            self.database.require_writable()
        report(self.history)
        with self.keeping_trials():
            for search in searches if trials_left else ():
                self._retake_disturbed(search)
            measure_all(take, self.machines, keep)
            yield
        if self.caller_keeps_model:
            searches[0].teach_model()  # the searches share the records that it has yet to learn

    def _retake_disturbed(self, search: Search) -> list[Record]:
        measure = partial(measure_each, self.machines)
        corrected = retake(worth_retiming(search.history), measure, self.writable_database)
        search.reconsider(corrected)
        return corrected

    def result(self, search: Search) -> TuneResult:
        """Chooses a search's winner, or raises `NoKernelError`."""
        history = search.history
        beaten = self.database.beaten(history) if self.database else set()
        beaten -= {record.id for record in self._retake_disturbed(search)}
        winner = winner_of(history, self.machines, self.writable_database, beaten=beaten)
        if winner.rules == RELAXED_RULES != self.rules.name and (store := self.writable_database):
            store.save_unrelaxed(winner)
        new = len(history) - sum(each.workload == search.space.workload for each in self.earlier)
        return TuneResult(winner, surest_seconds(winner), history, new, search.queries)


def _rescue(history: Sequence[Record], database: Database) -> str:
    try:
        path = database.rescue(history)
    except InputError as error:
        return f"{len(history)} finished trials could not be saved elsewhere: {error}"
    return f"{len(history)} finished trials were saved to {path}; give that database to resume"
