"""What an agent sees. Every entry is in [0, 1]; sizes are on a logarithmic scale.

An observation is one row of float32, with the `PARTS` one after another. Compiled code writes it.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import fields
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

from metaschedule.codegen.compact import export, terms
from metaschedule.codegen.compact.graph import Machine
from metaschedule.codegen.compact.terms import Definition
from metaschedule.codegen.language.definition import definitions_of, main_stage
from metaschedule.codegen.language.dtypes import BYTES, FLOATS
from metaschedule.codegen.language.workload import Workload
from metaschedule.codegen.target import Target
from metaschedule.common.native.image import Image
from metaschedule.common.native.marks import Floats32, compiled, compiled_class, empty, floats
from metaschedule.common.native.numbers import largest, product
from metaschedule.envs.space.actions import ACTIONS, run_length
from metaschedule.envs.space.cpu.compiled.play import DEFAULT_PLACE, INLINE, Option, Question
from metaschedule.envs.space.draft import KINDS


@compiled_class
class Choice:
    """The row of one action."""

    legal: float
    prior: float
    position: float
    value: float
    share_of_extent: float
    divides: float
    is_default_place: float
    is_inline: float
    footprint_l1: float
    footprint_l2: float
    vector_use: float
    registers: float
    recompute: float
    jobs: float
    job_balance: float


CHOICE_COLUMNS = tuple(field.name for field in fields(Choice))
_COLUMNS, _KINDS = len(CHOICE_COLUMNS), len(KINDS) + 1  # any other kind comes after those
_STAGE, _AXES, _RECENT = 18, 4, 16
# The history has, for each kind of decision, how many were made and these of the last one.
_REMEMBERED = tuple(map(CHOICE_COLUMNS.index, ("position", "value", "registers", "footprint_l2")))
_POSITION, _VALUE = _REMEMBERED[:2]
_PER_KIND = 1 + len(_REMEMBERED)
SIZES = {  # in the order of Gymnasium's `Dict`, which is alphabetical
    "choices": ACTIONS * _COLUMNS,
    "computation": 6 + _STAGE,
    "decision": _KINDS + 3 + _STAGE,
    "schedule": _PER_KIND * _KINDS + _RECENT,
    "target": 8,
}
_COMPUTATION, _DECISION, _SCHEDULE, _TARGET, WIDTH = itertools.accumulate(SIZES.values())
PARTS = {
    key: slice(end - size, end)
    for (key, size), end in zip(SIZES.items(), itertools.accumulate(SIZES.values()), strict=True)
}


def observation_space() -> spaces.Space[Any]:
    return spaces.Dict({key: spaces.Box(0, 1, (size,), np.float32) for key, size in SIZES.items()})


@compiled
def _log(value: float, bits: float) -> float:
    return math.log2(1 + value) / bits if value > 0 else 0.0


@compiled
def _write(row: Floats32, start: int, values: list[float]) -> None:
    for n, value in enumerate(values):
        row[start + n] = (value if value < 1 else 1.0) if value > 0 else 0.0


@compiled
def _erase(row: Floats32, start: int, end: int) -> None:
    for n in range(start, end):
        row[n] = 0


@compiled
def _stage(definition: Definition) -> list[float]:
    sizes = terms.contraction(definition) or terms.Contraction(0, 0, 0, 0)
    found = [_log(product(definition.shape), 32), _log(product(definition.reduce_shape), 24)]
    for size in [sizes.batch, sizes.rows, sizes.columns, sizes.depth]:
        found.append(_log(size, 20))
    for shape in (definition.shape, definition.reduce_shape):
        for n in range(_AXES):  # the innermost first
            found.append(_log(shape[-1 - n], 16) if n < len(shape) else 0.0)
    has_select, has_function = definition.has(terms.SELECT), definition.has(terms.TRANSCENDENTAL)
    return found + [
        len(definition.reads) / 8,
        1.0 * has_select,
        1.0 * has_function,
        1.0 * definition.reducer,
    ]


@compiled_class
class Setting:
    """What stays the same throughout an episode."""

    machine: Machine
    main: Definition
    computation: list[float]
    target: list[float]


@lru_cache(maxsize=1024)
def setting_of(workload: Workload, target: Target) -> Image:
    stages = definitions_of(workload)
    main = stages[main_stage(stages)]
    computation = [
        _log(workload.flops, 44),
        _log(workload.nbytes, 36),
        _log(workload.flops / workload.nbytes, 12),
        len(workload.stages) / 16,
        BYTES[main.dtype] / 8,
        float(main.dtype in FLOATS),
    ]
    processor = [
        target.vector_bytes / 64,
        target.registers / 32,
        _log(target.parallel_units, 9),
        target.vector_pipes / 4,
        *(_log(size, 30) for size in target.on_chip_bytes),
        float(target.arch == "aarch64"),
    ]
    exported = export.definition_of(main)
    return Image(Setting(export.machine_of(target), exported, computation, processor))


@compiled
def show_start(row: Floats32, setting: Setting) -> None:
    _write(row, _COMPUTATION, setting.computation + _stage(setting.main))
    _erase(row, _SCHEDULE, _TARGET)
    _write(row, _TARGET, setting.target)


@compiled
def _choice(question: Question, at: int, prior: float, machine: Machine) -> Choice:
    option: Option = question.options[at]
    size, extent = 0 if option.label else max(option.value, 0), question.extent
    footprint, jobs = option.footprint, option.jobs
    return Choice(
        legal=1.0,
        prior=prior,
        position=at / max(len(question.options) - 1, 1),
        value=_log(size, 12),
        share_of_extent=size / extent if extent else 0.0,
        divides=size > 0 and not extent % size,
        is_default_place=option.role == DEFAULT_PLACE,
        is_inline=option.role == INLINE,
        footprint_l1=footprint / (footprint + machine.caches[0]),
        footprint_l2=footprint / (footprint + machine.caches[1]),
        vector_use=option.vector_use,
        registers=option.accumulators / machine.registers,
        recompute=_log(option.recompute, 8),
        jobs=_log(jobs, 12),
        job_balance=jobs / (math.ceil(jobs / machine.cores) * machine.cores) if jobs else 0.0,
    )


@compiled
def show_choices(
    row: Floats32, question: Question, first: int, count: int, machine: Machine, hints: bool
) -> int:
    """Writes a row for each run of these choices, which its middle one stands for. Returns how
    many that is."""
    size, weights = run_length(count), empty(float)
    for start in range(first, first + count, size):
        weights.append(0.0)
        for at in range(start, min(start + size, first + count)):
            weights[-1] = weights[-1] + (question.options[at].weight if question.is_weighted else 1)
    top = largest(weights) or 1.0
    for n, weight in enumerate(weights):
        middle = first + n * size + min(size, count - n * size) // 2
        prior = weight / top if hints else 1.0
        _write(row, n * _COLUMNS, floats(_choice(question, middle, prior, machine)))
    return len(weights)


@compiled
def erase_choices(row: Floats32, first: int, end: int) -> None:
    _erase(row, first * _COLUMNS, end * _COLUMNS)


@compiled
def show_decision(row: Floats32, question: Question | None, actions: int, step: int) -> None:
    _erase(row, _DECISION, _SCHEDULE)
    if question:
        row[_DECISION + question.kind] = 1
        _write(row, _DECISION + _KINDS, [actions / ACTIONS, _log(question.extent, 16), step / 64])
        if question.definition:
            _write(row, _SCHEDULE - _STAGE, _stage(question.definition))


@compiled
def remember(row: Floats32, kind: int, action: int) -> None:
    """Adds an action to the history of the schedule."""
    start, taken = _SCHEDULE + _PER_KIND * kind, action * _COLUMNS
    row[start] = min(1.0 * row[start] + 1 / 8, 1)
    for n, column in enumerate(_REMEMBERED):
        row[start + 1 + n] = row[taken + column]
    for n in range(_TARGET - _RECENT, _TARGET - 1):
        row[n] = row[n + 1]
    row[_TARGET - 1] = row[taken + _VALUE] or row[taken + _POSITION]
