"""The leaderboard of a comparison on tables, where the optimum is known: regrets and scores."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from metaschedule.common.errors import InputError, whole_number
from metaschedule.comparing.entrants import FINISHED
from metaschedule.comparing.leaderboard import Estimate, Leaderboard, markdown, rounded
from metaschedule.envs.tables.names import GROUPS, task_named
from metaschedule.envs.tables.table import Table

STANDARD_ERRORS = 1.96  # on each side of a 95% interval


def _over_seeds(groups: Sequence[Sequence[float]]) -> tuple[float, float | None] | None:
    """The mean logarithm, in which the groups count equally, and half its interval. The tasks are
    the benchmark's own, so only the seeds are a sample."""
    logs = [np.log(group) for group in groups if len(group)]
    if not logs:
        return None
    mean = statistics.fmean(each.mean() for each in logs)
    if min(map(len, logs)) < 2:
        return mean, None
    variance = sum(each.var(ddof=1) / len(each) for each in logs) / len(logs) ** 2
    return mean, STANDARD_ERRORS * math.sqrt(round(variance, 18))


def _mapped(logs: tuple[float, float | None] | None, function: Any) -> Estimate | None:
    if logs is None:
        return None
    mean, half = logs
    ends = [] if half is None else sorted(function(mean + each) for each in (-half, half))
    return Estimate(*(rounded(round(each, 12)) + 0.0 for each in (function(mean), *ends)))


class TableLeaderboard(Leaderboard):
    """The results of `compare` on tables. Speeds are relative to each table's optimum.

    The tasks count equally, and the 95% intervals are those of a mean over the seeds.
    """

    runs: dict[Table, list[Any]]

    @staticmethod
    def _estimate(groups: Sequence[Sequence[float]]) -> Estimate | None:
        return _mapped(_over_seeds(groups), math.exp)

    @cached_property
    def _fastest(self) -> list[float]:
        return [table.optimum for table in self.runs]

    @cached_property
    def _slowdowns(self) -> dict[tuple[str, Table], Any]:
        """A row for each finished run: its best time after each trial, over the optimum."""
        found = {}
        for table, runs in self.runs.items():
            for agent, budget in self.budgets.items():
                own = [run.trials for run in runs if run.agent == agent and run.status == FINISHED]
                width = min(budget["trials"], max(map(len, own), default=1))
                times = np.full((len(own), width), math.inf)
                for row, trials in zip(times, own, strict=True):
                    row[: len(trials)] = [each or math.inf for each in trials]
                found[agent, table] = np.minimum.accumulate(times, 1) / table.optimum
        return found

    def _after(self, agent: str, trials: int | None, task: str) -> tuple[int, dict[Table, Any]]:
        """The number of trials, and by table each run's slowdown after them, if it has one."""
        self._require_agents(agent)
        most = self.budgets[agent]["trials"]
        if (count := most if trials is None else whole_number("trials", trials)) > most:
            raise InputError(f"the runs of {agent} had only {most} trials")
        name, found = task_named(task, [*(each.name for each in self.runs), *GROUPS]), {}
        for table in self.runs:
            if name in (table.name, "all", "hard" if table.hard else "easy"):
                column = self._slowdowns[agent, table][:, :count][:, -1]
                if len(column := column[column < math.inf]):
                    found[table] = column
        return count, found

    def regret(self, agent: str, trials: int | None = None, task: str = "all") -> Estimate | None:
        """The geometric mean of an agent's best true time over the optimum's, less 1.

        Args:
            agent: The agent's label.
            trials: After how many trials. By default, after all.
            task: A table's name, `"all"`, `"hard"` or `"easy"`.

        Returns:
            The `mean`, and its interval from `low` to `high`. None if no such run has a kernel.

        Raises:
            InputError: The agent or the task is unknown, or the runs had fewer trials.
        """
        slowdowns = self._after(agent, trials, task)[1].values()
        return _mapped(_over_seeds([*slowdowns]), lambda log: max(math.expm1(log), 0))

    def score(self, agent: str, trials: int | None = None, task: str = "all") -> Estimate | None:
        """0 for what the agent `"random"` expects of as many trials, and 1 for the optimum.

        It is `1 - log(1 + regret) / log(1 + random regret)`, so an agent that does worse than
        random search scores below 0. The arguments are those of `regret`.

        Returns:
            The score, or None if there is no regret or random search has none either.
        """
        (count, slowdowns), hints = self._after(agent, trials, task), self.settings["hints"]
        logs = [math.log1p(table.random_regret(count, hints)) for table in slowdowns]
        if not sum(logs):
            return None
        random = statistics.fmean(logs)
        return _mapped(_over_seeds([*slowdowns.values()]), lambda log: min(1 - log / random, 1))

    def curve(self, agent: str) -> list[Estimate | None]:
        """The agent's `regret` after each trial."""
        self._require_agents(agent)
        return [self.regret(agent, n + 1) for n in range(self.budgets[agent]["trials"])]

    def __str__(self) -> str:
        agents = [each.agent for each in self.standings]
        groups = ["hard", "easy"] * (len({table.hard for table in self.runs}) - 1)
        scores: list[Sequence[object]] = [
            ("agent", "score", *(f"on {each} tasks" for each in groups), "regret", "trials",
             "queries", "simulated seconds", "failed runs"),
            ["---", *["---:"] * (5 + len(groups)), "---"],
        ]  # fmt: skip
        for each in self.standings:
            parts = (self.score(each.agent, task=group) for group in groups)
            scores.append((
                each.agent, self.score(each.agent), *(e and f"{e.mean:.3f}" for e in parts),
                self.regret(each.agent), f"{each.trials:.0f}", f"{each.queries:.0f}",
                f"{each.wall_seconds:.2f}", each.failed,
            ))  # fmt: skip
        budgets = {agent: self.budgets[agent]["trials"] for agent in agents}
        most = max(budgets.values())
        counts = sorted({*budgets.values(), *(2**n for n in range(most.bit_length()))})
        regrets: list[Sequence[object]] = [
            ["regret after trials", *counts],
            ["---", *["---:"] * len(counts)],
        ]
        for agent in agents:
            found = (self.regret(agent, n) if n <= budgets[agent] else None for n in counts)
            regrets.append([agent, *(each and f"{each.mean:.3f}" for each in found)])
        return (
            f"{markdown(scores)}\n\n{markdown(regrets)}\n\nAll times are looked up in tables. A "
            "score of 0 is random search, and 1 is the optimum. Regret is the time over the "
            "optimum's, less 1."
        )

    def _label(self, axes: Any) -> None:
        axes.set(xlabel="trials", ylabel="regret: best time so far / optimum − 1")
        axes.set_yscale("symlog", linthresh=0.01)

    def _summary(self) -> dict[str, object]:
        tasks = [*GROUPS, *(table.name for table in self.runs)]
        return super()._summary() | {
            "tables": [
                {"name": e.name, "digest": e.digest, "optimum": e.optimum, "hard": e.hard}
                for e in self.runs
            ],
            "scores": {a: {e: self.score(a, task=e) for e in tasks} for a in self.budgets},
            "regrets": {a: {e: self.regret(a, task=e) for e in tasks} for a in self.budgets},
        }
