"""A target's nominal rates: those that `Target.roofline_seconds` works from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from metaschedule.codegen.target import CpuTarget, CudaTarget, Target


class Roof(NamedTuple):
    gflops: dict[str, float]  # by the kind of arithmetic, float32 first
    gigabytes: dict[str, float]  # a second, by where the arguments fit
    unit: str  # what the target's parallel units are called
    assumes_clock: bool


def _roof(target: Target, adds: dict[str, int], levels: dict[str, int], *rest: Any) -> Roof:
    cycles = target.parallel_units * target.hertz / 1e9
    return Roof(
        {name: 2 * count * cycles for name, count in adds.items()},
        {name: target.bytes_per_cycle(level) * cycles for name, level in levels.items()},
        *rest,
    )


def _cpu_roof(target: CpuTarget) -> Roof:
    adds = {"float32": target.lanes("float32") * target.vector_pipes}
    return _roof(target, adds, {"L1": 0, "L2": 1, "L3": 2, "memory": 3}, "core", True)


def _cuda_roof(target: CudaTarget) -> Roof:
    adds = {"float32": target.multiply_adds, "tensor cores": target.tensor_multiply_adds}
    return _roof(target, adds, {"L2": 2, "memory": 3}, "multiprocessor", False)


_ROOFS: dict[str, Callable[[Any], Roof]] = {"cpu": _cpu_roof, "cuda": _cuda_roof}


def roof_of(target: Target) -> Roof:
    return _ROOFS[target.backend](target)
