"""Corrects the extents on which ONNX's shape inference differs from PyTorch and ONNX Runtime."""

from __future__ import annotations

import numpy as np
import onnx

from metaschedule.workloads.onnx.graph import Node
from metaschedule.workloads.onnx.operators.resizing import given_scales


def correct(node: Node, result: onnx.TypeProto) -> None:
    """Corrects the inferred type of an output of `node`, in place."""
    dims = list(result.tensor_type.shape.dim)
    if not node.sources or not all(each.HasField("dim_value") for each in dims):
        return
    given, rank = node.sources[0].shape, len(dims)
    if len(given) != rank or not node.sources[0].is_static:
        return
    if node.op in ("Resize", "Upsample"):  # they multiply in float32
        fixed = all(each.fetch for each in node.sources[1:])
        for dim, scale in given_scales(node).items() if fixed else ():
            dims[dim].dim_value = int(np.float32(given[dim]) * np.float32(scale))
    elif node.op == "ConvTranspose" and node.get("auto_pad", "").startswith("SAME"):
        strides = [] if node.get("output_shape") else node.get("strides", [1] * rank)
        for each, extent, stride in zip(dims[2:], given[2:], strides, strict=False):
            each.dim_value = min(each.dim_value, extent * stride)
    elif node.op.endswith("Pool") and node.get("ceil_mode"):  # no window starts in the padding
        sides = node.get("strides", [1] * rank), node.get("pads", [0] * rank)
        for each, extent, stride, before in zip(dims[2:], given[2:], *sides, strict=False):
            if (each.dim_value - 1) * stride >= extent + before > 0:
                each.dim_value -= 1
