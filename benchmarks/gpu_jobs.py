"""Runs GPU work in several processes, since compiling takes far longer than timing does."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import metaschedule as ms
from metaschedule.cost_model.measuring.device_lock import lock_path


def _start(folder: str) -> None:
    """Locks are in the temporary folder. So each process gets its own lock on the processor, and
    they all still take turns on the device."""
    shared = lock_path()
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    lock_path().symlink_to(shared)


def side_by_side(work: Callable[[Any], Any], items: Sequence[Any], jobs: int) -> list[Any]:
    """When it returns, the processes have ended."""
    if jobs == 1:
        return list(map(work, tqdm(items)))
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(jobs, spawn, _start, (folder,)) as pool,
    ):
        return list(tqdm(pool.map(work, items), total=len(items)))


def tuned(case: str, trials: int, cost_model: str, database: Path) -> dict[str, Any]:
    """The winner, and random inputs with the reference's result."""
    result = ms.tune(case, trials, target="cuda", cost_model=cost_model, database=database)
    workload, rng = result.workload, np.random.default_rng(0)
    inputs = [rng.standard_normal(t.shape, np.float32).astype(t.dtype) for t in workload.inputs]
    return {
        "case": case,
        "trials": len(result.history),
        "failures": result.failures,
        "trace": result.best.trace,
        "arrays": (inputs, workload.reference(*inputs)),
    }
