"""A model's nodes and the values between them, once shapes are known and constants folded."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx

from metaschedule.codegen.language.dtypes import BOOL, FLOATS, INTEGERS, Array

UNKNOWN = -1  # stands for an extent that is known only at run time


class Unsupported(Exception):
    """A node that no task can hold. The message is the reason that users see."""


@dataclass(eq=False)
class Value:
    """A tensor of the model: an input, a constant, or the output of a node."""

    name: str
    type: onnx.TypeProto
    fetch: Callable[[], Array] | None = None  # reads a constant; None for any other value
    producer: Node | None = field(default=None, repr=False)
    users: list[Node] = field(default_factory=list, repr=False)  # with no repeats
    needed: bool = False  # whether an output of the model depends on it
    channels_last: bool = False  # its layout in memory

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if not self.type.tensor_type.HasField("shape"):
            return (UNKNOWN,)
        dims = self.type.tensor_type.shape.dim
        return tuple(each.dim_value if each.HasField("dim_value") else UNKNOWN for each in dims)

    @cached_property
    def dtype(self) -> str:
        code = self.type.tensor_type.elem_type
        known = code in onnx.helper.get_all_tensor_dtypes()
        return onnx.helper.tensor_dtype_to_np_dtype(code).name if known else "unknown"

    @property
    def element_type(self) -> str:
        """The type in which a workload holds the value: `dtype`, except that a bool is a uint8."""
        if self.dtype not in (*FLOATS, *INTEGERS, BOOL):
            raise Unsupported(f"its type, {self.dtype}, is not supported")
        return "uint8" if self.dtype == BOOL else self.dtype

    @property
    def is_static(self) -> bool:
        """Whether its type and every extent are known before the model runs."""
        return min(self.shape, default=0) >= 0 and self.dtype != "unknown"

    @property
    def size(self) -> int:
        """The number of elements, with an unknown extent counted as 1."""
        return abs(math.prod(self.shape))


@dataclass(eq=False)
class Node:
    """One use of an operator. An optional input or output that is left out is None."""

    name: str
    proto: onnx.NodeProto = field(repr=False)
    opset: int
    inputs: list[Value | None]
    captured: list[Value]  # what its subgraphs read from outside
    outputs: list[Value | None] = field(default_factory=list)

    @cached_property
    def op(self) -> str:
        domain = str(self.proto.domain)
        return f"{domain}.{self.proto.op_type}".removeprefix("ai.onnx.").removeprefix(".")

    @property
    def sources(self) -> list[Value]:
        """Every value that the node reads."""
        return [each for each in self.inputs if each] + self.captured

    @property
    def results(self) -> list[Value]:
        """The outputs on which the model's outputs depend."""
        return [each for each in self.outputs if each and each.needed]

    @property
    def output(self) -> Value:
        if not self.outputs or self.outputs[0] is None:
            raise Unsupported("its first output is left out")
        return self.outputs[0]

    def get(self, name: str, default: Any = None, position: int | None = None) -> Any:
        """Reads an attribute, or the constant input at `position` that later opsets use for it."""
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        given = None if position is None or position >= len(self.inputs) else self.inputs[position]
        if given is None:
            return default
        if given.fetch is None:
            raise Unsupported(f"its input `{name}` is known only at run time")
        return given.fetch().tolist()


@dataclass
class Graph:
    """A model after shape inference and constant folding."""

    nodes: list[Node]  # in topological order
    inputs: list[Value]
    outputs: dict[str, Value]
    opsets: dict[str, int]
    folded: int  # nodes that were worked out ahead of time, or that no output needs
