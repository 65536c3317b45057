"""Plays episodes through public names alone, so that any version of the package can record them."""

import json
import random
from dataclasses import replace

import gymnasium as gym

import metaschedule as ms


def played(definition, name, target, cores, rules, seed):
    """The questions, the observations and the trace. One action in four may be a masked one."""
    env = gym.make(
        "MetaSchedule-v0",
        workload=ms.Workload.from_json(definition, name),
        target=replace(ms.target(target), cores=cores) if cores else target,
        rules=rules,
        reward="model",
    ).unwrapped
    rng, questions, observations, done = random.Random(seed), [], [env.reset(seed=0)[0]], False
    while not done:
        asked = env.decision
        questions.append([asked.name, asked.kind, asked.choices, asked.stage, asked.extent])
        count = 32 if rng.random() < 0.25 else len(asked.choices)
        observation, _, done, _, _ = env.step(int(rng.random() * count))
        observations.append(observation)
    return {
        "questions": json.loads(json.dumps(questions)),
        "observations": [
            [round(float(x), 6) for key in sorted(each) for x in each[key]] for each in observations
        ],
        "trace": str(env.outcome.candidate.schedule.trace),
    }
