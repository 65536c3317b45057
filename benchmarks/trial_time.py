"""Prints where the time of a tuning run goes, in milliseconds a trial.

python benchmarks/trial_time.py GMM:0 C2D:0 SFM:0
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import typer

import metaschedule as ms
from metaschedule.agents import Evolution, Search
from metaschedule.cost_model.measuring.measure import measurer


class Stopwatch:
    """An agent that times the evolutionary one, and its model."""

    def __init__(self) -> None:
        self.spent: Counter[str] = Counter()
        self.model = ms.CostModel()
        for method, part in (("predict", "score"), ("update", "refit")):
            setattr(self.model, method, self.timed(part, getattr(self.model, method)))

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            self.spent[part] += time.perf_counter() - start
            return result

        return call

    def propose(self, search: Search) -> Iterable[ms.Candidate]:
        candidates: Iterator[ms.Candidate] = Evolution().propose(search)
        return iter(self.timed("agent", lambda: next(candidates, None)), None)


def main(cases: list[str], trials: int = 256) -> None:
    columns = [
        "sample",
        "score",
        "refit",
        "reference",
        "lower",
        "compile",
        "check",
        "time",
        "other",
    ]
    print(f"| case | {' | '.join(columns)} | in all |\n| --- |{' ---: |' * (len(columns) + 1)}")
    for case in cases:
        watch, start = Stopwatch(), time.perf_counter()
        measurer().phases.clear()
        result = ms.tune(case, trials, watch, cost_model=watch.model)
        wall, spent = time.perf_counter() - start, watch.spent + measurer().phases
        spent["sample"] = spent.pop("agent") - spent["score"] - spent["refit"]
        spent["other"] = wall - sum(spent.values())
        cells = [
            f"{1e3 * s / len(result.history):.1f}" for s in [*(spent[c] for c in columns), wall]
        ]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
