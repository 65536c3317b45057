"""Nearest-neighbour and linear resizing. Scales are exact fractions, so indices stay affine."""

from __future__ import annotations

import math
from fractions import Fraction

from metaschedule.codegen.affine import Affine
from metaschedule.codegen.language.dtypes import FLOATS
from metaschedule.codegen.language.expr import Expr, maximum, minimum
from metaschedule.workloads.onnx.graph import Node, Unsupported
from metaschedule.workloads.onnx.operators.registry import Kind, register
from metaschedule.workloads.onnx.views import Point, View, index_expr
from metaschedule.workloads.operators.precision import wide

HALF = Fraction(1, 2)
MAX_DENOMINATOR = 10_000  # of a scale that the model gives as a float


def given_scales(node: Node) -> dict[int, float]:
    """The scale that a `Resize` states for each dimension. Empty if it states sizes instead."""
    scales = node.get("scales", [], 1 if node.opset < 11 else 2)
    axes = node.get("axes", range(len(node.sources[0].shape)))
    return dict(zip(axes, scales, strict=False))


def _scales(node: Node, x: View) -> list[Fraction]:
    scales = [Fraction(new, old) for new, old in zip(node.output.shape, x.shape, strict=True)]
    for dim, scale in given_scales(node).items():
        scales[dim] = Fraction(scale).limit_denominator(MAX_DENOMINATOR)
    return scales


def _line(mode: str, scale: Fraction, old: int, new: int) -> tuple[Fraction, Fraction]:
    """Output i lies at `i * slope + start` of the input. Returns the slope and the start."""
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and new == 1):
        return 1 / scale, Fraction(0)
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return 1 / scale, HALF / scale - HALF
    if mode == "half_pixel_symmetric":
        return 1 / scale, (old - (new - 1) / scale - 1) / 2
    if mode == "align_corners":
        return Fraction(old - 1, max(new - 1, 1)), Fraction(0)
    raise Unsupported(f"its coordinates are `{mode}`")


def _clamped(index: Affine, first: int, last: int, extent: int) -> Affine | Expr:
    """The result's own points read from `first` to `last`. A `Concat` or a padding asks for others
    too, but under a condition. Clamping those would turn plain vector loads into gathers."""
    inside = max(index.lo, first) >= 0 and min(index.hi, last) < extent
    return index if inside else minimum(maximum(index_expr(index), 0), extent - 1)


def _rounding(node: Node, scale: Fraction, unit: int) -> int:
    """What is added to a position, which is in 1/`unit`, before it is rounded down."""
    if node.opset < 11:
        return unit - 1 if scale < 1 else 0
    ways = {"floor": 0, "ceil": unit - 1, "round_prefer_ceil": unit // 2}
    return ways.get(node.get("nearest_mode"), unit // 2 - 1)


@register("Resize, Upsample", Kind.COPY)
def _resize(node: Node, x: View) -> View:
    mode, dtype, shape = node.get("mode", "nearest"), node.output.dtype, node.output.shape
    linear = mode in ("linear", "bilinear") and dtype in FLOATS and not node.get("antialias")
    if not (linear or mode == "nearest"):
        raise Unsupported(f"it is `{mode}` resizing of {dtype}, or has antialiasing")
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("it keeps the aspect ratio")
    default = "asymmetric" if node.opset < 11 else "half_pixel"
    coordinates = node.get("coordinate_transformation_mode", default)
    lines = {}
    for dim, scale in enumerate(_scales(node, x)):
        slope, start = _line(coordinates, scale, x.shape[dim], shape[dim])
        unit = 2 * math.lcm(slope.denominator, start.denominator)
        step, offset = int(slope * unit), int(start * unit)
        if not linear:
            offset += _rounding(node, scale, unit)
        lines[dim] = step, offset, unit

    def read(at: Point, found: tuple[Affine | Expr, ...] = ()) -> Expr:
        if (dim := len(found)) == len(at):
            return x.gathered(found)
        step, offset, unit = lines[dim]
        index, rest = (at[dim] * step + offset).divmod(unit)
        first, last = offset // unit, ((shape[dim] - 1) * step + offset) // unit
        low = read(at, (*found, _clamped(index, first, last, x.shape[dim])))
        if not linear or not rest.hi:
            return low
        high = read(at, (*found, _clamped(index + 1, first + 1, last + 1, x.shape[dim])))
        low, high = wide(low), wide(high)
        share = index_expr(rest).astype(low.dtype) / unit
        return low * (1 - share) + high * share

    return View(shape, lambda at: read(at).astype(node.output.element_type))
