"""Trains masked PPO on the environment, and builds the best kernel that it measured.

Needs the `rl` extra. A longer run finds more: give the number of steps as an argument.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import MaskablePPO

import metaschedule as ms

torch.set_num_threads(1)  # its idle threads spin, and would spoil the timings
env = gym.make("MetaSchedule-v0", workload="matmul(m=256, n=256, k=256)")
model = MaskablePPO("MultiInputPolicy", env, gamma=1.0, n_steps=512, seed=0)
model.learn(int(sys.argv[1]) if sys.argv[1:] else 1024)

best = env.unwrapped.best
env.close()
a = np.random.default_rng(0).standard_normal((256, 256), np.float32)
np.testing.assert_allclose(ms.build(best.schedule)(a, a), a @ a, atol=1e-3)
print(best.schedule)
print(f"{best.schedule.workload.flops / best.measured_seconds / 1e9:.0f} GFLOP/s")
