"""A schedule as a row of numbers, and the one place that picks the features of a back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.schedule.primitives import pragmas
from metaschedule.codegen.target import Target
from metaschedule.common.errors import ScheduleError
from metaschedule.cost_model.features.cpu import features as cpu
from metaschedule.cost_model.features.cuda import features as gpu
from metaschedule.workloads.compiling import Schedule


class Features(NamedTuple):
    seconds: float
    row: list[float]


class Layout(NamedTuple):
    """The rows of one kind of processor. Trees over one kind's mean nothing for the other's."""

    kind: str
    key: str  # under which a file gives the version
    version: int
    width: int
    basic: int  # the first columns, which are what the estimate is made from
    describe: Callable[[LoopNest, Any], tuple[float, list[float]]]


CPU = Layout("CPU", "features", cpu.VERSION, cpu.WIDTH, cpu.BASIC, cpu.describe)
GPU = Layout("GPU", "gpu_features", gpu.VERSION, gpu.WIDTH, gpu.WIDTH, gpu.describe)
_LAYOUTS = {"cpu": CPU, "cuda": GPU}


def layout_of(target: Target) -> Layout:
    return _LAYOUTS[target.backend]


def extract(schedule: Schedule, target: Target) -> Features:
    nests, key = schedule.nests, (extract, target)
    try:
        found: Features = nests.memo.get(key) or nests.memo.setdefault(
            key, Features(*layout_of(target).describe(pragmas.applied(nests), target))
        )
        if found.seconds < 1e24:  # beyond which features overflow float32
            return found
    except OverflowError:
        pass
    raise ScheduleError("the schedule's loops have too many iterations to count")
