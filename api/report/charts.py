"""The page's figures. matplotlib gets numbers and our own words, and never a user's names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.formatting import counted, duration, figure, in_units
from metaschedule.report import svg
from metaschedule.report.predictions import Scores
from metaschedule.report.roof import Roof
from metaschedule.report.summary import Group, Task
from metaschedule.report.svg import ACCENT, BAD, GRID, INK, MUTED, PAPER

DOTS = 200  # the most dots that are drawn for one task's trials
NUMBERED = 20  # the most tasks that a roofline labels
SERIES = ("#3b82f6", "#e8850c", "#12a37f", "#d6549b", "#8b6fe0", "#a89b1c")  # for light and dark
_SIDES = np.array([(1, 0), (-1, 0), (0, -1), (0, 1), (1, -1), (-1, -1), (1, 1), (-1, 1)])
STYLE = {
    "svg.fonttype": "none", "svg.hashsalt": "report", "text.parse_math": False, "font.size": 10,
    "font.sans-serif": ["DejaVu Sans"], "text.color": MUTED, "axes.labelcolor": MUTED,
    "axes.edgecolor": MUTED, "axes.spines.top": False, "axes.spines.right": False,
    "axes.linewidth": 0.6, "axes.grid": True, "axes.axisbelow": True, "grid.color": GRID,
    "grid.linewidth": 0.6, "xtick.color": MUTED, "ytick.color": MUTED, "xtick.major.size": 0,
    "ytick.major.size": 0, "xtick.major.pad": 5, "ytick.major.pad": 5, "lines.linewidth": 1.8,
    "lines.markeredgewidth": 0,
}  # fmt: skip


def _number(value: float) -> str:
    return EngFormatter(sep="")(value) if value >= 1e4 else f"{value:.4g}"


def _time(seconds: float) -> str:
    value, unit = in_units(seconds)
    return f"{_number(value)} {unit}"


def _axes(across: str, up: str) -> tuple[Figure, Axes]:
    """Makes a figure with fixed margins, since fitting them would take longer than drawing."""
    picture = Figure((5.1, 3.4))
    axes = picture.add_axes((0.18, 0.15, 0.77, 0.82))
    axes.set(xlabel=across, ylabel=up)
    axes.xaxis.set_label_coords(0.5, -0.11)
    axes.yaxis.set_label_coords(-0.19, 0.5)
    return picture, axes


def _span(values: Any, least: float = 1.1) -> tuple[float, float]:
    """Returns the limits of a logarithmic axis, with a margin of at least the factor `least`."""
    low, high = float(np.min(values)), float(np.max(values))
    margin = max(least, (high / low) ** 0.06)
    return low / margin, high * margin


def _log_scale(axis: Axis, span: tuple[float, float], label: Callable[[float], str]) -> None:
    low, high = span
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [t for t in MaxNLocator(6, steps=[1, 2, 5]).tick_values(low, high) if low <= t <= high]
    for steps in ((1, 2, 5), (1, 3), (1,)):
        found = [t for d in decades for step in steps if low <= (t := step * 10.0**d) <= high]
        if len(found) < 3:
            break
        ticks = found[:: math.ceil(len(found) / 6)]
        if len(found) <= 6:
            break
    name = "x" if axis is axis.axes.xaxis else "y"
    axis.axes.set(**{f"{name}scale": "log", f"{name}lim": span})
    axis.set_minor_locator(NullLocator())
    axis.set_ticks(ticks, list(map(label, ticks)))


def _count_trials(axes: Axes, count: int) -> None:
    axes.set_xlim(0, count + max(1, count / 50))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _thinned(positions: Array) -> Array:
    return positions[:: max(1, math.ceil(len(positions) / DOTS))]


def _steps(task: Task) -> tuple[Array, Array]:
    """Returns the trials that lowered the best time, and the last one, with the best times."""
    best = task.best_so_far
    at = np.union1d(np.unique(best, return_index=True)[1], [len(best) - 1])
    at = at[np.isfinite(best[at])]
    return at + 1, best[at]


def _number_points(axes: Axes, points: Array, numbers: Sequence[int]) -> None:
    """Writes each point's number on a side of it that is clear, if there is one."""
    places = axes.transData.transform(points) * 72 / axes.figure.dpi
    taken = places
    for point, place, number in zip(points, places, numbers[:NUMBERED], strict=False):
        room = np.array([5 + 3 * len(str(number)), 8])
        for offset in _SIDES * (room + 1):
            if (np.abs(taken - place - offset) >= room).any(axis=1).all():
                taken = np.vstack([taken, place + offset + [[-3, 0], [3, 0]]])
                axes.annotate(
                    str(number), point, offset, textcoords="offset points", ha="center",
                    va="center_baseline", color=INK, size=8.5, weight="bold",
                )  # fmt: skip
                break


def _finish_progress(axes: Axes, seconds: float, label: str) -> None:
    """Draws the final time as a dashed line, and a legend of all the lines above the axes."""
    axes.axhline(seconds, color=INK, linewidth=0.8, linestyle=(0, (4, 3)), label=label)
    axes.set_position((0.18, 0.15, 0.77, 0.75))
    axes.legend(
        loc="lower right", bbox_to_anchor=(1, 1.02), ncols=4, frameon=False, fontsize=8.5,
        borderaxespad=0, handlelength=1.6, handletextpad=0.4, columnspacing=1,
    )  # fmt: skip


class Charts:
    """Draws the page's figures. Each method returns an `<svg>`, and must run under `STYLE`."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def _inline(self, picture: Figure, text: str, links: Mapping[str, Any] = {}) -> Markup:
        return svg.inline(picture, f"figure{next(self._numbers)}", text, links)

    def total(self, group: Group) -> Markup:
        picture, axes = _axes("trials, of all its tasks", "total time")
        trials, seconds = group.progress
        _count_trials(axes, group.trials)
        _log_scale(axes.yaxis, _span([*seconds, group.seconds]), _time)
        axes.plot(
            trials, seconds, color=ACCENT, drawstyle="steps-post", marker="o", markevery=[-1],
            label="total of the best trials so far",
        )  # fmt: skip
        _finish_progress(axes, group.seconds, f"final total, {duration(group.seconds)}")
        return self._inline(
            picture,
            f"The total time goes from {duration(seconds[0])} after {counted(trials[0], 'trial')} "
            f"to {duration(seconds[-1])} after {trials[-1]:,}.",
        )

    def convergence(self, group: Group) -> Markup:
        picture, axes = _axes("trials of each workload", "share of its final speed")
        curves = [_steps(row.task) for row in group.timed]
        _count_trials(axes, max(trials[-1] for trials, _ in curves))
        axes.set_ylim(0, 1.04)
        axes.yaxis.set_major_formatter("{x:.0%}")
        for n, (trials, seconds) in reversed(list(enumerate(curves))):
            colour, alpha = (SERIES[n], 1) if n < len(SERIES) else (MUTED, 0.3)
            axes.plot(
                trials, seconds[-1] / seconds, color=colour, drawstyle="steps-post", marker="o",
                markevery=[0, -1], markersize=4, alpha=alpha,
            )  # fmt: skip
        starts = np.array([(trials[0], seconds[-1] / seconds[0]) for trials, seconds in curves])
        _number_points(axes, starts, [row.task.number for row in group.timed[: len(SERIES)]])
        near = [trials[seconds <= seconds[-1] / 0.9][0] for trials, seconds in curves]
        return self._inline(
            picture,
            f"The median workload reaches 90% of its final speed in trial {np.median(near):,.0f}.",
        )

    def trials(self, task: Task) -> Markup:
        assert task.seconds
        picture, axes = _axes("trial", "time")
        worked = np.isfinite(task.times)
        good, bad = _thinned(np.flatnonzero(worked)), _thinned(np.flatnonzero(~worked))
        trials, seconds = _steps(task)
        _count_trials(axes, len(task.times))
        _log_scale(axes.yaxis, _span([*task.times[good], *seconds, task.seconds]), _time)
        axes.plot(
            good + 1, task.times[good], "o", color=MUTED, alpha=0.45, markersize=4, label="trial"
        )
        if len(bad):
            axes.plot(
                bad + 1, np.ones(len(bad)), "x", color=BAD, markeredgewidth=1.2, markersize=5,
                transform=axes.get_xaxis_transform(), clip_on=False, label="failure",
            )  # fmt: skip
        axes.plot(trials, seconds, color=ACCENT, drawstyle="steps-post", label="best so far")
        axes.plot(task.best_trial, task.times[task.best_trial - 1], "o", color=ACCENT, markersize=7)
        _finish_progress(axes, task.seconds, "final time")
        return self._inline(
            picture,
            f"The best time goes from {duration(seconds[0])} in trial {trials[0]:,} to "
            f"{duration(seconds[-1])} in {trials[seconds.argmin()]:,}, of {len(task.times):,}.",
        )

    def roofline(self, tasks: Sequence[Task], roof: Roof, anchor: str) -> Markup:
        """Draws tasks that have a kernel and some arithmetic, given with the costliest first."""
        picture, axes = _axes("operations for each byte read or written", "GFLOP/s")
        across, up = np.array([(task.intensity, task.gflops) for task in tasks]).T
        limits = [task.workload.flops / task.limit / 1e9 for task in tasks]
        single = roof.gflops["arithmetic"]
        peaks = roof.gflops if max(limits) > 1.01 * single else {"arithmetic": single}
        top, rates = max(peaks.values()), roof.gigabytes.values()
        left, right = _span(
            [*across, across.min() / 2.5, single / max(rates) / 5, 2 * top / min(rates)], 1.6
        )
        floor, ceiling = _span([*up, *limits, top, left * min(rates) / 1.3], 1.6)
        _log_scale(axes.xaxis, (left, right), _number)
        _log_scale(axes.yaxis, (floor, ceiling), _number)

        def label(text: str, x: float, y: float, **options: Any) -> None:
            axes.text(x, y, text, size=8.5, rotation_mode="anchor", **options)

        for name, peak in peaks.items():
            axes.plot([peak / max(rates), right], [peak, peak], color=INK, linewidth=1.2)
            text = "float32" if name == "arithmetic" else name
            label(f"{text} ", peak / max(rates), peak, ha="right", va="bottom")
        for rate in dict.fromkeys(rates):
            names = ", ".join(name for name, each in roof.gigabytes.items() if each == rate)
            axes.plot([left, top / rate], [left * rate, top], color=INK, linewidth=0.7, alpha=0.6)
            x, slope = left * (right / left) ** 0.02, math.degrees(math.atan(rate))
            side, y = ("top", x * rate / 1.15) if rate == min(rates) else ("bottom", x * rate)
            label(names, x, y, va=side, rotation=slope, transform_rotates_text=True)
        axes.vlines(across, up, limits, color=ACCENT, linewidth=0.7, alpha=0.4)
        links, size = {}, 7.5 if len(tasks) <= NUMBERED else 5.5
        for task, x, y in reversed(list(zip(tasks, across, up, strict=True))):
            axes.plot(
                x, y, "o", color=ACCENT, markersize=size, markeredgecolor=PAPER,
                markeredgewidth=0.6, gid=f"task{task.number}", zorder=3,
            )  # fmt: skip
            tooltip = f"{task.number}. {task.workload.name[:200]}: {figure(y)} GFLOP/s"
            links[f"task{task.number}"] = f"#{anchor}-{task.number}", tooltip
        _number_points(axes, np.column_stack([across, up]), [task.number for task in tasks])
        shares = [task.of_roof or 0 for task in tasks]
        return self._inline(
            picture,
            f"The roofline, with {counted(len(tasks), 'task')} at {min(shares):.0%} to "
            f"{max(shares):.0%} of the roof. The table below has each one's figures.",
            links,
        )

    def predictions(self, scores: Scores) -> Markup:
        picture, axes = _axes("measured", "predicted")
        _, measured, predicted = np.array(scores.points).T
        span = _span([measured, predicted])
        for axis in (axes.xaxis, axes.yaxis):
            _log_scale(axis, span, _time)
        ends = np.array(span)
        axes.fill_between(ends, ends / 2, ends * 2, color=MUTED, alpha=0.1, linewidth=0)
        axes.plot(ends, ends, color=INK, linewidth=0.8)
        alpha = 0.7 if len(measured) < DOTS else 0.35
        axes.plot(measured, predicted, "o", color=ACCENT, alpha=alpha, markersize=4)
        return self._inline(
            picture,
            f"Predicted against measured times of {counted(len(measured), 'trial')}. The median "
            f"prediction misses by a factor of {figure(scores.error)}.",
        )
