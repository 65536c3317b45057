"""What an agent sees. Every entry is in [0, 1]; sizes are on a logarithmic scale."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

from metaschedule.codegen.language.dtypes import BYTES, FLOATS, Array
from metaschedule.codegen.language.expr import TRANSCENDENTAL
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.schedule.gemm import gemm_view
from metaschedule.codegen.schedule.stage import Definition, initial_graph
from metaschedule.codegen.target import Target
from metaschedule.envs.episode import ACTIONS, Episode
from metaschedule.envs.space.analysis import iterations, points
from metaschedule.envs.space.draft import KINDS, Effect
from metaschedule.envs.space.places import INLINE, ROOT

CHOICE_COLUMNS = (
    "legal", "prior", "position", "value", "share_of_extent", "divides", "is_default_place",
    "is_inline", "footprint_l1", "footprint_l2", "vector_use", "registers", "recompute", "jobs",
    "job_balance",
)  # fmt: skip
_KINDS = {kind: n for n, kind in enumerate(KINDS)}  # any other kind comes after these
_COLUMNS, _STAGE, _AXES, _RECENT = len(CHOICE_COLUMNS), 18, 4, 16
_PER_KIND = 5  # how many were made, and the last one's position, value, registers and footprint
SIZES = {
    "computation": 6 + _STAGE,
    "target": 8,
    "schedule": _PER_KIND * (len(KINDS) + 1) + _RECENT,
    "decision": len(KINDS) + 1 + 3 + _STAGE,
    "choices": ACTIONS * _COLUMNS,
}
_NO_EFFECT = Effect()


def observation_space() -> spaces.Space[Any]:
    return spaces.Dict({key: spaces.Box(0, 1, (size,), np.float32) for key, size in SIZES.items()})


def _log(value: float, bits: float) -> float:
    return math.log2(1 + value) / bits if value > 0 else 0.0


def _bounded(values: object) -> Array:
    array = np.array(values, np.float32)
    return np.fmin(np.fmax(array, 0, out=array), 1, out=array)


@lru_cache(maxsize=4096)
def _stage(definition: Definition) -> tuple[float, ...]:
    view = gemm_view(definition)
    innermost = [
        [a.extent for a in axes][::-1] + [0] * _AXES
        for axes in (definition.axes, definition.reduce_axes)
    ]
    return (
        _log(points(definition.axes), 32),
        _log(points(definition.reduce_axes), 24),
        *(_log(view.sizes[kind] if view else 0, 20) for kind in "BMNK"),
        *(_log(extent, 16) for extents in innermost for extent in extents[:_AXES]),
        len(definition.reads) / 8,
        "select" in definition.ops,
        not definition.ops.isdisjoint(TRANSCENDENTAL),
        definition.reducer is not None,
    )


@lru_cache(maxsize=1024)
def _computation(workload: Workload) -> Array:
    main = max((s.definition for s in initial_graph(workload).stages.values()), key=iterations)
    return _bounded(
        [
            _log(workload.flops, 44),
            _log(workload.nbytes, 36),
            _log(workload.flops / workload.nbytes, 12),
            len(workload.stages) / 16,
            BYTES[main.dtype] / 8,
            main.dtype in FLOATS,
            *_stage(main),
        ]
    )


@lru_cache(maxsize=64)
def _target(target: Target) -> Array:
    return _bounded(
        [
            target.vector_bytes / 64,
            target.registers / 32,
            _log(target.cores, 9),
            target.vector_pipes / 4,
            *(_log(size, 30) for size in target.caches),
            target.arch == "aarch64",
        ]
    )


def _rows(episode: Episode) -> list[tuple[float, ...]]:
    asked, target = episode.asked, episode.space.target
    weights = episode.weights()
    top, last = max(weights) or 1, max(len(asked.choices) - 1, 1)
    rows: list[tuple[float, ...]] = []
    for run, weight in zip(episode.options, weights, strict=True):
        at = run[len(run) // 2]
        choice = asked.choices[at]
        size = choice if isinstance(choice, int) and choice > 0 else 0
        footprint, vector_use, accumulators, recompute, jobs = (
            asked.effect(choice) if asked.effect else _NO_EFFECT
        )
        rows.append((
            1, weight / top, at / last, _log(size, 12),
            size / asked.extent if asked.extent else 0, bool(size) and not asked.extent % size,
            choice in (ROOT, "none"), choice == INLINE,
            footprint / (footprint + target.caches[0]), footprint / (footprint + target.caches[1]),
            vector_use, accumulators / target.registers, _log(recompute, 8), _log(jobs, 12),
            jobs / (math.ceil(jobs / target.cores) * target.cores) if jobs else 0,
        ))  # fmt: skip
    return rows


class Observer:
    """Follows one episode."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.history = np.zeros(SIZES["schedule"], np.float32)
        self._look()

    def _look(self) -> None:
        self.choices = np.zeros((ACTIONS, _COLUMNS), np.float32)
        if not self.episode.done:
            self.choices[: len(self.episode.options)] = _bounded(_rows(self.episode))

    def step(self, action: int) -> None:
        """Takes a legal action, and notes it in the schedule so far."""
        row = dict(zip(CHOICE_COLUMNS, self.choices[action].tolist(), strict=True))
        start = _PER_KIND * _KINDS.get(self.episode.asked.kind, len(KINDS))
        count = min(self.history[start] + 1 / 8, 1)
        noted = row["position"], row["value"], row["registers"], row["footprint_l2"]
        self.history[start : start + _PER_KIND] = count, *noted
        self.history[-_RECENT:-1] = self.history[1 - _RECENT :]
        self.history[-1] = row["value"] or row["position"]
        self.episode.step(action)
        self._look()

    def observe(self) -> dict[str, Array]:
        episode = self.episode
        decision = [0.0] * SIZES["decision"]
        if not episode.done:
            asked = episode.asked
            decision[_KINDS.get(asked.kind, len(KINDS))] = 1
            facts = (
                len(episode.options) / ACTIONS,
                _log(asked.extent, 16),
                len(episode.actions) / 64,
            )
            decision[len(KINDS) + 1 : len(KINDS) + 4] = facts
            if stage := episode.draft.schedule.graph.stages.get(asked.stage or ""):
                decision[-_STAGE:] = _stage(stage.definition)
        return {
            "choices": self.choices.flatten(),
            "computation": _computation(episode.space.workload).copy(),
            "decision": _bounded(decision),
            "schedule": self.history.copy(),
            "target": _target(episode.space.target).copy(),
        }
