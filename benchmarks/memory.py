"""Resident memory, in MB, at each fifth of a long run of the environment.

python benchmarks/memory.py model      a million steps on the training split
python benchmarks/memory.py measure    10,000 measurements; the worker's memory is given too
"""

from __future__ import annotations

import gymnasium as gym
import numpy as np
import psutil
import typer

import metaschedule as ms

SMALL = [f"matmul(m={m}, n=48, k=40)" for m in (12, 20, 33)]


def main(reward: str, count: int = 0) -> None:
    measuring, me = reward != "model", psutil.Process()
    count = count or (10_000 if measuring else 1_000_000)
    workloads = ms.dataset(SMALL if measuring else "train")
    env, rng = (
        gym.make("MetaSchedule-v0", workload=workloads, reward=reward),
        np.random.default_rng(0),
    )
    steps = 0
    print(f"| {'measurements' if measuring else 'steps'} | process | worker, at most |")
    print("| ---: | ---: | ---: |")
    for mark in range(count // 5, count + 1, count // 5):
        worker = 0
        while (env.get_wrapper_attr("measurements") if measuring else steps) < mark:
            (_, info), done = env.reset(), False
            while not done:
                _, _, done, _, info = env.step(int(rng.random() * info["action_mask"].sum()))
                steps += 1
            if measuring:
                worker = max(worker, sum(child.memory_info().rss for child in me.children()))
        print(f"| {mark:,} | {me.memory_info().rss / 1e6:.0f} | {worker / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
