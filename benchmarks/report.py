"""The table and the plot of `suite.py`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

Result = dict[str, Any]
COLOURS = {"default": "#1f77b4", "legacy": "#7f7f7f", "tvm": "#d62728"}
MEMORY_BOUND = 0.25  # of the limit: where no one gets this far, arithmetic does not set the pace


def _library(result: Result) -> float:
    return float(min(t for who, t in result["seconds"].items() if who in ("numpy", "torch")))


def _row(result: Result, call_seconds: float, peak: float) -> dict[str, float]:
    seconds, runs = result["seconds"], result["runs"]
    ours, share = seconds["default"], result["flops"] / peak / min(seconds.values())
    row = {"ours, µs": 1e6 * ours, "library, µs": 1e6 * _library(result)}
    row["× library"] = _library(result) / ours
    if "tvm" in seconds:
        row |= {"TVM, µs": 1e6 * seconds["tvm"], "× TVM": seconds["tvm"] / (ours - call_seconds)}
    if "legacy" in seconds:
        row["× legacy"] = seconds["legacy"] / ours
    row["of limit"] = result["flops"] / peak / ours if share > MEMORY_BOUND else math.nan
    row |= {"trials": len(runs["default"]["times"]), "tuning, s": runs["default"]["wall"]}
    if "tvm" in runs:
        row |= {
            "TVM's, s": runs["tvm"]["wall"],
            "× sooner": runs["tvm"]["wall"] / runs["default"]["wall"],
        }
    return row


def _cell(column: str, value: float) -> str:
    if math.isnan(value):
        return ""
    if column == "of limit":
        return f"{value:.0%}"
    return f"{value:,.{2 if column[0] == '×' else 1 if 'µs' in column and value < 100 else 0}f}"


def table(results: Sequence[Result], call_seconds: float, peak: float) -> str:
    rows = {result["case"]: _row(result, call_seconds, peak) for result in results}
    columns = list(max(rows.values(), key=len))
    ratios = {
        column: [row[column] for row in rows.values() if not math.isnan(row.get(column, math.nan))]
        for column in columns
        if column[0] == "×" or column == "of limit"
    }
    for label, summary in (("**geometric mean**", statistics.geometric_mean), ("**least**", min)):
        rows[label] = {column: summary(values) for column, values in ratios.items() if values}
    lines = [["case", *columns], ["---", *["---:"] * len(columns)]]
    lines += [
        [case, *(_cell(c, row.get(c, math.nan)) for c in columns)] for case, row in rows.items()
    ]
    error = max(result["errors"]["default"] for result in results)
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{text}\n\nOur largest error is {error:.1e} of the largest value."


def _mean_by_trial(logarithms: Sequence[Any], trials: int) -> Any:
    """A run that ended early keeps its last value."""
    return np.exp(np.mean([np.pad(x, (0, trials - len(x)), "edge") for x in logarithms], axis=0))


def plot(results: Sequence[Result], path: Path) -> None:
    """Each tuner's best time so far over the library's, as a geometric mean of the cases."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    by_trials, by_seconds = figure.subplots(1, 2, sharey=True)
    for who in results[0]["runs"]:
        runs = [result["runs"][who] for result in results]
        bests = [
            np.log(np.minimum.accumulate([t or math.inf for t in run["times"]]) / _library(result))
            for run, result in zip(runs, results, strict=True)
        ]
        trials = np.arange(1, max(map(len, bests)) + 1)
        best = _mean_by_trial(bests, len(trials))
        clock = _mean_by_trial([np.log(run["clocks"]) for run in runs], len(trials))
        for axes, xs in ((by_trials, trials), (by_seconds, clock)):
            axes.step(xs, best, where="post", color=COLOURS[who], label=who.replace("tvm", "TVM"))
    for axes, label in ((by_trials, "trials"), (by_seconds, "seconds of tuning")):
        axes.axhline(1, color="black", linestyle=":", label="fastest library")
        axes.set(xscale="log", yscale="log", xlabel=label)
        axes.set_yticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
        axes.tick_params(axis="y", which="minor", left=False, labelleft=False)
        axes.grid(alpha=0.3)
    by_trials.set_ylabel("best time / library's (lower is better)")
    by_trials.legend()
    figure.savefig(path, dpi=110)
