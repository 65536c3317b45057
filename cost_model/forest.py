"""XGBoost's trees as flat arrays, walked by compiled code.

XGBoost takes as long over one row as over a hundred, and an episode ends in one row. Leaves are
fixed-point numbers, so their sum is the same on every machine.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.common.documents import Document
from metaschedule.common.errors import InputError
from metaschedule.common.files import Packed
from metaschedule.common.native.image import Image
from metaschedule.common.native.library import Entry
from metaschedule.common.native.marks import (
    Bytes,
    Floats32,
    Ints,
    Ints32,
    cast,
    compiled,
    compiled_class,
)
from metaschedule.common.native.memory import use_scratch

UNIT = 2.0**-16  # the value of a leaf of 1
MAX_DEPTH, MAX_TREES = 12, 10_000
MAX_REACH = 500  # of a logarithm, so that neither it nor a sum of leaves overflows
TOGETHER = 4  # trees
FEW = 4  # rows, which do not repay bringing the trees into the cache one by one
BLOCK = 32  # rows, which stay in the nearest cache while every tree is walked
_ARRAYS = {"columns": "uint8", "thresholds": "float32", "leaves": "int32"}


@compiled_class
class Trees:
    """The arrays go by group of `TOGETHER` trees, then by node, and then by tree."""

    groups: int
    depth: int
    columns: Bytes
    thresholds: Floats32
    leaves: Ints32
    base: float

    def child(self, tree: int, node: int, row: Floats32) -> int:
        """`tree` is where its node 0 would be."""
        at = tree + node * TOGETHER
        return 2 * node + int(row[self.columns[at]] >= self.thresholds[at])

    def leaves_of(self, group: int, row: Floats32) -> int:
        """The trees of a group step down together, so that their loads overlap."""
        first, a, b, c, d = (group * TOGETHER) << self.depth, 1, 1, 1, 1
        for _ in range(self.depth):
            a, b = self.child(first, a, row), self.child(first + 1, b, row)
            c, d = self.child(first + 2, c, row), self.child(first + 3, d, row)
        leaves, at = self.leaves, first - (TOGETHER << self.depth)
        near = leaves[at + a * TOGETHER] + leaves[at + 1 + b * TOGETHER]
        return int(near + leaves[at + 2 + c * TOGETHER] + leaves[at + 3 + d * TOGETHER])

    def all_leaves(self, row: Floats32) -> int:
        """All trees step down together, so that their cache misses overlap."""
        count, total = self.groups * TOGETHER, 0
        firsts = [
            ((tree - tree % TOGETHER) << self.depth) + tree % TOGETHER for tree in range(count)
        ]
        nodes = [1] * count
        for _ in range(self.depth):
            for tree, first in enumerate(firsts):
                nodes[tree] = self.child(first, nodes[tree], row)
        for tree, first in enumerate(firsts):
            total += self.leaves[first + (nodes[tree] - (1 << self.depth)) * TOGETHER]
        return total


@compiled
def add_leaves(trees: Trees, rows: int, count: int, width: int, sums: Ints) -> None:
    if count < FEW:
        for n in range(count):
            sums[n] = trees.all_leaves(cast(Floats32, rows + 4 * n * width))
        return
    for first in range(0, count, BLOCK):
        for group in range(trees.groups):
            for n in range(first, min(first + BLOCK, count)):
                sums[n] += trees.leaves_of(group, cast(Floats32, rows + 4 * n * width))


@compiled
def _add_leaves_in_scratch(trees: Trees, rows: int, count: int, width: int, sums: Ints) -> None:
    use_scratch()
    add_leaves(trees, rows, count, width, sums)


_walk = Entry(_add_leaves_in_scratch, concurrent=True)


class StoredForest(Document):
    base: Packed
    columns: Packed
    thresholds: Packed
    leaves: Packed


@dataclass(frozen=True, eq=False)
class Forest:
    """Regression trees, all filled out to one depth. Each array has a column for each tree.

    The root is node 1, and the children of node `n` are `2n` and `2n + 1`.
    """

    base: float
    columns: Array
    thresholds: Array
    leaves: Array

    @staticmethod
    def train(
        rows: Array, labels: Array, weights: Array, rounds: int, loss: Any = None, **given: Any
    ) -> Forest:
        """Fits trees with XGBoost. `given` are its parameters, and `loss` a custom objective."""
        import xgboost  # half a second, which a search that never measures does not pay

        base, depth = float(np.median(labels)), given["max_depth"]
        # One thread, since a fork after OpenMP has started would hang.
        parameters = {"base_score": base, "nthread": 1, "seed": 0, "verbosity": 0} | given
        data = xgboost.DMatrix(rows, labels, weight=weights, nthread=1)
        booster = xgboost.train(parameters, data, rounds, obj=loss)
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"][
            "trees"
        ]
        columns, thresholds, leaves = (np.zeros((2**depth, rounds), t) for t in _ARRAYS.values())
        for t, tree in enumerate(trees):
            left, right, values = (
                tree[key] for key in ("left_children", "right_children", "split_conditions")
            )
            nodes = [0, 0]
            for n in range(1, 2**depth):
                node = nodes[n]
                nodes += (node, node) if left[node] < 0 else (left[node], right[node])
            inner = nodes[: 2**depth]
            columns[:, t] = [tree["split_indices"][n] * (left[n] >= 0) for n in inner]
            thresholds[:, t] = [values[n] * (left[n] >= 0) for n in inner]
            leaves[:, t] = [round(values[n] / UNIT) for n in nodes[2**depth :]]
        return Forest(base, columns, thresholds, leaves)

    @property
    def depth(self) -> int:
        return len(self.leaves).bit_length() - 1

    def __add__(self, other: Forest) -> Forest:
        """The trees of both, which must have one depth."""
        arrays = [np.hstack([getattr(self, name), getattr(other, name)]) for name in _ARRAYS]
        return Forest(self.base + other.base, *arrays)

    @cached_property
    def _compiled(self) -> tuple[Image, int, list[Array]]:
        """The trees, the width of row that they need, and the arrays that they point into."""
        (nodes, count), arrays = self.leaves.shape, []
        for name, dtype in _ARRAYS.items():  # the trees that fill the last group add nothing
            padded = np.pad(getattr(self, name), [(0, 0), (0, -count % TOGETHER)])
            arrays.append(
                np.ascontiguousarray(padded.reshape(nodes, -1, TOGETHER).swapaxes(0, 1), dtype)
            )
        columns, thresholds, leaves = (each.ctypes.data for each in arrays)
        trees = Trees(len(arrays[0]), self.depth, columns, thresholds, leaves, float(self.base))
        return Image(trees), int(self.columns.max(initial=0)) + 1, arrays

    def address(self, width: int) -> int:
        """That of its `Trees`, for compiled code to walk with rows of `width` features."""
        trees, needed, _ = self._compiled
        if width < needed:
            raise InputError(f"the trees need rows of {needed} features; got {width}")
        return trees.address

    def __call__(self, rows: Array) -> Array:
        """The sum of the trees, for each row of a matrix."""
        rows = np.ascontiguousarray(rows, np.float32)
        trees = self.address(rows.shape[1] if rows.ndim == 2 else 0)
        sums = np.zeros(len(rows), np.int64)
        _walk(trees, rows.ctypes.data, *rows.shape, sums.ctypes.data)
        return sums * UNIT + self.base

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest, (self.base, self.columns, self.thresholds, self.leaves)

    def to_stored(self) -> StoredForest:
        arrays = np.array([self.base]), self.columns, self.thresholds, self.leaves
        return StoredForest(*map(Packed.of, arrays))

    @staticmethod
    def from_stored(stored: StoredForest, width: int) -> Forest:
        """Raises `ValueError` unless the trees are safe to walk with rows of `width` features."""
        parts = stored.columns, stored.thresholds, stored.leaves
        shape, *others = (each.shape for each in parts)
        depths = [2**depth for depth in range(1, MAX_DEPTH + 1)]
        if others != [shape, shape] or len(shape) != 2 or stored.base.shape != [1]:
            raise ValueError("its trees are misshapen")
        if shape[0] not in depths or shape[1] > MAX_TREES:
            raise ValueError(
                f"its trees are misshapen: {shape[1]:,} with {shape[0]:,} leaves; the limit is "
                f"{MAX_TREES:,} full trees of depth {MAX_DEPTH}"
            )
        base = stored.base.unpack("float64").item()
        forest = Forest(base, *map(Packed.unpack, parts, _ARRAYS.values()))
        if forest.columns.max() >= width:
            raise ValueError(f"a tree asks for feature {forest.columns.max()}; there are {width}")
        ends = np.array([forest.leaves.min(0), forest.leaves.max(0)], float)
        if abs(forest.base) + np.abs(ends).max(0).sum() * UNIT > MAX_REACH:
            raise ValueError(f"its leaves are too large; the limit of their sum is {MAX_REACH}")
        return forest
