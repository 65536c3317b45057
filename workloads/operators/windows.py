"""What convolutions and pooling share: a window that slides over a padded image."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from metaschedule.codegen.language.expr import Expr, if_then_else
from metaschedule.codegen.language.tensor import Tensor, compute, reduce_axis
from metaschedule.common.errors import InputError
from metaschedule.workloads.operators.registry import Ints, each_dimension

AXES = {1: "w", 2: "hw", 3: "dhw"}


def padded(
    x: Tensor, first: int, before: Sequence[int], after: Sequence[int], fill: float = 0
) -> Tensor:
    """`x` with a border on its dimensions from `first` on; `x` itself if there is none."""
    if not any(before) and not any(after):
        return x
    shape = list(x.shape)
    for dim, (low, high) in enumerate(zip(before, after, strict=True), first):
        shape[dim] += low + high

    def body(*point: Expr) -> Expr:
        at, inside = list(point), []
        for dim, low in enumerate(before, first):
            at[dim] = point[dim] - low
            inside += [at[dim] >= 0, at[dim] < x.shape[dim]]
        return if_then_else(functools.reduce(lambda a, b: a & b, inside), x[tuple(at)], fill)

    return compute(shape, body, "pad", [f"i{dim}" for dim in range(len(shape))])


class Window:
    """A sliding window: its settings, its reduction axes (`taps`) and its `outputs`' extents."""

    def __init__(
        self, size: Sequence[int], kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = 1
    ) -> None:
        self.kernel = each_dimension("kernel", kernel, len(size))
        self.stride = each_dimension("stride", stride, len(size))
        self.padding = each_dimension("padding", padding, len(size), least=0)
        self.dilation = each_dimension("dilation", dilation, len(size))
        self.axes = AXES[len(size)]
        self.taps = [reduce_axis(k, f"r{a}") for k, a in zip(self.kernel, self.axes, strict=True)]
        self.outputs: list[int] = []
        for dim, extent in enumerate(size):
            span = (self.kernel[dim] - 1) * self.dilation[dim] + 1
            room = extent + 2 * self.padding[dim]
            if span > room:
                raise InputError(f"the kernel spans {span}, but the padded input has only {room}")
            self.outputs.append((room - span) // self.stride[dim] + 1)

    def pad(self, x: Tensor, first: int = 1, fill: float = 0) -> Tensor:
        return padded(x, first, self.padding, self.padding, fill)

    def under(self, point: Sequence[Expr]) -> list[Expr]:
        """The position in the padded image that the taps see from the output `point`."""
        parts = zip(point, self.stride, self.taps, self.dilation, strict=True)
        return [at * stride + tap * dilation for at, stride, tap, dilation in parts]
