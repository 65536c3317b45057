"""Trains Stable-Baselines3's masked PPO on the "train" split, and evaluates it on "test".

Training is paid by the cost model, so it compiles nothing. The evaluation times real kernels.
It needs the `rl` extra, and writes the policy to policy.json.
"""

import argparse
import statistics

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import MaskablePPO

import metaschedule as ms
from metaschedule.agents import make_vec_env
from metaschedule.agents.network import ChoicePolicy

ENVIRONMENTS = 16


def train(steps, seed):
    """Returns a policy that has seen only the workloads of the training split."""
    envs = make_vec_env(ENVIRONMENTS, seed, workload="train", reward="model")
    rollout = min(128, max(steps // ENVIRONMENTS, 16))
    model = MaskablePPO(
        ChoicePolicy,
        envs,
        gamma=1.0,
        n_steps=rollout,
        batch_size=256,
        n_epochs=3,
        learning_rate=1e-3,
        seed=seed,
        device="cpu",
    )

    # The network standardises its inputs by the statistics of some typical observations.
    seen = [envs.reset()] + [envs.step(np.zeros(ENVIRONMENTS, int))[0] for _ in range(32)]
    model.policy.calibrate({key: np.concatenate([each[key] for each in seen]) for key in seen[0]})

    model.learn(steps)
    envs.close()
    return model.policy.export()


def measured_seconds(env, workload, choose):
    """Plays one episode on a workload, and returns the time of its kernel."""
    observation, info = env.reset(options={"workload": workload})
    terminated = False
    while not terminated:
        observation, _, terminated, _, info = env.step(choose(observation, info["action_mask"]))
    return info["measured_seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--workloads", type=int, help="evaluate on only this many")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # PyTorch's idle threads spin, which would disturb the timings

    policy = train(args.steps, args.seed)
    policy.save("policy.json")

    env = gym.make("MetaSchedule-v0", reward="measure")
    env.action_space.seed(args.seed)
    speedups = []
    for workload in ms.dataset("test")[: args.workloads]:
        trained = measured_seconds(env, workload, lambda observation, _: policy.act(observation))
        random = measured_seconds(env, workload, lambda _, mask: env.action_space.sample(mask))
        speedups.append(random / trained)
        print(f"{speedups[-1]:6.2f}  {workload.name}")
    env.close()
    print(f"{statistics.geometric_mean(speedups):6.2f}  times the speed of random play")


if __name__ == "__main__":
    main()
