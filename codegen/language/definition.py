"""What a stage computes, in the form that schedules work on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from metaschedule.codegen import affine
from metaschedule.codegen.affine import Affine, Var
from metaschedule.codegen.language.dtypes import accumulator_type
from metaschedule.codegen.language.expr import Axis, Expr, Reducer, cast, walk
from metaschedule.codegen.language.gathers import with_positions
from metaschedule.codegen.language.normal import normalise
from metaschedule.codegen.language.recurrence import states_of
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.codegen.language.workload import Workload
from metaschedule.common.errors import fresh_name


class Read(NamedTuple):
    tensor: str
    indices: tuple[Affine | None, ...]  # None where the index is not affine


class Scatter(NamedTuple):
    """Where each point is stored, for a stage whose axes are not those of its tensor."""

    shape: tuple[int, ...]
    indices: tuple[Affine, ...]


@dataclass(frozen=True, eq=False)
class Definition:
    """What a stage computes: `term` at each point of `axes`, reduced over `reduce_axes`."""

    axes: tuple[Var, ...]
    dtype: str
    term: Expr
    reducer: str | Reducer | None = None
    reduce_axes: tuple[Var, ...] = ()
    where: tuple[Affine, ...] = ()  # points that fail these are padding: never written or read
    scatter: Scatter | None = None
    states: tuple[str, ...] = ()  # for a scan, the names by which its earlier steps are read

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return self.scatter.shape if self.scatter else self.shape

    @cached_property
    def reduce_shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.reduce_axes)

    @cached_property
    def axis_names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes + self.reduce_axes)

    @cached_property
    def iterations(self) -> int:
        return math.prod(self.shape + self.reduce_shape)

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        return tuple(walk(self.term))

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        loads = (node for node in self.nodes if node.op == "load")
        found = (
            Read(load.value, tuple(arg.value if arg.op == "index" else None for arg in load.args))
            for load in loads
        )
        return tuple(dict.fromkeys(found))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(read.tensor for read in self.reads))

    @cached_property
    def ops(self) -> frozenset[str]:
        return frozenset(node.op for node in self.nodes)


def _definition_of(
    tensor: Tensor, names: Mapping[Tensor, str], first_step: int | None
) -> Definition:
    assert tensor.body is not None
    axes: dict[Axis, Var] = {}
    for axis in tensor.axes + tensor.reduce_axes:
        axes[axis] = Var(fresh_name(axis.name, (v.name for v in axes.values())), axis.extent)
    reducer = tensor.body.value[0] if tensor.reduce_axes else None
    term = with_positions(tensor.body.args[0] if reducer else tensor.body, names)
    term = normalise(term, axes, names)
    wide = accumulator_type(tensor.dtype)
    if reducer == "add" and term.op == "mul":  # as in NumPy, products are not rounded to half
        term = Expr("mul", wide, tuple(cast(factor, wide) for factor in term.args))
    return Definition(
        tuple(axes[axis] for axis in tensor.axes),
        tensor.dtype,
        cast(term, wide) if reducer else term,
        reducer,
        tuple(axes[axis] for axis in tensor.reduce_axes),
        where=() if first_step is None else (affine.of(axes[tensor.axes[0]]) - first_step,),
        states=tuple(names[each] for each in states_of([tensor])),
    )


@lru_cache(maxsize=1024)
def definitions_of(workload: Workload) -> dict[str, Definition]:
    """The definition of each of a workload's stages, by name, each after those that it reads."""
    names, starts = workload.names, workload.first_steps
    return {names[each]: _definition_of(each, names, starts.get(each)) for each in workload.stages}


def main_stage(
    stages: Mapping[str, Definition],
    weight: Callable[[Definition], float] = lambda stage: stage.iterations,
) -> str:
    """The name of the stage that stands for all: the first of those with the greatest `weight`.

    No schedule changes a definition, so the answer is the same however the stages are scheduled.
    """
    return max(stages, key=lambda name: weight(stages[name]))
