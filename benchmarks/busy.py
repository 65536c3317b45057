"""What becomes of timings when busy loops start and stop. Run it on a machine that is idle.

python benchmarks/busy.py                 all the parts, in about three minutes on two cores
python benchmarks/busy.py rates compare   some of: rates, tune, hybrid, compare

`METASCHEDULE_LOAD_TOLERANCE=1` turns detection off, to show what it prevents.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import typer

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import measurer

CPUS = os.cpu_count() or 1
PRODUCT = "matmul(m=256, n=256, k=256)"
WORKLOADS = (PRODUCT, "matmul(m=24, n=40, k=56)", "softmax(m=256, n=1024)")
WRONG = 1.25  # times a kernel's usual time


@contextmanager
def busy_loops(count: int = CPUS) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            loop = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(loop.kill)
        yield


def micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"


def rates(folder: Path) -> None:
    """How often a time is marked, and how often a wrong one is not."""
    rng = np.random.default_rng(0)
    candidates = [ms.Space(each).sample(rng) for each in WORKLOADS for _ in range(4)]
    usual: list[float] = []
    print(f"| busy loops | timings | marked | over {WRONG} × the usual | and unmarked | ms each |")
    print(f"|{' ---: |' * 6}")
    for loops, passes in ((0, 40), (max(CPUS // 2, 1), 8), (CPUS, 8), (2 * CPUS, 5)):
        measurer().close()  # each row starts with a whole allowance for retakes
        start = time.perf_counter()
        with busy_loops(loops):
            rows = [ms.measure(candidates) for _ in range(passes)]
        columns = list(zip(*rows, strict=True))
        usual = usual or [statistics.median(each.seconds for each in own) for own in columns]
        results = [(each, true) for own, true in zip(columns, usual, strict=True) for each in own]
        wrong = [each for each, true in results if each.seconds > WRONG * true]
        print(
            f"| {loops} | {len(results)} | {sum(each.disturbed for each, _ in results)} "
            f"| {len(wrong)} | {sum(not each.disturbed for each in wrong)} "
            f"| {(time.perf_counter() - start) / len(results) * 1e3:.0f} |"
        )


def tune(folder: Path) -> None:
    """A finished search that is run again under load, and searches that a load falls on."""

    def show(title: str, name: str, **options: Any) -> None:
        start = time.perf_counter()
        result = ms.tune(PRODUCT, 32, database=folder / name, **options)
        print(
            f"| {title} | {result.new_trials} | {result.best.id} | {micro(result.seconds)} "
            f"| {result.disturbed_trials} | {time.perf_counter() - start:.1f} |"
        )

    print("| run | new trials | winning trial | its time | marked trials | seconds |")
    print(f"| --- |{' ---: |' * 5}")
    show("idle", "idle.db")
    with busy_loops():
        show("the same database, busy", "idle.db")
        show("a new database, busy", "busy.db")
    show("the same database, idle", "busy.db")
    with ExitStack() as load:

        def switch(history: Sequence[ms.Record]) -> None:
            if len(history) == 8:
                load.enter_context(busy_loops())
            elif len(history) == 24:
                load.close()

        show("a new database, busy for trials 9 to 24", "both.db", on_trial=switch)


def hybrid(folder: Path) -> None:
    """One schedule is played under load, and then a hundred times on the idle machine."""
    env: Any = gym.make("MetaSchedule-v0").unwrapped

    def play() -> Any:
        env.reset(seed=0)
        rng = np.random.default_rng(0)
        while not env.step(rng.integers(32))[2]:
            pass
        return env.outcome

    with busy_loops():
        first = play()
    later = [play().seconds for _ in range(100)]
    (true,) = ms.measure([first.candidate])
    print(f"busy: timed at {micro(first.measured_seconds)}, and paid {micro(first.seconds)}")
    print(f"the next 100 episodes, idle: paid {micro(min(later))} to {micro(max(later))}")
    print(f"measured afresh: {micro(true.seconds)}")


def compare(folder: Path) -> None:
    """The speed of ppo's winners over random search's."""
    workloads = [PRODUCT, "conv2d(h=28, w=28, ci=32, co=32, padding=1)"]
    run = partial(ms.compare, ["ppo", "random"], workloads, trials=6, queries=96, seeds=2)

    def show(title: str, name: str, **options: Any) -> None:
        start = time.perf_counter()
        board = run(folder=folder / name, **options)
        print(
            f"| {title} | {board.speed('ppo', against='random')} | {board.disturbed} "
            f"| {time.perf_counter() - start:.1f} |"
        )

    print(f"| run | ppo over random | marked runs of 8 | seconds |\n| --- |{' ---: |' * 3}")
    show("idle", "idle")
    with busy_loops():
        show("the same folder, busy", "idle")
        show("a new folder, busy", "busy")
    show("the same folder, idle", "busy")
    with ExitStack() as load:

        def switch(done: int, total: int) -> None:
            if done == 2:
                load.enter_context(busy_loops())
            elif done == 6:
                load.close()

        show("a new folder, busy for runs 3 to 6", "both", on_progress=switch)


PARTS = {part.__name__: part for part in (rates, tune, hybrid, compare)}


def main(parts: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    for name in parts or PARTS:
        print(f"\n{name}: {PARTS[name].__doc__}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder))


if __name__ == "__main__":
    typer.run(main)
