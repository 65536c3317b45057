"""CPU time and peak memory at the usual size of a job, and at ten times that.

python benchmarks/scaling.py stages      10 and 100 stages in a graph
python benchmarks/scaling.py records     2,560 and 25,600 records in a database
python benchmarks/scaling.py trials      256 and 2,560 trials in a run

Each figure comes from a fork of its own, so that no cache is warm from an earlier one. A step's
time is the least of three. Its memory is the peak that Python and NumPy allocate in it, or the
growth of the process's peak if that is more, as it is where LLVM works.
"""

from __future__ import annotations

import gc
import multiprocessing
import resource
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import typer

import metaschedule as ms
from metaschedule.codegen.backends import lowered
from metaschedule.cost_model.features.rows import extract

app = typer.Typer(add_completion=False)
Step = Callable[[], object]
SIDE, TRIALS = 64, 256
GRAPH_STEPS = (
    "define", "schedule", "first sample", "8 more samples", "features", "lower", "compile",
    "reference",
)  # fmt: skip
DATABASE_STEPS = ("add one", "open", "read one workload", "load all")


def in_a_fork(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def once(prepare: Callable[[], Step], traced: bool) -> tuple[float, int]:
    step = prepare()
    gc.collect()
    gc.freeze()  # or a collection would charge the step for all that was imported
    if traced:
        tracemalloc.start()
    peak, start = peak_bytes(), time.process_time()
    step()
    seconds = time.process_time() - start
    return seconds, tracemalloc.get_traced_memory()[1] if traced else peak_bytes() - peak


def cost(prepare: Callable[[], Step]) -> tuple[float, float]:
    """Milliseconds and megabytes."""
    seconds, grown = map(min, zip(*(in_a_fork(once, prepare, False) for _ in "123"), strict=True))
    return 1e3 * seconds, max(grown, in_a_fork(once, prepare, True)[1]) / 1e6


def heading(first: str, small: int, large: int) -> None:
    print(f"| {first} | ms at {small:,} | at {large:,} | ratio | MB at {small:,} | at {large:,} |")
    print(f"| --- |{' ---: |' * 5}")


def row(name: str, small: tuple[float, float], large: tuple[float, float]) -> None:
    times = f"{small[0]:,.1f} | {large[0]:,.1f} | {large[0] / small[0]:.1f}"
    print(f"| {name} | {times} | {small[1]:.2f} | {large[1]:.2f} |", flush=True)


def each_element(function: Callable[..., Any], *sources: ms.Tensor) -> ms.Tensor:
    return ms.compute(sources[0].shape, lambda i, j: function(*(t[i, j] for t in sources)))


def chain(x: ms.Tensor, stages: int) -> ms.Tensor:
    for _ in range(stages):
        x = each_element(lambda a: a * 0.5 + 1, x)
    return x


def diamonds(x: ms.Tensor, stages: int) -> ms.Tensor:
    """Each forks and joins, so the paths through the graph double."""
    for _ in range(stages // 3):
        sides = each_element(lambda a: a * 0.5, x), each_element(lambda a: a + 1, x)
        x = each_element(ms.maximum, *sides)
    return chain(x, stages % 3)


def layers(x: ms.Tensor, stages: int) -> ms.Tensor:
    """Matrix products, each with an activation, which inlining cannot merge."""

    def product(a: ms.Tensor, b: ms.Tensor) -> ms.Tensor:
        k = ms.reduce_axis(b.shape[0], name="k")
        return ms.compute(a.shape, lambda i, j: ms.sum(a[i, k] * b[k, j], axis=k))

    weights = x
    for _ in range(stages // 2):
        x = each_element(lambda a: ms.minimum(a, 1.0), product(x, weights))
    return x


GRAPHS = {graph.__name__: graph for graph in (chain, diamonds, layers)}


def define(graph: str, stages: int, side: int = SIDE) -> ms.Workload:
    x = ms.placeholder((side, side), name="X")
    return ms.Workload([x], [GRAPHS[graph](x, stages)])


def by_hand(workload: ms.Workload) -> ms.Schedule:
    """The same three primitives on every stage."""
    schedule = ms.Schedule(workload)
    for name in schedule.stages:
        schedule[name].vectorize(schedule[name].split("j", factor=8)[1])
        schedule[name].parallel("i")
    return schedule


def graph_step(step: str, graph: str, stages: int, side: int = SIDE) -> Step:
    if side == SIDE:
        graph_step(step, graph, 4, SIDE // 2)()  # what is done once in a process
    if step == "define":
        return partial(define, graph, stages, side)
    workload, cpu = define(graph, stages, side), ms.target("cpu")
    if step == "schedule":
        return lambda: by_hand(workload).nests
    if step == "reference":
        return partial(workload.reference, np.ones((side, side), "float32"))
    sample = partial(ms.Space(workload).sample, np.random.default_rng(0))
    if step == "first sample":
        return sample
    schedule = sample().schedule
    if step == "8 more samples":
        return lambda: [sample() for _ in range(8)]
    if step == "compile":
        return lowered(schedule, cpu).compile
    return partial(extract if step == "features" else lowered, schedule, cpu)


@app.command()
def stages(small: int = 10, large: int = 100) -> None:
    """From `features` on, the schedule is the sampled one."""
    heading("graph, step", small, large)
    for graph in GRAPHS:
        for step in GRAPH_STEPS:
            costs = [cost(partial(graph_step, step, graph, size)) for size in (small, large)]
            row(f"{graph}, {step}", *costs)


def numbered(n: int) -> ms.Workload:
    return ms.workload(f"matmul(m=64, n=64, k={64 + n})")


def fill(path: Path, count: int) -> None:
    """With a usual run's worth for each workload."""
    space, rng = ms.Space(numbered(0)), np.random.default_rng(0)
    timed = ms.Measurement("ok", 1e-5)
    run = [ms.Record.of(space.sample(rng), timed, "default") for _ in range(TRIALS)]
    for workload in map(numbered, range(count // TRIALS)):
        ms.Database(path).add(*(replace(record, workload=workload) for record in run))


def database_step(step: str, path: Path) -> Step:
    database = ms.Database(path)
    read = partial(database.records, numbered(0), ms.target("cpu"))
    record = replace(read()[0], workload=numbered(1))
    steps = partial(database.add, record), partial(ms.Database, path), read, database.everything
    return steps[DATABASE_STEPS.index(step)]


@app.command()
def records(small: int = 2560, large: int = 25_600) -> None:
    """Each workload has 256 of them."""
    heading("step", small, large)
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "small.db"), Path(folder, "large.db")
        for path, count in zip(paths, (small, large), strict=True):
            in_a_fork(fill, path, count)
        for step in DATABASE_STEPS:
            row(step, *(cost(partial(database_step, step, path)) for path in paths))


def run(workload: str, count: int, agent: str, path: Path) -> dict[str, tuple[float, float]]:
    """The parent's time is all that a search costs apart from measuring."""
    me, largest = psutil.Process(), 0

    def watch(history: Sequence[ms.Record]) -> None:
        nonlocal largest
        if len(history) % 16 == 0:
            largest = max([largest, *(child.memory_info().rss for child in me.children())])

    start = time.process_time()
    result = ms.tune(workload, count, agent, database=path, on_trial=watch)
    seconds, children = time.process_time() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert len(result.history) == count, "the space is too small"
    return {
        "parent": (1e3 * seconds, peak_bytes() / 1e6),
        "worker": (1e3 * (children.ru_utime + children.ru_stime), largest / 1e6),
    }


@app.command()
def trials(
    workload: str = "matmul(m=96, n=96, k=96)",
    agent: str = "evolution",
    small: int = TRIALS,
    large: int = 10 * TRIALS,
) -> None:
    """One run of each, with a database. Memory is the whole process's, at its peak."""
    heading("process", small, large)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {Path(folder, f"{count}.db"): count for count in (small, large)}
        runs = [in_a_fork(run, workload, count, agent, path) for path, count in sizes.items()]
        for process in ("parent", "worker"):
            row(process, *(each[process] for each in runs))
        runs = [in_a_fork(run, workload, count + 16, agent, path) for path, count in sizes.items()]
        row("parent, resuming for 16 more", *(each["parent"] for each in runs))


if __name__ == "__main__":
    app()
