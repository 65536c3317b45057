"""Whether the rules for prefetches, layouts and rolling buffers make kernels faster.

    python benchmarks/rules.py added      each rule's decisions, added to a tuned schedule
    python benchmarks/rules.py stencils   whole searches of stencil chains, with and without rolling

The best variant is picked in one timing, and its speed is reported from another.
"""

from __future__ import annotations

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import libraries
import numpy as np
import typer

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import measurer

app = typer.Typer(add_completion=False)
ADDED = [ms.rules.PrefetchOperands(), ms.rules.SeparateRows(), ms.rules.RollBuffers()]
BEYOND_CACHES = ["matmul(m=2048, n=2048, k=512)", "matmul(m=16, n=4096, k=4096)"]
VARIANTS, SECONDS_EACH = 8, 0.3


def blurs(h: int, w: int, count: int, *channels: int) -> ms.Workload:
    """A chain of 3 × 3 windows."""
    x = last = ms.placeholder((h + 2 * count, w + 2 * count, *channels), name="X")
    for n in range(count):

        def window(y: Any, x: Any, *c: Any, last: Any = last) -> Any:
            return sum(last[y + r, x + s, *c] * (0.1 * (r + s + 1)) for r, s in np.ndindex(3, 3))

        last = ms.compute((last.shape[0] - 2, last.shape[1] - 2, *channels), window, f"B{n}")
    return ms.Workload([x], [last], f"{count} blurs of {' × '.join(map(str, (h, w, *channels)))}")


def separable(h: int, w: int, taps: int) -> ms.Workload:
    x = ms.placeholder((h + taps - 1, w + taps - 1), name="X")
    rows = ms.compute((x.shape[0], w), lambda y, c: sum(x[y, c + n] for n in range(taps)), "rows")
    both = ms.compute((h, w), lambda y, c: sum(rows[y + n, c] for n in range(taps)), "both")
    return ms.Workload([x], [both], f"box filter of {taps}, {h} × {w}")


def corners(h: int, w: int) -> ms.Workload:
    """Harris's response: gradients, their products, and a window over those."""
    x, inner = ms.placeholder((h + 4, w + 4), name="X"), (h + 2, w + 2)
    gx = ms.compute(inner, lambda y, c: sum(x[y + n, c + 2] - x[y + n, c] for n in range(3)), "gx")
    gy = ms.compute(inner, lambda y, c: sum(x[y + 2, c + n] - x[y, c + n] for n in range(3)), "gy")
    pairs = [(gx, gx), (gx, gy), (gy, gy)]
    products = [ms.compute(inner, lambda y, c, p=p: p[0][y, c] * p[1][y, c], "P") for p in pairs]

    def response(y: Any, c: Any) -> Any:
        a, b, d = (sum(each[y + r, c + s] for r, s in np.ndindex(3, 3)) for each in products)
        return a * d - b * b - 0.04 * (a + d) ** 2

    return ms.Workload([x], [ms.compute((h, w), response, "R")], f"corners of {h} × {w}")


def with_rules(*rules: Any, without: type | tuple[type, ...] = ()) -> ms.rules.RuleSet:
    kept = [each for each in ms.rules.DEFAULT.rules if not isinstance(each, without)]
    return replace(ms.rules.DEFAULT, rules=(*kept, *rules), name="custom")


def speeds(schedules: list[ms.Schedule], seconds: float = SECONDS_EACH) -> list[float]:
    """Over the first's, checked and timed in turns."""
    times = measurer().compare(schedules, ms.target("cpu"), seconds)
    if failed := [each for each in times if not each.ok]:
        raise RuntimeError(f"{schedules[0].workload}: {failed[0]}")
    return [times[0].seconds / each.seconds for each in times]


def gain(best: ms.Record, rule: Any) -> float | None:
    """None if the rule has nothing to offer."""
    space, rng = ms.Space(best.workload, rules=with_rules(rule)), np.random.default_rng(0)
    drawn = (space.replay(best.decisions, rng).schedule for _ in range(8 * VARIANTS))
    others = {each.trace.to_json(): each for each in drawn}
    others.pop(best.trace, None)
    if not (variants := list(others.values())[:VARIANTS]):
        return None
    chosen = variants[np.argmax(speeds([best.schedule, *variants], SECONDS_EACH / 3)[1:])]
    return speeds([best.schedule, chosen])[1]


@app.command()
def added(
    cases: Annotated[list[str] | None, typer.Argument()] = None,
    trials: int = 32,
    database: Path = Path("build/rules.db"),
) -> None:
    database.parent.mkdir(parents=True, exist_ok=True)
    names = [type(each).__name__ for each in ADDED]
    print(f"| case | {' | '.join(names)} | a copy of itself |\n| --- |{' ---: |' * 4}")
    every, rows = [*libraries.SUITE, *libraries.OTHERS, *BEYOND_CACHES], []
    for case in cases or [each for each in every if each != "C3D:0"]:
        best = ms.tune(case, trials, database=database).best
        rows.append([*(gain(best, rule) for rule in ADDED), speeds([best.schedule] * 2)[1]])
        print(f"| {case} | {' | '.join(f'{e:.2f}' if e else '' for e in rows[-1])} |", flush=True)
    for label, summary in (
        ("cases", len), ("geometric mean", statistics.geometric_mean), ("least", min), ("most", max)
    ):  # fmt: skip
        columns = ([each for each in column if each] for column in zip(*rows, strict=True))
        print(f"| {label} | {' | '.join(f'{summary(e):.3g}' if e else '' for e in columns)} |")


@app.command()
def stencils(trials: int = 48) -> None:
    print(
        "| case | without, µs | with, µs | speed | it rolls |\n| --- | ---: | ---: | ---: | --- |"
    )
    presets, ratios = [with_rules(without=ms.rules.RollStencils), with_rules()], []
    for workload in (
        blurs(128, 128, 2), blurs(1080, 1920, 3), blurs(512, 512, 8), blurs(56, 56, 3, 64),
        separable(2000, 3000, 5), separable(300, 500, 9), corners(1080, 1920),
    ):  # fmt: skip
        found = [ms.tune(workload, trials, rules=each).schedule for each in presets]
        old, new = (
            e.seconds for e in measurer().compare(found, ms.target("cpu"), 2 * SECONDS_EACH)
        )
        ratios.append(old / new)
        rolls = "yes" if "rolling" in str(found[1]) else "no"
        print(f"| {workload} | {1e6 * old:,.1f} | {1e6 * new:,.1f} | {old / new:.2f} | {rolls} |")
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} | |")


if __name__ == "__main__":
    app()
