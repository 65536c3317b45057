"""`tune`: runs an agent against the hardware, and returns the fastest kernel that it finds."""

from __future__ import annotations

from metaschedule.agents import Agent, Search, as_agent
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.errors import whole_number
from metaschedule.common.files import PathLike
from metaschedule.cost_model.model import ModelSource
from metaschedule.envs.search.search import checked_queries
from metaschedule.envs.search.trials import Proposer
from metaschedule.envs.space.presets import Rules
from metaschedule.envs.space.space import Space
from metaschedule.tuning.results import TuneResult
from metaschedule.tuning.run import OnTrial, open_run
from metaschedule.workloads.names import as_workload


def tune(
    workload: Workload | str,
    trials: int = 256,
    agent: Agent | str = "evolution",
    target: Target | str = "cpu",
    seed: int = 0,
    rules: Rules = "default",
    cost_model: ModelSource = "pretrained",
    queries: int | None = None,
    database: PathLike | None = None,
    on_trial: OnTrial | None = None,
    ray: str | None = None,
) -> TuneResult:
    """Searches for a fast schedule of one workload, by measuring what an agent proposes.

    If Ctrl-C or an `Error` ends the search, the exception's `history` has the trials so far.

    Args:
        workload: A `Workload`, or its string.
        trials: How many candidates go to the hardware, failures included. Those already in
            `database` count. The search ends sooner if the space has no more.
        agent: `"random"`, `"evolution"`, `"annealing"`, `"mcts"`, `"ppo"`, a policy file's path,
            or an object with `propose(search)`.
        target: `"cpu"`, `"cuda"`, or a frozen target that this machine can run.
        seed: Seeds the agent's random numbers.
        rules: `"default"`, `"legacy"`, a list of rules or a `RuleSet`.
        cost_model: `"pretrained"`, `"cold"`, a path, or a model object. An object learns from the
            trials in place.
        queries: The most candidates that the cost model may score. By default there is no limit.
        database: An SQLite file that receives each trial as it ends. A later run resumes from it.
        on_trial: Is called with the history, at the start and after each trial.
        ray: A Ray cluster's address, or `"auto"`. Its nodes then compile and measure, and `target`
            refers to their hardware.

    Returns:
        The fastest kernel, its time and all the trials.

    Raises:
        InputError: An argument is invalid, or the database cannot be used.
        MeasurementError: Nothing can be measured, or no trial gave a working kernel.
    """
    workload = as_workload(workload)
    trials, seed = whole_number("trials", trials), whole_number("seed", seed, least=0)
    queries, agent = checked_queries(queries), as_agent(agent)
    with open_run([workload], target, rules, cost_model, database, ray) as run:
        space, seeds = Space(workload, run.target, run.rules), [seed, len(run.earlier)]
        search = Search(space, run.model, trials, queries, seeds, run.earlier)
        take = Proposer(search, agent).take_if_due
        with run.searching([search], search.trials_left, take, on_trial):
            return run.result(search)
