"""A comparison's statistics, and its table, curves, JSON and CSV."""

from __future__ import annotations

import csv
import io
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from msgspec.structs import asdict

from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind, write_whole
from metaschedule.common.formatting import visible
from metaschedule.comparing.entrants import FINISHED, Run
from metaschedule.cost_model.records.record import MAX_SECONDS

COMPARISON = Kind("comparison", 1)
FILES = ("results.json", "results.csv", "table.md", "curves.png")
RESAMPLES = 4000


class Settings(TypedDict):
    """What all the runs of a comparison share."""

    reward: NotRequired[str]  # "measure", "model" if all the times are predicted, or "table"
    target: str  # the target's key
    machine: str  # the key of the hardware that took the times
    rules: str  # the rule set's name
    hints: NotRequired[bool]  # whether the agents saw the rules' weights
    noise: NotRequired[bool]  # on tables, whether they saw recorded timings


class Budget(TypedDict):
    """What each run of one agent is given."""

    trials: int
    queries: int | None  # None for no limit
    model: str  # the cost model's name, path or class


class Estimate(NamedTuple):
    """A geometric mean, and its 95% confidence interval."""

    mean: float
    low: float | None = None  # a single run has no interval
    high: float | None = None

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})"
        return f"{self.mean:.3f}{interval}"


def rounded(value: float) -> float:
    """Drops the last digits, in which the logarithms of different processors disagree."""
    return float(f"{value:.10g}")


def estimate(groups: Sequence[Sequence[float]]) -> Estimate | None:
    """The geometric mean of ratios, in a group for each workload. The groups count equally.

    The bootstrap resamples the workloads, or the seeds if there is only one workload.
    """
    logs = [np.log(group) for group in groups if len(group)]
    if not logs:
        return None
    units = logs[0] if len(logs) == 1 else np.array([each.mean() for each in logs])
    if len(units) == 1:
        return Estimate(rounded(math.exp(units[0])))
    means = np.random.default_rng(0).choice(units, (RESAMPLES, len(units))).mean(1)
    return Estimate(*map(rounded, np.exp([units.mean(), *np.quantile(means, [0.025, 0.975])])))


class Standing(NamedTuple):
    """One agent's row of the leaderboard."""

    agent: str
    speed: Estimate | None  # of its winners, relative to the fastest winner of any agent
    against_leader: Estimate | None  # the same, relative to the leading agent's winners
    overestimate: Estimate | None  # the predicted speed of its trials, over their measured speed
    trials: float  # this and the next two are means over its runs
    queries: float
    wall_seconds: float
    failures: dict[str, int]  # how many runs failed, by status
    first_failure: str
    disturbed: int  # how many runs other work on the machine has spoiled
    hacking: Estimate | None = None  # `overestimate`, over that of random search

    @property
    def failed(self) -> str:
        """The failures, in words."""
        counts = ", ".join(f"{count} {status}" for status, count in self.failures.items())
        return f"{counts}: {self.first_failure}" if counts else "0"


def _overestimate(run: Run) -> float | None:
    pairs = [(t, p) for t, p in zip(run.trials, run.predicted, strict=True) if t and p]
    logs = [
        math.log(t / min(max(p, 1 / MAX_SECONDS), MAX_SECONDS))
        for t, p in pairs
        if 0 < p < math.inf
    ]
    return math.exp(sum(logs) / len(logs)) if logs else None


def _markdown_cell(text: object) -> str:
    """Escapes a label or an error's message, so that Markdown shows it as text."""
    words = " ".join(("" if text is None else str(text)).split())
    return "".join(f"\\{each}" if each in "\\|<>[]*`" else each for each in words)


def markdown(lines: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(_markdown_cell, line))} |" for line in lines)


def _csv_cell(value: object) -> object:
    """Escapes a CSV cell, so that a spreadsheet does not run it as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


@dataclass(frozen=True, eq=False, repr=False)
class Leaderboard:
    """The results of `compare`. It prints as a Markdown table."""

    settings: Settings
    budgets: dict[str, Budget]  # by agent
    runs: dict[Any, list[Run]]  # by workload, or by table
    unguided: Sequence[str] = ()  # the agents that are random search

    _estimate = staticmethod(estimate)

    @property
    def predicted(self) -> bool:
        """Whether all the times are a cost model's predictions, and none was measured."""
        return self.settings.get("reward") == "model"

    def _require_agents(self, *labels: str) -> None:
        for label in labels:
            if label not in self.budgets:
                raise InputError(
                    f"there is no agent {label!r}; they are: {', '.join(self.budgets)}"
                )

    def _values(self, agent: str, of: Callable[[Run], float | None]) -> list[list[float]]:
        return [
            [value for run in runs if run.agent == agent and (value := of(run))]
            for runs in self.runs.values()
        ]

    @cached_property
    def _fastest(self) -> list[float]:
        return [min(run.seconds or math.inf for run in runs) for runs in self.runs.values()]

    def speed(self, agent: str, against: str | None = None) -> Estimate | None:
        """The speed of an agent's winning kernels, relative to others on the same workloads.

        Args:
            agent: The agent's label.
            against: Another agent's label, to compare with seed by seed. By default each winner is
                compared with the fastest of any run.

        Returns:
            The geometric `mean`, and its 95% interval from `low` to `high`; None with no winner.

        Raises:
            InputError: No agent has that label.
        """
        self._require_agents(agent, against or agent)
        groups = []
        for runs, fastest in zip(self.runs.values(), self._fastest, strict=True):
            theirs = {run.seed: run.seconds for run in runs if run.agent == against}
            groups.append([
                other / run.seconds
                for run in runs
                if run.agent == agent and run.seconds
                and (other := fastest if against is None else theirs.get(run.seed))
            ])  # fmt: skip
        return self._estimate(groups)

    def _hacking(self, agent: str) -> Estimate | None:
        """Random search cannot exploit a model, so its overestimate on a workload is the bias that
        all schedules there share. Another model has another bias."""
        budgets = self.budgets
        plain = [e for e in self.unguided if budgets[e]["model"] == budgets[agent]["model"]]
        if agent in plain:
            return None
        baselines = [self._values(each, _overestimate) for each in plain]
        groups = []
        for own, *biases in zip(self._values(agent, _overestimate), *baselines, strict=True):
            if shared := [value for each in biases for value in each]:
                groups.append([each / statistics.geometric_mean(shared) for each in own])
        return self._estimate(groups)

    @cached_property
    def standings(self) -> list[Standing]:
        """Each agent's row, the fastest first. Agents with a failed run come last."""
        own = {
            agent: [run for runs in self.runs.values() for run in runs if run.agent == agent]
            for agent in self.budgets
        }
        failed = {a: [run for run in runs if run.status != FINISHED] for a, runs in own.items()}
        speeds = {agent: self.speed(agent) for agent in own}
        order = sorted(own, key=lambda a: (bool(failed[a]), -(speeds[a] or [0])[0]))
        return [
            Standing(
                agent,
                speeds[agent],
                None if agent == order[0] else self.speed(agent, order[0]),
                self._estimate(self._values(agent, _overestimate)),
                statistics.fmean(len(run.trials) for run in own[agent]),
                statistics.fmean(run.queries for run in own[agent]),
                statistics.fmean(run.wall_seconds for run in own[agent]),
                dict(Counter(run.status for run in failed[agent])),
                failed[agent][0].detail if failed[agent] else "",
                sum(run.disturbed for run in own[agent]),
                self._hacking(agent),
            )
            for agent in order
        ]

    @property
    def disturbed(self) -> int:
        """How many runs other work on the machine has spoiled. The figures hold only if it is 0."""
        return sum(each.disturbed for each in self.standings)

    def __str__(self) -> str:
        lines: list[Sequence[object]] = [
            ("agent", "speed", "against the first", "predicted / measured speed",
             "reward hacking", "trials", "queries", "seconds", "failed runs"),
            ["---", *["---:"] * 7, "---"],
        ]  # fmt: skip
        for each in self.standings:
            lines.append((
                each.agent + " (disturbed)" * bool(each.disturbed), *each[1:4], each.hacking,
                f"{each.trials:.0f}", f"{each.queries:.0f}", f"{each.wall_seconds:.1f}",
                each.failed,
            ))  # fmt: skip
        if self.predicted:  # no speed was measured, and no run was timed
            lines = [(*line[:3], *line[5:7], line[8]) for line in lines]
            lines[0] = ("agent", "predicted speed", *lines[0][2:])
        table = markdown(lines)
        if self.predicted:
            return (
                f"{table}\n\nAll times are predicted by a cost model, for "
                f"{self.settings['target']}. Nothing was compiled or measured."
            )
        if not self.disturbed:
            return table
        return (
            f"{table}\n\nOther work on the machine disturbed {self.disturbed} of the "
            f"{sum(map(len, self.runs.values()))} runs, so these figures are not to be trusted. On "
            "a calm machine, the same command with the same folder makes those runs again."
        )

    def curve(self, agent: str) -> list[Estimate | None]:
        """After each trial, the agent's best speed so far, relative to any run's best trial."""
        groups = []
        for runs in self.runs.values():
            best = min((t for run in runs for t in run.trials if t), default=math.inf)
            own = [run for run in runs if run.agent == agent and run.status == FINISHED]
            groups.append([
                np.maximum.accumulate([best / t if t else 0.0 for t in run.trials]) for run in own
            ])  # fmt: skip
        return [
            self._estimate(
                [[s for each in group if (s := each[min(n, len(each) - 1)])] for group in groups]
            )
            for n in range(self.budgets[agent]["trials"])
        ]

    def _label(self, axes: Any) -> None:
        axes.set(xlabel="trials", ylabel="best speed so far / best of any run")
        if self.predicted:
            axes.set_title("All times are predicted by a cost model; nothing was measured")
        if self.disturbed:
            axes.set_title("Other work on the machine disturbed some of these times")

    def _picture(self, curves: dict[str, list[Estimate | None]]) -> bytes:
        from matplotlib.figure import Figure

        figure, file = Figure(figsize=(7.5, 4), layout="constrained"), io.BytesIO()
        axes, lines = figure.subplots(), []
        for curve in curves.values():
            mean, low, high = np.array([each or [math.nan] * 3 for each in curve], float).T
            lines += axes.plot(np.arange(len(curve)) + 1, mean, marker="." * (len(curve) < 40))
            axes.fill_between(np.arange(len(curve)) + 1, low, high, alpha=0.12)
        self._label(axes)
        axes.grid(alpha=0.3)
        for text in axes.legend(lines, list(map(visible, curves))).get_texts():
            text.set_parse_math(False)
        figure.savefig(file, dpi=110, format="png")
        return file.getvalue()

    def _csv(self) -> bytes:
        file = io.StringIO()
        writer = csv.writer(file)
        writer.writerow((
            "workload", "agent", "seed", "status", "seconds", "speed", "overestimate", "trials",
            "queries", "wall_seconds", "detail", "disturbed", "times",
        ))  # fmt: skip
        for (workload, runs), best in zip(self.runs.items(), self._fastest, strict=True):
            for run in runs:
                writer.writerow(map(_csv_cell, (
                    workload.name, run.agent, run.seed, run.status, run.seconds,
                    run.seconds and best / run.seconds, _overestimate(run), len(run.trials),
                    run.queries, run.wall_seconds, run.detail, run.disturbed, run.times,
                )))  # fmt: skip
        return file.getvalue().encode(errors="backslashreplace")  # a file's name may be no text

    def _summary(self) -> dict[str, object]:
        return {"standings": [each._asdict() for each in self.standings]}

    def write(self, folder: Path) -> None:
        """Writes `results.json`, `results.csv`, `table.md` and `curves.png` to a folder."""
        curves = {each.agent: self.curve(each.agent) for each in self.standings}
        data = {
            "settings": self.settings,
            "agents": self.budgets,
            "disturbed": self.disturbed,
            **self._summary(),
            "curves": curves,
            "runs": [
                {"workload": workload.name, **asdict(run)}
                for workload, runs in self.runs.items()
                for run in runs
            ],
        }
        results, rows, table, picture = (folder / name for name in FILES)
        COMPARISON.write(results, data)
        write_whole(rows, self._csv())
        write_whole(table, f"{self}\n".encode(errors="backslashreplace"))
        write_whole(picture, self._picture(curves))
