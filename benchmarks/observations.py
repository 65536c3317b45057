"""Steps a second with each built-in observation, by processor time.

python benchmarks/observations.py

Actions are random and legal, on the "train" split, and the shipped model scores every schedule.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import typer

import metaschedule as ms

OBSERVATIONS = ("flat", "graph", "text")


def single(**settings: Any) -> Iterator[int]:
    env, rng = gym.make("MetaSchedule-v0", **settings), np.random.default_rng(0)
    _, info = env.reset(seed=0)
    while True:
        *_, done, _, info = env.step(int(rng.random() * np.count_nonzero(info["action_mask"])))
        if done:
            _, info = env.reset()
        yield 1


def vector(**settings: Any) -> Iterator[int]:
    envs = gym.make_vec("MetaSchedule-v0", 32, autoreset_mode="SameStep", **settings)
    (_, info), rng = envs.reset(seed=0), np.random.default_rng(0)
    while True:
        *_, info = envs.step(rng.integers(info["action_mask"].sum(1)))
        yield envs.num_envs


def rate(work: Iterator[int], seconds: float) -> float:
    start, steps = time.process_time(), 0
    while time.process_time() - start < seconds:
        steps += next(work)
    return steps / (time.process_time() - start)


def main(
    seconds: Annotated[float, typer.Option(help="Of each measurement.")] = 1.0,
    rounds: Annotated[int, typer.Option(help="After one to warm up.")] = 3,
    target: str = "x86-avx2",
) -> None:
    print(f"| steps a second | {' | '.join(OBSERVATIONS)} |\n| --- |{' ---: |' * 3}")
    settings = {"workload": ms.dataset("train"), "reward": "model", "target": target}
    for rules in ("default", "open"):
        for way, label in ((single, "one environment"), (vector, "32 environments")):
            works = [way(rules=rules, observation=each, **settings) for each in OBSERVATIONS]
            turns = [[rate(each, seconds) for each in works] for _ in range(1 + rounds)]
            rates = [f"{statistics.median(each):,.0f}" for each in zip(*turns[1:], strict=True)]
            print(f'| `"{rules}"`, {label} | {" | ".join(rates)} |', flush=True)


if __name__ == "__main__":
    typer.run(main)
