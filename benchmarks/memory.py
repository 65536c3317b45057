"""Resident memory, in MB, at each fifth of a long run of the environment.

python benchmarks/memory.py steps         ten million steps of 256 environments on "train"
python benchmarks/memory.py workloads     an episode on each of 20,000 distinct workloads
python benchmarks/memory.py measurements  10,000 of them; the worker's memory is given too
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import typer

import metaschedule  # noqa: F401

SMALL = [f"matmul(m={m}, n=48, k=40)" for m in (12, 20, 33)]
rng = np.random.default_rng(0)


def play(env: gym.Env[Any, Any], **options: Any) -> None:
    (_, info), done = env.reset(options=options), False
    while not done:
        _, _, done, _, info = env.step(int(rng.random() * info["action_mask"].sum()))


def steps() -> Iterator[int]:
    envs = gym.make_vec("MetaSchedule-v0", 256, workload="train", reward="model")
    _, info = envs.reset(seed=0)
    for count in itertools.count(256, 256):
        *_, info = envs.step(rng.integers(info["action_mask"].sum(1)))
        yield count


def workloads() -> Iterator[int]:
    env = gym.make("MetaSchedule-v0", reward="model")
    for count in itertools.count(1):
        play(env, workload=f"dense(m={8 + count % 100}, n={8 + count // 100}, k=64)")
        yield count


def measurements() -> Iterator[int]:
    env = gym.make("MetaSchedule-v0", workload=SMALL, reward="measure")
    while True:
        play(env)
        yield env.get_wrapper_attr("measurements")


RUNS = {
    "steps": (steps, 10**7),
    "workloads": (workloads, 20_000),
    "measurements": (measurements, 10_000),
}


def main(what: str, count: int = 0) -> None:
    (run, usual), me = RUNS[what], psutil.Process()
    progress, fifth = run(), (count or usual) // 5
    print(f"| {what} | process | worker, at most |\n| ---: | ---: | ---: |")
    for mark in range(fifth, 5 * fifth + 1, fifth):
        worker = 0
        while next(progress) < mark:
            if run is measurements:
                worker = max(worker, sum(child.memory_info().rss for child in me.children()))
        print(f"| {mark:,} | {me.memory_info().rss / 1e6:.0f} | {worker / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
