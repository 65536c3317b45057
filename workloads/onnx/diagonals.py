"""Keeps one value for each diagonal of a large constant that has no others.

A causal mask, a sliding window and a bias by distance are such constants. Folded whole, they would
give an attention memory that is quadratic in its tokens.
"""

from __future__ import annotations

import numpy as np

from metaschedule.common.errors import InputError
from metaschedule.workloads.onnx.folding import as_constant
from metaschedule.workloads.onnx.graph import Value

LEAST_ELEMENTS = 2**14  # of each matrix; a smaller one is not read until it is needed


def diagonals_of(value: Value) -> Value | None:
    """The same constant with element `[..., i, j]` at `[..., j - i + rows - 1]`, if that exists."""
    rows, columns = (1, 1, *value.shape)[-2:]
    if not value.fetch or min(rows, columns) == 1 or rows * columns < LEAST_ELEMENTS:
        return None
    try:
        array = value.fetch()
    except InputError:  # listing a model's tasks does not need its weights
        return None
    bits = array.view(f"u{array.itemsize}")  # in which a NaN equals itself, and -0 is not 0
    if not np.array_equal(bits[..., 1:, 1:], bits[..., :-1, :-1]):
        return None
    edges = array[..., :0:-1, 0], array[..., 0, :]
    return as_constant(f"{value.name}/diagonals", np.concatenate(edges, axis=-1))
