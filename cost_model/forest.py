"""XGBoost's trees as flat arrays, walked by a kernel of our own.

XGBoost takes as long over one row as over a hundred, and an episode ends in one row. Leaves are
fixed-point numbers, so their sum is the same on every machine.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from metaschedule.codegen.kernel import Kernel
from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.expr import Expr, if_then_else
from metaschedule.codegen.language.tensor import (
    Tensor,
    compute,
    placeholder,
    reduce_axis,
    reduce_sum,
)
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.documents import Document
from metaschedule.common.files import Packed
from metaschedule.workloads.compiling import build

UNIT = 2.0**-16  # the value of a leaf of 1
MAX_DEPTH, MAX_TREES = 12, 10_000
MAX_REACH = 500  # the largest output, so that neither its exponential nor the sum overflows
_ARRAYS = {"columns": "uint8", "thresholds": "float32", "leaves": "int32"}


@lru_cache(maxsize=16)
def _walker(trees: int, depth: int, width: int) -> Kernel:
    """All trees take one step down together, so that their loads overlap."""
    row = placeholder(width, "float32", "row")
    columns, thresholds, leaves = (
        placeholder((2**depth, trees), dtype, name) for name, dtype in _ARRAYS.items()
    )

    def below(above: Tensor | None) -> Tensor:
        def child(t: Expr) -> Expr:
            node = 1 if above is None else above[t]
            right = row[columns[node, t]] >= thresholds[node, t]
            return (2 * node + if_then_else(right, 1, 0)).astype("int32")

        return compute(trees, child, "node")

    nodes = below(None)
    for _ in range(depth - 1):
        nodes = below(nodes)
    t = reduce_axis(trees, "t")
    total = compute(1, lambda i: reduce_sum(leaves[nodes[t] - 2**depth, t], t), "total")
    return build(Workload([row, columns, thresholds, leaves], total))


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

    def __call__(self, rows: Array) -> Array:
        """Predicts a number for each row of a float32 matrix."""
        nodes, trees = self.leaves.shape
        walk = _walker(trees, nodes.bit_length() - 1, rows.shape[1])
        sums = np.empty((len(rows), 1), np.int32)
        for n in range(len(rows)):
            walk(rows[n], self.columns, self.thresholds, self.leaves, out=sums[n])
        return sums[:, 0] * UNIT + self.base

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
