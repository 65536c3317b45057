"""Tunes whole models, and times them beside ONNX Runtime and OpenVINO, taking turns.

    pip install onnxscript transformers && pip install --no-deps openvino
    python benchmarks/models.py resnet18 mobilenetv2 bert512 minilm minilm-int8
    python benchmarks/models.py resnet18 --rules relaxed
    python benchmarks/models.py other.onnx --dim batch=1

Models and trials are kept in --folder, so a run resumes. Delete it to start afresh.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import networks
import numpy as np
import onnxruntime
import openvino
import typer
from suite import bursts

import metaschedule as ms

REST_SECONDS = 0.15  # for the idle threads of whoever ran last to stop spinning
# Of the largest value. Where activations are quantised, one that rounds the other way moves the
# outputs far more than float32's own rounding does.
TOLERANCE, QUANTISED_TOLERANCE = 1e-3, 1e-1
Arrays = dict[str, Any]
Run = Callable[[], Arrays]  # one pass of a model, which gives its outputs by name


def onnx_runtime(path: Path, dims: dict[str, int], feeds: Arrays) -> Run:
    """With every optimisation, and inputs and outputs bound beforehand: its cheapest call."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ms.target("cpu").cores
    for name, extent in dims.items():
        options.add_free_dimension_override_by_name(name, extent)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names, binding = [each.name for each in session.get_outputs()], session.io_binding()
    outputs = dict(zip(names, session.run(None, feeds), strict=True))
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    return lambda: session.run_with_iobinding(binding) or outputs


def open_vino(path: Path, feeds: Arrays) -> Run:
    """In float32, for static shapes, and with no copy of an input or an output."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": ms.target("cpu").cores,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    ports = request.infer(feeds, share_outputs=True)
    outputs = {name: array for port, array in ports.items() for name in port.names}
    return lambda: request.infer(share_outputs=True) and outputs


def largest_error(got: Arrays, want: Arrays) -> float:
    """The largest difference in any output, as a share of that output's largest value."""
    pairs = [(got[name].astype(float), array.astype(float)) for name, array in want.items()]
    return float(np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1e-30) for a, b in pairs]))


def in_turns(calls: dict[str, Run], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(REST_SECONDS)
            times[name] += bursts(call)
    return {name: statistics.median(own) for name, own in times.items()}


def draw(port: Any, rng: np.random.Generator) -> Any:
    if "mask" in port.name:  # the last eighth is padding
        return np.broadcast_to(np.arange(port.shape[-1]) < port.shape[-1] * 7 / 8, port.shape)
    if port.dtype.startswith("float"):
        return rng.standard_normal(port.shape)
    return rng.integers(0, 2 if "type" in port.name else 1000, port.shape)


def print_tasks(tasks: Any, tuned: ms.TasksResult, passes: list[list[float]]) -> None:
    """Each task's time alone, and the mean of its steps' times inside the model."""
    steps = np.median(passes, axis=0)
    print("| task | count | trials | alone, µs | in the model, µs | GFLOP/s |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for task, result in zip(tuned.tasks, tuned.results, strict=True):
        inside = steps[[step.task == task for step in tasks.steps]].mean()
        print(
            f"| {task.workload.name.partition(' (')[0]} | {task.count} | {len(result.history)} | "
            f"{result.seconds * 1e6:,.1f} | {inside * 1e6:,.1f} | "
            f"{task.workload.flops / inside / 1e9:,.0f} |"
        )
    print(f"| all | | | {tuned.seconds * 1e6:,.0f} | {steps.sum() * 1e6:,.0f} | |\n")


def compare(
    path: Path, dims: dict[str, int], rules: str, trials: int, rounds: int, database: Path
) -> None:
    tasks, start = ms.tasks_from_onnx(path, dims), time.perf_counter()
    tuned = ms.tune_tasks(tasks, trials, rules=rules, database=database)
    print(f"{tuned.new_trials} new trials in {time.perf_counter() - start:.0f} s\n")
    network = ms.Network(tasks, {e.workload: e.kernel for e in tuned.results}.__getitem__)
    rng = np.random.default_rng(0)
    feeds = {port.name: draw(port, rng).astype(port.dtype, order="C") for port in tasks.inputs}
    calls = {
        "ours": partial(network, feeds),
        "ONNX Runtime": onnx_runtime(path, dims, feeds),
        "OpenVINO": open_vino(path, feeds),
    }
    errors = {name: largest_error(call(), calls["ONNX Runtime"]()) for name, call in calls.items()}
    is_quantised = any(p.dtype.endswith("int8") for step in tasks.steps for p in step.inputs)
    if not errors["ours"] <= (QUANTISED_TOLERANCE if is_quantised else TOLERANCE):
        raise AssertionError(f"outputs differ from ONNX Runtime's by {errors['ours']:.2g}")
    times = in_turns(calls, rounds)
    time.sleep(REST_SECONDS)
    print_tasks(tasks, tuned, [network.profile(feeds) for _ in range(3 * rounds)])
    print(f"| {tasks.name}, {rules} rules | µs | our speed | largest error |")
    print("| --- | ---: | ---: | ---: |")
    for name, seconds in times.items():
        speed = seconds / times["ours"]
        print(f"| {name} | {seconds * 1e6:,.0f} | {speed:.2f} | {errors[name]:.1e} |")
    print()


def main(
    models: list[str],
    dim: Annotated[list[str] | None, typer.Option(help="NAME=EXTENT")] = None,
    rules: str = "default",
    trials: int = 400,
    rounds: int = 15,
    folder: Path = networks.FOLDER,
    database: Annotated[Path | None, typer.Option(help="By default, one in --folder.")] = None,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dims = {name: int(extent) for name, extent in (each.split("=") for each in dim or [])}
    for name in models:
        path = networks.file_of(name, folder) if name in networks.NETWORKS else Path(name)
        compare(path, dims, rules, trials, rounds, database or folder / f"{path.stem}-{rules}.db")


if __name__ == "__main__":
    typer.run(main)
