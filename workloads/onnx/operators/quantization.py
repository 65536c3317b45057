"""Conversions between floats and quantised integers: by tensor, by axis or by block."""

from __future__ import annotations

import math

import numpy as np
from onnx import helper

from metaschedule.codegen.language.dtypes import FLOATS
from metaschedule.codegen.language.expr import Expr, maximum, minimum
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.operators.functions import round_to_even
from metaschedule.workloads.onnx.operators.registry import Kind, register
from metaschedule.workloads.onnx.views import View, mapped
from metaschedule.workloads.operators.precision import wide


def _spread(node: Node, x: View, *parameters: View | None) -> list[View]:
    """The scale, and the zero point if there is one, in shapes that broadcast to that of `x`."""

    def spread(each: View) -> View:
        if math.prod(each.shape) == 1:
            return each.reshaped(())
        axis = range(len(x.shape))[node.get("axis", 1)]
        if block := node.get("block_size"):
            return each.moved(x.shape, lambda at: [*at[:axis], at[axis] // block, *at[axis + 1 :]])
        return each.reshaped([*each.shape, *[1] * len(x.shape[axis + 1 :])])

    return [spread(each) for each in parameters if each]


@register("QuantizeLinear", Kind.ELEMENTWISE, 3)
def _quantize(node: Node, x: View, scale: View, zero: View | None = None) -> View:
    dtype, code = node.output.dtype, node.get("precision")
    precision = helper.tensor_dtype_to_np_dtype(code).name if code else node.sources[1].dtype
    if precision not in FLOATS:
        raise Unsupported(f"it divides in {precision}")
    limits = np.iinfo(dtype)

    def level(e: Expr, step: Expr, offset: Expr | int = 0) -> Expr:
        steps = round_to_even(wide(e.astype(precision) / step.astype(precision))) + offset
        return minimum(maximum(steps, limits.min), limits.max).astype(dtype)

    return mapped("quantized", level, x, *_spread(node, x, scale, zero))


@register("DequantizeLinear", Kind.ELEMENTWISE, 3)
def _dequantize(node: Node, x: View, scale: View, zero: View | None = None) -> View:
    def value(e: Expr, step: Expr, offset: Expr | int = 0) -> Expr:
        return ((e.astype("int32") - offset) * wide(step)).astype(node.output.dtype)

    return mapped("dequantized", value, x, *_spread(node, x, scale, zero))
