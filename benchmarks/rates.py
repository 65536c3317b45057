"""Steps, episodes and candidates a second, beside TVM and beside another release of this package.

python benchmarks/rates.py --tvm PYTHON --release PYTHON

Each figure comes from a new process, on one core unless it says otherwise. Actions are random and
legal, every observation is made, and the shipped model scores every schedule.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import typer

import metaschedule as ms

CASES = {"GMM:2": "batch_matmul(b=1, m=512, n=512, k=512)", "C2D:0": "C2D:0", "SFM:0": "SFM:0"}
DRIVER = str(Path(__file__).with_name("tvm_driver.py"))
Work = Generator[int, None, None]  # yields how many it has done since the last time


def unroll_outermost(draft: Any) -> Generator[Any, int, None]:
    """A user's own rule."""
    name = draft.schedule.stages[-1]
    if (yield ms.Decision("own.unroll", "unroll", (0, 1), stage=name)):
        draft.schedule[name].pragma(draft.schedule[name].loops[0], "auto_unroll_max_step", 16)


def chain(stages: int) -> ms.Workload:
    """Products, each with a bias and a ReLU, so three stages for each."""
    inputs = [x := ms.placeholder((64, 96), name="X")]
    for n in range(stages // 3):
        w, b = ms.placeholder((96, 96), name=f"W{n}"), ms.placeholder(96, name=f"b{n}")
        k, inputs = ms.reduce_axis(96, "k"), [*inputs, w, b]
        y = ms.compute(
            (64, 96), partial(lambda x, w, k, i, j: ms.sum(x[i, k] * w[k, j], k), x, w, k)
        )
        z = ms.compute((64, 96), partial(lambda y, b, i, j: y[i, j] + b[j], y, b))
        x = ms.compute((64, 96), partial(lambda z, i, j: ms.maximum(z[i, j], 0.0), z))
    return ms.Workload(inputs, [x])


def single(workload: Any, **settings: Any) -> Work:
    env = gym.make("MetaSchedule-v0", workload=workload, reward="model", **settings)
    env.reset(seed=0)
    rng = np.random.default_rng(0)
    while True:
        (_, info), done = env.reset(), False
        while not done:
            legal = np.count_nonzero(info["action_mask"])
            _, _, done, _, info = env.step(int(rng.random() * legal))
        yield 1


def vector(workload: Any, count: int = 256, of_steps: bool = False, **settings: Any) -> Work:
    """A step that only starts an episode is not counted."""
    envs = gym.make_vec("MetaSchedule-v0", count, workload=workload, reward="model", **settings)
    (_, info), rng = envs.reset(seed=0), np.random.default_rng(0)
    while True:
        _, _, done, _, info = envs.step(rng.integers(info["action_mask"].sum(1)))
        yield np.count_nonzero(info.get("_action", 0) if of_steps else done)


def samples(workload: Any) -> Work:
    space, model, rng = ms.Space(workload), ms.CostModel.pretrained(), np.random.default_rng(0)
    while True:
        yield len(model.predict(space.samples(rng, 2000)))


def mutants(workload: Any) -> Work:
    """As evolution makes them: 64 from 16 parents, which come from the generation before."""
    space, model, rng = ms.Space(workload), ms.CostModel.pretrained(), np.random.default_rng(0)
    children = space.samples(rng, 64)
    while True:
        parents = [children[n] for n in rng.permutation(64)[:16]]
        children = [space.mutate(parent, rng) for parent in parents * 4]
        yield len(model.predict(children))


steps = partial(vector, "train", of_steps=True)
OPEN: dict[str, Callable[[], Work]] = {
    f"open steps, {name}, {count}": partial(vector, workload, count, True, rules="open")
    for name, workload in (("GMM:2", CASES["GMM:2"]), ('`"train"`', "train"))
    for count in (1, 64)
}
BESIDE_TVM: dict[str, Callable[[Any], Work]] = {
    "episodes, 256 environments": vector,
    "episodes, one environment": single,
    "samples, scored": samples,
    "mutants, scored": mutants,
}
BESIDE_RELEASE: dict[str, Callable[[], Work]] = {
    "steps, 256 environments": steps,
    "episodes, one environment": partial(single, "train"),
    'episodes, `"legacy"`': partial(single, "train", rules="legacy"),
    "episodes, CUDA": partial(single, "train", target="cuda:sm_90"),
    "episodes, with a user's rule": lambda: single(
        "train", rules=[*ms.rules.DEFAULT.rules, unroll_outermost]
    ),
    "episodes, a chain of 30 stages": lambda: single(chain(30)),
    "episodes, a chain of 300 stages": lambda: single(chain(300)),
}
ON_THREADS: dict[str, Callable[[], Work]] = {
    f"steps, 256 environments, threads={n}": partial(steps, threads=n) for n in (1, 2)
}
SPARSE: dict[str, Callable[..., Work]] = {
    "default rules, steps of 256": steps,
    "default rules, episodes of one": partial(single, "train"),
    '`"legacy"`, episodes': partial(single, "train", rules="legacy"),
    "CUDA, episodes": partial(single, "train", target="cuda:sm_90"),
    '`"open"`, episodes': partial(single, "train", rules="open"),
}
DENSE = {f"{way}, dense": partial(work, dense=True) for way, work in SPARSE.items()}


def rate(work: Work, seconds: float) -> float:
    """After as long again to warm up."""
    for _ in range(2):
        start, done = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            done += next(work)
    return done / (time.perf_counter() - start)


def tvm_rates(python: str) -> Generator[float, str, None]:
    """One process for all rounds, since TVM takes a minute to start."""
    command, pipe = [python, DRIVER, "rates"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:
        found = 0.0
        while True:
            print((yield found), file=process.stdin)
            found = next(float(e.split()[1]) for e in process.stdout if e.startswith("rate "))


def medians(measures: list[Callable[[], float]], rounds: int) -> list[float]:
    """The measures are interleaved, so that a drift of the machine's speed reaches them all."""
    turns = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def table(*header: str) -> None:
    print(f"\n| {' | '.join(header)} |\n| --- |{' ---: |' * (len(header) - 1)}")


def main(
    tvm: Annotated[str | None, typer.Option(help="A Python that has Apache TVM.")] = None,
    release: Annotated[str | None, typer.Option(help="A Python that has another release.")] = None,
    seconds: Annotated[float, typer.Option(help="Of each measurement.")] = 1.2,
    rounds: int = 3,
    dense: Annotated[bool, typer.Option(help="Also time the dense reward.")] = False,
    one: Annotated[tuple[str, str] | None, typer.Option(hidden=True)] = None,
) -> None:
    if one:
        way, case = one
        ms.target("cpu")  # the space is that of all the cores
        if "threads=2" not in way:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
        on_train = BESIDE_RELEASE | ON_THREADS | SPARSE | DENSE | OPEN
        work = BESIDE_TVM[way](CASES[case]) if case else on_train[way]()
        print(rate(work, seconds * (4 if "steps" in way else 1)))  # a batch is long
        return

    def ours(way: str, case: str = "", python: str = sys.executable) -> Callable[[], float]:
        command = [
            python,
            str(Path(__file__).resolve()),
            f"--seconds={seconds}",
            "--one",
            way,
            case,
        ]
        return lambda: float(subprocess.check_output(command, cwd=tempfile.gettempdir()))

    if tvm:
        next(peer := tvm_rates(tvm))
        rates = [
            medians([partial(peer.send, case), *[ours(way, case) for way in BESIDE_TVM]], rounds)
            for case in CASES
        ]
        table("a second", *CASES, "over TVM")
        for way, row in zip(["TVM", *BESIDE_TVM], zip(*rates, strict=True), strict=True):
            ratio = statistics.geometric_mean(a / b[0] for a, b in zip(row, rates, strict=True))
            print(f"| {way} | {' | '.join(f'{each:,.0f}' for each in row)} | {ratio:.1f} |")
        table("a second, with so many environments", "rate", "over TVM's GMM:2")
        theirs, *own = medians([partial(peer.send, "GMM:2"), *map(ours, OPEN)], rounds)
        for way, found in zip(OPEN, own, strict=True):
            print(f"| {way} | {found:,.0f} | {found / theirs:.1f} |", flush=True)
    if release:
        table('a second, on `"train"`', "other release", "this one", "ratio")
        for way in BESIDE_RELEASE:
            old, new = medians([ours(way, python=release), ours(way)], rounds)
            print(f"| {way} | {old:,.1f} | {new:,.1f} | {new / old:.1f} |", flush=True)
    if dense:
        table('a second, on `"train"`', "sparse reward", "dense reward", "ratio")
        for way, other in zip(SPARSE, DENSE, strict=True):
            first, second = medians([ours(way), ours(other)], rounds)
            print(f"| {way} | {first:,.0f} | {second:,.0f} | {second / first:.2f} |", flush=True)
    table('on `"train"`', "a second")
    for way, found in zip(ON_THREADS, medians([*map(ours, ON_THREADS)], rounds), strict=True):
        print(f"| {way} | {found:,.0f} |")


if __name__ == "__main__":
    typer.run(main)
