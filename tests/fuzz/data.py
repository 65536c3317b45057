"""Inputs on which every order of a sum gives the same bits, so that results must be equal.

They are small whole numbers, never 0, so one dropped or repeated term changes a sum.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from metaschedule.codegen.language import reference
from metaschedule.codegen.language.expr import parts, walk
from metaschedule.common.errors import InputError
from metaschedule.cost_model.measuring.checks.expectation import relaxed_tolerances
from metaschedule.cost_model.measuring.checks.relaxed import unchecked_outputs

EXACT = 2**24  # up to here, float32 holds every whole number


class Inexact(Exception):
    """Right kernels of this workload could differ, so it cannot be checked."""


class Sample(NamedTuple):
    inputs: list
    outputs: list
    in_range: bool  # whether every gather's index is; a kernel's values are clamped where not
    tolerances: list | None = None  # these two are for a relaxed kernel
    unchecked: list | None = None


def _evaluated(workload, inputs):
    values = reference.run(workload.stages, dict(zip(workload.inputs, inputs, strict=True)))
    try:
        workload.require_in_range(values)
        in_range = True
    except InputError:
        in_range = False
    return Sample(inputs, [values[tensor] for tensor in workload.outputs], in_range), values


def _drawn(tensor, rng):
    signed = tensor.dtype != "uint8"
    signs = rng.choice([-1, 1], tensor.shape) if signed else 1
    return np.asarray(rng.integers(1, 8, tensor.shape) * signs).astype(tensor.dtype)


def _truncations(stage):
    casts = (node for node in walk(stage.body) if node.op == "cast" and "int" in node.dtype)
    return [node for node in casts if "float" in node.args[0].dtype]


def _require_exact(stage, values):
    box = reference.whole_box(stage.axes + stage.reduce_axes)
    for node in _truncations(stage):
        limits, operand = np.iinfo(node.dtype), reference.evaluate(node.args[0], box, values)
        if not (limits.min <= float(operand.min()) and float(operand.max()) < limits.max):
            raise Inexact(f"{stage.name} converts a float that is out of range")
    count = math.prod(axis.extent for axis in stage.reduce_axes)
    for node in _summands(stage):
        term = reference.evaluate(node, box, values).astype(np.float64)
        if not (np.abs(term).max() * count < EXACT and (term == np.round(term)).all()):
            raise Inexact(f"{stage.name} may round")


def _summands(stage):
    term = stage.body.args[0] if stage.reduce_axes else stage.body
    return [each for each in parts(term) if "float" in each.dtype]


def _takes_specials(stage):
    """A user's reducer need not be commutative with a NaN."""
    is_users = stage.reduce_axes and not isinstance(stage.body.value[0], str)
    return not is_users and not _truncations(stage)


def _sample(workload, rng):
    inputs = [_drawn(tensor, rng) for tensor in workload.inputs]
    sample, values = _evaluated(workload, inputs)
    with np.errstate(all="ignore"):
        for stage in workload.stages:
            _require_exact(stage, values)
    return sample


def _with_specials(workload, sample, rng):
    """Some NaN or infinity, which shows a term that was multiplied by 0 rather than left out."""
    inputs = [array.copy() for array in sample.inputs]
    for tensor, array in zip(workload.inputs, inputs, strict=True):
        is_finite = tensor.constant and workload.finite_constants
        if array.dtype.kind == "f" and array.size > 3 and not is_finite:
            array.flat[rng.integers(array.size)] = rng.choice([np.inf, -np.inf, np.nan])
    return _evaluated(workload, inputs)[0]


@lru_cache(maxsize=2)
def relaxed_samples(workload):
    """With the room that a search's check gives a relaxed kernel, which is far less than 1."""
    found = []
    for sample in samples(workload):
        values = _evaluated(workload, sample.inputs)[1]
        room = relaxed_tolerances(workload, values), unchecked_outputs(workload, values)
        found.append(Sample(*sample[:3], *room))
    return found


@lru_cache(maxsize=4)
def samples(workload):
    """Two, so that what one run leaves in memory is wrong for the next."""
    rng = np.random.default_rng(0)
    first, second = _sample(workload, rng), _sample(workload, rng)
    if all(map(_takes_specials, workload.stages)):
        second = _with_specials(workload, second, rng)
    return first, second
