"""Conversions between floats and quantised integers: by tensor, by axis or by block."""

from __future__ import annotations

import math

import numpy as np
from onnx import FunctionProto, helper, parser

from metaschedule.codegen.language.dtypes import FLOATS
from metaschedule.codegen.language.expr import Expr, if_then_else, maximum, minimum
from metaschedule.codegen.language.reducers import reducer
from metaschedule.codegen.language.tensor import compute, reduce_axis
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.operators.registry import Kind, register
from metaschedule.workloads.onnx.views import Point, View, index_expr, mapped
from metaschedule.workloads.operators.precision import wide

DYNAMIC_SCALE = "metaschedule.DynamicScale"  # an operator that only the importer itself writes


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


def _level(steps: Expr, zero: Expr | int, dtype: str) -> Expr:
    """Rounds to even, adds the zero point and saturates, all in floats.

    A sum with `whole` has no fraction. It is inexact only far outside the range of `dtype`.
    """
    whole, limits = 1.5 * 2.0 ** int(np.finfo(steps.dtype).nmant), np.iinfo(dtype)
    start = whole - (zero.astype(steps.dtype) if isinstance(zero, Expr) else zero)
    return minimum(maximum(steps + whole - start, limits.min), limits.max)


def centered(node: Node, position: int, x: View, zero: View | None) -> View:
    """The operand `position`, 0 or 1, of an integer product, in int32 and less its zero point.

    A zero point costs a sum of the other operand in each call, unless that is constant. So one that
    is known to be 0 is left out there. Elsewhere it stays, so that more steps are the same task.
    """
    wide_x = x.shared().astype("int32")
    if zero:
        known = node.inputs[2 + position]
        if node.sources[1 - position].fetch or not (known and known.fetch) or known.fetch().any():
            wide_x = mapped(
                "centered", lambda e, offset: e - offset.astype("int32"), wide_x, zero.shared()
            )
    if wide_x.shape != x.shape and math.prod(wide_x.shape) != math.prod(x.shape):
        raise Unsupported("the shapes of an operand and of its zero point do not agree")
    return View(x.shape, wide_x.reshaped(x.shape).__getitem__, plain=True)


@register("QuantizeLinear", Kind.ELEMENTWISE, 3)
def _quantize(node: Node, x: View, scale: View, zero: View | None = None) -> View:
    dtype, code = node.output.dtype, node.get("precision")
    precision = helper.tensor_dtype_to_np_dtype(code).name if code else node.sources[1].dtype
    if precision not in FLOATS:
        raise Unsupported(f"it divides in {precision}")

    def level(e: Expr, step: Expr, offset: Expr | int = 0) -> Expr:
        steps = wide(e.astype(precision) / step.astype(precision))
        return _level(steps, offset, dtype).astype(dtype)

    return mapped("quantized", level, x, *_spread(node, x, scale, zero))


@register("DequantizeLinear", Kind.ELEMENTWISE, 3)
def _dequantize(node: Node, x: View, scale: View, zero: View | None = None) -> View:
    def value(e: Expr, step: Expr, offset: Expr | int = 0) -> Expr:
        return ((e.astype("int32") - offset) * wide(step)).astype(node.output.dtype)

    return mapped("dequantized", value, x, *_spread(node, x, scale, zero))


def _widened(a: tuple[Expr, Expr], b: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
    """Joins two ranges, with one instruction for each end. A NaN in `b` is passed over."""
    return if_then_else(b[0] < a[0], b[0], a[0]), if_then_else(b[1] > a[1], b[1], a[1])


@register(DYNAMIC_SCALE, Kind.REDUCTION)
def _dynamic_scale(node: Node, x: View) -> View:
    """The scale and the zero point of `DynamicQuantizeLinear`, as two floats.

    Its range always includes 0. As in ONNX Runtime, the scale is 1 if there is nothing else.
    """
    values, ends = x.reshaped(x.shape or [1]).store(), reducer(_widened, (0, 0), "range")
    axes = [reduce_axis(extent, f"k{n}") for n, extent in enumerate(values.shape)]
    least, most = (e[()] for e in compute((), lambda: ends((values[*axes],) * 2, axes), "range"))
    scale = if_then_else(least == most, 1.0, (most - least) / 255)

    def read(at: Point) -> Expr:
        return if_then_else(index_expr(at[0]) == 0, scale, _level(-least / scale, 0, "uint8"))

    return View([2], read)


def dynamic_scale_function(opset: int) -> FunctionProto:
    """Defines `DYNAMIC_SCALE` for another runtime."""
    domain, name = DYNAMIC_SCALE.split(".")
    return parser.parse_function(f"""
        <domain: "{domain}", opset_import: ["" : {opset}]>
        {name} (x) => (both) {{
            levels, scale, zero = DynamicQuantizeLinear(x)
            level = Cast <to = 1> (zero)
            one = Constant <value = int64[1] {{1}}> ()
            first = Reshape(scale, one)
            second = Reshape(level, one)
            both = Concat <axis = 0> (first, second)
        }}""")
