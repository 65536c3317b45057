"""Plays one episode with random legal actions, then compiles and calls the kernel that it made."""

import gymnasium as gym
import numpy as np

import metaschedule as ms

env = gym.make("MetaSchedule-v0", workload="matmul(m=256, n=256, k=256)", reward="measure")
observation, info = env.reset(seed=0)
env.action_space.seed(0)

terminated = False
while not terminated:
    decision = env.unwrapped.decision
    action = env.action_space.sample(info["action_mask"])
    print(f"{decision.name}: action {action} of the choices {list(decision.choices)}")
    observation, reward, terminated, truncated, info = env.step(action)

schedule = env.unwrapped.schedule
env.close()
print(schedule)

a = np.random.default_rng(0).standard_normal((256, 256), np.float32)
np.testing.assert_allclose(ms.build(schedule)(a, a), a @ a, atol=1e-3)
print(
    f"reward {reward:.3f}, {schedule.workload.flops / info['measured_seconds'] / 1e9:.0f} GFLOP/s"
)
