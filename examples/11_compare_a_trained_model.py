"""Trains a stock MaskablePPO without the rules' hints, and compares it with the baselines.

The comparison predicts every time, so it compiles nothing. It needs the rl extra.
"""

import argparse

from sb3_contrib import MaskablePPO

import metaschedule as ms
from metaschedule.agents import make_vec_env

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--workloads", type=int, default=41, help="of the test split")
args = parser.parse_args()

settings = {"target": "x86-avx2", "reward": "model", "hints": False}
envs = make_vec_env(32, seed=0, workload="train", **settings)
model = MaskablePPO("MultiInputPolicy", envs, 1e-3, 32, 256, 4, gamma=1.0, seed=0)
model.learn(args.steps)

agents = {"my model": model, "random": "random", "greedy": "greedy", "descent": "descent"}
workloads = ms.dataset("test")[: args.workloads]
print(ms.compare(agents, workloads, trials=4, queries=0, seeds=1, **settings))
