"""Steps a second with each built-in observation, by processor time.

python benchmarks/observations.py

Actions are random and legal, on the "train" split, and the shipped model scores every schedule. The
settled policy has one workload, and acts at random in a tenth of its steps.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import typer

import metaschedule  # noqa: F401

OBSERVATIONS = ("flat", "graph", "text")


def single(seed: int, strays: float = 1, **settings: Any) -> Iterator[int]:
    env, rng = gym.make("MetaSchedule-v0", **settings), np.random.default_rng(seed)
    _, info = env.reset(seed=seed)
    while True:
        count = np.count_nonzero(info["action_mask"]) if rng.random() < strays else 1
        *_, done, _, info = env.step(int(rng.random() * count))
        if done:
            _, info = env.reset()
        yield 1


def vector(seed: int, **settings: Any) -> Iterator[int]:
    envs = gym.make_vec("MetaSchedule-v0", 32, autoreset_mode="SameStep", **settings)
    (_, info), rng = envs.reset(seed=seed), np.random.default_rng(seed)
    while True:
        *_, info = envs.step(rng.integers(info["action_mask"].sum(1)))
        yield envs.num_envs


CASES = {
    '`"default"`, one environment': partial(single, workload="train"),
    '`"default"`, 32 environments': partial(vector, workload="train"),
    '`"default"`, a settled policy': partial(single, strays=0.1, workload="C2D:0"),
    '`"open"`, one environment': partial(single, workload="train", rules="open"),
    '`"open"`, 32 environments': partial(vector, workload="train", rules="open"),
}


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
    for label, way in CASES.items():
        works = [  # with different seeds, so that none finds another's states in the caches
            way(100 * n, observation=each, reward="model", target=target)
            for n, each in enumerate(OBSERVATIONS)
        ]
        turns = [[rate(each, seconds) for each in works] for _ in range(1 + rounds)]
        rates = [f"{statistics.median(each):,.0f}" for each in zip(*turns[1:], strict=True)]
        print(f"| {label} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
