"""Shows, with real timings, that the environment can be learned from and that its model learns.

python benchmarks/learning.py ppo        PPO against random play
python benchmarks/learning.py ranking    the hybrid mode's model, as measurements arrive
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import typer

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import measurer

app = typer.Typer(add_completion=False)
WORKLOAD = "matmul(m=512, n=512, k=512)"
Policy = Callable[[Any, Any], Any]


def play(env: gym.Env[Any, Any], policy: Policy) -> ms.Candidate:
    (observation, info), done = env.reset(), False
    while not done:
        observation, _, done, _, info = env.step(policy(observation, info["action_mask"]))
    candidate: ms.Candidate = env.get_wrapper_attr("outcome").candidate
    return candidate


def random_play(env: gym.Env[Any, Any], seed: int) -> Policy:
    env.action_space.seed(seed)
    return lambda _, mask: env.action_space.sample(mask)


@app.command()
def ppo(
    workload: str = WORKLOAD, rules: str = "default", steps: int = 16384, episodes: int = 30
) -> None:
    """Trains on the hybrid reward. Both players' kernels are then timed in turns."""
    import torch
    from sb3_contrib import MaskablePPO

    torch.set_num_threads(1)
    print(
        "| seed | measured in training | PPO, µs | random play, µs | ratio |\n| --- |"
        + " ---: |" * 4
    )
    for seed in range(3):
        env = gym.make("MetaSchedule-v0", workload=workload, rules=rules, cost_model="cold")
        model = MaskablePPO(
            "MultiInputPolicy", env, 1e-3, 512, 128, 4, gamma=1.0, ent_coef=0.01, seed=seed
        ).learn(steps)
        stage = gym.make("MetaSchedule-v0", workload=workload, rules=rules, reward="model")

        def trained(observation: Any, mask: Any, model: Any = model) -> Any:
            return model.predict(observation, action_masks=mask.astype(bool))[0]

        players = (trained, random_play(stage, seed))
        schedules = [play(stage, policy).schedule for _ in range(episodes) for policy in players]
        times = [each.seconds for each in measurer().compare(schedules, ms.target("cpu"), 0.02)]
        ours, theirs = (1e6 * statistics.geometric_mean(times[n::2]) for n in (0, 1))
        count = env.get_wrapper_attr("measurements")
        print(
            f"| {seed} | {count} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f} |", flush=True
        )


@app.command()
def ranking(workloads: list[str], unseen: int = 100) -> None:
    """The share of pairs of unseen schedules that the model puts in their measured order."""
    marks = (0, 16, 32, 64, 128)
    print(f"| measurements | {' | '.join(map(str, marks))} |\n| --- |{' ---: |' * len(marks)}")
    for workload in workloads:
        source = gym.make("MetaSchedule-v0", workload=workload, reward="model")
        policy = random_play(source, 1)
        held_out = list(
            {each.key: each for each in (play(source, policy) for _ in range(unseen))}.values()
        )
        timed = measurer().compare([each.schedule for each in held_out], ms.target("cpu"), 0.02)
        env = gym.make("MetaSchedule-v0", workload=workload, reward="hybrid", cost_model="cold")
        env.reset(seed=0)
        model, policy, shares = env.get_wrapper_attr("cost_model"), random_play(env, 2), []
        for mark in marks:
            while env.get_wrapper_attr("measurements") < mark:
                play(env, policy)
            seen = {record.trace for record in model.records}
            new = np.array([each.schedule.trace.to_json() not in seen for each in held_out])
            truth, guess = (
                np.array([each.seconds for each in timed])[new],
                model.predict(held_out)[new],
            )
            shares.append((guess[:, None] < guess)[truth[:, None] < truth].mean())
        print(f"| {workload} | {' | '.join(f'{share:.2f}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    app()
