"""Tunes each case on the GPU, then times it beside cuBLAS and cuDNN, through PyTorch, taking turns.

    python benchmarks/gpu.py                  the 4096³ products and the suite
    python benchmarks/gpu.py --tests          tests/gpu first, and the benchmark if they pass
    python benchmarks/gpu.py products C2D:0   some cases; `suite` and `others` are groups too
    python benchmarks/gpu.py --jobs 16        tunes 16 cases at a time, then times each alone

Every trial is kept in records.db in --folder. A later run resumes from it, and `metaschedule fit`
trains a cost model on it.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import gpu_jobs
import libraries
import numpy as np
import torch
import typer

import metaschedule as ms
from metaschedule.codegen.cuda import runtime
from metaschedule.cost_model.measuring.device_timing import DeviceCall
from metaschedule.cost_model.measuring.measure import machine_lock
from metaschedule.cost_model.measuring.timing import time_interleaved

GOALS = {  # times cuBLAS's speed
    "matmul(m=4096, n=4096, k=4096)": 0.8,
    "matmul(m=4096, n=4096, k=4096, dtype=float16)": 0.5,
}
TOLERANCES = {"float32": 1e-4, "float16": 2e-3}  # of the largest value; TF32 would not meet it
SECONDS_EACH = 0.3
DEVICE = "cuda"
Result = dict[str, Any]


def product(a: Any, b: Any) -> libraries.Calls:
    """Unlike `libraries.product` it leaves NumPy out, which has no BLAS for half floats."""
    return {"torch": partial(torch.matmul, libraries.tensor(a), libraries.tensor(b))}


CASES = dict.fromkeys(GOALS, product) | libraries.SUITE | libraries.OTHERS
GROUPS = {"products": GOALS, "suite": libraries.SUITE, "others": libraries.OTHERS}


def set_up_libraries() -> None:
    """They compute as precisely as we do, and cuDNN may try its algorithms."""
    if not torch.cuda.is_available():
        raise ms.InputError(f"PyTorch {torch.__version__} cannot use the GPU: install a CUDA build")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cudnn.benchmark = True


def time_in_turns(kernel: Any, inputs: list[Any], library: Callable[[], object]) -> list[float]:
    """Both queue on the default stream, with their data on the device, as trials do."""
    sizes = [buffer.nbytes for buffer in kernel.code.buffers]
    with machine_lock(), runtime.allocated(sizes) as addresses:
        runtime.upload(addresses, inputs)
        calls = [DeviceCall(partial(kernel.module.launch, addresses)), DeviceCall(library)]
        return time_interleaved(calls, SECONDS_EACH)


def beside_library(tuned: Result) -> Result:
    case, (inputs, expected) = tuned["case"], tuned.pop("arrays")
    workload = ms.workload(case)
    kernel = ms.build(ms.Schedule.from_json(workload, tuned["trace"]), "cuda")
    with torch.device(DEVICE):
        library = CASES[case](*inputs)["torch"]
    expected = expected.astype(np.float64)
    results = {"ours": kernel(*inputs), "library": library().cpu().numpy()}
    errors = {
        who: float(np.abs(values - expected).max() / np.abs(expected).max())
        for who, values in results.items()
    }
    if not all(error < TOLERANCES[workload.outputs[0].dtype] for error in errors.values()):
        raise RuntimeError(f"{case}: a result is not the reference's: {errors}")
    seconds = dict(zip(results, time_in_turns(kernel, inputs, library), strict=True))
    return tuned | {"flops": workload.flops, "seconds": seconds, "errors": errors}


def table(results: list[Result]) -> str:
    heads = ["ours, µs", "library, µs", "× library", "goal", "TFLOP/s", "trials", "failed"]
    lines, ratios = [["case", *heads], ["---", *["---:"] * len(heads)]], []
    for result in results:
        ours, library = result["seconds"]["ours"], result["seconds"]["library"]
        ratios.append(ratio := library / ours)
        goal = GOALS.get(result["case"])
        lines.append([
            result["case"], f"{1e6 * ours:,.1f}", f"{1e6 * library:,.1f}", f"{ratio:.2f}",
            f"{goal}, {'met' if ratio >= goal else 'missed'}" if goal else "",
            f"{result['flops'] / ours / 1e12:.2f}", str(result["trials"]),
            str(sum(result["failures"].values())),
        ])  # fmt: skip
    mean = f"{statistics.geometric_mean(ratios):.2f}"
    lines.append(["**geometric mean**", "", "", mean, "", "", "", ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(
    cases: Annotated[
        list[str] | None, typer.Argument(help="Cases, `products`, `suite` or `others`.")
    ] = None,
    trials: int = 256,
    cost_model: str = "pretrained",
    tests: Annotated[bool, typer.Option(help="Run tests/gpu first.")] = False,
    jobs: Annotated[int, typer.Option(help="Cases that are tuned side by side.")] = 1,
    folder: Path = Path("build/benchmark-gpu"),
) -> None:
    chosen = [each for name in cases or ["products", "suite"] for each in GROUPS.get(name, [name])]
    try:
        if unknown := [case for case in chosen if case not in CASES]:
            raise ms.InputError(f"unknown case {unknown[0]!r}; expected one of: {', '.join(CASES)}")
        target = ms.target("cuda")
        set_up_libraries()
    except ms.InputError as error:
        sys.exit(f"Nothing was run: {error}")
    pytest = [sys.executable, "-m", "pytest", "-rs", "tests/gpu"]
    if tests and subprocess.run(pytest, cwd=Path(__file__).parents[1]).returncode:
        sys.exit("The GPU tests failed, so the benchmark was not run.")
    folder.mkdir(parents=True, exist_ok=True)
    tune = partial(
        gpu_jobs.tuned, trials=trials, cost_model=cost_model, database=folder / "records.db"
    )
    results = []
    for tuned in gpu_jobs.side_by_side(tune, chosen, jobs):
        results.append(beside_library(tuned))
        (folder / "results.json").write_text(json.dumps(results))
        typer.echo(f"{tuned['case']}: {results[-1]['seconds']}", err=True)
    print(f"{target.key}; PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
    print(table(results))


if __name__ == "__main__":
    typer.run(main)
