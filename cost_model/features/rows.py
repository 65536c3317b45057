"""Schedules as rows of numbers, and the one place that picks the features of a back end."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from metaschedule.codegen.backends import as_target
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.schedule.bounds import LoopNest
from metaschedule.codegen.schedule.primitives import pragmas
from metaschedule.codegen.target import Target
from metaschedule.common.errors import InputError, ScheduleError
from metaschedule.cost_model.features.cpu import columns
from metaschedule.cost_model.features.cpu import features as cpu
from metaschedule.cost_model.features.cuda import features as gpu
from metaschedule.cost_model.records.record import Measurable, Record
from metaschedule.workloads.compiling import Schedule

Scorable: TypeAlias = Measurable | Schedule | Record


class Features(NamedTuple):
    seconds: float  # by the analytic estimate
    row: list[float]


class Layout(NamedTuple):
    """The rows of one kind of processor. Trees over one kind's mean nothing for the other's."""

    kind: str
    key: str  # under which a file gives the version
    version: int
    names: tuple[str, ...]
    basic: int  # the first columns, which are what the estimate is made from
    describe: Callable[[LoopNest, Any], Sequence[float] | Array]  # the seconds, and then the row

    @property
    def width(self) -> int:
        return len(self.names)


CPU = Layout("CPU", "features", cpu.VERSION, columns.NAMES, columns.BASIC, cpu.describe)
GPU = Layout("GPU", "gpu_features", gpu.VERSION, gpu.NAMES, len(gpu.NAMES), gpu.describe)
_LAYOUTS = {"cpu": CPU, "cuda": GPU}


def layout_of(target: Target) -> Layout:
    return _LAYOUTS[target.backend]


def require_alike(model: Target, other: Target) -> None:
    """Raises `InputError` unless a cost model for one target can serve the other."""
    if model.backend != other.backend:
        raise InputError(
            f"this cost model is for {layout_of(model).kind}s ({model}), and cannot serve {other}; "
            "make one with that target"
        )


def _described(schedule: Schedule, target: Target) -> Array:
    try:
        nests = schedule.nests
        if (found := nests.memo.get(target)) is None:
            row = layout_of(target).describe(pragmas.applied(nests), target)
            found = nests.memo[target] = np.asarray(row, float)
        if found[0] < cpu.MAX_SECONDS:
            return np.asarray(found)
    except OverflowError:
        pass
    raise ScheduleError("the schedule's loops have too many iterations to count")


def extract(schedule: Schedule, target: Target) -> Features:
    found = _described(schedule, target)
    return Features(float(found[0]), found[1:].tolist())


def _row_of(item: Scorable, default: Target) -> bytes | None:
    """None for what cannot run. A compiled space's candidates are `described` already."""
    target = default if isinstance(item, Schedule) else item.target
    if target is not default:
        require_alike(default, target)
    if found := getattr(item, "described", None):
        return bytes(found)
    if getattr(item, "rejection", None) is not None:
        return None
    try:
        return _described(item if isinstance(item, Schedule) else item.schedule, target).tobytes()
    except ScheduleError:
        is_bare = isinstance(item, Schedule) and layout_of(target) is CPU
        if is_bare or (isinstance(item, Record) and item.ok):
            raise
        return None


def describe_all(items: Sequence[Scorable], target: Target) -> tuple[Array, Array]:
    """The rows in float32, and the estimates. What cannot run has zeros, and infinite seconds.

    `target` is that of bare schedules, and all others must be of its kind.
    """
    layout = layout_of(target)
    nothing = struct.pack("d", math.inf) + bytes(8 * layout.width)
    data = b"".join([_row_of(each, target) or nothing for each in items])
    table = np.frombuffer(data).reshape(len(items), 1 + layout.width)
    return table[:, 1:].astype(np.float32), table[:, 0].copy()


def feature_matrix(
    items: Iterable[Scorable], target: Target | str | None = None
) -> tuple[Array, list[str]]:
    """Returns the features that the cost model reads, for training a model of your own.

    Args:
        items: Candidates, schedules or records, which are all for CPUs or all for GPUs.
        target: What a bare schedule is for. By default that is the first target among the other
            items, or else this CPU.

    Returns:
        A float32 matrix with a row for each item, and the names of its columns. A rejected
            candidate has a row of zeros, and so has a schedule that its GPU could not launch.

    Raises:
        InputError: An item is none of those, or the items mix CPUs and GPUs.
    """
    given = list(items)
    targets: list[Any] = [
        getattr(each, "target", each) for each in given if not isinstance(each, Schedule)
    ]
    if odd := [each for each in targets if not isinstance(each, Target)]:
        raise InputError(f"expected candidates, schedules or records, got {type(odd[0]).__name__}")
    default = as_target(target or next(iter(targets), "cpu"))
    if len({each.backend for each in (default, *targets)}) > 1:
        raise InputError("CPUs and GPUs have different features, so they cannot share a matrix")
    return describe_all(given, default)[0], list(layout_of(default).names)
