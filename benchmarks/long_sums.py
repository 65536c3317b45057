"""What adding up long float32 sums in blocks gains in accuracy, and what it costs in time.

    python benchmarks/long_sums.py

Each case is tuned. Its winner is then built with and without blocks, and the two are timed in
turns on the same arrays. The error is the largest relative one, on inputs that are 0.1 everywhere.
"""

from __future__ import annotations

import math
from functools import partial
from unittest import mock

import numpy as np
import typer

import metaschedule as ms
from metaschedule.codegen.lowering import summation
from metaschedule.cost_model.measuring.measure import machine_lock
from metaschedule.cost_model.measuring.timing import time_interleaved

SECONDS_EACH = 1.0
CASES = [
    "C2D:2",  # the three cases of the suite whose sums are long enough for blocks
    "NRM:0",
    "T2D:0",
    "matmul(m=256, n=256, k=16384)",
    "matmul(m=1, n=896, k=4864)",
    "einsum('ij->j', (65536, 256))",
    "einsum('ij->', (4096, 8192))",
]


def main(trials: int = 32) -> None:
    print("| case | error without blocks | with | time with blocks, against without |")
    print("| --- | ---: | ---: | ---: |")
    for workload in map(ms.workload, CASES):
        schedule = ms.tune(workload, trials).schedule
        with mock.patch.object(summation, "MAX_ROUNDINGS_OF_PARTIAL_SUMS", math.inf):
            kernels = [ms.build(schedule)]
        kernels.append(ms.build(schedule))
        inputs = [np.full(tensor.shape, 0.1, "float32") for tensor in workload.inputs]
        want, out = workload.reference(*inputs), kernels[0](*inputs)
        errors = [f"{np.abs(kernel(*inputs) / want - 1).max():.1e}" for kernel in kernels]
        with machine_lock():
            calls = [partial(each, *inputs, out=out) for each in kernels]
            before, after = time_interleaved(calls, SECONDS_EACH)
        print(f"| {workload} | {' | '.join(errors)} | {after / before:.3f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
