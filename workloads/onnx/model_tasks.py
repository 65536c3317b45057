"""What `tasks_from_onnx` returns: the tasks, the steps in which they run, and what is left out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np

from metaschedule.codegen.language.dtypes import Array
from metaschedule.codegen.language.tensor import Tensor
from metaschedule.workloads.onnx.views import memory_order
from metaschedule.workloads.tasks import Task

NAMED_NODES = 3  # of those that are left out for one reason


@dataclass(frozen=True)
class Port:
    """A value of the model that lies in memory. `shape` and `dtype` are ONNX's."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    channels_last: bool = False
    weights: Callable[[], Array] | None = field(default=None, repr=False)  # reads a constant

    def to_kernel(self, array: Array, tensor: Tensor) -> Array:
        """The model's value, as the `tensor` of a step's workload has it."""
        moved = np.transpose(array, memory_order(len(self.shape), self.channels_last))
        return np.ascontiguousarray(moved, tensor.dtype).reshape(tensor.shape)

    def to_model(self, array: Array) -> Array:
        order = memory_order(len(self.shape), self.channels_last)
        stored = np.reshape(array, [self.shape[dim] for dim in order])
        return stored.transpose(np.argsort(order)).astype(self.dtype)


@dataclass(frozen=True)
class Step:
    """One run of a task. Its `inputs` are in the order of the workload's."""

    task: Task
    nodes: tuple[str, ...]
    inputs: tuple[Port, ...]
    output: Port
    to_onnx: Callable[[], Any] = field(repr=False)  # these nodes, as an `onnx.ModelProto`


class Uncovered(NamedTuple):
    """A node that is in no task. Unless its work is `counted`, `flops` is a floor."""

    node: str
    op: str
    reason: str
    flops: int
    share: float
    counted: bool


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@dataclass(frozen=True, repr=False)
class ModelTasks(Sequence[Task]):
    """A list of tasks, in the order in which they first run."""

    name: str
    steps: list[Step]
    uncovered: list[Uncovered]
    flops: int  # of all nodes, in one pass
    folded: int  # nodes that were worked out ahead of time, or that no output needs
    inputs: list[Port]
    outputs: dict[str, Port]

    @cached_property
    def _tasks(self) -> list[Task]:
        return list(dict.fromkeys(step.task for step in self.steps))

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        return self._tasks[index]

    def __len__(self) -> int:
        return len(self._tasks)

    @property
    def coverage(self) -> float:
        """The tasks' share of the work. It is a ceiling if any that is left out is not counted."""
        return max(1 - sum(each.share for each in self.uncovered), 0.0)

    def _left_out(self) -> Iterator[str]:
        groups: defaultdict[tuple[str, str], list[Uncovered]] = defaultdict(list)
        for each in sorted(self.uncovered, key=lambda each: -each.flops):
            groups[each.op, each.reason].append(each)
        for (op, reason), nodes in groups.items():
            share = f"{sum(e.share for e in nodes):.2%}" + "+" * (not all(e.counted for e in nodes))
            names = [each.node for each in nodes[:NAMED_NODES]] + ["..."] * (
                len(nodes) > NAMED_NODES
            )
            yield f"{len(nodes):5}  {share:>8}  {op}: {reason} ({', '.join(names)})"

    def __str__(self) -> str:
        work = [task.count * task.workload.flops for task in self]
        scale = self.coverage / max(sum(work), 1)
        counted = all(each.counted for each in self.uncovered)
        covered = math.floor(self.coverage * 1e4) / 1e4  # never rounded up to everything
        lines = [
            f"{self.name}: {len(self)} tasks, in {len(self.steps)} steps, cover "
            f"{'' if counted else 'at most '}{covered:.2%} of {self.flops / 1e6:,.1f} MFLOP; "
            f"{self.folded} nodes are constant or unused",
            "",
            "count   of work  task",
            *(
                f"{e.count:5}  {n * scale:8.2%}  {e.workload}"
                for e, n in zip(self, work, strict=True)
            ),
        ]
        if self.uncovered:
            lines += ["", "nodes   of work  not covered", *self._left_out()]
            lines += ["+ marks work that could not be counted, and may be far more"] * (not counted)
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"<{len(self)} tasks of {self.name!r}, with {len(self.uncovered)} nodes not covered>"
