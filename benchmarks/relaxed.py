"""What `rules="relaxed"` gains on 3 × 3 convolutions with constant weights, and what it costs.

    python benchmarks/relaxed.py
    python benchmarks/relaxed.py --target cpu-256 --only resnet

Each case is tuned under both rule sets, and the two winners are timed in turns. An error is the
largest difference from PyTorch in float64, over the largest result. The image is a ReLU's output,
and the weights follow He's initialisation. Trials are kept in --folder, so a run resumes.
"""

from __future__ import annotations

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

import metaschedule as ms
from metaschedule.cost_model.measuring.measure import machine_lock
from metaschedule.cost_model.measuring.timing import time_interleaved

SECONDS_EACH = 0.3
RULES = ("default", "relaxed")
CASES: dict[str, dict[str, Any]] = {
    "ResNet, 56² × 64": {"h": 56, "w": 56, "ci": 64, "co": 64},
    "ResNet, 28² × 128": {"h": 28, "w": 28, "ci": 128, "co": 128},
    "ResNet, 14² × 256": {"h": 14, "w": 14, "ci": 256, "co": 256},
    "ResNet, 7² × 512": {"h": 7, "w": 7, "ci": 512, "co": 512},
    "VGG, 112² × 64 to 128": {"h": 112, "w": 112, "ci": 64, "co": 128},
    "Inception, 35² × 64 to 96": {"h": 35, "w": 35, "ci": 64, "co": 96},
    "DenseNet, 28² × 128 to 32": {"h": 28, "w": 28, "ci": 128, "co": 32},
    "a batch of 8, 16² × 32": {"h": 16, "w": 16, "ci": 32, "co": 32, "n": 8},
    "channels first, 38 × 50 × 96": {"h": 38, "w": 50, "ci": 96, "co": 96, "channels_first": True},
    "4 groups, 28² × 256": {"h": 28, "w": 28, "ci": 256, "co": 256, "groups": 4},
    "dilation 2, 33² × 128": {"h": 33, "w": 33, "ci": 128, "co": 128, "dilation": 2},
}


def workload_of(case: dict[str, Any]) -> ms.Workload:
    settings = case | {"padding": case.get("dilation", 1)}
    text = ", ".join(f"{key}={value}" for key, value in settings.items())
    return ms.workload(f"conv2d({text})").with_constants("W")


def example(case: dict[str, Any]) -> list[Any]:
    """An image, weights and the exact result, in the workload's layout."""
    rng, groups, dilation = np.random.default_rng(0), case.get("groups", 1), case.get("dilation", 1)
    shape = case["co"], case["ci"] // groups, 3, 3
    x = rng.standard_normal((case.get("n", 1), case["ci"], case["h"], case["w"]), "f").clip(0)
    w = rng.standard_normal(shape, "f") * np.float32(np.sqrt(2 / (9 * shape[1])))
    exact = (torch.from_numpy(each).double() for each in (x, w))
    y = torch.conv2d(*exact, padding=dilation, dilation=dilation, groups=groups).numpy()
    if not case.get("channels_first"):
        x, w, y = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), y.transpose(0, 2, 3, 1)
    return [np.ascontiguousarray(each) for each in (x, w, y)]


def algorithm_of(result: Any) -> str:
    decisions = result.best.decisions
    inline = ", inline filters" * (decisions.get("conv.winograd.filters") == "inline")
    return f"{decisions.get('conv.algorithm', 'direct')}{inline}"


def main(
    trials: int = 32,
    default_trials: int = 64,
    target: str = "cpu",
    only: str = "",
    folder: Path = Path("build/relaxed"),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # or its idle threads would spin beside the kernels
    print("| case | default, µs | relaxed, µs | speed | winner | default's error | relaxed error |")
    print("| --- | ---: | ---: | ---: | --- | ---: | ---: |")
    ratios = []
    for name, case in CASES.items():
        if only.lower() not in name.lower():
            continue
        workload, (x, w, exact) = workload_of(case), example(case)
        results = [
            ms.tune(workload, count, target=target, rules=rules, database=folder / f"{rules}.db")
            for rules, count in zip(RULES, (default_trials, trials), strict=True)
        ]
        out = np.empty(exact.shape, "float32")
        calls = [partial(each.kernel.bind(w), x, out=out) for each in results]
        errors = [np.abs(call() - exact).max() / np.abs(exact).max() for call in calls]
        with machine_lock():
            old, new = time_interleaved(calls, SECONDS_EACH)
        ratios.append(old / new)
        print(
            f"| {name} | {1e6 * old:,.0f} | {1e6 * new:,.0f} | {old / new:.2f} | "
            f"{algorithm_of(results[1])} | {errors[0]:.1e} | {errors[1]:.1e} |",
            flush=True,
        )
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} | | | |")


if __name__ == "__main__":
    typer.run(main)
