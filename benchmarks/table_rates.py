"""Steps a second of `MetaScheduleTable-v0`, on one core.

python benchmarks/table_rates.py

Actions are random and legal, and drawing them is part of the time. Every observation and `info` is
made. A step in which an environment only restarts does not count.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import typer

import metaschedule as ms

ID = "MetaScheduleTable-v0"


def single(**settings: Any) -> Callable[[], int]:
    env, rng = gym.make(ID, **settings), np.random.default_rng(0)
    env.reset(seed=0)

    def episode() -> int:
        (_, info), done, steps = env.reset(), False, 0
        while not done:
            action = int(rng.random() * np.count_nonzero(info["action_mask"]))
            _, _, done, _, info = env.step(action)
            steps += 1
        return steps

    return episode


def vector(count: int, **settings: Any) -> Callable[[], int]:
    envs, rng = gym.make_vec(ID, count, **settings), np.random.default_rng(0)
    (_, info), ended = envs.reset(seed=0), np.zeros(count, bool)

    def step() -> int:
        nonlocal info, ended
        steps = count - int(np.count_nonzero(ended))
        actions = (rng.random(count) * info["action_mask"].sum(1)).astype(int)
        _, _, ended, _, info = envs.step(actions)
        return steps

    return step


def rate(work: Callable[[], int], seconds: float) -> float:
    done, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        done += work()
    return done / elapsed


def main(seconds: float = 0.2, repeats: int = 5) -> None:
    cases: dict[str, dict[str, Any]] = {
        "one task": {"task": ms.table_tasks()[0].name},
        "all tasks": {"task": "all"},
        "all, with noise": {"task": "all", "noise": True},
    }
    print("| environments |", " | ".join(cases), "|\n| --- |" + " ---: |" * len(cases))
    for count in (None, 64, 256, 1024):
        works = [vector(count, **e) if count else single(**e) for e in cases.values()]
        rates = [statistics.median(rate(e, seconds) for _ in range(repeats)) for e in works]
        print(f"| {count or 'single'} |", " | ".join(f"{round(e, -3):,.0f}" for e in rates), "|")


if __name__ == "__main__":
    typer.run(main)
