"""Measures every schedule of a reduced space, in steps that a later run resumes.

1. A search of the full space finds a fast schedule, and `reducing` keeps the choices around it.
2. `walking` plays every episode, and notes the questions, the observations and the predictions.
3. All cores compile and check the schedules, and keep the machine code on a shelf.
4. One worker times all the kernels in several passes, each in another random order.
5. The fastest are timed again, many times, and only those later timings count for them.
6. A table that should be hard, and is not yet, loses some choices that come near the optimum.

Each step's result is a file in the work folder, and so is each block of the long ones.
"""

from __future__ import annotations

import math
import queue
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import Struct

from metaschedule.codegen.backends import lowered, machine_for
from metaschedule.codegen.cpu.host import host
from metaschedule.common.errors import InputError
from metaschedule.common.files import Kind
from metaschedule.common.resources import available_memory
from metaschedule.cost_model.measuring.checks.host import checking_bytes
from metaschedule.cost_model.measuring.measure import MeasurementError, Measurer, machine_lock
from metaschedule.cost_model.measuring.shelf import Shelved
from metaschedule.cost_model.model import CostModel
from metaschedule.cost_model.records.record import OK, REJECTED
from metaschedule.cost_model.records.stored import target_to_json
from metaschedule.envs.space.candidate import Candidate
from metaschedule.envs.space.mutators.tile_size import MutateTileSize
from metaschedule.envs.space.space import Space
from metaschedule.envs.tables.stored import (
    Answers,
    Failure,
    Mutator,
    StoredTable,
    packed_numbers,
    packed_seconds,
)
from metaschedule.envs.tables.table import Table
from metaschedule.tabulating.reducing import Kept, ReducedSpace, near_misses, reduction, slowdowns
from metaschedule.tabulating.walking import Walk, walk
from metaschedule.tuning.tune import tune

T = TypeVar("T")
STEP, SETTINGS = Kind("step of a table", 1), "settings"
BUILT_TOGETHER, TIMED_TOGETHER, SAVED_TOGETHER = 256, 32, 1024
LEADERS = ((64, 9), (8, 45))  # this many of the fastest kernels get at least that many new timings
RETAKES = 8  # of a disturbed batch, each with the worker's own patience, before giving up
OnProgress = Callable[[int, int, str], object]


class _Step(Struct, Generic[T]):
    result: T


class _Plan(Struct):
    best: Answers
    kept: dict[str, list[int | str]]
    full_size: float
    fingerprint: str  # of the best schedule's code, by which a change of the compiler shows


class Maker:
    """Each property does its step, or reads what an earlier run has saved in `folder`."""

    def __init__(
        self, space: Space, folder: Path, size: int, hard: bool, trials: int, passes: int,
        on_progress: OnProgress,
    ) -> None:  # fmt: skip
        self.space, self.folder, self.size, self.hard = space, folder, size, hard
        self.trials, self.passes, self._show = trials, passes, on_progress
        self._shelf = folder / "kernels"
        room = max(available_memory() // checking_bytes(space.workload), 1)
        self._workers = [Measurer(nullcontext) for _ in range(min(host().cores, room))]
        self._require_same_settings()
        self._shelf.mkdir(exist_ok=True)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _saved(self, name: str, kind: Any, make: Callable[[], T]) -> T:
        path = self.folder / f"{name}.json"
        if not path.exists():
            STEP.write(path, _Step(made := make()))
            return made
        with STEP.read(path, _Step[kind]) as stored:
            result: T = stored.result
            return result

    def _require_same_settings(self) -> None:
        space, machine = self.space, machine_for(self.space.target)
        settings = {
            "machine": machine.key,
            "list of instruction sets": " ".join(machine.to_data()["features"]),
            "workload": space.workload.key,
            "target": space.target.key,
            "rule set": f"{space.rules.name}, {'with' if space.rules.hints else 'without'} hints",
            "size": str(self.size),
            "value of hard": str(self.hard),
            "number of trials": str(self.trials),
        }
        earlier = self._saved(SETTINGS, dict[str, str], lambda: settings)
        for key, value in settings.items():
            if earlier.get(key) != value:
                raise InputError(
                    f"the table in {self.folder} was begun with another {key}, "
                    f"{earlier.get(key)!r:.80} and not {value!r:.80}; one table cannot mix them, "
                    "so delete that folder to start again"
                )

    def _build(self, traces: Sequence[str]) -> list[Shelved]:
        idle = queue.SimpleQueue[Measurer]()
        for worker in self._workers:
            idle.put(worker)

        def build(trace: str) -> Shelved:
            worker = idle.get()
            try:
                return worker.shelve(self.space.workload, trace, self.space.target, self._shelf)
            finally:
                idle.put(worker)

        with machine_lock(), ThreadPoolExecutor(len(self._workers)) as threads:
            try:
                return list(threads.map(build, traces))
            except BaseException:  # or Ctrl-C would wait for a kernel that hangs
                for worker in self._workers:
                    worker.abort()
                raise

    def _time(self, fingerprints: Sequence[str]) -> list[float]:
        """Times each kernel once. No disturbed timing is ever kept."""
        found, space, worker = [], self.space, self._workers[0]
        for start in range(0, len(fingerprints), TIMED_TOGETHER):
            batch = fingerprints[start : start + TIMED_TOGETHER]
            for _ in range(RETAKES):
                with machine_lock():
                    times = worker.time_shelved(space.workload, batch, space.target, self._shelf)
                if not times[0].disturbed:
                    break
            else:
                raise MeasurementError(
                    "other work on the machine keeps disturbing the timings; when it is calm, the "
                    "same command goes on from here"
                )
            found += [each.seconds for each in times]
        return found

    def _measure(self, candidates: Sequence[Candidate]) -> list[float]:
        legal = [each for each in candidates if each.rejection is None]
        built = self._build([each.schedule.trace.to_json() for each in legal])
        codes = sorted({each.fingerprint for each in built if each.status == OK})
        seconds = dict(zip(codes, map(min, self._time(codes), self._time(codes)), strict=True))
        times = iter([seconds.get(each.fingerprint, math.inf) for each in built])
        return [next(times) if each.rejection is None else math.inf for each in candidates]

    def _planned(self) -> _Plan:
        space, model = self.space, CostModel.pretrained(self.space.target)
        result = tune(
            space.workload, self.trials, target=space.target, rules=space.rules,
            database=self.folder / "search.db",
            on_trial=lambda history: self._show(len(history), self.trials, "searching"),
        )  # fmt: skip
        trace = result.schedule.trace.to_json()
        best = space.replay(next(e.decisions for e in result.history if e.trace == trace))
        model.update(result.history)
        costs = slowdowns(space, best, self._measure) if self.hard else None
        kept, full_size = reduction(space, best, model, self.size, costs)
        code = lowered(best.schedule, space.target).fingerprint
        return _Plan(best.decisions, {k: list(v) for k, v in kept.items()}, full_size, code)

    @cached_property
    def plan(self) -> _Plan:
        plan = self._saved("plan", _Plan, self._planned)
        best = self.space.replay(plan.best, np.random.default_rng(0))
        if lowered(best.schedule, self.space.target).fingerprint != plan.fingerprint:
            raise InputError(
                f"the rules or the compiler have changed since the table in {self.folder} was "
                "begun; one table cannot mix them, so delete that folder to start again"
            )
        return plan

    def _walked(self, kept: Kept) -> Walk:
        def show(done: int) -> None:
            self._show(min(done, self.size), self.size, "listing")

        return walk(ReducedSpace(self.space, kept), self.plan.best, show)

    @cached_property
    def walk(self) -> Walk:
        return self._saved("walk", Walk, partial(self._walked, self.plan.kept))

    @cached_property
    def built(self) -> list[Shelved]:
        """What became of each leaf."""
        traces, rejections = self.walk.traces, self.walk.rejections
        found = {int(leaf): Shelved(REJECTED, why) for leaf, why in rejections.items()}
        order = [n for n in np.random.default_rng(0).permutation(len(traces)) if n not in found]
        for start in range(0, len(order), BUILT_TOGETHER):
            self._show(start, len(order), "compiling")
            block = order[start : start + BUILT_TOGETHER]
            make = partial(self._build, [traces[n] for n in block])
            results = self._saved(f"built-{start}", list[Shelved], make)
            found.update(zip(block, results, strict=True))
        if (searched := found[self.walk.searched]).status != OK:
            raise MeasurementError(f"the search's best schedule now fails: {searched.detail}")
        return [found[n] for n in range(len(traces))]

    def _passes(self, name: str, codes: Sequence[str], count: int) -> dict[str, list[float]]:
        """Times all these kernels `count` times, in another order each time."""
        rng = np.random.default_rng(0)
        turns = [codes[n] for _ in range(count) for n in rng.permutation(len(codes))]
        found: dict[str, list[float]] = defaultdict(list)
        for start in range(0, len(turns), SAVED_TOGETHER):
            self._show(start, len(turns), "timing")
            block = turns[start : start + SAVED_TOGETHER]
            times = self._saved(f"{name}-{start}", list[float], partial(self._time, block))
            for code, seconds in zip(block, times, strict=True):
                found[code].append(seconds)
        return found

    @cached_property
    def timings(self) -> dict[str, list[float]]:
        """By kernel. The timings that made a kernel a leader were lucky, so they are dropped."""
        codes = list(dict.fromkeys(each.fingerprint for each in self.built if each.status == OK))
        found, rounds = self._passes(f"passes-{self.passes}", codes, self.passes), 0
        later: dict[str, list[float]] = defaultdict(list)
        while True:
            order = sorted(codes, key=lambda code: statistics.median(found[code]))
            due = [(n, k) for n, k in LEADERS if any(len(later[code]) < k for code in order[:n])]
            if not due:
                return {code: found[code] for code in codes}
            (count, passes), rounds = due[0], rounds + 1
            name = f"leaders-{self.passes}-{rounds}"
            for code, times in self._passes(name, order[:count], passes).items():
                found[code] = later[code] = later[code] + times

    def _mutators(self) -> list[Mutator]:
        """Any of a user's own becomes one that changes a random decision."""
        return [
            Mutator(isinstance(each, MutateTileSize), getattr(each, "kinds", None), float(weight))
            for each, weight in self.space.rules.mutators
        ]

    def table(self, name: str) -> StoredTable:
        whole = self._stored(name, self.walk)
        if not (self.hard and (dropped := near_misses(Table(whole), self.plan.best))):
            return whole
        kept = {k: [e for e in v if (k, e) not in dropped] for k, v in self.plan.kept.items()}
        return self._stored(name, self._walked(kept))

    def _stored(self, name: str, walked: Walk) -> StoredTable:
        """The table of a tree whose schedules are among those of `walk`."""
        pairs = zip(self.walk.traces, self.built, strict=True)
        by_trace = {trace: each for trace, each in pairs if each.status != REJECTED}
        rejections = walked.rejections
        built = [
            by_trace[trace]
            if (why := rejections.get(str(leaf))) is None
            else Shelved(REJECTED, why)
            for leaf, trace in enumerate(walked.traces)
        ]
        codes = dict.fromkeys(each.fingerprint for each in built if each.status == OK)
        space, timings = self.space, {code: self.timings[code] for code in codes}
        numbers = {code: n for n, code in enumerate(timings)}
        failures: dict[Failure, int] = {}
        kernels = []
        for each in built:
            if each.status == OK:
                kernels.append(numbers[each.fingerprint])
            else:
                failure = Failure(each.status, each.detail)
                kernels.append(-1 - failures.setdefault(failure, len(failures)))
        # A kernel that was on the shelf before its turn came has no build time of its own.
        known = {e.fingerprint: e.build_seconds for e in self.built if e.build_seconds}
        usual = statistics.median(known.values() or [0])
        return StoredTable(
            name=name,
            workload=space.workload.name,
            definition=space.workload.to_json(),
            target=target_to_json(space.target),
            machine=machine_for(space.target).key,
            rules=space.rules.name,
            full_size=self.plan.full_size,
            roofline_seconds=space.target.roofline_seconds(space.workload),
            mutators=self._mutators(),
            tree=walked.tree,
            failures=list(failures),
            kernels=packed_numbers(kernels),
            seconds=packed_seconds(np.array([*map(statistics.median, timings.values())])),
            passes=packed_numbers([*map(len, timings.values())]),
            timings=packed_seconds(np.concatenate([*timings.values()])),
            build_seconds=packed_seconds(np.array([known.get(code, usual) for code in codes])),
            searched=walked.searched,
        )
