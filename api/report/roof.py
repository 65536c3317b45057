"""The roof that a report holds kernels against. Rewards use the nominal one instead.

A database stores no peak rate. So the arithmetic peak is measured when the report is made, if this
is the kind of machine that timed the trials, and is otherwise nominal, as bandwidths always are.
Any part of the roof that a kernel has beaten is then raised to that kernel's rate.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from metaschedule.codegen.cpu.host import host
from metaschedule.codegen.cpu.rates import core_flops
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import LEVELS, CpuTarget, CudaTarget, Target


@dataclass
class Roof:
    """A target's peak rates. Each is a part of the roof, named as in `Target.roofline_bounds`."""

    target: Target
    multiply_adds: dict[str, int]  # of one parallel unit in a cycle, by part
    levels: dict[str, int]  # of the memories, by part
    unit: str  # what the target's parallel units are called
    assumes_clock: bool
    measured_gflops: float | None = None
    scales: dict[str, float] = field(default_factory=dict)  # each part's rate over its nominal one
    raised_by: dict[str, int] = field(default_factory=dict)  # the number of a task, by part

    def _billions(self, part: str, per_cycle: float) -> float:
        cycles = self.target.parallel_units * self.target.hertz
        return per_cycle * cycles * self.scales.get(part, 1) / 1e9

    @property
    def gflops(self) -> dict[str, float]:
        return {part: self._billions(part, 2 * n) for part, n in self.multiply_adds.items()}

    @property
    def gigabytes(self) -> dict[str, float]:
        rate = self.target.bytes_per_cycle
        return {part: self._billions(part, rate(level)) for part, level in self.levels.items()}

    def seconds(self, workload: Workload) -> float:
        """Returns the least time that this roof allows a workload."""
        bounds = self.target.roofline_bounds(workload)
        return max(seconds / self.scales.get(part, 1) for part, seconds in bounds.items())

    def cover(self, task: int, workload: Workload, seconds: float) -> None:
        """Raises each part of the roof that a kernel with this time has beaten."""
        for part, bound in self.target.roofline_bounds(workload).items():
            if bound / seconds > self.scales.get(part, 1):
                self.scales[part], self.raised_by[part] = bound / seconds, task


def _cpu_roof(target: CpuTarget, timed_on: str) -> Roof:
    adds = {"arithmetic": target.lanes("float32") * target.vector_pipes}
    roof = Roof(target, adds, {name: n for n, name in enumerate(LEVELS)}, "core", True)
    if timed_on == (here := host()).key:
        cores = min(target.cores, here.cores)
        roof.measured_gflops = cores * core_flops(here.narrowed(8 * target.vector_bytes)) / 1e9
        roof.scales["arithmetic"] = roof.measured_gflops / roof.gflops["arithmetic"]
    return roof


def _cuda_roof(target: CudaTarget, timed_on: str) -> Roof:
    adds = {"arithmetic": target.multiply_adds, "tensor cores": target.tensor_multiply_adds}
    return Roof(target, adds, {"L2": 2, "memory": 3}, "multiprocessor", False)


_ROOFS: dict[str, Callable[[Any, str], Roof]] = {"cpu": _cpu_roof, "cuda": _cuda_roof}


def roof_of(target: Target, key: str) -> Roof:
    """Returns a target's roof. Its database `key` ends with the machine that took the times."""
    return _ROOFS[target.backend](target, key.rpartition(" on ")[2])
