"""A tiny table that is really made, and ways to go through a table's episodes."""

import json
import lzma
from dataclasses import replace

import gymnasium as gym

import metaschedule as ms

ID = "MetaScheduleTable-v0"
WORKLOAD = "matmul(m=16, n=16, k=8)"
ONE_CORE = replace(ms.target("cpu"), cores=1)


def tiles(draft):
    """A rule with a weighted decision, a forced one, a rejection and schedules with equal code."""
    stage = draft.schedule["C"]
    rows = yield ms.Decision("rows", "tile", [1, 2, 4], [1, 1, 6], "C", 16)
    yield ms.Decision("forced", "order", ["only"])
    columns = yield ms.Decision("columns", "vector", [2, 16], None, "C", 16)
    if (rows, columns) == (1, 2):
        raise ms.rules.Rejected("too small")
    yield ms.Decision("idle", "unroll", ["a", "b"])
    stage.split("i", factor=rows)
    stage.vectorize(stage.split("j", factor=columns)[1])


def make(path, **settings):
    settings = {"rules": [tiles], "target": ONE_CORE, "trials": 3, "passes": 2} | settings
    return ms.make_table(settings.pop("workload", WORKLOAD), path, **settings)


def episodes(env, path=()):
    """Yields the actions of every episode, with what each of its calls has returned."""
    results = [env.reset(), *map(env.step, path)]
    if path and results[-1][2]:
        yield path, results
    else:
        for action in range(results[-1][-1]["action_mask"].sum()):
            yield from episodes(env, (*path, action))


def random_episode(env, rng):
    """The reward and the last `info` of uniformly random legal actions."""
    (_, info), done = env.reset(), False
    while not done:
        _, reward, done, _, info = env.step(rng.integers(info["action_mask"].sum()))
    return reward, info


def env_of(task, **settings):
    return gym.make(ID, task=task, **settings).unwrapped


def read(path):
    return json.loads(lzma.decompress(path.read_bytes()))
