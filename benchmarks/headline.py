"""Draws the README's figure from the manual's tables, so that the two cannot disagree.

python benchmarks/headline.py
"""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
BLUE, ORANGE, GREY = "#1f77b4", "#e8842c", "#555555"
Table = dict[str, dict[str, str]]  # the cells of each row, by the row's label and the column's


def read_table(page: str, heading: str) -> Table:
    """Returns the first table under a heading of a page of the manual."""
    section = (DOCS / page).read_text("utf-8").split(f"## {heading}\n")[1]
    lines = re.findall(r"(?:^\|.*\n)+", section, re.M)[0].splitlines()
    header, _, *rows = ([cell.strip(" *") for cell in e[1:-1].split("|")] for e in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def draw_kernels(axes: Axes, suite: Table) -> None:
    mean = suite["geometric mean"]
    cases = [label for label in suite if ":" in label]
    rivals = (
        ("× TVM", "TVM MetaSchedule", BLUE, -0.2),
        ("× library", "PyTorch or NumPy", ORANGE, 0.2),
    )
    for column, rival, colour, offset in rivals:
        speeds = [float(suite[case][column]) for case in cases]
        label = f"over {rival}: {mean[column]}× (geometric mean)"
        axes.bar(np.arange(len(cases)) + offset, speeds, 0.4, color=colour, label=label)
    axes.axhline(1, color=GREY, linewidth=1, linestyle="--")
    axes.set_xticks(range(len(cases)), cases, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_ylabel("speed-up of our kernel")
    axes.set_title("Tuned kernels on TVM's benchmarks (two AVX2 cores)", loc="left")
    axes.legend(frameon=False, loc="upper left")


def draw_agents(axes: Axes, leaderboard: Table) -> None:
    for height, row in enumerate(leaderboard.values()):
        speed, low, high = map(float, re.findall(r"[\d.]+", row["speed"]))
        axes.errorbar(speed, height, xerr=[[speed - low], [high - speed]], fmt="o", color=BLUE)
    axes.set_yticks(range(len(leaderboard)), list(leaderboard))
    axes.set_ylim(len(leaderboard) - 0.5, -0.5)
    axes.set_xlim(right=1)
    axes.set_xlabel("speed over the best kernel found (95% interval)")
    axes.set_title("Agents on held-out workloads (16 trials)", loc="left")


def main(output: Path = DOCS / "headline.png") -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(7, 4))
    draw_kernels(left, read_table("benchmarks.md", "The suite"))
    draw_agents(right, read_table("comparing.md", "The leaderboard"))
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, dpi=120)


if __name__ == "__main__":
    typer.run(main)
