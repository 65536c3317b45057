"""Tunes whole models, and times their tasks beside ONNX Runtime on the same subgraphs.

    pip install onnxscript timm transformers
    python benchmarks/models.py resnet18 minilm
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

import numpy as np
import onnx
import onnxruntime
import typer
from suite import REST_SECONDS, bursts
from tqdm import tqdm

import metaschedule as ms

DIMS = {"resnet18": {"batch": 1}, "minilm": {"batch": 1, "sequence": 128}}
TOLERANCE = 1e-4  # of the largest value
Call = Callable[[], object]


def export(name: str, path: Path) -> None:
    """With published weights, by PyTorch's default exporter."""
    import timm
    import torch
    import transformers

    if name == "resnet18":
        model, axes = timm.create_model("resnet18.a1_in1k", pretrained=True), {0: "batch"}
        inputs = {"x": torch.randn(2, 3, 224, 224)}
    else:
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        ones, axes = torch.ones(2, 128, dtype=torch.long), {0: "batch", 1: "sequence"}
        inputs = {"input_ids": ones, "attention_mask": ones.clone()}
    shapes = dict.fromkeys(inputs, axes)
    torch.onnx.export(model.eval(), (), path, kwargs=inputs, dynamic_shapes=shapes, verbose=False)


def session(model: Path | onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()  # every optimisation is on
    options.intra_op_num_threads = ms.target("cpu").cores
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def runtime_call(model: Path | onnx.ModelProto, values: dict[str, Any]) -> Call:
    """With inputs and outputs bound beforehand, which is its cheapest call."""
    running = session(model)
    feeds = {each.name: np.ascontiguousarray(values[each.name]) for each in running.get_inputs()}
    binding, results = running.io_binding(), running.run(None, feeds)
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    outputs = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, results))
    for each, value in zip(running.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(each.name, value)
    return lambda kept=(feeds, results, outputs): running.run_with_iobinding(binding)


def true_values(path: Path, tasks: Any, feeds: dict[str, Any]) -> dict[str, Any]:
    """Every step's output, from ONNX Runtime on the model as it was exported."""
    model = onnx.load(path)
    names = list({step.output.name for step in tasks.steps} - {e.name for e in model.graph.output})
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    names = [each.name for each in model.graph.output]
    return feeds | dict(zip(names, session(model).run(names, feeds), strict=True))


def our_call(step: Any, kernel: ms.Kernel, values: dict[str, Any]) -> Callable[[], Any]:
    pairs = list(zip(step.inputs, kernel.workload.inputs, strict=True))
    weights = [port.to_kernel(port.weights(), tensor) for port, tensor in pairs if port.weights]
    inputs = [
        port.to_kernel(values[port.name], tensor) for port, tensor in pairs if not port.weights
    ]
    bound = kernel.bind(*weights)
    return partial(bound, *inputs, out=bound(*inputs))


def error(got: Any, want: Any) -> float:
    got, want = got.astype(float), want.astype(float)
    finite = np.abs(want) < 1e30  # a mask's lowest float would hide every other error
    gap = np.abs(got[finite] - want[finite]).max() / max(np.abs(want[finite]).max(), 1e-30)
    if not (gap <= TOLERANCE and np.array_equal(got[~finite], want[~finite])):
        raise AssertionError(f"a value differs from ONNX Runtime's by {gap:.2g} of the largest")
    return float(gap)


def in_turns(calls: list[Call], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            time.sleep(REST_SECONDS)
            own += bursts(call)
    return list(map(statistics.median, times))


def draw(port: Any, rng: np.random.Generator) -> Any:
    if "mask" in port.name:  # the last eighth is padding
        return np.broadcast_to(np.arange(port.shape[-1]) < port.shape[-1] * 7 / 8, port.shape)
    if port.dtype.startswith("float"):
        return rng.standard_normal(port.shape)
    return rng.integers(0, 2 if "type" in port.name else 1000, port.shape)


def compare(path: Path, dims: dict[str, int], trials: int, rounds: int, database: Path) -> None:
    tasks, start = ms.tasks_from_onnx(path, dims), time.perf_counter()
    tuned = ms.tune_tasks(tasks, trials, database=database)
    wall, new = time.perf_counter() - start, sum(each.new_trials for each in tuned.results)
    kernels = {each.workload: each.kernel for each in tuned.results}
    rng = np.random.default_rng(0)
    feeds = {port.name: draw(port, rng).astype(port.dtype, order="C") for port in tasks.inputs}
    values = true_values(path, tasks, feeds)
    worst = max(
        error(
            step.output.to_model(our_call(step, kernels[step.task.workload], values)()),
            values[step.output.name],
        )
        for step in tasks.steps
    )
    rows, totals = [], np.zeros(2)
    for task, result in zip(tqdm(tasks), tuned.results, strict=True):
        step = next(each for each in tasks.steps if each.task == task)
        calls = [our_call(step, result.kernel, values), runtime_call(step.to_onnx(), values)]
        ours, theirs = times = 1e6 * np.array(in_turns(calls, rounds))
        totals += task.count * times
        rows.append(
            f"| {task.workload.name.partition(' (')[0]} | {task.count} | {len(result.history)} | "
            f"{ours:,.1f} | {theirs:,.1f} | {theirs / ours:.2f} | "
            f"{task.workload.flops / ours / 1e3:.0f} |"
        )
    print(str(tasks).partition("\n")[0])
    print(f"{new} new trials in {wall:.0f} s; the largest error of a step is {worst:.1e}\n")
    print("| task | count | trials | ours, µs | ONNX Runtime, µs | speed | GFLOP/s |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |", *rows, sep="\n")
    ours, theirs = totals
    print(f"| **sum, by count** | | | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f} | |")
    calls = [runtime_call(path, feeds)]
    if not tasks.uncovered:
        network = ms.Network(tasks, kernels.__getitem__)
        for name, got in network(feeds).items():
            error(got, values[name])
        calls.append(partial(network, feeds))
    theirs, *whole = 1e6 * np.array(in_turns(calls, 3 * rounds))
    cells = (
        f"{whole[0]:,.0f} | {theirs:,.0f} | {theirs / whole[0]:.2f}"
        if whole
        else f"| {theirs:,.0f} |"
    )
    print(f"| **the whole model** | | | {cells} | |\n")


def main(
    models: list[str],
    dim: Annotated[list[str] | None, typer.Option(help="NAME=EXTENT")] = None,
    trials: int = 2000,
    rounds: int = 9,
    folder: Path = Path("build/models"),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    given = {name: int(extent) for name, extent in (each.split("=") for each in dim or [])}
    for name in models:
        path = folder / f"{name}.onnx" if name in DIMS else Path(name)
        if name in DIMS and not path.exists():
            export(name, path)
        compare(path, DIMS.get(name, {}) | given, trials, rounds, folder / f"{path.stem}.db")


if __name__ == "__main__":
    typer.run(main)
