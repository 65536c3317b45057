"""What an agent sees. Every entry is in [0, 1]; sizes are on a logarithmic scale.

An observation is joined from pieces that are already the bytes of float32s. Most pieces recur, so
they are cached.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

from metaschedule.codegen.language.contraction import gemm_view
from metaschedule.codegen.language.definition import Definition, definitions_of, main_stage
from metaschedule.codegen.language.dtypes import BYTES, FLOATS, Array
from metaschedule.codegen.language.expr import TRANSCENDENTAL
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.envs.episode import ACTIONS, Episode, weights_of
from metaschedule.envs.space.analysis import points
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
SIZES = {  # in the order of Gymnasium's `Dict`, which is alphabetical
    "choices": ACTIONS * _COLUMNS,
    "computation": 6 + _STAGE,
    "decision": len(KINDS) + 1 + 3 + _STAGE,
    "schedule": _PER_KIND * (len(KINDS) + 1) + _RECENT,
    "target": 8,
}
_PARTS = {
    key: slice(end - size, end)
    for (key, size), end in zip(SIZES.items(), itertools.accumulate(SIZES.values()), strict=True)
}
_NO_EFFECT = Effect()
_ROW = struct.Struct(f"{_COLUMNS}f")
_NOTED = struct.Struct(f"{_PER_KIND}f")
_ONE = struct.Struct("f")
_UNUSED_ROWS = [bytes(_ROW.size * (ACTIONS - used)) for used in range(ACTIONS + 1)]
_NO_DECISION = bytes(4 * SIZES["decision"])
_POSITION, _VALUE, _REGISTERS, _FOOTPRINT = map(
    CHOICE_COLUMNS.index, ("position", "value", "registers", "footprint_l2")
)


def observation_space() -> spaces.Space[Any]:
    return spaces.Dict({key: spaces.Box(0, 1, (size,), np.float32) for key, size in SIZES.items()})


def _log(value: float, bits: float) -> float:
    return math.log2(1 + value) / bits if value > 0 else 0.0


def _bounded(values: Iterable[float]) -> bytes:
    kept = [(each if each < 1 else 1) if each > 0 else 0 for each in values]
    return struct.pack(f"{len(kept)}f", *kept)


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
def _computation(workload: Workload) -> bytes:
    stages = definitions_of(workload)
    main = stages[main_stage(stages)]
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
def _target(target: Target) -> bytes:
    return _bounded(
        [
            target.vector_bytes / 64,
            target.registers / 32,
            _log(target.parallel_units, 9),
            target.vector_pipes / 4,
            *(_log(size, 30) for size in target.on_chip_bytes),
            target.arch == "aarch64",
        ]
    )


@lru_cache(maxsize=4096)
def _decision(kind: str, options: int, extent: int, step: int, stage: Definition | None) -> bytes:
    kinds = [n == _KINDS.get(kind, len(KINDS)) for n in range(len(KINDS) + 1)]
    facts = options / ACTIONS, _log(extent, 16), step / 64
    return _bounded([*kinds, *facts, *(_stage(stage) if stage else [0] * _STAGE)])


@lru_cache(maxsize=4096)
def _row_starts(
    choices: tuple[Any, ...], weights: tuple[float, ...], extent: int, options: tuple[range, ...]
) -> tuple[list[Any], list[bytes]]:
    """The choice that stands for each option, and its row as far as the columns of its effect."""
    sums = weights_of(options, weights)
    top, last = max(sums) or 1, max(len(choices) - 1, 1)
    middles, starts = [run[len(run) // 2] for run in options], []
    for at, weight in zip(middles, sums, strict=True):
        choice = choices[at]
        size = choice if isinstance(choice, int) and choice > 0 else 0
        starts.append(_bounded((
            1, weight / top, at / last, _log(size, 12), size / extent if extent else 0,
            bool(size) and not extent % size, choice in (ROOT, "none"), choice == INLINE,
        )))  # fmt: skip
    return [choices[at] for at in middles], starts


@lru_cache(maxsize=16)
def _row_ends(target: Target) -> Callable[[Effect], bytes]:
    (l1, l2, _), cores = target.on_chip_bytes, target.parallel_units

    @lru_cache(maxsize=16384)
    def columns(effect: Effect) -> bytes:
        footprint, vector_use, accumulators, recompute, jobs = effect
        return _bounded((
            footprint / (footprint + l1), footprint / (footprint + l2), vector_use,
            accumulators / target.registers, _log(recompute, 8), _log(jobs, 12),
            jobs / (math.ceil(jobs / cores) * cores) if jobs else 0,
        ))  # fmt: skip

    return columns


class Observer:
    """Follows one episode."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.history = bytearray(4 * SIZES["schedule"])
        self._computation = _computation(episode.space.workload)
        self._target = _target(episode.space.target)
        self._look()

    def _look(self) -> None:
        episode, asked = self.episode, self.episode.asked
        if episode.done:
            self._rows, self._decision = list[bytes](), _NO_DECISION
            return
        choices, starts = _row_starts(
            tuple(asked.choices), tuple(asked.weights or ()), asked.extent, episode.options
        )
        effects = map(asked.effect, choices) if asked.effect else [_NO_EFFECT] * len(choices)
        self._rows = list(map(bytes.__add__, starts, map(_row_ends(episode.space.target), effects)))
        stage = episode.draft.schedule.graph.stages.get(asked.stage or "")
        self._decision = _decision(
            asked.kind, len(starts), asked.extent, len(episode.actions), stage and stage.definition
        )

    def step(self, action: int) -> None:
        """Takes a legal action, and notes it in the schedule so far."""
        row, history = _ROW.unpack(self._rows[action]), self.history
        start = _NOTED.size * _KINDS.get(self.episode.asked.kind, len(KINDS))
        count = min(_ONE.unpack_from(history, start)[0] + 1 / 8, 1)
        _NOTED.pack_into(
            history, start, count, row[_POSITION], row[_VALUE], row[_REGISTERS], row[_FOOTPRINT]
        )
        history[-4 * _RECENT :] = history[4 - 4 * _RECENT :] + _ONE.pack(
            row[_VALUE] or row[_POSITION]
        )
        self.episode.step(action)
        self._look()

    def pieces(self) -> list[bytes | bytearray]:
        """In the order of `SIZES`."""
        rest = self._computation, self._decision, self.history, self._target
        return [*self._rows, _UNUSED_ROWS[len(self._rows)], *rest]

    def observe(self) -> dict[str, Array]:
        flat = np.frombuffer(bytearray().join(self.pieces()), np.float32)
        return {key: flat[part] for key, part in _PARTS.items()}


def batched(observers: Sequence[Observer]) -> dict[str, Array]:
    data = bytearray().join([piece for observer in observers for piece in observer.pieces()])
    table = np.frombuffer(data, np.float32).reshape(len(observers), -1)
    return {key: np.ascontiguousarray(table[:, part]) for key, part in _PARTS.items()}
