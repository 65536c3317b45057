"""Chains of contractions: tuned with and without `FuseChains`, and beside PyTorch's attention.

    python benchmarks/fused.py
    python benchmarks/fused.py "attention(b=1, length=700, heads=6, d=80)" --trials 16

Weights are constants. The winners are checked, against PyTorch for an attention, and are then timed
in turns on the same arrays.
"""

from __future__ import annotations

from functools import partial
from typing import Annotated

import numpy as np
import torch
import typer
from suite import bursts, take_turns

import metaschedule as ms
from metaschedule.codegen.cpu.entries import BOUND, WHOLE
from metaschedule.cost_model.measuring.measure import machine_lock

TOLERANCE = 1e-5  # of the largest value
UNFUSED = [rule for rule in ms.rules.DEFAULT.rules if rule != ms.rules.FuseChains()]
CASES = [
    "attention(b=1, length=512, heads=8, d=64)",
    "attention(b=1, length=1024, heads=8, d=64)",
    "attention(b=1, length=2048, heads=4, d=64)",
    "attention(b=1, length=1000, heads=6, d=32)",
    "attention(b=1, length=1024, heads=2, d=128)",
    "attention(b=1, length=1024, heads=4, d=64, causal=true)",
    "inverted_residual(h=112, w=112, ci=16, hidden=96, co=24, stride=2)",
    "inverted_residual(h=56, w=56, ci=24, hidden=144, co=24)",
    "inverted_residual(h=14, w=14, ci=96, hidden=576)",
    "feed_forward(m=3136, d=96, hidden=384)",
    "feed_forward(m=128, d=384, hidden=1536)",
]


def row(text: str, trials: int, rounds: int, unfused: bool) -> str:
    workload, rng = ms.workload(text), np.random.default_rng(0)
    is_attention = workload.name.startswith("attention(")
    workload = workload if is_attention else workload.with_constants(*workload.inputs[1:])
    arrays = [rng.standard_normal(each.shape, "float32") for each in workload.inputs]
    out, calls, scratch = np.empty(workload.outputs[0].shape, "float32"), {}, {}
    if is_attention:
        attend = torch.nn.functional.scaled_dot_product_attention
        causal = "causal=true" in workload.name.lower()
        calls["PyTorch"] = partial(attend, *map(torch.from_numpy, arrays), is_causal=causal)
    wanted = calls["PyTorch"]().numpy() if is_attention else workload.reference(*arrays)
    for name, rules in {"ours": "default", **({"unfused": UNFUSED} if unfused else {})}.items():
        kernel = ms.tune(workload, trials, rules=rules).kernel
        call, given = (kernel, arrays) if is_attention else (kernel.bind(*arrays[1:]), arrays[:1])
        calls[name] = partial(call, *given, out=out)
        scratch[name] = kernel.scratch_of(WHOLE if is_attention else BOUND) / 2**20
        if not np.abs(calls[name]() - wanted).max() <= TOLERANCE * np.abs(wanted).max():
            raise AssertionError(f"{text}: the kernel that is {name} gives other values")
    with machine_lock():
        times = take_turns({name: partial(bursts, call) for name, call in calls.items()}, rounds)
    cells = [f"{times['ours'] * 1e6:,.0f}", f"{workload.flops / times['ours'] / 1e9:.0f}"]
    cells += [
        f"{times[e] / times['ours']:.2f}" if e in times else "" for e in ("unfused", "PyTorch")
    ]
    cells += [f"{scratch[name]:.1f}" if name in scratch else "" for name in ("ours", "unfused")]
    return f"| {text} | {' | '.join(cells)} |"


def main(
    cases: Annotated[list[str] | None, typer.Argument()] = None,
    trials: int = 24,
    rounds: int = 5,
    unfused: bool = True,
) -> None:
    torch.set_num_threads(ms.target("cpu").cores)
    print("| case | µs | GFLOP/s | speed over unfused | over PyTorch | scratch, MiB | unfused |")
    print("| --- |" + " ---: |" * 6)
    for text in cases or CASES:
        print(row(text, trials, rounds, unfused), flush=True)


if __name__ == "__main__":
    typer.run(main)
