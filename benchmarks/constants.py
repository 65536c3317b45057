"""What constant weights gain: the same operators, tuned with and without the mark.

    python benchmarks/constants.py

Each pair of winners is checked, and then timed in turns on the same arrays.
"""

from __future__ import annotations

import statistics
from functools import partial
from typing import Any

import typer

import metaschedule as ms
from metaschedule.cost_model.measuring.checks.host import Checker
from metaschedule.cost_model.measuring.measure import machine_lock
from metaschedule.cost_model.measuring.timing import time_interleaved

SECONDS_EACH = 0.5


def conv(size: int, ci: int, co: int, kernel: int) -> ms.Workload:
    """Channels last, with (out, in, height, width) weights as in ONNX, a bias and a ReLU."""
    x = ms.placeholder((1, size + kernel - 1, size + kernel - 1, ci), name="X")
    w, bias = ms.placeholder((co, ci, kernel, kernel), name="W"), ms.placeholder(co, name="bias")
    r, s, c = (ms.reduce_axis(n, name) for n, name in ((kernel, "r"), (kernel, "s"), (ci, "c")))

    def summed(n: Any, y: Any, z: Any, o: Any) -> Any:
        return ms.sum(x[n, y + r, z + s, c] * w[o, c, r, s], [r, s, c])

    total = ms.compute((1, size, size, co), summed, "conv")
    relu = ms.compute(total.shape, lambda *i: ms.maximum(total[i] + bias[i[3]], 0), "relu")
    name = f"{kernel} × {kernel} convolution of {size} × {size}, {ci} to {co} channels"
    return ms.Workload([x, w, bias], relu, name)


CASES = [
    conv(56, 64, 64, 3),
    conv(14, 256, 256, 3),
    conv(7, 512, 512, 3),
    conv(14, 1024, 256, 1),
    "matmul(m=128, n=1536, k=384)",
    "matmul(m=128, n=384, k=1536, transpose_b=true)",
    "matmul(m=8, n=1024, k=1024)",
    "matmul(m=1, n=1000, k=512, transpose_b=true)",
]


def main(trials: int = 24) -> None:
    print("| case | without, µs | constant, µs | speed |\n| --- | ---: | ---: | ---: |")
    ratios = []
    for plain in map(ms.workload, CASES):
        marked = plain.with_constants(*[tensor.name for tensor in plain.inputs[1:]])
        before, after = (ms.tune(workload, trials).kernel for workload in (plain, marked))
        check = Checker(plain)
        x, *constants = check.inputs
        bound, out = after.bind(*constants), tuple(check.outputs)
        calls = [partial(before, x, *constants, out=out), partial(bound, x, out=out)]
        for call in calls:
            check.poison_outputs()
            if fault := check.mismatch([call()]):
                raise RuntimeError(f"{plain}: {fault}")
        with machine_lock():
            old, new = time_interleaved(calls, SECONDS_EACH)
        ratios.append(old / new)
        print(f"| {plain} | {1e6 * old:,.1f} | {1e6 * new:,.1f} | {old / new:.2f} |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    typer.run(main)
