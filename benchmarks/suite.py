"""Tunes each case from a cold model, then times it beside the libraries and TVM, taking turns.

    python benchmarks/suite.py                                   the suite, beside the libraries
    python benchmarks/suite.py --tvm PYTHON --legacy --plot FILE the whole table, and its plot
    python benchmarks/suite.py others                            shapes outside the suite

Tuning runs are kept in --folder, and a later run only times them again. Delete it to start afresh.
"""

from __future__ import annotations

import json
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import libraries
import numpy as np
import report
import typer

import metaschedule as ms
from metaschedule.codegen.cpu.rates import core_flops

TRIALS = {"C3D:0": 32}  # its trials are slow; every other case gets --trials
ROUNDS, BURSTS, BURST_SECONDS = 11, 2, 0.04
REST_SECONDS = 0.25  # for the idle threads of whoever ran last to stop spinning
DRIVER = str(Path(__file__).with_name("tvm_driver.py"))
Timer = Callable[[], list[float]]
Run = dict[str, Any]  # wall, and for each trial its time and the clock when it ended


def bursts(call: Callable[[], object]) -> list[float]:
    call()
    times = []
    for _ in range(BURSTS):
        count, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < BURST_SECONDS:
            for _ in range(batch := 1 + count // 8):
                call()
            count += batch
        times.append(spent / count)
    return times


def take_turns(
    timers: dict[str, Timer], rounds: int = ROUNDS, rest: float = REST_SECONDS
) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(rest)
            times[name] += timer()
    return {name: statistics.median(each) for name, each in times.items()}


def our_run(case: str, rules: str, trials: int, path: Path) -> Run:
    if not path.exists():
        clocks: list[float] = []
        start = time.perf_counter()
        result = ms.tune(
            case, trials, rules=rules, cost_model="cold",
            on_trial=lambda _: clocks.append(time.perf_counter() - start),
        )  # fmt: skip
        wall = time.perf_counter() - start
        times = [record.seconds if record.ok else None for record in result.history]
        run = {"wall": wall, "times": times, "clocks": clocks[1:], "trace": result.best.trace}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run))
    return dict(json.loads(path.read_text()))


def tvm_run(python: str, case: str, trials: int, folder: Path) -> Run:
    if not folder.exists():
        command = [python, DRIVER, "tune", case, str(trials), str(folder)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return dict(json.loads((folder / "summary.json").read_text()))


@contextmanager
def tvm_timer(python: str, case: str, folder: Path) -> Iterator[Timer]:
    command = [python, DRIVER, "serve", case, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as tvm:
        assert tvm.stdout
        replies = tvm.stdout

        def timer() -> list[float]:
            print(json.dumps([BURSTS, BURST_SECONDS]), file=tvm.stdin, flush=True)
            return list(json.loads(replies.readline()))

        if "ready\n" not in iter(replies.readline, ""):
            raise RuntimeError(f"TVM could not build its best schedule of {case}")
        yield timer


def kernel_call(schedule: ms.Schedule, inputs: list[Any]) -> Callable[[], Any]:
    """With plain NumPy arrays, as a user has them."""
    (output,) = schedule.workload.outputs
    return partial(ms.build(schedule), *inputs, out=np.empty(output.shape, output.dtype))


def run_case(case: str, trials: int, presets: list[str], tvm: str | None, folder: Path) -> Run:
    workload, name = ms.workload(case), re.sub(r"\W+", "-", case).strip("-")
    runs = {}
    if tvm:
        runs["tvm"] = tvm_run(tvm, case, trials, folder / "tvm" / name)
        trials = len(runs["tvm"]["times"])
    for rules in presets:
        runs[rules] = our_run(case, rules, trials, folder / rules / f"{name}.json")

    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(tensor.shape, np.float32) for tensor in workload.inputs]
    calls = (libraries.SUITE | libraries.OTHERS)[case](*inputs)
    for rules in presets:
        calls[rules] = kernel_call(ms.Schedule.from_json(workload, runs[rules]["trace"]), inputs)
    expected = workload.reference(*inputs)
    errors = {
        who: float(np.abs(np.asarray(call()) - expected).max() / np.abs(expected).max())
        for who, call in calls.items()
    }
    if not max(errors.values()) < 2e-5:
        raise RuntimeError(f"{case}: a result is not the reference's: {errors}")
    timers: dict[str, Timer] = {who: partial(bursts, call) for who, call in calls.items()}
    with ExitStack() as stack:
        if tvm:
            timers["tvm"] = stack.enter_context(tvm_timer(tvm, case, folder / "tvm" / name))
        seconds = take_turns(timers)
    return {
        "case": case,
        "flops": workload.flops,
        "seconds": seconds,
        "errors": errors,
        "runs": runs,
    }


def main(
    cases: Annotated[list[str] | None, typer.Argument(help="Cases, `suite` or `others`.")] = None,
    trials: int = 256,
    tvm: Annotated[str | None, typer.Option(help="A Python that has Apache TVM.")] = None,
    legacy: Annotated[bool, typer.Option(help="Tune with the legacy rules too.")] = False,
    folder: Path = Path("build/benchmark"),
    plot: Annotated[Path | None, typer.Option(help="Draw the tuning curves here.")] = None,
) -> None:
    groups = {"suite": list(libraries.SUITE), "others": list(libraries.OTHERS)}
    presets = ["default", "legacy"] if legacy else ["default"]
    results = []
    for case in [each for given in cases or ["suite"] for each in groups.get(given, [given])]:
        peer = tvm if case in libraries.SUITE else None
        results.append(run_case(case, min(TRIALS.get(case, trials), trials), presets, peer, folder))
        typer.echo(f"{case}: {results[-1]['seconds']}", err=True)
    one = kernel_call(ms.Schedule("elementwise(shape=1, ops=neg)"), [np.ones(1, np.float32)])
    call_seconds, cpu = statistics.median(bursts(one)), ms.target("cpu")
    peak = core_flops(cpu) * cpu.cores
    (folder / "results.json").write_text(json.dumps([results, call_seconds, peak]))
    print(ms.target("cpu").key)
    print(f"The limit is {peak / 1e9:.0f} GFLOP/s; a call takes {call_seconds * 1e6:.2f} µs.\n")
    print(report.table(results, call_seconds, peak))
    if plot:
        report.plot(results, plot)


if __name__ == "__main__":
    typer.run(main)
