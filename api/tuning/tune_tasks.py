"""`tune_tasks`: spends one budget on a model's tasks, where its total time should fall most."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from metaschedule.agents import Agent, as_agent
from metaschedule.agents.allocation import Allocator, as_allocator
from metaschedule.codegen.target import Target
from metaschedule.common.errors import whole_number
from metaschedule.common.formatting import printable
from metaschedule.cost_model.measuring.measure import NoKernelError
from metaschedule.cost_model.model import ModelSource, as_cost_model
from metaschedule.cost_model.records.database import Database
from metaschedule.cost_model.records.record import Record
from metaschedule.envs.search.budget import Budget, checked_trials
from metaschedule.envs.search.task_table import task_table, total_seconds
from metaschedule.envs.search.trials import measure_all
from metaschedule.envs.space.presets import Rules, as_rule_set
from metaschedule.tuning.tune import (
    TuneResult,
    disturbance_lines,
    handing_over,
    machines_for,
    result_of,
    retake_trials,
)
from metaschedule.workloads.tasks import Task, Tasks, as_tasks, name_of

_RETIMED = (
    "from second, longer timings of the finalists; the progress bar adds up the luckiest short ones"
)
_DISTURBED = "disturbed by other work on the machine, so the true total is probably shorter"


@dataclass(frozen=True)
class TasksResult:
    """`results` has an entry for each of `tasks`: None where no kernel worked."""

    name: str
    target: Target
    tasks: list[Task]
    results: list[TuneResult | None]
    failed: dict[Task, str]  # the causes, for the tasks with no kernel
    history: list[Record]  # of all the tasks, earlier runs' first
    new_trials: int
    queries: int

    @property
    def seconds(self) -> float:
        """The winners' times, each as often as its task runs. Infinite if any task has none."""
        pairs = zip(self.tasks, self.results, strict=True)
        return sum(task.count * (each.seconds if each else math.inf) for task, each in pairs)

    @property
    def disturbed(self) -> bool:
        """Whether `seconds` is unreliable, because the machine was busy when a winner was timed."""
        return any(each.disturbed for each in self.results if each)

    @printable
    def __str__(self) -> str:
        times = [each.seconds if each else math.inf for each in self.results]
        lacking = f", without the {len(self.failed)} that have no kernel" * bool(self.failed)
        total = total_seconds(self.tasks, times)
        return "\n".join([
            task_table(self.tasks, times, self.history),
            "",
            f"tasks     {len(self.tasks)} of {self.name}, on {self.target}",
            f"in all    {total * 1e6:,.2f} µs{lacking}",
            f"timing    {_DISTURBED if self.disturbed else _RETIMED}",
            f"trials    {len(self.history)}, of which {self.new_trials} are new",
            *(f"failed    {task.workload}: {cause}" for task, cause in self.failed.items()),
            *disturbance_lines([each for each in self.results if each]),
        ])  # fmt: skip

    def __repr__(self) -> str:
        return f"<TasksResult of {self.name}: {self.seconds:.3g} s, {len(self.history)} trials>"


def tune_tasks(
    tasks: Tasks,
    trials: int = 2000,
    agent: Agent | str = "evolution",
    target: Target | str = "cpu",
    seed: int = 0,
    rules: Rules = "default",
    cost_model: ModelSource = "pretrained",
    queries: int | None = None,
    database: str | os.PathLike[str] | None = None,
    on_trial: Callable[[Sequence[Record]], object] | None = None,
    ray: str | None = None,
    allocator: Allocator | str = "gain",
) -> TasksResult:
    """Searches for a fast schedule of each task. The other arguments are `tune`'s, and its
    budgets are for all the tasks together.

    Args:
        tasks: what `tasks_from_onnx` returns, or a list of tasks, workloads, or pairs of a
            workload and how often it runs. Equal workloads become one task.
        allocator: `"gain"`, `"round-robin"`, or a policy for `MetaScheduleTasks-v0`: a function
            from its observation to its action.

    If Ctrl-C or an `Error` ends the search, the exception's `history` has the trials so far.
    """
    members = as_tasks(tasks)
    trials, seed = checked_trials(trials, members), whole_number("seed", seed, least=0)
    queries = None if queries is None else whole_number("queries", queries, least=0)
    searcher, policy, name = as_agent(agent), as_allocator(allocator), name_of(tasks, members)
    report = on_trial or (lambda _: None)
    with closing(machines_for(target, ray)) as machines:
        target = machines.target
        rules, model = as_rule_set(rules, target), as_cost_model(cost_model, target)
        for task in members:
            machines.require_measurable(task.workload)
        store = None if database is None else Database(database, machine=machines.kind)
        stored = store.resume([task.workload for task in members], target) if store else []
        history = stored.copy()
        budget = Budget(members, target, rules, searcher, model, trials, queries, seed, history)
        if store and budget.left:
            store.require_writable()
        if store and store.is_writable:
            store.save_tasks(name, [(task.workload, task.count) for task in members])

        def note(record: Record) -> None:
            history.append(record)
            report(history)

        earlier = [len(search.history) for search in budget.searches]
        results: list[TuneResult | None] = []
        failed: dict[Task, str] = {}
        report(history)
        with handing_over(history, store):
            for search in budget.searches if budget.left else ():
                retake_trials(search, machines, store)
            measure_all(lambda: budget.take(policy, machines.room), machines, store, note)
            for task, search, count in zip(members, budget.searches, earlier, strict=True):
                try:
                    results.append(result_of(search, count, machines, store))
                except NoKernelError as error:
                    results.append(None)
                    failed[task] = str(error)
            if not any(results):
                raise NoKernelError(
                    f"no task has a kernel; {members[0].workload}: {failed[members[0]]}"
                )
    if model is cost_model:  # the caller keeps it, so it should have the last trials too
        budget.searches[0].teach_model()
    new_trials = len(history) - len(stored)
    return TasksResult(name, target, members, results, failed, history, new_trials, budget.queries)
