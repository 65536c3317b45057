"""Estimates the operations of a node that no task covers."""

from __future__ import annotations

import math

from metaschedule.workloads.onnx.graph import Node

# The position of the weights, or of the right operand.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "FusedConv": 1, "DeformConv": 1}
_PRODUCTS = {
    "MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "FusedGemm", "FusedMatMul", "MatMulNBits",
    "DynamicQuantizeMatMul", "MatMulIntegerToFloat",
}  # fmt: skip


def _multiply_adds(node: Node) -> int | None:
    op, given, size = node.proto.op_type, node.sources, node.results[0].size
    if len(given) <= _CONVOLUTIONS.get(op, 1) or not given[0].shape:
        return None
    if op in _CONVOLUTIONS:
        return size * abs(math.prod(given[_CONVOLUTIONS[op]].shape[1:]))
    if op == "ConvTranspose":
        return given[0].size * abs(math.prod(given[1].shape[1:]))
    if op in _PRODUCTS:
        return size * abs(given[0].shape[-2:][0 if node.get("transA") else -1])
    if op in ("LSTM", "GRU", "RNN"):
        return abs(math.prod(given[0].shape[:2])) * sum(each.size for each in given[1:3])
    return None


def work_of(node: Node) -> tuple[int, bool]:
    """Returns a node's operations, and whether the figure is exact.

    An inexact figure is a lower bound: one for each output element, with unknown extents as 1.
    """
    if (count := _multiply_adds(node)) is None:
        return max(sum(each.size for each in node.results), 1), False
    return 2 * count, all(each.is_static for each in node.sources + node.results)
