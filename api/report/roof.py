"""A target's nominal rates: those that `Target.roofline_seconds` works from."""

from __future__ import annotations

from typing import NamedTuple

from metaschedule.codegen.target import CudaTarget, Target


class Roof(NamedTuple):
    gflops: dict[str, float]  # by the kind of arithmetic, float32 first
    gigabytes: dict[str, float]  # a second, by where the arguments fit


def roof_of(target: Target) -> Roof:
    cycles = target.cores * target.hertz / 1e9
    if isinstance(target, CudaTarget):
        units = {"float32": target.multiply_adds, "tensor cores": target.tensor_multiply_adds}
        levels = {"L2": 2, "memory": 3}
    else:
        units = {"float32": target.lanes("float32") * target.vector_pipes}
        levels = {"L1": 0, "L2": 1, "L3": 2, "memory": 3}
    return Roof(
        {name: 2 * count * cycles for name, count in units.items()},
        {name: target.bytes_per_cycle(level) * cycles for name, level in levels.items()},
    )
