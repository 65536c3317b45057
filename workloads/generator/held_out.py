"""Recognises the shapes of the held-out datasets in any workload."""

from __future__ import annotations

import math
from functools import cache

from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.workloads.names import dataset

# A later version of the datasets must not change what a seed generates, so these are pinned.
HELD_OUT = ("validation-v1", "test-v1", "suite")


def _signatures(stage: Tensor) -> set[tuple[object, ...]]:
    """A stage's extents in any order, and for a reduction its numbers of results and of terms.

    The second also matches the same work under merged or split axes: a 1×1 convolution and its
    matrix product, or a softmax with and without an axis for the heads.
    """
    extents = sorted(axis.extent for axis in stage.axes + stage.reduce_axes if axis.extent > 1)
    results = math.prod(stage.shape)
    sizes = {("sizes", results, stage.iterations // results)} if stage.reduce_axes else set()
    return {tuple(extents), *sizes}


def _main_stage(workload: Workload) -> Tensor:
    return max(workload.stages, key=lambda stage: (bool(stage.reduce_axes), stage.iterations))


@cache
def _held_out_signatures() -> frozenset[tuple[object, ...]]:
    workloads = (workload for name in HELD_OUT for workload in dataset(name))
    return frozenset().union(*(_signatures(_main_stage(workload)) for workload in workloads))


def has_held_out_shape(workload: Workload) -> bool:
    """Whether any of its stages has the shape of a held-out workload's main stage."""
    return any(_signatures(stage) & _held_out_signatures() for stage in workload.stages)
