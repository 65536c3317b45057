"""Gives up early on a very slow kernel, for search spaces in which those are common.

Machine code cannot be interrupted, and a new worker costs more than a trial. So a kernel that may
be very slow first runs once in a fork of the worker, which a timer ends.
"""

from __future__ import annotations

import json
import math
import os
import signal
from collections.abc import Callable
from functools import lru_cache

from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.cost_model.features.rows import describe_all
from metaschedule.cost_model.measuring.timing import LOSER_MARGIN, TRIAL_SECONDS
from metaschedule.cost_model.records.record import Measurable, Plain
from metaschedule.workloads.compiling import Schedule

HOPELESS = 3  # a kernel this many times slower than the rival is timed by its checked run alone
LEAST_PATIENCE = 0.25  # seconds, for one run
MOST_UNDERESTIMATE = 30  # by the analytic model. A kernel beyond that meets the usual time limit
POOR = 10  # times the roofline: the rival of a candidate that has no better one


@lru_cache(maxsize=64)
def _plain_seconds(workload: Workload, target: Target) -> list[float]:
    """Estimates for the plain loop nest, without and with the work that it does ahead of time."""
    definition = json.loads(workload.to_json())
    for tensor in definition["tensors"]:
        tensor.pop("constant", None)
    both = workload, Workload.from_json(json.dumps(definition))
    return [*map(float, describe_all([Plain(Schedule(e), target, {}) for e in both], target)[1])]


def options_for(candidate: Measurable, rival: float | None) -> dict[str, float]:
    """The options of the request that measures a candidate, given the best time so far."""
    if not getattr(candidate, "impatient", False):
        return {} if rival is None else {"rival": rival}
    workload, target, rival = candidate.schedule.workload, candidate.target, rival or math.inf
    plain, with_packing = _plain_seconds(workload, target)
    run = min(LOSER_MARGIN * rival, HOPELESS * plain)
    patience = max(LEAST_PATIENCE, run + HOPELESS * max(0, with_packing - plain))
    poor = max(POOR * target.roofline_seconds(workload), TRIAL_SECONDS / HOPELESS)
    options = {"rival": min(rival, poor), "impatient": True}
    may_be_slow = (
        workload.constants  # no estimate covers the candidate's own packing
        or MOST_UNDERESTIMATE * describe_all([candidate], target)[1][0] > patience
    )
    return options | {"patience": patience} if may_be_slow else options


def ends_within(seconds: float, run: Callable[[], object]) -> bool:
    """Whether `run` returns or crashes, in a fork, before it has used that much processor time.

    By the wall clock, a busy machine would turn a good kernel into a failure.
    """
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            run()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGVTALRM
