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
from metaschedule.common.formatting import visible
from metaschedule.workloads.onnx.views import memory_order
from metaschedule.workloads.tasks import Task

NAMED_NODES = 3  # how many uncovered nodes a listing names for each reason


@dataclass(frozen=True)
class Port:
    """A tensor of the model that is stored in memory, as the input or the output of a step.

    Attributes:
        name: Its name in the model.
        shape: Its shape in the model, whatever its layout in memory.
        dtype: Its element type in the model.
        channels_last: Whether kernels read and write it with dimension 1 moved to the end.
        weights: For a constant, a function that reads its values.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    channels_last: bool = False
    weights: Callable[[], Array] | None = field(default=None, repr=False)

    def to_kernel(self, array: Array, tensor: Tensor) -> Array:
        """Converts an array from the model's layout to that of a workload's input `tensor`."""
        moved = np.transpose(array, memory_order(len(self.shape), self.channels_last))
        return np.ascontiguousarray(moved, tensor.dtype).reshape(tensor.shape)

    def to_model(self, array: Array) -> Array:
        """Converts a kernel's output to the model's layout and type."""
        order = memory_order(len(self.shape), self.channels_last)
        stored = np.reshape(array, [self.shape[dim] for dim in order])
        return stored.transpose(np.argsort(order)).astype(self.dtype)


@dataclass(frozen=True)
class Step:
    """One call of a task's kernel in a forward pass of the model.

    Attributes:
        task: The task whose kernel is called.
        nodes: The names of the ONNX nodes that the step computes.
        inputs: The tensors that it reads, in the order of the workload's inputs.
        output: The tensor that it writes.
        to_onnx: A function that returns the step's nodes as an `onnx.ModelProto`.
    """

    task: Task
    nodes: tuple[str, ...]
    inputs: tuple[Port, ...]
    output: Port
    to_onnx: Callable[[], Any] = field(repr=False)


class Uncovered(NamedTuple):
    """A node that no task covers. Unless its work is `counted`, `flops` is only a lower bound."""

    node: str
    op: str
    reason: str
    flops: int
    share: float
    counted: bool


@dataclass(frozen=True, repr=False)
class ModelTasks(Sequence[Task]):
    """The tasks of an ONNX model, as a sequence in the order in which they first run.

    Attributes:
        name: The name of the model's file, without its suffix.
        steps: The kernel calls of one forward pass, in order.
        uncovered: The nodes that no task covers, each with the reason.
        flops: The floating-point operations of all nodes in one forward pass.
        folded: The number of nodes that were folded to constants, or that no output needs.
        inputs: The model's inputs.
        outputs: The model's outputs, by name.
        unchained: If a task is a chain of contractions, a function that returns the same model as
            `chains=False` splits it.
    """

    name: str
    steps: list[Step]
    uncovered: list[Uncovered]
    flops: int
    folded: int
    inputs: list[Port]
    outputs: dict[str, Port]
    unchained: Callable[[], ModelTasks] | None = None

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
        """The tasks' share of the FLOPs; an upper bound if an uncovered node was not counted."""
        return max(1 - sum(each.share for each in self.uncovered), 0.0)

    def _left_out(self) -> Iterator[str]:
        groups: defaultdict[tuple[str, str], list[Uncovered]] = defaultdict(list)
        for each in sorted(self.uncovered, key=lambda each: -each.flops):
            groups[each.op, each.reason].append(each)
        for (op, reason), nodes in groups.items():
            share = f"{sum(e.share for e in nodes):.2%}" + "+" * (not all(e.counted for e in nodes))
            names = [each.node for each in nodes[:NAMED_NODES]]
            names += ["..."] * (len(nodes) > NAMED_NODES)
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
        return "\n".join(map(visible, lines))

    def __repr__(self) -> str:
        return f"<{len(self)} tasks of {self.name!r}, with {len(self.uncovered)} nodes not covered>"
