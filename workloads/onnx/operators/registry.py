"""The table of ONNX operators, and the kinds that decide how they fuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from metaschedule.common.errors import InputError
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.views import View

Lowering = Callable[..., View | Sequence[View]]
L = TypeVar("L", bound=Lowering)


class Kind(Enum):
    RESHAPE = auto()  # the same bytes under another shape
    VIEW = auto()  # each element is one of the input's, at an affine index
    COPY = auto()  # each element is chosen or looked up
    ELEMENTWISE = auto()
    REDUCTION = auto()
    CONTRACTION = auto()
    WINDOW = auto()  # a convolution or a pooling


class Operator(NamedTuple):
    """How an ONNX operator is lowered: `lower(node, *views)` returns the views of its outputs.

    The first `operands` inputs are data (all of them, if it is None). The others are settings,
    which `lower` reads from the node.
    """

    kind: Kind
    operands: int | None
    lower: Lowering


OPERATORS: dict[str, Operator] = {}
SELECT = "Gather of one constant index"
CONSTANT_POWER = "Pow of one constant exponent"


def register(names: str, kind: Kind, operands: int | None = 1) -> Callable[[L], L]:
    """Registers the decorated lowering for each of the comma-separated operator `names`."""

    def add(lower: L) -> L:
        OPERATORS.update(dict.fromkeys(names.split(", "), Operator(kind, operands, lower)))
        return lower

    return add


def operator_of(node: Node) -> Operator:
    if node.op not in OPERATORS:
        raise Unsupported("the operator is not supported")
    if node.op == "Gather" and node.sources[1].fetch and not node.sources[1].shape:
        data, index = node.sources[0], node.get("indices", position=1)
        extent = data.shape[node.get("axis", 0)] if data.is_static else 0
        if extent and not -extent <= index < extent:
            raise InputError(
                f"the node {node.name!r} (Gather) is out of bounds: its index is {index}, "
                f"and must be from {-extent} to {extent - 1}"
            )
        return OPERATORS[SELECT]
    if node.op == "Pow" and node.sources[1].fetch and node.sources[1].size == 1:
        return OPERATORS[CONSTANT_POWER]
    return OPERATORS[node.op]
