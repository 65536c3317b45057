"""A model's nodes and the values between them, once shapes are known and constants folded."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx

from metaschedule.codegen.language.dtypes import Array

UNKNOWN = -1  # an extent


class Unsupported(Exception):
    """A node that no task can hold. The message is the reason that users see."""


@dataclass(eq=False)
class Value:
    name: str
    type: onnx.TypeProto
    fetch: Callable[[], Array] | None = None  # only a constant has one
    producer: Node | None = field(default=None, repr=False)
    users: list[Node] = field(default_factory=list, repr=False)  # each once
    needed: bool = False  # for an output of the model
    channels_last: bool = False  # in memory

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
    def is_static(self) -> bool:
        return min(self.shape, default=0) >= 0 and self.dtype != "unknown"

    @property
    def size(self) -> int:
        """An unknown extent counts as 1."""
        return abs(math.prod(self.shape))


@dataclass(eq=False)
class Node:
    """An optional input or output that is left out is None."""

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
        return [each for each in self.inputs if each] + self.captured

    @property
    def results(self) -> list[Value]:
        """The outputs that something needs."""
        return [each for each in self.outputs if each and each.needed]

    @property
    def output(self) -> Value:
        if not self.outputs or self.outputs[0] is None:
            raise Unsupported("its first output is left out")
        return self.outputs[0]

    def get(self, name: str, default: Any = None, position: int | None = None) -> Any:
        """An attribute, or the constant input at `position` that later opsets have for it."""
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
    nodes: list[Node]  # each after those that it reads
    inputs: list[Value]
    outputs: dict[str, Value]
    opsets: dict[str, int]
    folded: int  # nodes that were worked out ahead of time, or that no output needs
