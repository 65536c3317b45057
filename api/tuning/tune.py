"""`tune` and `tune_tasks`: run an agent against the hardware, for one workload or a model."""

from __future__ import annotations

from metaschedule.agents import AgentSource, Search, as_agent
from metaschedule.agents.allocation import Allocator, as_allocator
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import whole_number
from metaschedule.common.files import PathLike
from metaschedule.cost_model.measuring.measure import NoKernelError
from metaschedule.cost_model.model import ModelSource
from metaschedule.envs.search.budget import Budget, checked_trials
from metaschedule.envs.search.search import checked_queries
from metaschedule.envs.search.trials import Proposer, Trial
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.tuning import in_model
from metaschedule.tuning.results import TasksResult, TuneResult
from metaschedule.tuning.run import OnTrial, open_run
from metaschedule.workloads.names import as_workload
from metaschedule.workloads.onnx.model_tasks import ModelTasks
from metaschedule.workloads.tasks import Task, Tasks, as_tasks, name_of


def tune(
    workload: Workload | str,
    trials: int = 256,
    agent: AgentSource = "evolution",
    target: Target | str = "cpu",
    seed: int = 0,
    rules: Rules = "default",
    cost_model: ModelSource = "pretrained",
    queries: int | None = None,
    database: PathLike | None = None,
    on_trial: OnTrial | None = None,
    ray: str | None = None,
    hints: bool = True,
) -> TuneResult:
    """Searches for a fast schedule of one workload, by measuring what an agent proposes.

    If Ctrl-C or an `Error` ends the search, the exception's `history` has the trials so far.

    Args:
        workload: A `Workload`, or its string.
        trials: How many candidates go to the hardware, failures included. Those already in
            `database` count. The search ends sooner if the space has no more.
        agent: A name in `metaschedule.agents.AGENTS`, a policy file's path, an object with
            `propose(search)`, a trained Stable-Baselines3 model, or a function from an observation
            to an action.
        target: `"cpu"`, `"cuda"`, or a frozen target that this machine can run.
        seed: Seeds the agent's random numbers.
        rules: `"default"`, `"relaxed"`, `"legacy"`, `"open"`, a list of rules or a `RuleSet`.
        cost_model: `"pretrained"`, `"cold"`, a path, or a model object. An object learns from the
            trials in place.
        queries: The most candidates that the cost model may score. By default there is no limit.
        database: An SQLite file that receives each trial as it ends. A later run resumes from it.
        on_trial: Is called with the history, at the start and after each trial.
        ray: A Ray cluster's address, or `"auto"`. Its nodes then compile and measure, and `target`
            refers to their hardware.
        hints: With `False`, the rules' weights are hidden from the agent, and sampling is uniform.

    Returns:
        The fastest kernel, its time and all the trials.

    Raises:
        InputError: An argument is invalid, or the database cannot be used.
        MeasurementError: Nothing can be measured, or no trial gave a working kernel.
    """
    workload = as_workload(workload)
    trials, seed = whole_number("trials", trials), whole_number("seed", seed, least=0)
    queries, agent = checked_queries(queries), as_agent(agent)
    with open_run([workload], target, rules, cost_model, database, ray, hints) as run:
        space, seeds = Space(workload, run.target, run.rules), [seed, len(run.earlier)]
        search = Search(space, run.model, trials, queries, seeds, run.earlier)
        take = Proposer(search, agent).take_if_due
        with run.searching([search], search.trials_left, take, on_trial):
            return run.result(search)


def tune_tasks(
    tasks: Tasks,
    trials: int = 2000,
    agent: AgentSource = "evolution",
    target: Target | str = "cpu",
    seed: int = 0,
    rules: Rules = "default",
    cost_model: ModelSource = "pretrained",
    queries: int | None = None,
    database: PathLike | None = None,
    on_trial: OnTrial | None = None,
    ray: str | None = None,
    allocator: Allocator | str = "gain",
    hints: bool = True,
) -> TasksResult:
    """Searches for a fast schedule of each of a model's tasks, within one shared budget.

    For a large ONNX model, each task's winner is the finalist that is fastest inside the model.
    If Ctrl-C or an `Error` ends the search, the exception's `history` has the trials so far.

    Args:
        tasks: What `tasks_from_onnx` returns, or a list of tasks, workloads, or pairs of a
            workload and how often it runs. Equal workloads become one task.
        trials: How many candidates go to the hardware, for all the tasks together.
        agent: As for `tune`. Its `propose` is called for each task, and the calls are interleaved.
        target: As for `tune`.
        seed: As for `tune`.
        rules: As for `tune`.
        cost_model: As for `tune`. One model learns from all the tasks.
        queries: The most candidates that the cost model may score, for all the tasks together.
        database: As for `tune`. It also stores the list of tasks, for reports and exports.
        on_trial: Is called with the history of all the tasks, at the start and after each trial.
        ray: As for `tune`.
        allocator: Picks the task that gets each round of trials: `"gain"`, `"round-robin"`, or a
            function from an observation of `MetaScheduleTasks-v0` to an action.
        hints: As for `tune`.

    Returns:
        Each task's result, and the model's total time.

    Raises:
        InputError: An argument is invalid, there are fewer trials than tasks, or the database
            cannot be used.
        MeasurementError: Nothing can be measured, or no task has a working kernel.
    """
    members = as_tasks(tasks)
    trials, seed = checked_trials(trials, members), whole_number("seed", seed, least=0)
    queries, agent, allocator = checked_queries(queries), as_agent(agent), as_allocator(allocator)
    name, workloads = name_of(tasks, members), [task.workload for task in members]
    results: list[TuneResult | None] = []
    failed: dict[Task, str] = {}
    with open_run(workloads, target, rules, cost_model, database, ray, hints) as run:
        budget = Budget(
            members, run.target, run.rules, agent, run.model, trials, queries, seed, run.earlier
        )
        if store := run.writable_database:
            store.save_tasks(name, members)

        def take() -> Trial | None:
            return budget.take(allocator, run.machines.room)

        with run.searching(budget.searches, budget.left, take, on_trial):
            retimed = {record: record.retimed for record in run.history}
            for task, search in zip(members, budget.searches, strict=True):
                try:
                    results.append(run.result(search))
                except NoKernelError as error:
                    results.append(None)
                    failed[task] = str(error)
            if not any(results):
                raise NoKernelError(f"no task has a kernel; {workloads[0]}: {failed[members[0]]}")
            is_here = ray is None and run.target.backend == "cpu"
            if is_here and not failed and isinstance(tasks, ModelTasks) and in_model.suits(tasks):
                finalists = {each for each in run.history if each.retimed != retimed[each]}
                found = [each for each in results if each]
                results[:] = in_model.chosen_in_model(
                    tasks, found, finalists, run.writable_database
                )
    new = len(run.history) - len(run.earlier)
    return TasksResult(name, run.target, members, results, failed, run.history, new, budget.queries)
