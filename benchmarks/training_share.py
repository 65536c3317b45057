"""The environment's share of a stock `MaskablePPO` run, by processor time.

python benchmarks/training_share.py [--envs 64] [--rollout 128] [--updates 4]

The learner has its default settings, apart from the length of a rollout. Each workload is
prepared when it is first drawn, so the count begins after a visit to each, and after one update.
"""

from __future__ import annotations

import time

import gymnasium as gym
import torch
import typer
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

import metaschedule as ms
from metaschedule.agents import make_vec_env

SETTINGS = {"workload": "train", "reward": "model"}


class Timed(VecEnvWrapper):
    seconds = 0.0

    def _timed(self, call, *args, **named):
        start = time.process_time()
        result = call(*args, **named)
        self.seconds += time.process_time() - start
        return result

    def reset(self):
        return self._timed(self.venv.reset)

    def step_wait(self):
        return self._timed(self.venv.step_wait)

    def env_method(self, *args, **named):
        return self._timed(self.venv.env_method, *args, **named)


def row(name: str, envs: VecEnv, rollout: int, updates: int) -> str:
    timed, steps = Timed(envs), rollout * envs.num_envs
    model = MaskablePPO("MultiInputPolicy", timed, n_steps=rollout, seed=0, device="cpu")
    for workload in ms.dataset(SETTINGS["workload"]):
        envs.env_method("reset", options={"workload": workload}, indices=0)
    model.learn(steps)
    timed.seconds, start = 0.0, time.process_time()
    model.learn(updates * steps, reset_num_timesteps=False)
    whole = time.process_time() - start
    return f"| {name} | {updates * steps / whole:,.0f} | {timed.seconds / whole:.1%} |"


def main(envs: int = 64, rollout: int = 128, updates: int = 4) -> None:
    torch.set_num_threads(1)
    singles = DummyVecEnv([lambda: gym.make("MetaSchedule-v0", **SETTINGS)] * envs)
    print("| environments | steps a second | the environment's share |\n| --- | ---: | ---: |")
    print(row("`make_vec_env`", make_vec_env(envs, **SETTINGS), rollout, updates))
    print(row("`DummyVecEnv`", singles, rollout, updates))


if __name__ == "__main__":
    typer.run(main)
