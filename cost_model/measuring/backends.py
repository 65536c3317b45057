"""What differs between measuring on a CPU and on a GPU, and the one place that picks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from metaschedule.cost_model.measuring.checks.device import DeviceChecker
from metaschedule.cost_model.measuring.checks.host import Bench, Checker


class Backend(NamedTuple):
    """How the kernels of one kind of processor are checked and timed."""

    bench: Callable[[Checker], Bench]  # holds a workload's arrays where its kernels run
    on_device: bool  # it has to be started, and its own clock leaves the host's load out
    compile_factor: float  # by which the time limit on compiling is longer
    bytes_per_second: float  # the least at which arrays reach the kernel, return and are compared


BACKENDS = {
    "cpu": Backend(lambda checker: checker, False, 1, math.inf),
    # The driver compiles the PTX again, and slowly if it is long.
    "cuda": Backend(DeviceChecker, True, 6, 1e8),
}
