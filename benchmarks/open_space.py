"""The open action space: its correctness, `imitate`, and how much it leaves an agent to learn.

python benchmarks/open_space.py check --episodes 20000
python benchmarks/open_space.py room --database winners.db
python benchmarks/open_space.py learn --seeds 3

`rates.py` has its speed.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from operator import itemgetter
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import typer
from tqdm import tqdm

import metaschedule as ms
from metaschedule.agents import make_vec_env
from metaschedule.cost_model.measuring.measure import measurer

app = typer.Typer(help=__doc__)
DATASETS = ("train", "validation", "test", "suite")
UNIFORM_EPISODES = 16
TIME_LIMIT = 10.0  # seconds, which stand in where every episode has taken longer
_first = itemgetter(0)


def uniform(workload: ms.Workload, seed: Any, count: int) -> list[ms.Candidate]:
    return ms.Space(workload, rules="open").samples(np.random.default_rng(seed), count)


def best_uniform(workload: ms.Workload, seed: int) -> tuple[float, ms.Schedule]:
    """The seconds and the schedule of the fastest of 16 uniform episodes; infinite if all fail."""
    best = math.inf, ms.Schedule(workload)
    for each in uniform(workload, seed, UNIFORM_EPISODES):
        best = min(best, (measurer().measure(each, best[0]).seconds, each.schedule), key=_first)
    return best


def side_by_side(schedules: list[ms.Schedule]) -> list[float]:
    """Checks the kernels, and times them in alternating bursts."""
    results = measurer().compare(schedules, ms.target("cpu"), seconds_each=0.2)
    if failures := [each for each in results if not each.ok or each.disturbed]:
        print("not clean:", failures)
    return [each.seconds for each in results]


@app.command()
def check(episodes: int = 20_000, each_in_datasets: int = 2, seed: int = 0) -> None:
    """Compiles uniform episodes, and checks them against the reference as a trial would.

    The datasets' workloads are slow to run unscheduled, so most episodes are on generated ones,
    20 for each.
    """
    known = [each for name in DATASETS for each in ms.dataset(name)] if each_in_datasets else []
    rng, statuses, waiting = np.random.default_rng(seed), Counter[tuple[str, str]](), iter(known)
    with tqdm(total=episodes, mininterval=30) as progress:
        while progress.n < episodes:
            given = next(waiting, None)
            workload = given or ms.generate(rng, max_flops=10 ** rng.uniform(4.5, 6))
            for each in uniform(workload, rng, each_in_datasets if given else 20):
                result = measurer().prepare(each)
                statuses["datasets" if given else "generated", result.status] += 1
                if not result.ok:
                    print(workload, result.detail, each.schedule.trace.to_json(), flush=True)
                progress.update()
            measurer().forget()
    print(dict(statuses))


@app.command()
def room(database: Path, trials: int = 64, workloads: str = "suite,test") -> None:
    """Times the default rules' winner beside its imitation and the best of 16 uniform episodes."""
    print("| workload | winner, µs | actions | imitation's speed | best uniform's speed |")
    print("| --- | ---: | ---: | ---: | ---: |")
    imitations, uniforms = [], []
    for workload in [each for name in workloads.split(",") for each in ms.dataset(name)]:
        winner = ms.tune(workload, trials=trials, database=database).schedule
        env = gym.make("MetaSchedule-v0", workload=workload, rules="open", reward="model")
        env.reset()
        for action in (actions := ms.Space(workload, rules="open").imitate(winner)):
            env.step(action)
        seconds, imitated = side_by_side([winner, env.unwrapped.schedule])
        imitations.append(seconds / imitated)
        uniforms.append(seconds / min(best_uniform(workload, 0)[0], TIME_LIMIT))
        figures = (
            f"{seconds * 1e6:,.1f} | {len(actions)} | {imitations[-1]:.3f} | {uniforms[-1]:.3f}"
        )
        print(f"| {workload} | {figures} |", flush=True)
    for name, ratios in (("imitation", imitations), ("best uniform", uniforms)):
        mean = statistics.geometric_mean(ratios)
        print(f"{name}: geometric mean {mean:.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


@app.command()
def learn(
    workload: str = "matmul(m=192, n=256, k=256)",
    steps: int = 300_000,
    seeds: int = 3,
    entropy: float = 0.05,
    rate: float = 1e-3,
) -> None:
    """Trains a stock `MaskablePPO` under the hybrid reward, and times its greedy episode."""
    import torch
    from sb3_contrib import MaskablePPO

    torch.set_num_threads(1)
    given, settings = ms.workload(workload), {"workload": workload, "rules": "open"}
    winner = ms.tune(given, trials=64).schedule
    print("| seed | measurements | policy, µs | over the best of 16 uniform | of the winner |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for seed in range(seeds):
        envs = make_vec_env(32, reward="hybrid", **settings)
        options = {"n_steps": 64, "batch_size": 256, "gamma": 1.0, "ent_coef": entropy}
        model = MaskablePPO("MultiInputPolicy", envs, rate, seed=seed, **options).learn(steps)
        player = gym.make("MetaSchedule-v0", reward="model", **settings).unwrapped
        (observed, _), done = player.reset(), False
        while not done:
            masks = player.action_masks()
            action, _ = model.predict(observed, action_masks=masks, deterministic=True)
            observed, _, done, _, _ = player.step(action)
        print(player.schedule.trace.as_python().replace("\n", "; "))
        # The best of 16 varies much with its seed, so the policy is held to the mean of five.
        others = [best_uniform(given, 5 * seed + n)[1] for n in range(5)]
        own, best, *rivals = side_by_side([player.schedule, winner, *others])
        rival = math.exp(np.log(rivals).mean())
        figures = f"{own * 1e6:,.0f} | {rival / own:.2f} | {best / own:.2f}"
        print(f"| {seed} | {envs.get_attr('measurements')[0]} | {figures} |", flush=True)


if __name__ == "__main__":
    app()
