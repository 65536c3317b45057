"""What several tests share."""

import functools
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metaschedule as ms
from metaschedule.common.documents import plain
from metaschedule.common.files import Packed
from metaschedule.cost_model.measuring.checks.host import Checker

TESTS = Path(__file__).parents[1]
ROOT, DATA = TESTS.parent, TESTS / "data"
checker = functools.lru_cache(maxsize=8)(Checker)


def packed(array):
    """An array as a file's JSON has it."""
    return plain(Packed.of(array))


def assert_right(schedule, target="cpu"):
    """The kernel gives the reference's values, with NaN-filled outputs and guard bands."""
    fault = checker(schedule.workload).fault(ms.build(schedule, target))
    assert fault is None, f"{schedule.workload}: {fault}\n{schedule.trace}\n{schedule}"


def assert_emulates(schedule, target="cuda:sm_80"):
    """The PTX gives the reference's values in the emulator, which finds no fault. Returns it."""
    kernel, check = ms.build(schedule, target), checker(schedule.workload)
    try:
        outputs = kernel.emulate(*check.inputs)
        fault = check.mismatch(
            outputs if isinstance(outputs, tuple) else [outputs], schedule.trace.is_relaxed
        )
    except (ms.KernelFault, NotImplementedError) as error:
        fault = error
    assert fault is None, f"{schedule.workload}: {fault}\n{schedule.trace}\n{schedule}"
    return kernel


def random_inputs(workload, seed=0):
    rng = np.random.default_rng(seed)
    return [
        np.asarray(rng.standard_normal(t.shape) * (1 if "float" in t.dtype else 40))
        .astype(t.dtype if "float" in t.dtype else "int64")
        .astype(t.dtype)
        for t in workload.inputs
    ]


def command(*args, cwd):
    return subprocess.run(
        [sys.executable, "-m", "metaschedule", *args], capture_output=True, text=True, cwd=cwd
    )


def assert_refused(schedule, primitive, match):
    """It raises, and changes nothing."""
    before = str(schedule), schedule.trace
    with pytest.raises(ms.ScheduleError, match=match):
        primitive(schedule)
    assert (str(schedule), schedule.trace) == before


def assert_replays(schedule):
    """From JSON, from Python and from a pickle."""
    fresh = ms.Schedule(ms.Workload.from_json(schedule.workload.to_json()))
    exec(schedule.trace.as_python(), {"s": fresh})
    loaded = ms.Schedule.from_json(schedule.workload, schedule.trace.to_json())
    assert str(fresh) == str(loaded) == str(pickle.loads(pickle.dumps(schedule))) == str(schedule)
