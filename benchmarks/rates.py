"""Episodes and candidates a second on one core, beside TVM's sampling and featurising.

python benchmarks/rates.py --tvm PYTHON
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Annotated

import gymnasium as gym
import numpy as np
import typer

import metaschedule as ms

CASES = {"GMM:2": "batch_matmul(b=1, m=512, n=512, k=512)", "C2D:0": "C2D:0", "SFM:0": "SFM:0"}
WARM_UP = "dense(m=40, n=72, k=56)"  # loads the model; it shares no cache with a case
DRIVER = str(Path(__file__).with_name("tvm_driver.py"))


def episodes(workload: str, count: int) -> None:
    """Played at random, with every observation made."""
    env, rng = (
        gym.make("MetaSchedule-v0", workload=workload, reward="model"),
        np.random.default_rng(0),
    )
    for _ in range(count):
        (_, info), done = env.reset(), False
        while not done:
            legal = np.count_nonzero(info["action_mask"])
            _, _, done, _, info = env.step(int(rng.random() * legal))


def vector_episodes(workload: str, count: int) -> None:
    envs = gym.make_vec("MetaSchedule-v0", 16, workload=workload, reward="model")
    (_, info), rng = envs.reset(seed=0), np.random.default_rng(0)
    while count > 0:
        _, _, done, _, info = envs.step(rng.integers(info["action_mask"].sum(1)))
        count -= np.count_nonzero(done)


def batches(workload: str, count: int) -> None:
    space, model, rng = ms.Space(workload), ms.CostModel.pretrained(), np.random.default_rng(0)
    for _ in range(count // 250):
        model.predict([space.sample(rng) for _ in range(250)])


WAYS: dict[str, Callable[[str, int], None]] = {
    "episodes": episodes,
    "episodes, 16 at a time": vector_episodes,
    "sampled and scored": batches,
}


def in_new_process(*command: str) -> float:
    """So that every figure starts from empty caches."""
    return float(json.loads(subprocess.check_output(command).splitlines()[-1]))


def tvm_rates(python: str) -> Generator[float, str, None]:
    """One process for all rounds, since TVM takes a minute to start."""
    command, pipe = [python, DRIVER, "rates"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:
        rate = 0.0
        while True:
            print((yield rate), file=process.stdin)
            rate = next(float(e.split()[1]) for e in process.stdout if e.startswith("rate "))


def main(
    tvm: Annotated[str | None, typer.Option(help="A Python that has Apache TVM.")] = None,
    count: Annotated[int, typer.Option(help="Episodes or candidates in a round.")] = 2000,
    rounds: int = 3,
    one: Annotated[tuple[str, str] | None, typer.Option(hidden=True)] = None,
) -> None:
    if one:
        ms.target("cpu")  # the space is that of all the cores
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
        WAYS[one[0]](WARM_UP, 250)
        start = time.perf_counter()
        WAYS[one[0]](one[1], count)
        print(count / (time.perf_counter() - start))
        return
    columns = ["TVM"] * bool(tvm) + list(WAYS)
    print(f"| case | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    if tvm:
        next(peer := tvm_rates(tvm))
    ours = [sys.executable, __file__, "--count", str(count), "--one"]
    for case, workload in CASES.items():
        turns = [
            [peer.send(case) if e == "TVM" else in_new_process(*ours, e, workload) for e in columns]
            for _ in range(rounds)
        ]
        rates = [statistics.median(each) for each in zip(*turns, strict=True)]
        cells = [
            f"{rate:,.0f}" + f" ({rate / rates[0]:.1f}×)" * bool(tvm and n)
            for n, rate in enumerate(rates)
        ]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
